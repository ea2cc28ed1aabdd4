//! The invariants that must hold after every step, and at the end.

use std::collections::BTreeSet;

use allot_core::cell::Cell;
use allot_core::job::{Job, Outcome, State, WorkerEnd};
use allot_core::resources::Resources;
use allot_core::{JobId, Time, WorkerId};
use allot_store::Filter;

use super::requests::LARGE_ARRAY;
use super::trial::Trial;
use super::world;
use super::world::{Process, World};

fn is_lost_worker(cell: &Cell, worker: WorkerId) -> bool {
    cell.layout()
        .node_ids()
        .any(|node| cell.status(node).lost_workers.iter().any(|lost_worker| lost_worker.worker == worker))
}

impl World {
    fn running(&self) -> impl Iterator<Item = (WorkerId, &Process)> + Clone {
        self.processes.iter().filter(|(_, process)| !process.has_ended).map(|(&id, process)| (id, process))
    }

    fn has_finished_its_work(&self, job: &Job, attempt: u32) -> bool {
        (0..job.spec.shape.workers()).all(|worker| {
            let end = self.processes.get(&WorkerId { job: job.id, attempt, worker }).and_then(Process::end);
            matches!(end, Some(WorkerEnd::Exited { code: 0, signalled: false, .. }))
        })
    }

    fn check_room(&self, cell: &Cell) {
        for (_, node) in cell.layout().nodes() {
            let here = self.running().map(|(_, process)| process).filter(|process| process.node == node.machine.name);
            let used: Resources = here.clone().map(|process| process.demand.size).sum();
            let share = |gpu| {
                here.clone()
                    .filter(|process| process.gpus.contains(&gpu))
                    .map(|process| process.demand.share())
                    .sum::<u16>()
            };
            assert!(node.machine.size().covers(used), "{} is overfull", node.machine.name);
            assert!((0..node.machine.gpus).all(|gpu| share(gpu) <= 1000), "a GPU of {} is overfull", node.machine.name);
        }
    }

    fn check_workers(&mut self, cell: &Cell, cancelled: &[JobId]) {
        for (worker, _) in self.running() {
            let is_live = cell.job(worker.job).is_some_and(|job| job.live_workers().any(|(id, _)| id == worker));
            assert!(is_live || is_lost_worker(cell, worker), "{worker} runs, and the engine does not know it");
        }
        for worker in std::mem::take(&mut self.launched) {
            assert!(!cancelled.contains(&worker.job.root()), "{worker} was launched after its job was cancelled");
            let mut earlier = self.running().filter(|(id, _)| id.job == worker.job && id.attempt < worker.attempt);
            assert!(earlier.all(|(id, _)| is_lost_worker(cell, id)), "{worker} runs beside an earlier attempt");
        }
    }

    /// However wrong the clock is, an attempt has run for as long as has really passed.
    fn check_clock(&mut self, cell: &Cell, now: Time) {
        for (job, attempt) in cell.jobs().filter_map(|job| Some((job.id, job.attempt()?))) {
            let began = Time(self.now.0 - (now - attempt.started).0);
            let first_seen =
                *self.beginnings.entry(WorkerId { job, attempt: attempt.number, worker: 0 }).or_insert(began);
            assert_eq!(began, first_seen, "the clock has changed how long {job:?} has run");
        }
    }

    /// Only a node that falls silent can hide from the engine that the work was done.
    fn check_record(&mut self, job: &Job) {
        let is_unrecorded = self.unrecorded.contains(&job.id);
        for attempt in job.attempts.iter().filter(|_| !is_unrecorded) {
            let result = attempt.result.as_ref().expect("a job that has ended has no open attempt");
            let has_finished = self.has_finished_its_work(job, attempt.number);
            let was_cut_off = attempt.workers.iter().any(|worker| matches!(worker.end(), Some(WorkerEnd::Lost(_))));
            assert_eq!(result.outcome == Outcome::Succeeded, has_finished && !was_cut_off, "{job:?}");
            assert!(!has_finished || was_cut_off || job.state() == State::Succeeded, "{job:?}");
            match result.outcome {
                Outcome::Preempted => self.count("attempts preempted"),
                Outcome::Lost if was_cut_off => self.count("attempts lost with their nodes"),
                Outcome::TimedOut => self.count("attempts timed out"),
                _ => {}
            }
        }
        self.count(if job.state() == State::Succeeded { "jobs that succeeded" } else { "jobs that ended otherwise" });
    }
}

impl Trial {
    pub async fn check(&mut self) {
        // During an outage, what is in memory is shown to nobody.
        if self.engine.outage.is_some() {
            return;
        }
        let cell = self.engine.state.scheduler.cell();
        cell.audit().unwrap();
        world(|world| {
            world.check_room(cell);
            if self.engine.retry_at.is_none() {
                world.check_clock(cell, self.engine.state.now);
            }
            world.check_workers(cell, &self.cancelled);
        });
        // Loading takes longer than a step, and a difference persists, so only some steps check for one.
        if world(|world| world.below(8) == 0) {
            let stored = Cell::restore(self.engine.store.load().await.unwrap());
            assert!(stored.jobs().eq(cell.jobs()), "the database has other jobs than the engine");
            assert!(cell.layout().node_ids().all(|node| stored.status(node) == cell.status(node)));
            assert!(stored.layout() == cell.layout() && stored.next_id() == cell.next_id());
        }
    }

    pub async fn check_ending(&mut self) {
        let stored = self.engine.store.reader().jobs(&Filter::default(), 100_000).await.unwrap();
        let roots: BTreeSet<_> = stored.iter().map(|row| (row.job.spec.name.clone(), row.job.id.root())).collect();
        let accepted: BTreeSet<_> = self.accepted.iter().map(|(number, &id)| (format!("j{number}"), id)).collect();
        assert_eq!(roots, accepted, "a job was lost, or made without being acknowledged");
        for array in world(|world| world.large_arrays.clone()).iter().filter_map(|number| self.accepted.get(number)) {
            assert_eq!(stored.iter().filter(|row| row.job.id.root() == *array).count(), LARGE_ARRAY);
        }

        let scheduler = &mut self.engine.state.scheduler;
        let now = self.engine.state.now;
        for job in stored.into_iter().map(|row| row.job) {
            match scheduler.explain(job.id, now).map(|reason| reason.code) {
                // The job was accepted while its queue was larger, or waits for one that was.
                Some("never_fits" | "dependency") => {}
                Some("limit_reached") if job.id.array_index().is_some() => {}
                Some(code) => panic!("{:?} is stuck: {code}", job.id),
                None => world(|world| world.check_record(&job)),
            }
        }
        let cell = scheduler.cell();
        assert!(
            cell.layout()
                .node_ids()
                .all(|node| cell.assignments(node).is_empty() && cell.status(node).lost_workers.is_empty())
        );
        world(|world| assert!(world.processes.values().all(|process| !process.is_known), "a worker was never let go"));
    }
}
