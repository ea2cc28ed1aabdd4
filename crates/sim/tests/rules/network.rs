//! What the simulator makes of links, contention and gangs' syncing. Each time here is worked out by hand.

use crate::lab::{Lab, Run, assert_says};

/// Between the zones pass 100 MB a second, and inside one 1,000.
const SITES: &str = "
nodes:
  - {name: a1, cpus: 4, labels: {zone: a, is: a1}}
  - {name: a2, cpus: 4, labels: {zone: a, is: a2}, speed: 2}
  - {name: b1, cpus: 4, labels: {zone: b, is: b1}}
  - {name: b2, cpus: 4, labels: {zone: b, is: b2}, contention: 1}
links:
  - {from: zone=a, to: zone=b, rtt: 0, bandwidth: 800Mbit}
  - {from: zone=a, to: zone=a, rtt: 0, bandwidth: 8Gbit}
registry: a1
allocations: [{name: main, queues: [], placement: pack}]";

fn on(node: &str, keys: &str) -> String {
    format!("node_selector: {{is: {node}}}, {keys}")
}

/// Processing delay, network delay and end.
fn times(run: &mut Run, name: &str) -> [f64; 3] {
    let job = run.job(name);
    [job.processing_delay, job.network_delay, job.end.unwrap()]
}

#[test]
fn transfers_share_a_link_until_one_ends_and_local_inputs_cost_nothing() {
    let mut run = Lab::of(SITES)
        .job("small", 0, 5, &on("b1", "inputs: [{at: a1, size: 1GB}]"))
        .job("large", 0, 5, &on("b2", "inputs: [{at: a2, size: 3GB}]"))
        .job("back", 0, 5, &on("a1", "inputs: [{at: b1, size: 1GB}]"))
        .job("local", 0, 8, &on("a2", "inputs: [{at: a2, size: 1TB}]"))
        .run();
    assert_eq!(times(&mut run, "small"), [5.0, 20.0, 25.0]);
    assert_eq!(times(&mut run, "large"), [5.0, 40.0, 45.0]);
    assert_eq!(times(&mut run, "back"), [5.0, 10.0, 15.0]);
    assert_eq!(times(&mut run, "local"), [4.0, 0.0, 4.0]);
    assert_eq!(run.0.summary().mean_network_delay, 17.5);
}

#[test]
fn a_transfer_held_back_elsewhere_leaves_the_rest_of_a_port_to_others() {
    let mut run = Lab::of(SITES)
        .job("far", 0, 0, &on("b1", "inputs: [{at: a1, size: 10GB}]"))
        .job("near", 0, 0, &on("a2", "inputs: [{at: a1, size: 9GB}]"))
        .run();
    assert_eq!([times(&mut run, "far")[2], times(&mut run, "near")[2]], [100.0, 10.0]);
}

#[test]
fn a_link_stays_shared_when_a_node_joins() {
    let keys = on("b1", "inputs: [{at: a1, size: 1GB}]");
    let lab = Lab::of(SITES).job("first", 0, 0, &keys).event(1, "apply: {nodes: [{name: more}]}");
    assert_eq!(times(&mut lab.job("second", 2, 0, &keys).run(), "second")[2], 20.0);
}

#[test]
fn a_node_pulls_an_image_once() {
    let keys = on("b1", "image: app, image_size: 2GB");
    let mut run = Lab::of(SITES).job("first", 0, 5, &keys).job("second", 100, 5, &keys).run();
    assert_eq!([times(&mut run, "first")[1], times(&mut run, "second")[1]], [20.0, 0.0]);
}

#[test]
fn neighbours_slow_a_worker_only_while_they_compute() {
    let mut run =
        Lab::of(SITES).job("long", 0, 100, &on("b2", "cpus: 2")).job("short", 10, 20, &on("b2", "cpus: 1")).run();
    // For 30 s `short` goes 1.5 times slower, and `long` 1.25 times.
    assert_eq!(times(&mut run, "short"), [30.0, 0.0, 40.0]);
    assert_eq!(times(&mut run, "long"), [106.0, 0.0, 106.0]);
}

#[test]
fn a_gang_goes_at_the_pace_of_its_slowest_worker_and_its_worst_link() {
    let gang = |keys: &str| {
        let keys = format!("cpus: 4, sync_size: 300MB, sync_every: 2s, {keys}");
        times(&mut Lab::of(SITES).job("gang", 0, 100, &keys).run(), "gang")
    };
    assert_eq!(gang("workers: 2, node_selector: {zone: a}"), [100.0, 15.0, 115.0]);
    // Each of 50 steps sends 4/3 of 300 MB between the zones.
    assert_eq!(gang("workers: 3"), [100.0, 200.0, 300.0]);
}

#[test]
fn an_evicted_job_keeps_the_work_that_it_had_done_and_fetches_again() {
    let low = on("b1", "cpus: 4, priority: low, checkpoint_every: 10s, inputs: [{at: a1, size: 2GB}]");
    let mut run = Lab::of(SITES).job("low", 0, 100, &low).job("high", 55, 5, &on("b1", "priority: high")).run();
    assert_eq!(run.story("low"), "0-55 preempted, 60-150 succeeded");
    assert_eq!(times(&mut run, "low"), [105.0, 40.0, 150.0]);
}

#[test]
fn links_and_settings_that_make_no_sense_are_refused_with_the_remedy() {
    let refusal = |more: &str| Lab::of(&format!("nodes: [{{name: n1}}]\n{more}")).refusal();
    assert_says(&refusal("links: [{from: n1, to: n2}]"), &["unknown node `n2`"]);
    assert_says(&refusal("registry: shelf=3"), &["is not a site", "rack=NAME"]);
    for (placement, words) in [
        ("{policy: dacs, alpha: 2}", "from 0 to 1"),
        ("'dacs:nan'", "from 0 to 1"),
        ("{policy: delay, alpha: 0.5}", "has no alpha"),
        ("{policy: 'dacs:1', alpha: 0.5}", "two alphas"),
        ("least-alocated", "did you mean `least-allocated`"),
    ] {
        assert_says(&refusal(&format!("allocations: [{{name: main, placement: {placement}}}]")), &[words]);
    }
}
