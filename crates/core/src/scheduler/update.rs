//! Changing a job that has been accepted. An update that is refused changes nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::submit::Checked;
use super::{Request, Scheduler};
use crate::cell::{Change, JobChange, ShadowTime, ShadowTimes};
use crate::job::{Attempt, Dependency, Job, JobSpec, State};
use crate::resources::Shape;
use crate::{JobId, Refusal, Span, Time, refuse};

impl Scheduler {
    fn live_spec(&self, root: JobId) -> Result<Arc<JobSpec>, Refusal> {
        if root.array_index().is_some() {
            refuse!(Invalid, "an array's members share their keys; update {}, which is the whole array", root.root());
        }
        match self.cell.members(root).next() {
            Some(job) => Ok(job.spec.clone()),
            None => refuse!(Conflict, "job {root} has ended; `allot resubmit {root}` takes the same flags"),
        }
    }

    /// Changes the time limit of a job or an array, whether it waits or runs.
    pub fn set_time_limit(&mut self, now: Time, root: JobId, limit: Span) -> Result<(), Refusal> {
        let old = self.live_spec(root)?;
        self.cell.layout().time_limit_in(old.queue, old.kind, Some(limit))?;
        if let Some(warning) = old.warning.filter(|warning| warning.before >= limit) {
            refuse!(Invalid, "job {root} is warned {} before its time limit; give a longer limit", warning.before);
        }
        let mut running = self.cell.members(root).filter(|job| !job.is_pending()).peekable();
        let is_stopping = |job: &&Job| job.state() == State::Stopping;
        if running.peek().is_some_and(|job| job.id == root && is_stopping(job)) {
            refuse!(Conflict, "job {root} is stopping already; update it if it is requeued, or else resubmit it");
        }
        let mut shadow_times = ShadowTimes::default();
        for job in running.filter(|job| !is_stopping(job)) {
            let attempt = job.attempt().expect("a live job that is not pending has an attempt");
            self.check_running_limit(now, job, attempt, limit, &mut shadow_times)?;
        }
        // A claim may have been allowed only because the job would end in time.
        let claimants: Vec<JobId> =
            self.cell.members(root).filter(|job| job.claim.is_some()).map(|job| job.id).collect();
        for id in claimants.into_iter().filter(|_| Some(limit) > old.time_limit) {
            self.cell.change(now, id, JobChange::Claim(None));
        }
        let mut spec = JobSpec { time_limit: Some(limit), ..JobSpec::clone(&old) };
        spec.is_brief = self.cell.predict(&spec).is_brief();
        self.cell.apply(now, Change::Reshape(root, spec.into()));
        Ok(())
    }

    fn check_running_limit(
        &self,
        now: Time,
        job: &Job,
        attempt: &Attempt,
        limit: Span,
        shadow_times: &mut ShadowTimes,
    ) -> Result<(), Refusal> {
        let (id, cell, queued) = (job.id, &self.cell, job.standing());
        let in_seconds = |span: Span| Span::secs(span.0 / 1000);
        cell.layout().time_limit_in(queued.queue, job.spec.kind, Some(limit))?;
        if attempt.started + limit <= now {
            refuse!(
                Invalid,
                "job {id} has run for {} already; give more, or cancel it",
                in_seconds(now - attempt.started)
            );
        }
        if attempt.warned && job.spec.warning.is_some_and(|warning| warning.means_exit) {
            refuse!(
                Conflict,
                "job {id} has been warned of its time limit, and is on its way out; update it if it is requeued"
            );
        }
        if limit <= job.time_limit() {
            return Ok(());
        }
        // It has backfilled under a reservation if it started on a node that was reserved by then.
        for owner in cell.reservers(queued.queue).filter(|&owner| cell.binds(owner, queued)) {
            let came_first = owner.reservation.as_ref().is_some_and(|reservation| reservation.stamp < attempt.stamp);
            let is_reserved = |node| owner.job.reserved_nodes().iter().any(|reserved| reserved.node == node);
            let is_in_the_way = attempt.workers.iter().any(|worker| is_reserved(worker.placement.node))
                && !cell.may_evict((queued.queue, owner.priority), (queued.queue, queued.priority));
            if came_first
                && is_in_the_way
                && let ShadowTime::At(start) = shadow_times.of(cell, owner, now)
                && attempt.started + limit > start
            {
                refuse!(
                    Conflict,
                    "job {id} started ahead of job {} because it would end in time for that; its limit can be at most {}",
                    owner.id,
                    in_seconds(start - attempt.started).max(job.time_limit())
                );
            }
        }
        Ok(())
    }

