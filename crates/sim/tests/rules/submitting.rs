//! Where a submission goes, what is refused, and what a worker asks for.

use crate::lab::{LONG, Lab, nodes};

#[test]
fn the_allocation_is_the_one_named_else_the_default_else_the_only_one() {
    let allocations = "allocations: [{name: x, nodes: [n1], workspaces: [one, both, set]}, {name: y, nodes: [n2], workspaces: [both, set]}]";
    let mut run =
        Lab::of(&format!("{}{allocations}\nworkspaces: [{{name: set, default_allocation: y}}]", nodes("n1:8 n2:8")))
            .job("named", 0, 1, "workspace: set, allocation: x")
            .job("default", 0, 1, "workspace: set")
            .job("only", 0, 1, "workspace: one")
            .job("unclear", 0, 1, "workspace: both")
            .job("nowhere", 0, 1, "")
            .run();
    assert_eq!(["named", "default", "only"].map(|name| run.job(name).facts.allocation), ["x", "y", "x"]);
    run.assert_refused("unclear", &["several allocations", "`x` or `y`"]);
    run.assert_refused("nowhere", &["several workspaces"]);
}

#[test]
fn the_queue_is_the_one_named_else_the_default_and_no_access_is_never_a_fallback() {
    let allocation =
        "allocations: [{name: main, workspaces: [a], queues: [{name: prod, size: {gpus: 4}, workspaces: [a]}]}]";
    let mut run = Lab::of(&format!("{}{allocation}\nworkspaces: [{{name: a, default_queue: prod}}]", nodes("n1:8")))
        .job("named", 0, 1, "queue: default")
        .job("usual", 0, 1, "")
        .job("typo", 0, 1, "queue: prd")
        .edit(5, "queues: [{name: prod, workspaces: []}]")
        .job("revoked", 10, 1, "")
        .run();
    assert_eq!(["named", "usual"].map(|name| run.job(name).facts.queue.unwrap()), ["default", "prod"]);
    run.assert_refused("typo", &["unknown queue `prd`", "did you mean `prod`?"]);
    run.assert_refused("revoked", &["not been granted queue `prod`"]);
}

#[test]
fn a_priority_must_suit_the_queue_and_the_kind_of_work() {
    let mut run = Lab::new("n1:8")
        .job("base", 0, 1, "queue: shared, priority: high")
        .job("shared", 0, 1, "priority: shared-low")
        .job("guest", 0, 1, "kind: notebook, queue: shared")
        .job("meek", 0, 1, "kind: notebook, priority: medium")
        .run();
    run.assert_refused("base", &["`high`", "`shared-medium` or `shared-low`"]);
    run.assert_refused("shared", &["`shared-low`", "`high`, `medium` or `low`"]);
    run.assert_refused("guest", &["notebook cannot run in queue `shared`"]);
    run.assert_refused("meek", &["always `high`"]);
}

#[test]
fn a_job_that_would_not_fit_its_empty_queue_is_refused_with_the_numbers() {
    let mut run = Lab::new("n1:8 n2:4")
        .job("wide", 0, 1, "gpus: 9")
        .job("gang", 0, 1, "workers: 2, gpus: 6")
        .job("model", 0, 1, "gpus: 1, gpu_model: h100")
        .event(1, "node_down: n1")
        .job("down", 2, 1, "gpus: 8")
        .run();
    run.assert_refused("wide", &["9 GPUs", "12 GPUs", "8 GPUs and 64 CPUs on its largest node"]);
    run.assert_refused("gang", &["2 workers of 6 GPUs"]);
    run.assert_refused("model", &["h100", "no such node"]);
    assert_eq!(run.code("down"), "nodes_down");
}

