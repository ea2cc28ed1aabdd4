//! Who evicts whom, and what becomes of both.

use allot_core::Priority;
use allot_core::directive::Report;
use allot_core::job::WorkerEnd;

use crate::lab::{LONG, Lab};

const TWO_QUEUES: &str =
    "queues: [{name: q1, nodes: [n1], workspaces: [default]}, {name: q2, nodes: [n2], workspaces: [default]}]";

#[test]
fn a_higher_priority_evicts_a_lower_and_equals_never_do() {
    let keys = |priority: Priority| {
        format!("gpus: 8, priority: {priority}, queue: {}", if priority.is_shared() { "shared" } else { "default" })
    };
    for (running, arriving) in Priority::ALL.into_iter().flat_map(|a| Priority::ALL.map(|b| (a, b))) {
        let mut run = Lab::new("n1:8").job("old", 0, 100, &keys(running)).job("new", 10, 10, &keys(arriving)).run();
        assert_eq!(run.start("new"), if arriving > running { 10 } else { 100 }, "{arriving} after {running}");
    }
}

#[test]
fn notebooks_evict_and_are_never_evicted() {
    let mut run = Lab::new("n1:8")
        .job("job", 0, 100, "gpus: 8")
        .job("book", 10, 100, "gpus: 8, kind: notebook")
        .job("high", 20, 10, "gpus: 8, priority: high")
        .run();
    assert_eq!((run.victims(), run.start("high")), (vec!["job".into()], 110));
}

#[test]
fn base_jobs_evict_only_in_their_own_queue_and_shared_jobs_only_from_its_capacity() {
    let mut run = Lab::with("n1:8 n2:8", TWO_QUEUES)
        .job("peer", 0, 100, "queue: q1, gpus: 8, priority: high")
        .job("low", 0, LONG, "queue: q2, gpus: 4, priority: low")
        .job("guest", 0, LONG, "queue: shared, gpus: 4")
        .job("high", 10, 10, "queue: q1, gpus: 4, priority: high")
        .run();
    assert_eq!((run.victims().len(), run.start("high")), (0, 100));
}

#[test]
fn on_a_divided_machine_an_owner_takes_back_its_own_gpus_and_cpus() {
    let lab = || Lab::with("n1:8", "queues: [{name: q, size: {gpus: 4}, workspaces: [default]}]");
    let mut run =
        lab().jobs("guest", 2, (0, 5), LONG, "queue: shared, gpus: 4").job("own", 10, 10, "queue: q, gpus: 4").run();
    assert_eq!(run.victims(), ["guest0"]);
    let mut run = lab().job("guest", 0, LONG, "queue: shared, cpus: 60").job("own", 10, 10, "queue: q, cpus: 8").run();
    assert_eq!((run.victims(), run.start("own")), (vec!["guest".into()], 10));
}

#[test]
fn free_room_is_used_first() {
    let mut run = Lab::new("n1:8 n2:8")
        .job("low", 0, 100, "gpus: 8, priority: low")
        .job("high", 10, 10, "gpus: 8, priority: high")
        .run();
    assert_eq!((run.victims().len(), run.node("high")), (0, "n2".into()));
    let mut run = Lab::new("n1:8 n2:8 n3:8")
        .jobs("low", 2, (0, 1), 100, "gpus: 8, priority: low")
        .job("gang", 10, 10, "workers: 2, gpus: 8")
        .run();
    assert_eq!(run.victims(), ["low1"]);
}

#[test]
fn nothing_is_evicted_unless_the_whole_job_can_then_be_placed() {
    let mut run = Lab::new("n1:8 n2:8")
        .job("low", 0, 50, "gpus: 8, priority: low")
        .job("high", 0, 100, "gpus: 8, priority: high")
        .job("gang", 10, 10, "workers: 2, gpus: 8, priority: high")
        .run();
    assert_eq!((run.story("low"), run.start("gang")), ("0-50 succeeded".into(), 100));
}

#[test]
fn no_more_victims_are_taken_than_needed() {
    let mut run = Lab::new("n1:8")
        .jobs("low", 8, (0, 0), 100, "gpus: 1, priority: low")
        .job("high", 10, 10, "gpus: 1, priority: high")
        .run();
    assert_eq!(run.victims().len(), 1);
    let mut run = Lab::new("n1:8")
        .jobs("small", 2, (0, 0), 100, "gpus: 1, priority: low")
        .job("big", 0, 100, "gpus: 6, priority: low")
        .job("high", 10, 10, "gpus: 6, priority: high")
        .run();
    assert_eq!(run.victims(), ["big"]);
}

