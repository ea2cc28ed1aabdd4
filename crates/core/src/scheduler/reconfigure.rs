//! Putting a new layout in force, and what that means for existing jobs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Scheduler;
use crate::cell::{Assignment, AssignmentState, Change, JobChange, SpentBudgets, exceeds};
use crate::edit::Edit;
use crate::job::{Job, JobSpec, Kind, StopCause};
use crate::layout::Layout;
use crate::machine::Machine;
use crate::resources::{Resources, Shape};
use crate::units::jobs;
use crate::{JobId, NodeId, Priority, Refusal, Time, refuse};

/// What a new layout does to existing jobs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Impact {
    /// The jobs whose queue, allocation or workspace is deleted.
    pub cancelled: Vec<JobId>,
    pub evicted: Vec<JobId>,
}

impl Scheduler {
    /// The layout that an edit makes. Capacity moves in whole nodes where it can, unless that costs an eviction.
    pub fn layout_after(
        &self,
        edit: &Edit,
        discovered: &[Machine],
        user: &str,
        now: Time,
        force: bool,
    ) -> Result<Layout, Refusal> {
        let tidy = edit.perform(&self.cell, discovered, user, now)?;
        let victims = |layout: &Layout| self.impact_of(layout, true).map_or(0, |impact| impact.evicted.len());
        if !force || victims(&tidy) == 0 {
            return Ok(tidy);
        }
        let sparing = edit.perform_sparingly(&self.cell, discovered, user, now).ok();
        Ok(sparing.filter(|sparing| victims(sparing) < victims(&tidy)).unwrap_or(tidy))
    }

    /// Returns what a layout would do to existing jobs. Without `force`, running jobs finish where they are, and a
    /// layout that deletes a job's queue, allocation or workspace, or no longer holds a running job, is refused.
    pub fn impact_of(&self, layout: &Layout, force: bool) -> Result<Impact, Refusal> {
        let old = self.cell.layout();
        let lost_home = |job: &Job| {
            let queue = job.spec.queue;
            let workspace = &job.spec.workspace;
            if layout.allocation_of(queue).retired && !old.allocation_of(queue).retired {
                Some(format!("allocation `{}`", layout.allocation_of(queue).name))
            } else if layout[queue].retired && !old[queue].retired {
                Some(format!("queue `{}`", layout[queue].name))
            } else {
                let is_deleted = !layout.workspaces.contains_key(workspace) && old.workspaces.contains_key(workspace);
                is_deleted.then(|| format!("workspace `{workspace}`"))
            }
        };
        let homeless: Vec<(JobId, String)> =
            self.cell.jobs().filter_map(|job| Some((job.id, lost_home(job)?))).collect();
        if let Some((_, home)) = homeless.first().filter(|_| !force) {
            let jobs = jobs(&homeless.iter().filter(|(_, other)| other == home).map(|(id, _)| id).collect::<Vec<_>>());
            refuse!(Conflict, "{home} still has work ({jobs}); let it finish, or pass --force to cancel it");
        }
        let cancelled: Vec<JobId> = homeless.into_iter().map(|(id, _)| id).collect();

        let mut evicted = BTreeSet::new();
        for node in old.node_ids() {
            let stays = |assignment: &&Assignment| {
                assignment.state == AssignmentState::Running && cancelled.binary_search(&assignment.job).is_err()
            };
            let mut assignments: Vec<&Assignment> = self.cell.assignments(node).iter().filter(stays).collect();
            // The oldest keep their room.
            assignments.sort_by_key(|assignment| assignment.stamp);
            let mut kept: Vec<&Assignment> = Vec::new();
            for assignment in assignments {
                kept.push(assignment);
                let row = &layout[node];
                // A real machine that is found smaller than before is no reason to stop what runs on it.
                let was_edited = row.declared && row.machine != old[node].machine;
                let node_holds_it = !(row.retired || was_edited && exceeds(&row.machine, kept.iter().copied()));
                if !node_holds_it && !force {
                    let node = &row.machine.name;
                    let job = assignment.job;
                    refuse!(
                        Conflict,
                        "node `{node}` would no longer hold job {job}; let it finish, or pass --force to evict it"
                    );
                }
                if !node_holds_it || force && !is_within_queue(layout, node, &kept) {
                    evicted.insert(assignment.job);
                    kept.pop();
                }
            }
        }
        Ok(Impact { cancelled, evicted: evicted.into_iter().collect() })
    }

