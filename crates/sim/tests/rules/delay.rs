//! The placements that weigh delays, their baselines, and waiting for a better place.

use allot_core::NodeId;
use allot_core::network::{Processor, Reading, Survey};

use crate::lab::{LONG, Lab, Run, assert_says};

/// From `slow` to either of the others pass 10 MB a second.
const UNEQUAL: &str = "
nodes:
  - {name: slow, cpus: 4, speed: 0.5}
  - {name: mid, cpus: 8}
  - {name: fast, cpus: 4, speed: 2}
links:
  - {from: slow, to: mid, rtt: 1ms, bandwidth: 80Mbit}
  - {from: slow, to: fast, rtt: 50ms, bandwidth: 80Mbit}";

fn lab(cluster: &str, settings: &str) -> Lab {
    Lab::of(&format!("{cluster}\nallocations: [{{name: main, queues: [], placement: {settings}}}]"))
}

fn node_of(cluster: &str, placement: &str, keys: &str) -> String {
    lab(cluster, placement).job("it", 0, 1, keys).run().node("it")
}

/// Each place that was scored, with its processing, network and crowding delays in whole seconds.
fn weighed(run: &mut Run, name: &str) -> Vec<(String, [u64; 3])> {
    let places = run.job(name).attempts.pop().unwrap().facts.placement.unwrap().places.into_iter();
    places
        .map(|it| {
            (it.nodes.join(" "), [it.processing_delay, it.network_delay, it.crowding_delay].map(|s| s.round() as u64))
        })
        .collect()
}

#[test]
fn alpha_trades_a_fast_node_against_local_data() {
    let keys = "expected_duration: 100s, inputs: [{at: slow, size: 1GB}]";
    assert_eq!(node_of(UNEQUAL, "{policy: dacs, alpha: 0.25}", keys), "slow");
    let mut run = lab(UNEQUAL, "dacs").job("it", 0, 1, keys).run();
    let expected = [("fast", [50, 100, 0]), ("slow", [200, 0, 0]), ("mid", [100, 100, 0])];
    assert_eq!(weighed(&mut run, "it"), expected.map(|(node, delays)| (node.to_owned(), delays)));
}

#[test]
fn work_is_the_expected_duration_else_the_time_limit_else_ten_minutes() {
    for (keys, seconds) in [("expected_duration: 40s, time_limit: 1h", 20), ("time_limit: 1h", 1800), ("", 300)] {
        assert_eq!(weighed(&mut lab(UNEQUAL, "dacs").job("it", 0, 1, keys).run(), "it")[0].1[0], seconds);
    }
}

#[test]
fn dacs_takes_the_emptiest_of_its_shortlist_and_minds_work_that_is_there() {
    let nodes = |speed: f64| format!("nodes: [{{name: a, cpus: 2, speed: {speed}}}, {{name: b, cpus: 64}}]");
    assert_eq!([node_of(&nodes(1.02), "dacs", ""), node_of(&nodes(1.1), "dacs", "")], ["b", "a"]);
    assert_eq!(lab(&nodes(1.1), "dacs").job("first", 0, 9, "").job("it", 0, 1, "").run().node("it"), "b");
}

#[test]
fn auto_alpha_leans_to_whatever_differs_more() {
    let cluster = |speed: f64, mbit: u32| {
        format!(
            "nodes: [{{name: a}}, {{name: b, speed: {speed}}}, {{name: c}}]\nlinks: [{{from: a, to: b, bandwidth: 80Mbit}}, \
             {{from: a, to: c, bandwidth: 80Mbit}}, {{from: b, to: c, bandwidth: {mbit}Mbit}}]"
        )
    };
    let keys = |size| format!("expected_duration: 100s, inputs: [{{at: a, size: {size}}}]");
    for (cluster, keys, at_half, by_auto) in
        [(cluster(4.0, 80), keys("2GB"), "a", "b"), (cluster(1.5, 1), keys("200MB"), "b", "a")]
    {
        assert_eq!(["dacs", "dacs:auto"].map(|placement| node_of(&cluster, placement, &keys)), [at_half, by_auto]);
    }
}

#[test]
fn each_baseline_follows_its_own_lead() {
    let keys = "cpus: 4, expected_duration: 100s, inputs: [{at: slow, size: 1GB}]";
    for (policy, first, second) in [
        ("least-allocated", "mid", "slow"),
        ("elasticfog", "slow", "mid"),
        ("tsra", "fast", "slow"),
        ("nas", "slow", "mid"),
        ("kcss", "slow", "fast"),
    ] {
        let mut run = lab(UNEQUAL, policy).job("first", 0, 9, keys).job("second", 0, 9, keys).run();
        assert_eq!([run.node("first"), run.node("second")], [first, second], "{policy}");
    }
    assert_eq!(node_of(UNEQUAL, "tsra", &format!("{keys}, time_limit: 300s")), "slow");
}

