//! Transactions of outside schedulers.

use allot_core::JobId;
use allot_core::resources::Resources;
use allot_core::scheduler::{Proposal, TransactionOptions};

use crate::lab::Lab;
use crate::rig::Rig;

pub const TERMS: TransactionOptions = TransactionOptions {
    scheduler: "own",
    cap: Resources { gpu: u64::MAX, cpu: u64::MAX, memory: u64::MAX },
    all_or_nothing: false,
    unchanged_since: None,
};

/// Each is a job, its workers' nodes and its victims.
pub fn transact(rig: &mut Rig, terms: TransactionOptions, wishes: &[(JobId, &str, &[JobId])]) -> String {
    let proposal = |&(job, nodes, evict): &(JobId, &str, &[JobId])| Proposal {
        job,
        workers: nodes.split(' ').map(|name| (rig.node(name), None)).collect(),
        evict: evict.iter().copied().collect(),
    };
    let proposals = Vec::from_iter(wishes.iter().map(proposal));
    let results = rig.scheduler.transact(rig.now, terms, &proposals).into_iter();
    rig.settle();
    Vec::from_iter(results.map(|it| it.map_or_else(|no| no.code().to_owned(), |yes| format!("{yes:?}")))).join(" ")
}

#[test]
fn a_job_is_left_to_its_scheduler_alone_and_blocks_nobody_meanwhile() {
    let mut rig = Rig::new(Lab::with("n1:8", "backfill: false, queues: []"));
    let [left, others, plain] =
        ["gpus: 4, scheduler: own", "gpus: 1, scheduler: other", "gpus: 4"].map(|keys| rig.submit(keys));
    assert_eq!(rig.states([left, plain]), ["pending", "starting"]);
    assert_eq!(rig.scheduler.explain(left, rig.now).unwrap().code, "left_to_scheduler");
    let wishes = [(others, "n1", &[][..]), (left, "n1 n1", &[]), (left, "n1", &[]), (left, "n1", &[])];
    assert_eq!(transact(&mut rig, TERMS, &wishes), "not_waiting malformed Started not_waiting");
}

#[test]
fn an_incremental_transaction_keeps_all_but_its_conflicts_and_the_other_kind_leaves_no_trace() {
    let mut rig = Rig::new(Lab::new("n1:8 n2:8"));
    let low = rig.submit("gpus: 8, priority: low");
    let [evictor, gang, lone] =
        ["", "workers: 2", ""].map(|keys| rig.submit(&format!("gpus: 8, scheduler: own, {keys}")));
    let (wishes, before) = ([(evictor, "n1", &[low][..]), (gang, "n2 n2", &[]), (lone, "n2", &[])], rig.cell().clone());
    assert_eq!(
        transact(&mut rig, TransactionOptions { all_or_nothing: true, ..TERMS }, &wishes),
        "aborted no_room aborted"
    );
    assert!(rig.cell().jobs().eq(before.jobs()) && rig.cell().dirty_count() == before.dirty_count());

    assert_eq!(transact(&mut rig, TERMS, &wishes), "Claimed no_room Started");
    assert_eq!(rig.states([low, evictor, gang, lone]), ["stopping", "pending", "pending", "starting"]);
    rig.exit(low, 143);
    assert_eq!(rig.states([low, evictor]), ["pending", "starting"]);
}

#[test]
fn it_is_held_to_queues_priorities_reservations_limits_and_its_cap() {
    let keys = "queues: [{name: q, nodes: [n3], workspaces: [default]}], limits: {each_user: {running_gpus: 14}}";
    let mut rig = Rig::new(Lab::with("n1:8 n2:8 n3:8", keys));
    let peer = rig.submit("gpus: 6, time_limit: 1h, nodes: n1");
    rig.submit("gpus: 8, nodes: n1");
    let [two, four, six] = [2, 4, 6].map(|gpus| rig.submit(&format!("gpus: {gpus}, scheduler: own")));
    assert_eq!(transact(&mut rig, TERMS, &[(two, "n3", &[]), (two, "n1", &[])]), "no_room no_room");
    let capped = TransactionOptions { cap: Resources { gpu: 5000, ..TERMS.cap }, ..TERMS };
    assert_eq!(transact(&mut rig, capped, &[(two, "n2", &[]), (four, "n2", &[])]), "Started over_cap");
    let elsewhere = rig.submit("gpus: 1, queue: q");
    assert_eq!(transact(&mut rig, TERMS, &[(six, "n2", &[])]), "limit_reached");
    rig.exit(elsewhere, 0);
    rig.exit(peer, 0);
    rig.exit(two, 0);
    let equal = rig.submit("gpus: 1, cpus: 64");
    assert_eq!(transact(&mut rig, TERMS, &[(four, "n2", &[equal])]), "not_evictable");
    rig.scheduler.cancel(rig.now, equal, "");
    assert_eq!(transact(&mut rig, TERMS, &[(four, "n2", &[equal])]), "not_evictable");
}

#[test]
fn without_backfill_it_cannot_pass_a_job_that_stands_in_line() {
    let mut rig = Rig::new(Lab::with("n1:8", "backfill: false"));
    let [.., behind] = ["gpus: 4", "gpus: 8", "gpus: 1, scheduler: own"].map(|keys| rig.submit(keys));
    assert_eq!(transact(&mut rig, TERMS, &[(behind, "n1", &[])]), "out_of_turn");
}

#[test]
fn a_stale_view_is_a_conflict_only_if_it_no_longer_fits_or_the_scheduler_asks_for_that() {
    let mut rig = Rig::new(Lab::new("n1:8 n2:8"));
    let [first, second] = [(); 2].map(|()| rig.submit("gpus: 1, scheduler: own"));
    let coarse = TransactionOptions { unchanged_since: Some(rig.cell().dirty_count()), ..TERMS };
    rig.submit("gpus: 1");
    assert_eq!(transact(&mut rig, coarse, &[(first, "n1", &[]), (second, "n2", &[])]), "changed Started");
    assert_eq!(transact(&mut rig, TERMS, &[(first, "n1", &[])]), "Started");
}

#[test]
fn an_evicted_job_goes_back_to_its_scheduler() {
    let mut rig = Rig::new(Lab::new("n1:8 n2:8"));
    let guest = rig.submit("gpus: 8, queue: shared, scheduler: own");
    transact(&mut rig, TERMS, &[(guest, "n1", &[])]);
    rig.submit("gpus: 8, nodes: n1");
    rig.exit(guest, 143);
    assert!(rig.cell().awaits_its_scheduler(rig.job(guest)));
    assert_eq!(rig.cell().delegated_to("own").held, Resources::default());
}
