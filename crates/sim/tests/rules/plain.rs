//! The planner's choices against plain, slow versions that look at every job and every node and keep no index.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use allot_core::cell::{Action, AssignmentState, Cell, Change, JobChange, QueuedJob, RoomTrial, ShadowTimes};
use allot_core::delay::Predictor;
use allot_core::job::{Claim, Placement, ReservedNode, StopCause};
use allot_core::planner::Planner;
use allot_core::{JobId, NodeId, QueueId, Time};

/// Checks the first of some changes, if it begins a choice of the planner's, on the cell as it was before.
pub fn check(cell: &Cell, changes: &[(Time, Change)]) {
    let (now, Change::Job(id, change)) = &changes[0] else { return };
    match change {
        JobChange::Start(placement) => check_start(cell, cell[*id].in_own_queue(), placement, *now),
        JobChange::Borrow(shared, placement) => check_start(cell, cell.queued(*id, *shared), placement, *now),
        JobChange::Reserve(Some(reserved_nodes)) => {
            check_reserved_nodes(cell, cell[*id].in_own_queue(), reserved_nodes, *now)
        }
        JobChange::Stop(stop) => {
            let StopCause::Evict(Some(by)) = stop.cause else { return };
            let claim = claim_of(by, changes);
            check_room_trial(cell, cell[by].spec.queue, claim.placement[0].node);
            check_victims(cell, cell.queued(by, claim.borrowed.unwrap_or(cell[by].spec.queue)), claim, *now);
        }
        _ => {}
    }
}

/// The search for victims takes jobs off a node and puts them back, and must find the room that adding it up anew does.
fn check_room_trial(cell: &Cell, queue: QueueId, node: NodeId) {
    let jobs = Vec::from_iter(cell.assignments(node).iter().map(|assignment| assignment.job));
    let mut trial = RoomTrial::new(cell, node, queue);
    let mut gone = BTreeSet::new();
    for step in 0..3 * jobs.len() {
        let job = jobs[(step * step + step / 2) % jobs.len()];
        let is_gone = gone.insert(job) || !gone.remove(&job);
        trial.set_gone(job, is_gone);
        assert_eq!(trial.room(), cell.room(node, queue, &[], |assignment| gone.contains(&assignment.job)));
    }
}

pub fn claim_of(job: JobId, changes: &[(Time, Change)]) -> &Claim {
    let claim = changes.iter().find_map(|(_, change)| match change {
        Change::Job(id, JobChange::Claim(Some(claim))) if *id == job => Some(claim),
        _ => None,
    });
    claim.expect("an eviction comes with its claim")
}

fn check_start(cell: &Cell, queued: QueuedJob, placement: &Placement, now: Time) {
    if queued.claim.is_some() {
        return;
    }
    // A planner with no past has no cache to be stale.
    let mut planner = Planner::default();
    let mut action = |queued: QueuedJob| planner.propose(cell, queued, &[], now).map(|transaction| transaction.action);
    // A job of a batch goes where the batch was planned, before the others had started.
    if cell.layout().placement(queued.queue) != "flow" {
        assert_eq!(action(queued), Some(Action::Start(placement.clone())), "{:?} has the wrong place", queued.id);
    }

    check_least_delay(cell, queued, placement, now);

    // Long lines of equal jobs would make this quadratic.
    let in_line = cell.jobs().take(200).filter(|job| cell.is_in_line(job) && job.claim.is_none());
    let others = in_line.flat_map(|job| cell.queued_jobs(job)).filter(|other| cell.limit_reached(*other).is_none());
    // A guest that could span its own queue and another is turned down while it would not, which any start can change.
    let could_span =
        |other: &QueuedJob| other.spec.shape.workers() > 1 || !cell.queue(other.spec.queue).divided.is_empty();
    let others = others.filter(|other| !(other.is_guest() && could_span(other)));
    for other in
        others.filter(|other| other.queue == queued.queue && cell.queue_position(*other) < cell.queue_position(queued))
    {
        assert!(!matches!(action(other), Some(Action::Start(_))), "{:?} started before {:?}", queued.id, other.id);
    }
}

