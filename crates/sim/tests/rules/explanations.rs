//! Why a job waits.

use allot_core::NodeId;
use allot_core::cell::ForeignUse;

use crate::lab::{LONG, Lab, assert_says};

#[test]
fn a_full_queue_gives_the_numbers_the_place_in_line_and_the_jobs_in_the_way() {
    let mut run =
        Lab::new("n1:8").jobs("busy", 2, (0, 0), LONG, "gpus: 3").jobs("waits", 2, (1, 1), 10, "gpus: 4").run_to(5);
    let reason = run.reason("waits1");
    assert_eq!(
        (&*reason.code, reason.position, reason.blockers),
        ("queue_full", Some(2), vec!["1".into(), "2".into()])
    );
    assert_says(&reason.message, &["needs 4 GPUs", "2 GPUs", "jobs 1 and 2", "number 2 of 2 in queue `default`"]);
}

#[test]
fn fragmented_means_enough_in_total_but_not_in_this_shape() {
    let mut run =
        Lab::new("n1:8 n2:8").jobs("busy", 2, (0, 0), LONG, "gpus: 5").job("waits", 1, 10, "gpus: 4").run_to(5);
    assert_eq!(run.code("waits"), "fragmented");
    assert_says(&run.reason("waits").message, &["6 GPUs", "the most on one node is 3 GPUs"]);
    let mut run =
        Lab::new("n1:2").jobs("busy", 2, (0, 0), LONG, "gpus: 0.6").job("waits", 1, 10, "gpus: 0.5").run_to(5);
    assert_eq!(run.code("waits"), "fragmented");
    assert_says(&run.reason("waits").message, &["the most on one GPU is 0.4"]);
}

#[test]
fn behind_others_names_the_job_ahead_and_the_limit_that_would_pass_it() {
    let lab = |keys| {
        Lab::with("n1:8", keys)
            .job("busy", 0, LONG, "gpus: 4, time_limit: 1h")
            .job("big", 1, 10, "gpus: 8")
            .job("small", 2, 10, "gpus: 1")
    };
    for (keys, words) in [
        ("backfill: false", "job 2 is ahead"),
        ("backfill: true", "reserved for job 2, and only a job with a time limit of at most 50m"),
    ] {
        let reason = lab(keys).run_to(600).reason("small");
        assert_eq!((&*reason.code, reason.blockers), ("behind_others", vec!["2".into()]));
        assert_says(&reason.message, &[words, "number 2 of 2 in allocation `main`"]);
    }
}

#[test]
fn victims_stopping_names_them_and_the_longest_wait() {
    let mut run = Lab::new("n1:8")
        .job("low", 0, LONG, "gpus: 8, priority: low, stops_in: 1h")
        .job("high", 10, 10, "gpus: 8")
        .run_to(15);
    assert_eq!([run.code("high"), run.state("low")], ["victims_stopping", "stopping"]);
    assert_says(&run.reason("high").message, &["at most 25s for job 1 to stop"]);
}

#[test]
fn the_other_reasons_name_their_causes() {
    let mut run = Lab::new("n1:8 n2:4")
        .job("busy", 0, LONG, "array: 0-1%1")
        .job("after", 0, 10, "after_any: busy")
        .job("held", 0, 10, "hold: true")
        .event(1, "node_down: n1")
        .job("down", 2, 10, "gpus: 8")
        .run_to(5);
    assert_says(&run.all()[1].facts.reason.as_ref().unwrap().message, &["array 1 runs at most 1 member"]);
    assert_says(&run.reason("after").message, &["job 1 to end"]);
    assert_says(&run.reason("held").message, &["allot release 3"]);
    assert_says(&run.reason("down").message, &["`n1` (down)"]);
}

#[test]
fn a_gpu_that_a_stranger_holds_is_named_and_blocks_no_other_work() {
    let mut run = Lab::new("n1:2").job("both", 1, 10, "gpus: 2").job("one", 2, 10, "gpus: 1").run_to(0);
    let stranger = ForeignUse { gpu: 0, pid: 4242, name: "python".into(), memory: 20 << 30 };
    run.0.intervene(|scheduler, now| scheduler.update_node(now, NodeId(0), |status| status.foreign = vec![stranger]));
    assert_eq!(run.to(20).place("one"), "n1[1]");
    assert_says(&run.reason("both").message, &["GPU 0 of `n1`", "process 4242 (python, 20Gi)"]);
}

#[test]
fn a_named_resource_that_has_run_out_is_named() {
    let mut run = Lab::of("nodes: [{name: n1, resources: {fpga: 1}}]")
        .jobs("j", 2, (0, 0), LONG, "resources: {fpga: 1}")
        .run_to(1);
    assert_eq!(run.code("j1"), "queue_full");
    assert_says(&run.reason("j1").message, &["0 of `fpga` free"]);
}