#[test]
fn an_impossible_job_neither_blocks_a_possible_one_nor_churns_a_borrower() {
    let queue =
        |gpus: u32| format!("backfill: false, queues: [{{name: q, size: {{gpus: {gpus}}}, workspaces: [default]}}]");
    let mut run = Lab::with("n1:4", &queue(4))
        .job("guest", 0, LONG, "queue: shared, gpus: 1")
        .job("five", 1, 10, "queue: q, gpus: 5")
        .job("four", 2, 10, "queue: q, gpus: 4")
        .run();
    assert_eq!((run.state("five"), run.start("four"), run.victims()), ("refused".into(), 2, vec!["guest".into()]));

    let mut run = Lab::with("n1:8", &queue(5))
        .job("busy", 0, 5, "queue: q, gpus: 1")
        .job("five", 1, 10, "queue: q, gpus: 5")
        .edit(2, "queues: [{name: q, size: {gpus: 4}}]")
        .job("guest", 6, LONG, "queue: shared, gpus: 1")
        .job("four", 7, 10, "queue: q, gpus: 4")
        .run();
    assert_eq!((run.code("five"), run.start("four"), run.victims()), ("never_fits".into(), 7, vec!["guest".into()]));
}

#[test]
fn fractions_share_one_gpu_and_leftovers_never_add_up() {
    let mut run = Lab::new("n1:2")
        .jobs("big", 2, (0, 0), 100, "gpus: 0.6")
        .job("fits", 1, 100, "gpus: 0.4")
        .job("split", 2, 10, "gpus: 0.401")
        .run();
    assert_eq!(["big0", "big1", "fits"].map(|name| run.place(name)), ["n1[0]", "n1[1]", "n1[0]"]);
    assert_eq!(run.start("split"), 100);
}

#[test]
fn unless_stated_a_worker_asks_for_one_cpu_no_gpu_and_no_memory() {
    let mut run = Lab::of("nodes: [{name: n1, gpus: 1, cpus: 3, memory: 1Gi}]")
        .job("hog", 0, 10, "memory: 1Gi, gpus: 1")
        .jobs("plain", 3, (0, 0), 10, "")
        .run();
    assert_eq!((run.starts(["plain0", "plain1", "plain2"]), run.place("plain0")), ([0, 0, 10], "n1[]".into()));
}

#[test]
fn models_labels_named_resources_and_instance_types_decide_the_node() {
    let cluster = "nodes: [{name: n1, gpus: 8, gpu_model: V100}, {name: n2, gpus: 8, gpu_model: a100, labels: {rack: r2}, resources: {fpga: 1}}]
instance_types: {a100.1gpu.8C.243G: {gpus: 1, gpu_model: a100, cpus: 8, memory: 243Gi}}";
    let mut run = Lab::of(cluster)
        .job("old", 0, 10, "gpus: 4, gpu_model: v100")
        .job("model", 0, 10, "gpus: 1, gpu_model: [A100, h100]")
        .job("label", 0, 10, "node_selector: {rack: r2}")
        .job("typed", 0, 10, "instance_type: a100.1gpu.8C.243G, cpus: 4")
        .jobs("fpga", 2, (0, 0), 10, "resources: {fpga: 1}")
        .run();
    assert_eq!(["old", "model", "label", "typed", "fpga0"].map(|name| run.node(name)), ["n1", "n2", "n2", "n2", "n2"]);
    let size = run.job("typed").facts.size;
    assert_eq!((size.gpus, size.cpus, size.memory, run.start("fpga1")), (1.0, 4.0, 243 << 30, 10));
}

#[test]
fn pack_takes_least_free_gpu_then_cpu_then_memory_then_the_first() {
    let cluster = "nodes: [{name: first, gpus: 4, cpus: 8, memory: 8Gi}, {name: second, gpus: 4, cpus: 8, memory: 8Gi, gpu_model: x},
      {name: memory, gpus: 4, cpus: 8, memory: 4Gi}, {name: cpu, gpus: 4, cpus: 4, memory: 9Gi}, {name: gpu, gpus: 3, cpus: 9, memory: 9Gi}]";
    let mut run = Lab::of(cluster).jobs("j", 5, (0, 0), 10, "gpus: 3").run();
    assert_eq!([0, 1, 2, 3, 4].map(|n| run.node(&format!("j{n}"))), ["gpu", "cpu", "memory", "first", "second"]);
}

#[test]
fn spread_takes_the_emptiest_node_for_each_worker_and_the_emptiest_gpu_on_it() {
    let mut run = Lab::with("n1:2 n2:2", "placement: spread").job("gang", 0, 10, "workers: 3, gpus: 0.5").run();
    assert_eq!(run.place("gang"), "n1[0] n2[0] n1[1]");
}