#[test]
fn jobs_that_are_already_stopping_are_counted_on_first() {
    let mut run = Lab::new("n1:8 n2:8")
        .job("leaving", 0, LONG, "gpus: 8, priority: high, stops_in: 20")
        .job("low", 0, LONG, "gpus: 8, priority: low")
        .event(10, "cancel: leaving")
        .job("first", 11, 100, "gpus: 8, priority: high")
        .job("second", 12, 100, "gpus: 8, priority: high")
        .run();
    assert_eq!(run.starts(["first", "second"]), [30, 12]);
    assert_eq!(run.story("low").split(", ").next(), Some("0-12 preempted"));
}

#[test]
fn the_victims_highest_priority_is_as_low_as_can_be_whatever_work_is_lost() {
    let mut run = Lab::new("n1:8 n2:8")
        .jobs("low", 2, (0, 0), LONG, "gpus: 4, priority: low")
        .job("medium", 999, LONG, "gpus: 8")
        .job("high", 1000, 10, "gpus: 8, priority: high")
        .run();
    assert_eq!(run.victims(), ["low0", "low1"]);
}

#[test]
fn then_the_least_work_is_lost_as_gpus_times_time_run() {
    let lab = |wide_starts| {
        Lab::new("n1:2 n2:8")
            .job("narrow", 0, LONG, "gpus: 2, priority: low")
            .job("wide", wide_starts, LONG, "gpus: 8, priority: low")
            .job("high", 100, 10, "gpus: 2")
    };
    assert_eq!(lab(70).run().victims(), ["narrow"]);
    assert_eq!(lab(80).run().victims(), ["wide"]);
}

#[test]
fn in_a_cpu_job_work_is_cpus_times_time_run() {
    let mut run = Lab::new("n1:0")
        .job("narrow", 0, LONG, "cpus: 8, priority: low")
        .job("wide", 50, LONG, "cpus: 56, priority: low")
        .job("high", 100, 10, "cpus: 8")
        .run();
    assert_eq!(run.victims(), ["narrow"]);
}

#[test]
fn then_the_fewest_jobs_are_evicted() {
    let mut run = Lab::new("n1:8")
        .jobs("pair", 2, (0, 0), LONG, "gpus: 2, priority: low")
        .job("one", 0, LONG, "gpus: 4, priority: low")
        .job("high", 100, 10, "gpus: 4")
        .run();
    assert_eq!(run.victims(), ["one"]);
}

#[test]
fn one_gang_that_clears_two_nodes_beats_two_victims_that_each_look_cheaper() {
    let mut run = Lab::new("n1:8 n2:8 n3:8 n4:8")
        .jobs("lone", 2, (0, 0), LONG, "gpus: 8, priority: low")
        .job("gang", 20, LONG, "workers: 2, gpus: 8, priority: low")
        .job("high", 100, 10, "workers: 2, gpus: 8")
        .run();
    assert_eq!(run.victims(), ["gang"]);
}

#[test]
fn a_gang_is_evicted_whole_and_once_even_at_the_instant_of_its_placement() {
    for reclaim in [10, 0] {
        let mut run = Lab::with("n1:8 n2:8", TWO_QUEUES)
            .job("gang", 0, 100, "queue: shared, workers: 2, gpus: 8")
            .job("own", reclaim, 50, "queue: q1, gpus: 1")
            .run_to(reclaim);
        assert_eq!(run.0.running_workers().count(), 1);
        assert_eq!(
            run.finish().story("gang"),
            format!("0-{reclaim} preempted, {}-{} succeeded", reclaim + 50, reclaim + 150)
        );
    }
}

#[test]
fn sigkill_follows_the_grace_which_the_queue_caps() {
    let stopped_at = |queues: &str, keys: &str| {
        let victim = format!("gpus: 8, priority: low, stops_in: 1h, {keys}");
        let mut run = Lab::with("n1:8", queues).job("low", 0, LONG, &victim).job("high", 0, 10, "gpus: 8").run();
        assert_eq!(run.job("low").attempts[0].facts.exit_code, Some(137));
        run.start("high")
    };
    assert_eq!(stopped_at("queues: []", ""), 30);
    assert_eq!(stopped_at("queues: []", "grace: 90s"), 90);
    assert_eq!(stopped_at("queues: []", "grace: 1h"), 120);
    assert_eq!(stopped_at("queues: [{name: default, max_grace: 10s}]", ""), 10);
}

#[test]
fn cancel_and_time_out_give_the_grace_too_and_only_an_evicted_shared_low_job_gets_none() {
    let slow = "queue: shared, priority: shared-low, gpus: 2, stops_in: 1h";
    let mut run = Lab::new("n1:8")
        .job("cancelled", 0, LONG, slow)
        .job("late", 0, LONG, &format!("{slow}, time_limit: 10"))
        .event(10, "cancel: cancelled")
        .job("evicted", 100, LONG, slow)
        .job("own", 110, 10, "gpus: 8")
        .run();
    assert_eq!(
        ["cancelled", "late", "evicted"].map(|name| run.story(name)),
        ["0-40 cancelled", "0-40 timed_out", "100-110 preempted"]
    );
}