    pub fn reconfigure(&mut self, now: Time, layout: Layout, force: bool) -> Result<Impact, Refusal> {
        let impact = self.impact_of(&layout, force)?;
        if layout != **self.cell.layout() {
            self.cell.apply(now, Change::Layout(Arc::new(layout)));
        }
        for &id in &impact.cancelled {
            self.cancel(now, id, "its queue, allocation or workspace was deleted by force");
        }
        for &id in &impact.evicted {
            self.cell.stop(now, id, StopCause::Evict(None));
        }
        self.adjust_jobs(now);
        self.admit_to_partial_gpus(now);
        self.watch_down_nodes();
        Ok(impact)
    }

    pub fn set_spent_budgets(&mut self, now: Time, budgets: SpentBudgets) {
        if budgets != *self.cell.spent_budgets() {
            self.cell.apply(now, Change::SpentBudgets(Arc::new(budgets)));
            self.adjust_jobs(now);
        }
    }

    fn adjust_jobs(&mut self, now: Time) {
        let adjustments: Vec<(JobId, JobChange)> = self.cell.jobs().flat_map(|job| self.adjustments(job)).collect();
        for (id, change) in adjustments {
            self.cell.change(now, id, change);
        }
    }

    /// Lets the jobs that name no model take partial GPUs, where their queue has come to have no others.
    fn admit_to_partial_gpus(&mut self, now: Time) {
        let mut jobs = Vec::from_iter(self.cell.jobs().filter(|job| self.cell.queue(job.spec.queue).has_partial_gpus));
        jobs.dedup_by_key(|job| job.id.root());
        let jobs: Vec<_> = jobs.into_iter().map(|job| (job.id.root(), job.spec.clone(), job.is_external())).collect();
        for (root, spec, is_external) in jobs {
            let shape = self.with_partial_gpus(spec.queue, Shape::clone(&spec.shape), is_external);
            if shape.models() != spec.shape.models() {
                let spec = JobSpec { shape: self.cell.mix(spec.queue).shared(shape), ..JobSpec::clone(&spec) };
                self.cell.apply(now, Change::Reshape(root, Arc::new(spec)));
            }
        }
    }

    /// Returns the changes that a job needs, now that its access may have changed or queues been switched on or off.
    fn adjustments(&self, job: &Job) -> impl Iterator<Item = (JobId, JobChange)> {
        let layout = self.cell.layout();
        let queue = job.spec.queue;
        let has_queues = layout.allocation_of(queue).has_queues();
        let priority = match (has_queues, job.spec.kind) {
            _ if layout[queue].retired => job.priority,
            (false, _) => Priority::Medium,
            (true, Kind::Notebook) => Priority::High,
            (true, Kind::Job) => job.priority,
        };
        let in_line = self.cell.is_in_line(job);
        let may_stand = !job.standing().is_guest() || self.cell.as_guest(job).is_some();
        let changes = [
            (job.claim.is_some() && !(in_line && has_queues && may_stand)).then_some(JobChange::Claim(None)),
            (job.reservation.is_some() && !in_line).then_some(JobChange::Reserve(None)),
            job.delay_wait.as_ref().map(|_| JobChange::DelayWait(None)),
            (priority != job.priority).then_some(JobChange::Prioritise(priority)),
        ];
        changes.into_iter().flatten().map(|change| (job.id, change))
    }
}

/// Whether the last of the assignments lies within its queue's capacity, beside the others of that queue.
fn is_within_queue(layout: &Layout, node: NodeId, assignments: &[&Assignment]) -> bool {
    let Some(last) = assignments.last() else { return true };
    let slices = layout[node].slices.iter().filter(|slice| layout.reaches(last.queue, slice.queue));
    let size: Resources = slices.clone().map(|slice| slice.part.size()).sum();
    let used = assignments
        .iter()
        .filter(|assignment| assignment.queue == last.queue)
        .map(|assignment| assignment.demand.size)
        .sum();
    size.covers(used) && last.gpus.iter().all(|device| slices.clone().any(|slice| slice.part.gpus.contains(device)))
}
