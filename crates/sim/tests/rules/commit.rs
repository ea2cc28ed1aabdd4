//! The commit stands between any planner and the cell.

use allot_core::cell::{Action, Cell, Conflict, Eviction, Transaction};
use allot_core::job::{Placement, WorkerPlacement};
use allot_core::planner::{Committer, Planner};
use allot_core::resources::{Demand, Group, Resources, Shape};
use allot_core::scheduler::Request;
use allot_core::{JobId, NodeId, Priority, Time};

use crate::lab::{LONG, Lab};

const NOW: Time = Time(5000);

fn job(serial: u64) -> JobId {
    JobId::from_serial(serial)
}

/// The lab's cell, with its held jobs released and nothing planned since.
fn unplanned(lab: Lab) -> Cell {
    let mut scheduler = lab.run_to(5).0.scheduler().clone();
    let held: Vec<JobId> = scheduler.cell().jobs().filter(|job| job.held).map(|job| job.id).collect();
    held.into_iter().for_each(|id| scheduler.hold(NOW, id, false).unwrap());
    scheduler.cell().clone()
}

fn on(node: u32, gpus: std::ops::Range<u16>) -> Placement {
    vec![WorkerPlacement { node: NodeId(node), group: 0, gpus: gpus.collect() }]
}

fn running(cell: &Cell) -> Vec<u64> {
    cell.jobs().filter(|job| job.attempt().is_some()).map(|job| job.id.serial()).collect()
}

/// Each job is planned by a planner of its own on the same state; then all are committed.
fn race(cell: &mut Cell, serials: &[u64]) -> Vec<bool> {
    let proposals: Vec<Transaction> = serials
        .iter()
        .map(|&n| Planner::default().propose(cell, cell[job(n)].in_own_queue(), &[], NOW).unwrap())
        .collect();
    proposals.into_iter().map(|transaction| cell.commit(NOW, transaction).is_ok()).collect()
}

#[test]
fn of_two_racing_gangs_one_runs_and_the_other_holds_nothing_and_runs_next() {
    let lab = |keys| Lab::new("n1:8 n2:8 n3:8").jobs("gang", 2, (0, 0), 10, keys);
    let mut cell = unplanned(lab("workers: 2, gpus: 8, hold: true"));
    assert_eq!(race(&mut cell, &[1, 2]), [true, false]);
    assert_eq!([0, 1, 2].map(|node| cell.assignments(NodeId(node)).len()), [1, 1, 0]);
    assert_eq!(lab("workers: 2, gpus: 8").run().start("gang1"), 10);
}

#[test]
fn one_freed_slot_admits_one_job_however_many_planners_see_it() {
    let lab =
        Lab::with("n1:8", "size: {gpus: 2}, queues: []").job("ends", 0, 1, "gpus: 1").job("stays", 0, LONG, "gpus: 1");
    let mut cell = unplanned(lab.jobs("waits", 2, (0, 0), 10, "gpus: 1, hold: true"));
    assert_eq!(race(&mut cell, &[3, 4]), [true, false]);
    assert_eq!(running(&cell), [2, 3]);
}

/// Turns down every start on the first `nodes` nodes.
struct Stubborn {
    cell: Cell,
    nodes: u32,
}

impl Committer for Stubborn {
    fn cell(&self) -> &Cell {
        &self.cell
    }

    fn commit(&mut self, now: Time, transaction: Transaction) -> Result<(), Conflict> {
        match &transaction.action {
            Action::Start(placement) if placement[0].node.0 < self.nodes => Err(Conflict::NoRoom(placement[0].node)),
            _ => self.cell.commit(now, transaction),
        }
    }
}

#[test]
fn a_node_that_always_conflicts_is_avoided_with_bounded_retries_and_a_counter() {
    let cell = unplanned(Lab::of("nodes: [{name: n, count: 50, gpus: 8}]").job("a", 0, 10, "gpus: 8, hold: true"));
    for (nodes, placed_on, conflicts) in [(1, Some(NodeId(1)), 1), (50, None, 8)] {
        let (mut committer, mut planner) = (Stubborn { cell: cell.clone(), nodes }, Planner::default());
        planner.run(&mut committer, NOW);
        let node = committer.cell[job(1)].live_workers().next().map(|(_, worker)| worker.placement.node);
        assert_eq!((node, planner.conflicts()), (placed_on, conflicts));
    }
}

