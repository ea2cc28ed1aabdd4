//! The index of jobs that are left to other schedulers. They are in no shape group, so a job whose scheduler stalls
//! blocks nobody.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::indexes::include;
use super::{Cell, Dirty};
use crate::JobId;
use crate::job::Job;
use crate::resources::Resources;

/// The jobs that are left to one scheduler.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DelegatedJobs {
    /// The jobs that have not ended.
    pub jobs: BTreeSet<JobId>,
    /// What their attempts and claims hold.
    pub held: Resources,
}

/// Returns a short hash of a scheduler's name, which tells its [`Dirty`] entries from those of most others.
pub fn tag_of(scheduler: &str) -> u32 {
    FxBuildHasher.hash_one(scheduler) as u32
}

impl Cell {
    pub fn delegated_to(&self, scheduler: &str) -> &DelegatedJobs {
        static EMPTY: DelegatedJobs =
            DelegatedJobs { jobs: BTreeSet::new(), held: Resources { gpu: 0, cpu: 0, memory: 0 } };
        self.indexes.delegated_jobs.get(scheduler).unwrap_or(&EMPTY)
    }

    /// Whether all that a job lacks is a placement from its scheduler.
    pub fn awaits_its_scheduler(&self, job: &Job) -> bool {
        job.spec.scheduler.is_some() && job.claim.is_none() && self.is_in_line(job)
    }

    pub(crate) fn first_stranded(&self) -> Option<JobId> {
        self.indexes.stranded.first().copied()
    }

    pub(super) fn record_delegated(&mut self, job: &Job, present: bool) {
        let Some(scheduler) = &job.spec.scheduler else { return };
        let delegated_to = self.indexes.delegated_jobs.entry(scheduler.clone()).or_default();
        include(&mut delegated_to.jobs, job.id, present);
        if job.attempt().is_some() || job.claim.is_some() {
            delegated_to.held = if present { delegated_to.held + job.held() } else { delegated_to.held - job.held() };
        } else if job.is_task() {
            include(&mut self.indexes.stranded, job.id, present);
        }
        if delegated_to.jobs.is_empty() {
            self.indexes.delegated_jobs.remove(scheduler);
        }
        self.mark_dirty(Dirty::Delegated(job.id, tag_of(scheduler)));
    }
}
