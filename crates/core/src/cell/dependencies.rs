//! Who waits for whose end.
//!
//! A *waiter* is a job with dependencies of its own, or an array whose members share theirs. A waiter keeps the
//! dependencies that have been met until the last one is, so that it is stored again only once.

use std::collections::{BTreeMap, BTreeSet};

use super::Cell;
use super::indexes::{include, tally};
use crate::JobId;
use crate::job::{Condition, Dependency, Job};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Dependents {
    /// Pairs of a job and a waiter that depends on it.
    pairs: BTreeSet<(JobId, JobId)>,
    /// The number of members of each array that is a waiter.
    members: BTreeMap<JobId, u32>,
}

impl Dependents {
    pub fn record(&mut self, job: &Job, present: bool) {
        for dependency in &job.waits_for {
            include(&mut self.pairs, (dependency.on, job.id), present);
        }
        if job.spec.array_waits_for.is_empty() {
            return;
        }
        let array = job.id.root();
        let members = self.members.entry(array).or_default();
        tally(members, present);
        if *members == u32::from(present) {
            for dependency in &job.spec.array_waits_for {
                include(&mut self.pairs, (dependency.on, array), present);
            }
            if !present {
                self.members.remove(&array);
            }
        }
    }
}

impl Cell {
    /// Returns the waiters that depend on a job or an array.
    pub(crate) fn dependents(&self, on: JobId) -> impl Iterator<Item = JobId> {
        self.indexes.dependents.pairs.range((on, JobId(0))..=(on, JobId(u64::MAX))).map(|&(_, waiter)| waiter)
    }

    pub(crate) fn dependencies_of(&self, waiter: JobId) -> &[Dependency] {
        match self.job(waiter) {
            Some(job) => &job.waits_for,
            None => self.members(waiter).next().map_or(&[], |member| &member.spec.array_waits_for),
        }
    }

    /// Whether a job has ended, or all of an array's members have.
    pub fn is_over(&self, id: JobId) -> bool {
        self.ids.range(id.span()).next().is_none()
    }

    /// Returns the other jobs that would be cancelled with these, since they wait for them to succeed.
    pub fn doomed_by(&self, cancelled: &[JobId]) -> Vec<JobId> {
        let mut known = BTreeSet::from_iter(cancelled.iter().copied());
        let mut next = cancelled.to_vec();
        let mut doomed = Vec::new();
        let mut awaited = BTreeSet::new();
        while let Some(id) = next.pop() {
            for on in [id, id.root()].into_iter().filter(|&on| awaited.insert(on)) {
                let needed = Dependency { on, condition: Condition::Succeeds };
                let waiters = self.dependents(on).filter(|&waiter| self.dependencies_of(waiter).contains(&needed));
                let jobs = waiters.flat_map(|waiter| self.members(waiter)).map(|job| job.id);
                let found = Vec::from_iter(jobs.filter(|&job| known.insert(job)));
                next.extend(&found);
                doomed.extend(found);
            }
        }
        doomed.sort_unstable();
        doomed
    }
}