#[test]
fn victims_keep_their_room_until_gone_and_do_not_retake_what_was_freed() {
    let mut run = Lab::new("n1:8")
        .job("quick", 0, 100, "gpus: 4, priority: low, stops_in: 1")
        .job("slow", 0, 100, "gpus: 4, priority: low, stops_in: 25")
        .job("high", 0, 50, "gpus: 8, priority: high")
        .run();
    assert_eq!(run.start("high"), 25);
    assert_eq!(
        [run.story("quick"), run.story("slow")],
        ["0-1 preempted, 75-175 succeeded", "0-25 preempted, 75-175 succeeded"]
    );
}

#[test]
fn a_claim_covers_its_free_room_and_no_more() {
    let mut run = Lab::new("n1:8")
        .job("low", 0, LONG, "gpus: 4, cpus: 32, priority: low, stops_in: 20")
        .job("high", 10, 100, "gpus: 6, cpus: 40, priority: high")
        .job("beside", 11, 200, "gpus: 2, cpus: 24, priority: high")
        .job("gpu", 12, 10, "gpus: 1, cpus: 0, priority: high")
        .job("cpu", 12, 10, "priority: high")
        .run();
    assert_eq!(run.starts(["high", "beside", "gpu", "cpu"]), [30, 11, 130, 130]);
}

#[test]
fn a_claimant_picks_no_further_victims_across_many_cycles_and_a_restart() {
    let mut run = Lab::new("n1:4 n2:4")
        .job("spared", 0, 1000, "gpus: 4, priority: low")
        .job("victim", 5, 1000, "gpus: 4, priority: low, stops_in: 30")
        .job("high", 10, 10, "gpus: 4, priority: high, max_wait: 1s")
        .jobs("noise", 20, (11, 1), 1, "")
        .run_to(35);
    run.restart();
    assert_eq!((run.finish().victims(), run.story("high")), (vec!["victim".into()], "40-50 succeeded".into()));
}

#[test]
fn a_job_that_may_evict_the_claimant_takes_the_claim_over() {
    let mut run = Lab::new("n1:8")
        .job("low", 0, LONG, "gpus: 8, priority: low, stops_in: 20")
        .job("medium", 10, 100, "gpus: 8")
        .job("high", 15, 100, "gpus: 8, priority: high")
        .run();
    assert_eq!((run.starts(["high", "medium"]), run.victims()), ([30, 130], vec!["low".into()]));
}

#[test]
fn otherwise_the_claimant_starts_whoever_is_ahead() {
    for order in ["backfill: true, queues: []", "backfill: false, queues: []"] {
        let mut run = Lab::with("n1:8", order)
            .job("low", 0, LONG, "gpus: 8, priority: low, stops_in: 20")
            .job("ahead", 1, 100, "gpus: 8, hold: true")
            .job("claimant", 10, 100, "gpus: 8")
            .event(15, "release: ahead")
            .run();
        assert_eq!(run.starts(["claimant", "ahead"]), [30, 130]);
    }
}

fn claim_on_n1() -> Lab {
    Lab::new("n1:8 n2:8")
        .job("low", 0, LONG, "gpus: 4, priority: low, stops_in: 25, on_preempt: end")
        .job("peer", 0, 20, "gpus: 8")
        .job("claimant", 10, 100, "gpus: 8")
}

#[test]
fn a_claim_ends_when_its_job_is_cancelled_or_fits_elsewhere_first() {
    let mut run = claim_on_n1().job("small", 11, 10, "gpus: 4").event(15, "cancel: claimant").run();
    assert_eq!(run.start("small"), 15);
    let mut run = claim_on_n1().job("small", 11, 10, "gpus: 4").run();
    assert_eq!((run.starts(["claimant", "small"]), run.node("claimant")), ([20, 20], "n2".into()));
}

#[test]
fn a_claim_ends_when_a_node_goes_down_or_leaves_the_queue() {
    for lab in [claim_on_n1().event(12, "node_down: n1"), claim_on_n1().edit(12, "queues: [{name: q, nodes: [n1]}]")] {
        let mut run = lab.run_to(11);
        assert_eq!(run.code("claimant"), "victims_stopping");
        assert_eq!(run.to(12).code("claimant"), "queue_full");
    }
}

