//! The simulator's own promises.

use serde_json::json;

use crate::lab::{LONG, Lab, assert_says, nodes};

#[test]
fn at_one_instant_endings_come_together_then_events_then_arrivals_in_file_order() {
    // Taken one at a time, the first ending would let `small` in ahead of `big`.
    let mut run = Lab::new("n1:8")
        .jobs("old", 2, (0, 0), 10, "gpus: 4")
        .job("big", 1, 10, "gpus: 8")
        .job("small", 2, 10, "gpus: 4")
        .run();
    assert_eq!(run.starts(["big", "small"]), [10, 20]);
    let mut run = Lab::new("n1:8 n2:8")
        .job("low", 10, 10, "gpus: 8, priority: low")
        .job("high", 10, 10, "gpus: 8")
        .event(10, "drain: n1")
        .run();
    assert_eq!([run.story("low"), run.node("high")], ["10-10 preempted, 20-30 succeeded", "n2"]);
}

#[test]
fn an_attempt_begins_afresh_unless_it_checkpoints_and_the_slowest_node_sets_the_pace() {
    let story = |keys: &str| {
        Lab::new("n1:8")
            .job("low", 0, 100, &format!("gpus: 8, priority: low, {keys}"))
            .job("high", 70, 10, "gpus: 8")
            .run()
            .story("low")
    };
    assert_eq!(story(""), "0-70 preempted, 80-180 succeeded");
    assert_eq!(story("checkpoint_every: 30"), "0-70 preempted, 80-120 succeeded");
    let mut run = Lab::of("nodes: [{name: a, gpus: 8, speed: 2}, {name: b, gpus: 8, speed: 0.5}]")
        .job("gang", 0, 100, "workers: 2, gpus: 8")
        .run();
    assert_eq!(run.story("gang"), "0-200 succeeded");
}

#[test]
fn a_lost_attempt_keeps_only_what_it_had_saved_when_its_node_fell_silent() {
    let mut run = Lab::with("n1:8 n2:8", "node_timeout: 5m")
        .job("a", 0, 1000, "gpus: 8, checkpoint_every: 100")
        .event(250, "node_down: n1")
        .run();
    assert_eq!(run.story("a"), "0-550 lost, 550-1350 succeeded");
}

#[test]
fn the_summary_counts_all_time_spent_pending_and_leaves_refused_jobs_out() {
    let run = Lab::new("n1:8")
        .job("low", 0, 100, "gpus: 8, priority: low")
        .job("high", 50, 50, "gpus: 4")
        .job("refused", 0, 10, "gpus: 9")
        .run();
    let mut summary = serde_json::to_value(run.0.summary()).unwrap();
    let sizes = summary["by_size"].take();
    summary["by_workspace"].take();
    let expected = json!({
        "jobs": 2, "refused": 1, "unfinished": 0, "expired": 0, "timed_out": 0, "mean_wait": 25.0, "p99_wait": 50.0, "max_wait": 50.0,
        "mean_completion": 125.0, "preemptions": 1, "work_lost": 400.0, "gpu_allocation": 0.875, "end": 200.0,
        "mean_processing_delay": 100.0, "mean_network_delay": 0.0, "workers_by_node": {"n1": 2},
        "failed": 0, "faults": 0, "work_lost_to_faults": 0.0, "by_size": null, "by_workspace": null,
    });
    assert_eq!(summary, expected);
    let parts = [0, 1].map(|n| json!([sizes[n]["name"], sizes[n]["mean_wait"], sizes[n]["gpu_allocation"]]));
    assert_eq!(parts, [json!(["2 to 4 GPUs", 0.0, 0.125]), json!(["5 to 8 GPUs", 50.0, 0.75])]);
}

#[test]
fn work_lost_is_what_no_checkpoint_kept_until_the_victim_has_gone() {
    for (keys, lost) in [("", 2 * 55), ("checkpoint_every: 20", 2 * 15), ("on_preempt: end", 55)] {
        let lab = Lab::new("n1:8").job("low", 0, 1000, &format!("gpus: 8, priority: low, stops_in: 5, {keys}"));
        let run = lab.jobs("high", 2, (50, 65), 10, "gpus: 8").run();
        assert_eq!(run.0.summary().work_lost, f64::from(8 * lost), "{keys}");
    }
}

#[test]
fn the_99th_percentile_leaves_out_the_longest_hundredth() {
    let summary = Lab::new("n1:1").job("j", 0, 1, "gpus: 1, array: 0-199").run().0.summary();
    assert_eq!((summary.p99_wait, summary.max_wait), (197.0, 199.0));
}

#[test]
fn a_run_ends_at_until() {
    let mut simulation =
        Lab::of(&(nodes("n1:8") + "until: 1m")).jobs("j", 2, (0, 0), LONG, "gpus: 8, restart: always").load().unwrap();
    simulation.run(|_, _| ());
    let summary = simulation.report(false).summary;
    assert_eq!((summary.end, summary.unfinished, summary.max_wait), (60.0, 2, 60.0));
}

#[test]
fn a_scenario_that_cannot_be_right_is_refused_before_it_runs() {
    assert_says(&Lab::new("n1:8").event(1, "node_down: n11").refusal(), &["event 1", "did you mean `n1`?"]);
    assert_says(&Lab::new("n1:8").event(1, "cancel: ghost").refusal(), &["unknown job `ghost`"]);
    assert_says(&Lab::new("n1:8").event(1, "node_down: n1, node_up: n1").refusal(), &["exactly one"]);
    assert_says(&Lab::new("n1:8").job("a", 0, 1, "restart: always").refusal(), &["never end", "`until`"]);
    assert_says(&Lab::of("").refusal(), &["no nodes"]);
}

#[test]
fn an_event_that_the_rules_turn_down_is_reported() {
    let mut run = Lab::new("n1:8").edit(5, "size: {gpus: 9}").run();
    assert_says(&run.0.report(false).warnings[0], &["at 5s did nothing", "9 GPUs"]);
}

#[test]
fn jobs_that_are_refused_or_time_out_show_in_each_division() {
    let mut run =
        Lab::new("n1:8").job("cut", 0, 100, "gpus: 1, time_limit: 10").job("huge", 0, 1, "gpus: 8, workers: 5").run();
    let summary = run.finish().0.summary();
    let counts = |parts: &[allot_sim::summary::Part]| -> Vec<_> {
        parts.iter().map(|part| (part.name.clone(), part.figures.refused, part.figures.timed_out)).collect()
    };
    assert_eq!(counts(&summary.by_workspace), [("default".to_owned(), 1, 1)]);
    assert_eq!(counts(&summary.by_size), [("1 GPU".to_owned(), 0, 1), ("over 32 GPUs".to_owned(), 1, 0)]);
}
