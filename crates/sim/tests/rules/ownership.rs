//! Who owns what, and allocations without queues.

use allot_core::Time;
use allot_core::edit::Edit;

use crate::lab::{LONG, Lab, assert_says, nodes};

fn two_allocations(rest: &str) -> Lab {
    let allocations = "allocations: [{name: main, nodes: [n1], workspaces: [a, b], queues: []}, {name: side, nodes: [n2], workspaces: [b], queues: []}]";
    Lab::of(&format!("{}{allocations}\n{rest}", nodes("n1:8 n2:8")))
}

#[test]
fn with_no_allocation_named_main_has_everything_with_queues_on() {
    let mut run = Lab::of(&nodes("n1:8 n2:8")).job("a", 0, 10, "workers: 2, gpus: 8").run();
    let job = run.job("a").facts;
    assert_eq!(
        [job.allocation, job.workspace, job.queue.unwrap(), job.state],
        ["main", "default", "default", "succeeded"]
    );
}

#[test]
fn allocations_never_overlap() {
    let lab =
        Lab::of(&format!("{}allocations: [{{name: a, nodes: [n1]}}, {{name: b, nodes: all}}]", nodes("n1:8 n2:8")));
    assert_says(&lab.refusal(), &["`b`", "`n1`", "never overlap"]);
    let lab = Lab::of(&format!(
        "{}allocations: [{{name: a, size: {{gpus: 6}}}}, {{name: b, size: {{gpus: 3}}}}]",
        nodes("n1:8")
    ));
    assert_says(&lab.refusal(), &["3 GPUs", "at most 2 GPUs"]);
}

#[test]
fn two_allocations_can_divide_one_machine_and_not_even_shared_jobs_cross() {
    let allocations = "allocations: [{name: a, size: {gpus: 6}, workspaces: [a], queues: []}, {name: b, size: {gpus: 2}, workspaces: [b], queues: []}]";
    let mut run = Lab::of(&(nodes("n1:8") + allocations))
        .jobs("b", 3, (0, 0), 10, "workspace: b, queue: shared, gpus: 1")
        .job("cpus", 0, 10, "workspace: b, cpus: 17")
        .run();
    assert_eq!(run.starts(["b0", "b1", "b2"]), [0, 0, 10]);
    assert_eq!(run.place("b1"), "n1[7]");
    run.assert_refused("cpus", &["16 CPUs"]);
}

#[test]
fn an_allocation_may_be_cpus_alone_and_takes_them_from_cpu_nodes_first() {
    let run = Lab::with("g:8 c:0", "size: {cpus: 80}, queues: []").run();
    assert_eq!(run.capacity("default"), "g[]/16 c[]/64");
}

#[test]
fn an_allocation_lies_in_one_region_and_a_workspace_keeps_to_one() {
    let nodes = "nodes: [{name: e, region: eu}, {name: u, region: us}]\n";
    assert_says(&Lab::of(&format!("{nodes}allocations: [{{name: a, nodes: [e, u]}}]")).refusal(), &["`eu`", "`us`"]);
    let apart = |second: &str| {
        format!(
            "{nodes}allocations: [{{name: a, region: eu, workspaces: [w]}}, {{name: b, region: us, workspaces: [{second}]}}]"
        )
    };
    assert_says(&Lab::of(&apart("w")).refusal(), &["workspace `w`", "one region"]);
    assert_eq!(Lab::of(&apart("x")).job("j", 0, 1, "workspace: x").run().node("j"), "u");
}

#[test]
fn a_workspace_uses_the_allocations_that_it_is_bound_to_and_no_others() {
    let mut run = two_allocations("")
        .job("bound", 0, 10, "workspace: b, allocation: side")
        .job("unbound", 0, 10, "workspace: a, allocation: side")
        .run();
    assert_eq!(run.node("bound"), "n2");
    run.assert_refused("unbound", &["`a` is not bound to allocation `side`"]);
}

#[test]
fn defaults_are_set_separately_for_jobs_and_notebooks() {
    let mut run = two_allocations(
        "workspaces: [{name: b, default_allocation: main, default_queue: shared, notebook_allocation: side}]",
    )
    .job("job", 0, 10, "workspace: b")
    .job("book", 0, 10, "workspace: b, kind: notebook")
    .run();
    let where_to =
        ["job", "book"].map(|name| run.job(name).facts).map(|job| format!("{}/{}", job.allocation, job.queue.unwrap()));
    assert_eq!(where_to, ["main/shared", "side/default"]);
    assert_says(&two_allocations("workspaces: [{name: a, default_allocation: side}]").refusal(), &["not bound"]);
    assert_says(&two_allocations("workspaces: [{name: a, notebook_queue: shared}]").refusal(), &["notebook cannot"]);
}

#[test]
fn a_notebook_is_one_worker_and_counts_against_the_same_capacity() {
    let mut run = Lab::new("n1:8")
        .job("book", 0, 100, "kind: notebook, gpus: 8")
        .job("job", 1, 10, "gpus: 1")
        .job("gang", 1, 10, "kind: notebook, workers: 2")
        .run();
    assert_eq!(run.start("job"), 100);
    run.assert_refused("gang", &["one worker"]);
}