#[test]
fn delay_counts_a_transfer_that_is_under_way_and_forgets_one_that_is_over() {
    let keys = "expected_duration: 100s, inputs: [{at: slow, size: 900MB}]";
    let mut run =
        lab(UNEQUAL, "delay").job("first", 0, 100, keys).job("second", 0, 100, keys).job("later", 500, 1, keys).run();
    assert_eq!(["first", "second", "later"].map(|name| run.node(name)), ["fast", "mid", "fast"]);
    assert_eq!(weighed(&mut run, "second")[2], ("fast".to_owned(), [50, 180, 90]));
}

#[test]
fn delay_counts_the_slowdown_that_it_would_cause() {
    let nodes = "nodes: [{name: fast, cpus: 4, speed: 1.25, contention: 0.8}, {name: plain, cpus: 4}]";
    let beside = |seconds: u64| {
        let first = format!("cpus: 1, expected_duration: {seconds}");
        lab(nodes, "delay").job("first", 0, seconds, &first).job("it", 0, 1, "cpus: 3, expected_duration: 100s").run()
    };
    // On `fast` it would itself take 96 s, against 100.
    assert_eq!(weighed(&mut beside(1000), "it"), [("plain".to_owned(), [100, 0, 0]), ("fast".to_owned(), [96, 0, 48])]);
    assert_eq!(beside(10).node("it"), "fast");
}

#[test]
fn a_gang_is_kept_close_by_labels_and_by_links() {
    let racks = "nodes:\n- {name: a, count: 2, gpus: 8, labels: {rack: a}}\n- {name: lone, gpus: 8, speed: 1.1, labels: {rack: c}}\n\
                 - {name: b, count: 3, gpus: 8, labels: {rack: b}}\nlinks: [{from: rack=a, to: rack=b, bandwidth: 1Gbit}, \
                 {from: rack=c, to: rack=a, bandwidth: 1Gbit}, {from: rack=c, to: rack=b, bandwidth: 1Gbit}]";
    let nodes = |cluster, keys| weighed(&mut lab(cluster, "delay").job("it", 0, 1, keys).run(), "it").remove(0).0;
    assert_eq!(nodes(racks, "workers: 3, gpus: 8"), "b-1 b-2 b-3");
    assert_eq!(nodes(racks, "workers: 2, gpus: 4"), "lone");
    let linked = "nodes: [{name: n, count: 5, gpus: 8}]\nlinks: [{from: n-2, to: n-4, bandwidth: 400Gbit}, \
                  {from: n-2, to: n-5, bandwidth: 400Gbit}, {from: n-4, to: n-5, bandwidth: 400Gbit}]";
    assert_eq!(nodes(linked, "workers: 3, gpus: 8, sync_size: 1GB"), "n-2 n-4 n-5");
}

#[test]
fn measured_figures_come_first_and_a_cpu_speed_does_not_steer_gpu_jobs() {
    let cluster = "nodes: [{name: a, gpus: 1, speed: 2}, {name: b, gpus: 1}, {name: c, gpus: 1}]";
    let remote = "expected_duration: 1s, node_selector: {}, inputs: [{at: a, size: 1GB}], gpus: 1";
    let lab = lab(cluster, "delay").job("cpu", 1, 9, "").job("gpu", 1, 9, "gpus: 1").job("remote", 1, 9, remote);
    let processors =
        [(0, 10.0), (1, 30.0), (2, 20.0)].map(|(node, pace)| Processor { node: NodeId(node), pace, contention: None });
    let readings = [(1, 1e6), (2, 1e9)].map(|(to, bytes_per_second)| Reading {
        from: NodeId(0),
        to: NodeId(to),
        rtt: 0.0,
        bytes_per_second,
    });
    let mut run = lab.run_to(0);
    run.0.intervene(|scheduler, now| {
        scheduler.set_survey(now, Survey { readings: readings.into(), processors: processors.into() })
    });
    run.to(1);
    assert_eq!(["cpu", "gpu", "remote"].map(|name| run.node(name)), ["b", "a", "c"]);
}

