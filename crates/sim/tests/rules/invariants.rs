//! What must hold after every step of every scenario.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::cell::{Cell, Change, Feasibility, JobChange, Outbox, QueuedJob, ReservedSlices};
use allot_core::job::{Claim, EXTERNAL_USER, Job, StopCause, WorkerPlacement};
use allot_core::level::Level;
use allot_core::machine::Machine;
use allot_core::planner::Planner;
use allot_core::resources::{Demand, Resources};
use allot_core::{JobId, NodeId, Scheduler, Time, WorkerId};
use allot_sim::{Observer, Simulation};

use crate::plain;

pub fn observer() -> Observer {
    let mut checker = Checker::default();
    Box::new(move |simulation, outbox, at_rest| checker.check(simulation, outbox, at_rest))
}

/// For planners whose copies lag, and so may meet conflicts and miss the best place.
pub fn observer_of_a_pool() -> Observer {
    let mut checker = Checker { allows_lag: true, ..Checker::default() };
    Box::new(move |simulation, outbox, _| checker.check(simulation, outbox, false))
}

#[derive(Default)]
struct Checker {
    allows_lag: bool,
    /// Follows nothing but the change feed.
    shadow: Cell,
    placed: BTreeMap<WorkerId, (WorkerPlacement, Demand)>,
}

impl Checker {
    fn check(&mut self, simulation: &Simulation, outbox: &Outbox, at_rest: bool) {
        let scheduler = simulation.scheduler();
        for (at, (now, change)) in outbox.changes.iter().enumerate() {
            self.check_change(change, &outbox.changes[at..]);
            if !self.allows_lag {
                plain::check(&self.shadow, &outbox.changes[at..]);
            }
            self.shadow.apply(*now, change.clone());
            if let Change::Job(id, JobChange::Start(_) | JobChange::Borrow(..)) = change {
                self.record_start(*id);
            }
        }
        scheduler.cell().audit().unwrap();
        let outline = |job: &Job| (job.id, job.revision, job.state(), job.claim.clone());
        assert!(
            self.shadow.jobs().map(outline).eq(scheduler.cell().jobs().map(outline)),
            "the cell changed outside its feed"
        );
        assert!(self.allows_lag || scheduler.conflicts() == 0, "planner and commit disagree");
        self.check_real_use(simulation);
        if at_rest {
            check_rest(scheduler, simulation.now());
        }
    }

    fn record_start(&mut self, id: JobId) {
        let (job, layout) = (&self.shadow[id], self.shadow.layout());
        check_gpu_limits(&self.shadow, job);
        let machines = job.live_workers().map(|(_, worker)| &layout[worker.placement.node].machine);
        let site = |machine: &Machine| match job.spec.shape.within? {
            Level::Node => Some(machine.name.clone()),
            level => Some(machine.labels[&level.to_string()].clone()),
        };
        let names: BTreeSet<_> =
            job.live_workers().map(|(_, worker)| &layout[worker.placement.node].machine.name).collect();
        let shape = &job.spec.shape;
        assert!(!shape.groups[0].demand.is_spread || names.len() == shape.workers() as usize, "{id:?} shares a node");
        assert!(shape.excluded.iter().all(|name| !names.contains(name)), "{id:?} is on a node that it excludes");
        assert_eq!(machines.map(site).collect::<BTreeSet<_>>().len(), 1, "{id:?} is scattered");
        for (worker, state) in job.live_workers() {
            let WorkerPlacement { node, group, gpus } = &state.placement;
            let slices = layout[*node].slices.iter().filter(|slice| layout.reaches(job.standing().queue, slice.queue));
            let own: Vec<u16> = slices.clone().flat_map(|slice| slice.part.gpus.clone()).collect();
            assert!(slices.count() > 0 && gpus.iter().all(|gpu| own.contains(gpu)), "{id:?} started outside its queue");
            assert!(self.shadow.status(*node).takes_work(), "{id:?} started on a node that takes no work");
            assert!(
                self.shadow.status(*node).quarantined_gpus().all(|gpu| !gpus.contains(&gpu)),
                "{id:?} is on a closed GPU"
            );
            let is_accepted =
                |&gpu: &u16| allot_core::gpu_model::accepts(shape.models(), layout[*node].machine.model_of(gpu));
            assert!(gpus.iter().all(is_accepted), "{id:?} has a GPU of another model");
            self.placed
                .insert(worker, (state.placement.clone(), job.spec.shape.groups[usize::from(*group)].demand.clone()));
        }
    }

    /// Every eviction belongs to a complete placement, which sparing the victim would break.
    fn check_change(&self, change: &Change, from_here: &[(Time, Change)]) {
        let Change::Job(victim, JobChange::Stop(stop)) = change else { return };
        let StopCause::Evict(Some(by)) = stop.cause else { return };
        let Claim { placement, awaited, over_limit, borrowed, .. } = plain::claim_of(by, from_here);
        let cell = &self.shadow;
        let (evictor, theirs) = (cell.queued(by, borrowed.unwrap_or(cell[by].spec.queue)), cell[*victim].standing());
        assert!(evictor.priority > theirs.priority && (theirs.priority.is_shared() || evictor.queue == theirs.queue));
        assert!(awaited.contains(victim) && placement.len() as u32 == evictor.spec.shape.workers());
        let fits_sparing = |spared| {
            cell.check_fit(evictor, placement, &ReservedSlices::default(), |assignment| {
                Some(assignment.job) != spared && awaited.contains(&assignment.job)
            })
        };
        assert!(fits_sparing(None).is_ok(), "{by:?} evicts without a complete placement");
        let others = Vec::from_iter(over_limit.iter().copied().filter(|other| other != victim));
        let is_needed = match over_limit.contains(victim) {
            true => !cell.is_within_limits_without(evictor, &others),
            false => fits_sparing(Some(*victim)).is_err(),
        };
        assert!(is_needed, "{victim:?} could have been spared");
    }