#[test]
fn a_gang_starts_together_or_not_at_all() {
    let mut run =
        Lab::new("n1:8 n2:8").job("a", 0, 100, "gpus: 1").job("gang", 1, 10, "workers: 2, gpus: 8").run_to(50);
    assert_eq!((run.story("gang"), run.0.running_workers().count()), (String::new(), 1));
    assert_eq!(run.finish().story("gang"), "100-110 succeeded");
}

#[test]
fn only_its_owner_dissolves_an_allocation_by_pruning_too() {
    let mut run = Lab::with("n1:8", "owner: someone-else").run();
    assert_says(
        &run.edit(Edit::Dissolve { allocation: "main".into() }, true).unwrap_err(),
        &["only its owner `someone-else`"],
    );
    let other = nodes("n1:8") + "\nallocations: [{name: other, size: {gpus: 8}}]";
    assert_says(&run.apply(&other, true, true).unwrap_err(), &["only its owner"]);
    run.apply("allocations: [{name: main, owner: admin}]", false, false).unwrap();
    run.apply(&other, true, false).unwrap();
    assert!(run.layout().allocation_named("main").is_err());
}

#[test]
fn a_project_is_billed_by_size_around_the_clock_and_summed_over_its_allocations() {
    let allocation = |name: &str, project: &str, gpus: u32| {
        format!(
            "{{name: {name}, project: {project}, size: {{gpus: {gpus}}}, price: {{currency: USD, gpu_hour: 2.5, cpu_hour: 0.01}}}}"
        )
    };
    let allocations = [allocation("main", "p", 8), allocation("side", "p", 2), allocation("other", "q", 1)].join(", ");
    let mut run = Lab::of(&format!("{}allocations: [{allocations}]", nodes("n1:8 n2:8")))
        .edit(3600, "size: {gpus: 4}")
        .job("clock", 0, LONG, "allocation: other")
        .run_to(7200);
    run.edit(Edit::Dissolve { allocation: "side".into() }, false).unwrap();
    // Nothing ran in p. A GPU comes with 8 CPUs, so it costs 2.58 an hour: main has 8 + 4 + 4 GPU-hours and side 2 + 2.
    let bills = run.layout().allocations.iter().flat_map(|it| it.bill("p", Time(0), Time(3 * 3_600_000)).into_values());
    assert_eq!(bills.sum::<u128>(), 20 * 2_580_000);
}

#[test]
fn without_queues_work_starts_strictly_in_order_of_arrival() {
    let lab = |keys| {
        Lab::with("n1:8", keys)
            .job("first", 0, 100, "gpus: 4")
            .job("big", 1, 100, "gpus: 8")
            .job("small", 2, 10, "gpus: 1")
            .job("book", 3, 10, "gpus: 1, kind: notebook")
    };
    let mut run = lab("nodes: all").run();
    assert_eq!(run.starts(["big", "small", "book"]), [100, 200, 200]);
    assert_eq!((run.victims().len(), run.job("book").facts.priority), (0, None));
    assert_eq!(lab("backfill: true").run().starts(["big", "small", "book"]), [100, 2, 3]);
}

#[test]
fn without_queues_naming_a_queue_or_a_priority_is_an_error() {
    let mut run =
        Lab::with("n1:8", "nodes: all").job("q", 0, 1, "queue: default").job("p", 0, 1, "priority: medium").run();
    run.assert_refused("q", &["has no queues", "`default`"]);
    run.assert_refused("p", &["no priorities", "`medium`"]);
}

#[test]
fn switching_queues_on_puts_running_jobs_in_default() {
    let mut run = Lab::with("n1:8", "nodes: all")
        .job("job", 0, 100, "gpus: 4")
        .job("book", 0, 100, "gpus: 4, kind: notebook")
        .edit(10, "queues: []")
        .job("urgent", 20, 10, "gpus: 4, priority: high")
        .job("guest", 20, 10, "queue: shared")
        .run();
    let standing = ["job", "book"]
        .map(|name| run.job(name).facts)
        .map(|job| format!("{} {}", job.queue.unwrap(), job.priority.unwrap()));
    assert_eq!(standing, ["default medium", "default high"]);
    assert_eq!((run.victims(), run.start("guest")), (vec!["job".to_owned()], 20));
}

#[test]
fn what_a_file_leaves_out_stays_unless_pruned() {
    let mut run = Lab::with("n1:8 n2:8", "backfill: false, queues: [{name: q, nodes: [n1]}]").run();
    let before = run.layout().clone();
    run.apply("allocations: [{name: main, queues: []}]", false, false).unwrap();
    assert_eq!(*run.layout(), before);
    run.apply(&(nodes("n2:8") + "allocations: [{name: main, queues: []}]"), true, false).unwrap();
    assert_eq!(
        (run.layout().queues().count(), run.capacity("default")),
        (2, "n2[0, 1, 2, 3, 4, 5, 6, 7]/64".to_owned())
    );
    assert!(run.layout().backfills(allot_core::QueueId(0)));
}

#[test]
fn a_node_does_not_shrink_or_leave_under_a_job_unless_forced() {
    let mut run = Lab::new("n1:8 n2:8").job("a", 0, 100, "gpus: 8").run_to(10);
    assert_says(&run.apply(&nodes("n1:4"), false, false).unwrap_err(), &["`n1`", "--force"]);
    run.apply(&nodes("n1:4"), false, true).unwrap();
    assert_eq!((run.finish().story("a"), run.node("a")), ("0-10 preempted, 10-110 succeeded".into(), "n2".into()));
}