/// Under `delay` a lone worker has the best of all nodes, however few were predicted in full.
fn check_least_delay(cell: &Cell, queued: QueuedJob, placement: &Placement, now: Time) {
    let ([worker], "delay", false) = (&placement[..], cell.layout().placement(queued.queue), queued.is_guest()) else {
        return;
    };
    let is_large = queued.spec.shape.is_large();
    if !cell.avoidance(queued).preferably.is_empty() || is_large && !cell.nodes_on_probation().is_empty() {
        return;
    }
    let (predictor, reserved) =
        (Predictor::new(cell, queued, now), cell.reserved_against(queued, now, now, &mut ShadowTimes::default()));
    let has_room = |&node: &NodeId| {
        cell.room(node, queued.queue, &reserved.on(node), |_| false)
            .is_some_and(|room| room.holds(&queued.spec.shape, &[1]))
            && cell.layout()[node].machine.suits_reserved_node(&queued.spec.shape, &[1])
    };
    let cost = |node| predictor.delays(&[node], 0.0).total();
    assert!(
        cell.layout().node_ids().filter(has_room).all(|node| cost(node) >= cost(worker.node) * (1.0 - 1e-9)),
        "{:?} had a better node",
        queued.id
    );
}

/// A lone worker's first reservation is of the best of all nodes.
fn check_reserved_nodes(cell: &Cell, queued: QueuedJob, reserved_nodes: &[ReservedNode], now: Time) {
    let ([chosen], [], 1) = (reserved_nodes, queued.reserved_nodes(), queued.spec.shape.workers()) else { return };
    let reserved_nodes = cell.layout().node_ids().map(|node| ReservedNode { node, ..chosen.clone() });
    let best = reserved_nodes.filter(|reserved_node| cell.reserved_node_is_usable(queued, reserved_node)).min_by_key(
        |reserved_node| {
            let oldest = cell
                .assignments(reserved_node.node)
                .iter()
                .map(|assignment| assignment.since)
                .min()
                .unwrap_or(Time::NEVER);
            (cell.reserved_node_clears(queued, reserved_node, now), Reverse(oldest))
        },
    );
    assert_eq!(best.as_ref(), Some(chosen), "{:?} reserved the wrong node", queued.id);
}

/// A lone worker's victims are the cheapest of all sets on all nodes, where nothing else is going on.
fn check_victims(cell: &Cell, queued: QueuedJob, claim: &Claim, now: Time) {
    let queue = cell.queue(queued.queue);
    let meets_reservation = !cell.reserved_against(queued, now, Time::NEVER, &mut ShadowTimes::default()).is_empty();
    let is_divided = cell.layout().nodes().any(|(_, node)| node.slices.len() > 1);
    if queued.spec.shape.workers() > 1 || queued.is_guest() || queue.is_in_flux() || meets_reservation || is_divided {
        return;
    }
    // The cheapest victims may be on hardware that the job keeps off.
    if !cell.avoidance(queued).strictly.is_empty() {
        return;
    }
    // Victims that bring a job within its limits must be of its own side, however cheap others would be.
    if !claim.over_limit.is_empty() {
        return;
    }
    let cost = |victims: &[JobId]| {
        let work = victims.iter().map(|&id| {
            let size = cell[id].spec.shape.total();
            (now - cell[id].attempt().unwrap().started).0 * if size.gpu > 0 { size.gpu } else { size.cpu }
        });
        (victims.iter().map(|&id| cell[id].standing().priority).max(), work.sum::<u64>(), victims.len())
    };
    let cheapest_on = |node: NodeId| {
        let evictable = cell
            .assignments(node)
            .iter()
            .filter(|assignment| assignment.state == AssignmentState::Running && cell.yields_to(assignment, queued));
        let mut jobs: Vec<JobId> = evictable.map(|assignment| assignment.job).collect();
        jobs.dedup();
        let sets = (0..1u32 << jobs.len().min(8)).map(|bits| {
            (0..)
                .zip(&jobs)
                .filter(|(bit, _)| *bit < 8 && bits >> bit & 1 == 1)
                .map(|(_, &job)| job)
                .collect::<Vec<_>>()
        });
        let frees = |set: &Vec<JobId>| {
            let room = cell.room(node, queued.queue, &[], |assignment| set.contains(&assignment.job));
            room.is_some_and(|room| room.holds(&queued.spec.shape, &[1]))
        };
        // The search is exhaustive only up to eight.
        sets.filter(frees).filter(|_| jobs.len() <= 8).map(|set| cost(&set)).min()
    };
    let nodes = cell.layout().nodes().filter(|(_, node)| node.machine.suits_reserved_node(&queued.spec.shape, &[1]));
    let cheapest = nodes.filter_map(|(node, _)| cheapest_on(node)).min();
    assert!(cheapest.is_none_or(|cheapest| cost(&claim.awaited) <= cheapest), "{:?} had cheaper victims", queued.id);
}