    /// Gives a job or an array that has never started a new size, queue or limit, and keeps its place by arrival. Its
    /// dependencies are those of the request only if `sets_dependencies`.
    pub fn update_waiting(
        &mut self,
        now: Time,
        root: JobId,
        (mut request, shape): (Request, Shape),
        sets_dependencies: bool,
        ended: impl Fn(JobId) -> Vec<State>,
    ) -> Result<(), Refusal> {
        let old = self.live_spec(root)?;
        if let Some(cause) = &old.cancel_cause {
            refuse!(
                Conflict,
                "job {root} is being cancelled, since {cause}; `allot resubmit {root}` takes the same flags"
            );
        }
        // Past attempts are billed by the job's size and queue.
        if let Some(job) = self.cell.members(root).find(|job| !job.attempts.is_empty()) {
            refuse!(
                Conflict,
                "job {} has started, so only its time limit and priority can change; `allot resubmit {root}` takes the same flags",
                job.id
            );
        }
        if !sets_dependencies {
            request.after.clear();
        }
        self.refuse_cycle(root, &request.after)?;
        let Checked { mut spec, priority, mut waits_for, broken } =
            self.check_request(old.submitted, request, shape, ended)?;
        if let Some((on, state)) = broken {
            refuse!(
                Conflict,
                "job {on} ended as {state}, so job {root} would never start; use --after-any, or another job"
            );
        }
        let members: Vec<JobId> = self.cell.members(root).map(|job| job.id).collect();
        self.cell.check_limits(&spec, if spec.queue == old.queue { 0 } else { members.len() })?;

        for &id in &members {
            let job = &self.cell[id];
            let releases = [
                job.claim.is_some().then_some(JobChange::Claim(None)),
                job.reservation.is_some().then_some(JobChange::Reserve(None)),
                job.delay_wait.is_some().then_some(JobChange::DelayWait(None)),
            ];
            for release in releases.into_iter().flatten() {
                self.cell.change(now, id, release);
            }
        }
        if !sets_dependencies {
            spec.array_waits_for = old.array_waits_for.clone();
        } else if self.cell.job(root).is_none() {
            spec.array_waits_for = std::mem::take(&mut waits_for);
        }
        self.cell.apply(now, Change::Reshape(root, spec.into()));
        for id in members {
            if self.cell[id].priority != priority {
                self.cell.change(now, id, JobChange::Prioritise(priority));
            }
            if sets_dependencies {
                self.cell.change(now, id, JobChange::Depend(waits_for.clone()));
            }
        }
        Ok(())
    }

    fn refuse_cycle(&self, root: JobId, after: &[Dependency]) -> Result<(), Refusal> {
        let mut seen = BTreeSet::new();
        for first in after.iter().map(|dependency| dependency.on) {
            let mut to_visit = vec![first];
            while let Some(id) = to_visit.pop() {
                if id.root() == root {
                    refuse!(
                        Invalid,
                        "job {first} cannot end before job {root} has, so neither would start; name another"
                    );
                }
                // An array's members all wait for the same jobs.
                if let Some(job) = self.cell.members(id).next().filter(|_| seen.insert(id)) {
                    to_visit.extend(job.dependencies().map(|dependency| dependency.on));
                }
            }
        }
        Ok(())
    }
}