#[test]
fn nobody_is_evicted_to_cut_a_delay() {
    let low = "cpus: 4, priority: low, expected_duration: 1d";
    let mut run =
        lab(UNEQUAL, "delay, patience: 1h").job("low", 0, LONG, low).job("high", 1, 9, "priority: high").run();
    assert_eq!((run.node("low"), run.node("high"), run.start("high")), ("fast".into(), "mid".into(), 1));
    assert!(run.victims().is_empty());
}

#[test]
fn inputs_at_an_unknown_site_are_refused_only_where_they_would_count() {
    let mut run = lab(UNEQUAL, "delay, nodes: [mid]").job("it", 0, 1, "inputs: [{at: slwo, size: 1}]").run();
    assert!(run.reason("it").message.ends_with("use `mid`"), "other teams' nodes are not offered");
    let keys = "inputs: [{at: slwo, size: 1}]";
    lab(UNEQUAL, "delay").job("it", 0, 1, keys).run().assert_refused("it", &["`inputs`", "did you mean `slow`"]);
    assert_eq!(lab(UNEQUAL, "pack").job("it", 0, 1, keys).run().state("it"), "succeeded");
}

/// `first` is expected to leave the fast node at 50 s, and really does after half of `seconds`.
fn behind_first(seconds: u64, keys: &str) -> Lab {
    lab(UNEQUAL, "delay").job("first", 0, seconds, "cpus: 4, expected_duration: 100s").job(
        "it",
        10,
        1000,
        &format!("cpus: 4, expected_duration: 1000s, {keys}"),
    )
}

#[test]
fn a_patient_job_waits_for_a_better_place_and_blocks_nobody() {
    let mut run = behind_first(80, "patience: 2m").job("next", 11, 5, "cpus: 4").run_to(20);
    assert_eq!(run.code("it"), "better_place");
    assert_says(&run.reason("it").message, &["finish 7m40s sooner on `fast`", "expected in 30s", "within 1m50s"]);
    run.restart();
    assert_eq!((run.finish().starts(["it", "next"]), run.node("it")), ([40, 11], "fast".into()));
}

#[test]
fn patience_is_bounded_and_is_not_spent_in_vain() {
    for (seconds, keys, start) in
        [(LONG, "patience: 2m", 130), (80, "patience: 2m, max_wait: 1h", 10), (80, "patience: 30s", 10), (80, "", 10)]
    {
        let mut run = behind_first(seconds, keys).run();
        assert_eq!((run.start("it"), run.node("it")), (start, "mid".into()), "{keys}");
    }
}

#[test]
fn a_patient_job_looks_again_when_its_prospects_change() {
    let patient = || behind_first(LONG, "patience: 5m");
    assert_eq!(patient().event(20, "node_down: fast").run_to(30).start("it"), 20);
    assert_eq!(patient().edit(20, "placement: pack").run().start("it"), 20);
    let twins = lab("nodes: [{name: fast, count: 2, cpus: 1, speed: 2}, {name: slow}]", "delay, patience: 1h");
    let twins = twins.job("known", 0, 100, "expected_duration: 100s").job("unknown", 0, 40, "expected_duration: 1d");
    assert_eq!(twins.job("it", 1, 9, "").run().start("it"), 20);
}

#[test]
fn no_place_is_passed_up_to_a_job_that_might_then_be_evicted() {
    let start = |priority: &str| {
        let waits = format!("cpus: 4, priority: {priority}, node_selector: {{is: fast}}, max_wait: 1h");
        let cluster = UNEQUAL.replace("speed: 2", "speed: 2, labels: {is: fast}");
        let lab =
            lab(&cluster, "delay").job("first", 0, 100, "cpus: 4, expected_duration: 100s").job("other", 1, 0, &waits);
        lab.job("it", 10, 9, "cpus: 4, patience: 2m").run().start("it")
    };
    assert_eq!([start("low"), start("medium")], [10, 50]);
}

#[test]
fn a_gang_waits_for_a_rack_to_clear() {
    let racks = "nodes: [{name: a, count: 2, gpus: 8, labels: {rack: a}}, {name: b, gpus: 8, labels: {rack: b}}]\n\
                 links: [{from: rack=a, to: rack=b, bandwidth: 1Gbit}]";
    let first = "gpus: 8, node_selector: {rack: a}, expected_duration: 60s";
    let mut run =
        lab(racks, "delay, patience: 5m").job("first", 0, 70, first).job("gang", 1, 9, "workers: 2, gpus: 8").run();
    assert_eq!((run.start("gang"), weighed(&mut run, "gang").remove(0).0), (70, "a-1 a-2".into()));
}