    /// No room is reused before its holder is really gone, whatever the scheduler believes.
    fn check_real_use(&self, simulation: &Simulation) {
        let mut used: BTreeMap<NodeId, Resources> = BTreeMap::new();
        let mut devices: BTreeMap<(NodeId, u16), u32> = BTreeMap::new();
        for worker in simulation.running_workers() {
            let (placement, demand) = &self.placed[&worker];
            used.entry(placement.node).and_modify(|sum| *sum = *sum + demand.size).or_insert(demand.size);
            placement
                .gpus
                .iter()
                .for_each(|&gpu| *devices.entry((placement.node, gpu)).or_default() += u32::from(demand.share()));
        }
        let layout = self.shadow.layout();
        assert!(
            used.iter().all(|(&node, &used)| layout[node].machine.size().covers(used)),
            "a node is overfull: {used:?}"
        );
        assert!(devices.values().all(|&share| share <= 1000), "a GPU is overfull: {devices:?}");
    }
}

/// After a start. No scenario lowers a limit while a job has a claim.
fn check_gpu_limits(cell: &Cell, job: &Job) {
    let (layout, spec) = (cell.layout(), &job.spec);
    let gpus = |counts: &dyn Fn(&Job) -> bool| -> u64 {
        cell.jobs()
            .filter(|other| other.attempt().is_some() && counts(other))
            .map(|other| other.spec.shape.weigh(other.spec.shape.total().gpu))
            .sum()
    };
    for (policies, only_queue) in
        [(&layout[spec.queue].policies, true), (&layout.allocation_of(spec.queue).policies, false)]
    {
        let Some(limits) = policies.limits.as_ref().filter(|_| spec.shape.total().gpu > 0) else { continue };
        let in_scope = |other: &Job| match only_queue {
            true => other.spec.queue == spec.queue,
            false => layout[other.spec.queue].allocation == layout[spec.queue].allocation,
        };
        let team = gpus(&|other| in_scope(other) && other.spec.workspace == spec.workspace);
        let is_same_user = |other: &Job| {
            other.spec.user == spec.user && (spec.user != EXTERNAL_USER || other.spec.workspace == spec.workspace)
        };
        let user = gpus(&|other| in_scope(other) && is_same_user(other));
        for (has, limit) in [(team, limits.workspaces.on(&spec.workspace)), (user, limits.users.on(&spec.user))] {
            assert!(limit.running_gpus.is_none_or(|most| has <= most), "{:?} started past a limit", job.id);
        }
    }
}

pub fn check_rest(scheduler: &Scheduler, now: Time) {
    let cell = scheduler.cell();
    // With no outside event nothing more happens, even to a planner that has no caches to go stale.
    let mut fresh = Scheduler::restore(cell.save());
    fresh.plan(now);
    assert!(fresh.cell().outbox().changes.is_empty(), "planning stopped short of {:?}", fresh.cell().outbox().changes);

    let mut planner = Planner::default();
    let mut shapes_tried = BTreeSet::new();
    for job in cell.jobs().filter(|job| job.is_pending()) {
        if let Some(claim) = &job.claim {
            let is_stopping =
                |id: &JobId| cell.job(*id).and_then(Job::attempt).is_some_and(|attempt| attempt.stop.is_some());
            assert!(cell.claim_stands(job, claim), "the room freed for {:?} has gone to another", job.id);
            assert!(
                claim.awaited.iter().any(is_stopping) || cell.jobs().any(|other| is_stopping(&other.id)),
                "{:?} waits for nothing",
                job.id
            );
        }
        // Long lines of equal jobs would make this check quadratic.
        if job.id.array_index().is_some() && !shapes_tried.insert(job.id.root()) {
            continue;
        }
        // The planner tries one job of each shape; asked about every job, it must find nothing more.
        let may_start = |queued: &QueuedJob| {
            cell.is_in_line(job) && cell.limit_reached(*queued).is_none() && !cell.awaits_room_under_limit(job)
        };
        for queued in cell.queued_jobs(job).filter(may_start).filter(|queued| cell.layout().backfills(queued.queue)) {
            assert_eq!(planner.propose(cell, queued, &[], now), None, "{:?} was passed over", job.id);
        }
        // Nor may it pass over a job that has reason to reserve.
        let own = job.in_own_queue();
        let may_reserve =
            job.claim.is_none() && job.may_reserve_at().is_none() && cell.avoidance(own).strictly.is_empty();
        let could_fit = cell.feasibility(own.queue, &job.spec.shape) == Feasibility::Possible;
        if may_reserve
            && could_fit
            && may_start(&own)
            && cell.layout().backfills(own.queue)
            && job.spec.scheduler.is_none()
        {
            let mut reserved = cell.reservers(own.queue).flat_map(|owner| owner.reserved_nodes());
            let is_first =
                cell.heads(own.queue).of(&cell.shape_group_of(own), None).is_some_and(|head| head.job == job.id);
            assert!(
                !is_first || reserved.any(|it| cell.takes_a_worker(own, it.node)),
                "nothing is reserved for {:?}",
                job.id
            );
        }
        assert!(fresh.explain(job.id, now).is_some_and(|reason| !reason.message.is_empty()));
    }
}
