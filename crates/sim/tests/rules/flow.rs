//! Placing a batch as a min-cost flow.

use crate::lab::Lab;

/// Both come into line at once. The first gains little from the fast node, and the second much.
fn nodes_under(placement: &str, spare_nodes: u32) -> [String; 2] {
    let cluster = format!(
        "nodes: [{{name: fast, cpus: 1, speed: 2}}, {{name: slow, count: {spare_nodes}, cpus: 1}}]
allocations: [{{name: main, queues: [], placement: {placement}}}]"
    );
    let lab = Lab::of(&cluster).job("gate", 0, 10, "");
    let lab = lab.job("short", 0, 10, "expected_duration: 10, after: gate");
    let mut run = lab.job("long", 0, 1000, "expected_duration: 1000, after: gate").run_to(6);
    ["short", "long"].map(|name| run.node(name))
}

#[test]
fn a_batch_leaves_the_best_node_to_the_job_that_gains_most() {
    assert_eq!(nodes_under("delay", 1), ["fast", "slow-1"]);
    assert_eq!(nodes_under("flow", 1), ["slow-1", "fast"]);
}

#[test]
fn past_its_budget_it_places_one_by_one() {
    assert_eq!(nodes_under("{policy: flow, budget: 1ms}", 5000)[0], "fast");
    assert_eq!(nodes_under("{policy: flow, budget: 1s}", 5000)[1], "fast");
}

#[test]
fn a_budget_is_checked() {
    for (placement, words) in [
        ("flow:0ms", "from 1ms to 10s"),
        ("{policy: flow, alpha: 0.5}", "has no alpha"),
        ("{policy: delay, budget: 5ms}", "has no budget"),
    ] {
        crate::lab::assert_says(&Lab::with("n1:8", &format!("placement: {placement}")).refusal(), &[words]);
    }
}