#[test]
fn a_start_is_checked_for_shape_capacity_queue_and_reservations() {
    let mut cell = unplanned(
        Lab::with("n1:8 n2:8", "queues: [{name: q, nodes: [n2]}]")
            .job("busy", 0, LONG, "gpus: 4, time_limit: 1h")
            .job("ahead", 0, 10, "gpus: 2, hold: true")
            .job("big", 0, 10, "gpus: 8")
            .job("behind", 0, 10, "gpus: 2"),
    );
    let mut start = |serial, placement| cell.commit(NOW, Transaction::own(job(serial), Action::Start(placement)));
    assert_eq!(start(1, on(0, 4..8)), Err(Conflict::NotInLine));
    assert_eq!(start(2, Vec::new()), Err(Conflict::Malformed));
    assert_eq!(start(2, on(9, 0..2)), Err(Conflict::Malformed));
    for taken_short_or_missing in [3..5, 4..5, 7..9] {
        assert_eq!(start(2, on(0, taken_short_or_missing)), Err(Conflict::NoRoom(NodeId(0))));
    }
    assert_eq!(start(2, on(1, 0..2)), Err(Conflict::NoRoom(NodeId(1))));
    assert_eq!(start(4, on(0, 4..6)), Err(Conflict::NoRoom(NodeId(0))));
    assert_eq!(start(2, on(0, 4..6)), Ok(()));
}

#[test]
fn without_backfill_a_start_out_of_turn_is_turned_down() {
    let mut cell = unplanned(Lab::with("n1:8", "backfill: false").jobs("j", 2, (0, 0), 10, "gpus: 1, hold: true"));
    assert_eq!(cell.commit(NOW, Transaction::own(job(2), Action::Start(on(0, 0..1)))), Err(Conflict::OutOfTurn));
}

#[test]
fn an_eviction_is_checked_for_priority_and_for_needless_victims() {
    let mut cell =
        unplanned(
            Lab::new("n1:8")
                .jobs("low", 2, (0, 0), LONG, "gpus: 2, priority: low")
                .job("peer", 0, LONG, "gpus: 4")
                .job("new", 0, 10, "gpus: 2, hold: true"),
        );
    let mut claim = |gpus, leaving: &[u64]| {
        let eviction = Eviction {
            placement: on(0, gpus),
            leaving: leaving.iter().copied().map(job).collect(),
            over_limit: Vec::new(),
        };
        cell.commit(NOW, Transaction::own(job(4), Action::Claim(eviction)))
    };
    assert_eq!(claim(4..6, &[3]), Err(Conflict::NotEvictable(job(3))));
    assert_eq!(claim(0..2, &[1, 2]), Err(Conflict::NeedlessVictim(job(2))));
    assert_eq!(claim(1..3, &[1]), Err(Conflict::NoRoom(NodeId(0))));
    assert_eq!(claim(0..2, &[1]), Ok(()));
    assert_eq!(claim(2..4, &[2]), Err(Conflict::AlreadyClaimed));
}

#[test]
fn a_gang_of_unequal_groups_is_placed_reserves_and_evicts_like_any_other() {
    let group = |workers, gpu, cpu| Group {
        workers,
        demand: Demand { size: Resources { gpu, cpu, memory: 0 }, ..Demand::default() },
    };
    let shape = Shape { groups: vec![group(2, 8000, 30_000), group(1, 0, 30_000)], ..Shape::default() };
    let mut scheduler = Lab::new("n1:8 n2:8").job("busy", 0, LONG, "gpus: 1").run_to(5).0.scheduler().clone();
    let id = scheduler.submit_shaped(NOW, Request::default(), shape, |_| Vec::new()).unwrap();
    scheduler.plan(NOW);
    let reserved_nodes = &scheduler.cell()[id].reservation.as_ref().unwrap().reserved_nodes;
    assert_eq!(reserved_nodes.iter().map(|reserved_node| reserved_node.workers.iter().sum::<u32>()).sum::<u32>(), 3);

    scheduler.prioritise(NOW, id, Priority::High).unwrap();
    scheduler.plan(NOW);
    let claim = scheduler.cell()[id].claim.as_ref().unwrap();
    assert_eq!(
        (&claim.awaited[..], claim.placement.iter().map(|worker| worker.group).collect()),
        (&[job(1)][..], vec![0, 0, 1])
    );
    assert_eq!(scheduler.conflicts(), 0);
}