#[test]
fn a_requeued_victim_has_its_id_and_its_original_place_and_spends_no_retry() {
    let mut run = Lab::new("n1:8")
        .job("victim", 0, 100, "gpus: 8, priority: low, retries: 1, exit_code: 1")
        .job("later", 1, 10, "gpus: 8, priority: low")
        .job("high", 50, 10, "gpus: 8")
        .run();
    assert_eq!(
        (run.job("victim").facts.id, run.story("victim")),
        ("1".into(), "0-50 preempted, 60-160 failed, 160-260 failed".into())
    );
    assert_eq!(run.job("victim").attempts[0].facts.evicted_by.as_deref(), Some("3"));
}

#[test]
fn on_preempt_is_end_for_shared_low_and_requeue_for_all_others() {
    let state = |keys: &str| {
        Lab::new("n1:8")
            .job("victim", 0, 100, &format!("gpus: 8, {keys}"))
            .job("own", 10, 10, "gpus: 8")
            .run()
            .state("victim")
    };
    assert_eq!(state("queue: shared, priority: shared-low"), "preempted");
    assert_eq!(state("queue: shared, priority: shared-low, on_preempt: requeue"), "succeeded");
    assert_eq!(state("queue: shared"), "succeeded");
    assert_eq!(state("priority: low, on_preempt: end"), "preempted");
}

#[test]
fn a_victim_that_exits_0_after_our_signal_was_preempted_and_one_that_beat_it_succeeded() {
    for (signalled, outcome) in [(true, "preempted"), (false, "succeeded")] {
        let mut run = Lab::new("n1:8")
            .job("victim", 0, LONG, "gpus: 4, priority: low, stops_in: 20")
            .job("own", 10, 10, "gpus: 8")
            .run_to(15);
        let mut scheduler = run.0.scheduler().clone();
        let worker = scheduler.cell()[run.id("victim")].live_workers().next().unwrap().0;
        scheduler.report(
            run.0.now(),
            Report::Ended { worker, at: run.0.now(), end: WorkerEnd::Exited { code: 0, signalled, note: None } },
        );
        let finished = scheduler.take_outbox().finished;
        let victim = scheduler.cell().job(worker.job).or(finished.first().map(AsRef::as_ref)).unwrap();
        assert_eq!(victim.attempts[0].result.as_ref().unwrap().outcome.name(), outcome);
        assert_eq!(victim.is_pending(), signalled);
    }
}

#[test]
fn with_no_outside_events_evictions_stop() {
    let mut run = Lab::new("n1:8 n2:4")
        .job("medium", 0, LONG, "gpus: 4, cpus: 60")
        .job("guest", 0, LONG, "gpus: 4, queue: shared")
        .job("low", 0, LONG, "gpus: 4, priority: low")
        .job("high", 10, LONG, "workers: 2, gpus: 4, priority: high")
        .run_to(10);
    let at_once = run.victims();
    assert_eq!(at_once, ["guest", "low"]);
    assert_eq!(run.to(LONG - 1).victims(), at_once);
}

#[test]
fn raising_a_waiting_jobs_priority_lets_it_evict() {
    let mut run = Lab::new("n1:8").jobs("j", 2, (0, 0), 100, "gpus: 8").run_to(10);
    let id = run.id("j1");
    assert!(run.0.intervene(|scheduler, now| scheduler.prioritise(now, id, Priority::SharedLow)).is_err());
    run.0.intervene(|scheduler, now| scheduler.prioritise(now, id, Priority::High)).unwrap();
    assert_eq!((run.start("j1"), run.victims()), (10, vec!["j0".into()]));
}

#[test]
fn a_job_that_could_evict_nobody_claims_nothing() {
    for (order, waiter) in
        [("queues: []", "queue: shared, priority: shared-low"), ("backfill: false, queues: []", "priority: medium")]
    {
        let mut run = Lab::with("n1:8", order)
            .jobs("busy", 2, (0, 0), 100, "gpus: 4, priority: high, stops_in: 20")
            .job("waiter", 1, 10, &format!("gpus: 4, {waiter}"))
            .event(10, "cancel: busy1")
            .job("big", 15, 10, "gpus: 8, priority: high")
            .run_to(12);
        assert_eq!(run.code("waiter"), "queue_full");
        assert_eq!(run.finish().starts(["big", "waiter"]), [100, 110]);
    }
}

#[test]
fn a_borrower_on_the_queues_own_gpus_goes_before_one_that_merely_shares_the_node() {
    let mut run = Lab::with("n1:8", "queues: [{name: q, size: {gpus: 4}, workspaces: [default]}]")
        .job("borrower", 0, LONG, "queue: shared, gpus: 4, cpus: 32")
        .job("bystander", 99, LONG, "queue: shared, gpus: 4, cpus: 32")
        .job("own", 100, 10, "queue: q, cpus: 8")
        .run_to(100);
    assert_eq!(run.victims(), ["borrower"]);
}
