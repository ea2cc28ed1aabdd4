//! Queues and their capacity.

use allot_core::edit::Edit;

use crate::lab::{LONG, Lab, assert_says};

const ALL: &str = "[0, 1, 2, 3, 4, 5, 6, 7]/64";

fn with_q(nodes: &str, capacity: &str) -> Lab {
    Lab::with(nodes, &format!("queues: [{{name: q, {capacity}, workspaces: [default]}}]"))
}

fn delete(queue: &str) -> Edit {
    Edit::DeleteQueue { allocation: "main".into(), queue: queue.into(), heir: None }
}

#[test]
fn the_systems_queues_cannot_be_deleted_or_resized() {
    let mut run = Lab::new("n1:8").run();
    for queue in ["default", "shared"] {
        assert_says(&run.edit(delete(queue), true).unwrap_err(), &["cannot be deleted"]);
        let resize = format!("allocations: [{{name: main, queues: [{{name: {queue}, size: {{gpus: 1}}}}]}}]");
        assert_says(&run.apply(&resize, false, true).unwrap_err(), &[queue, "resize"]);
    }
}

#[test]
fn a_custom_queue_is_open_only_to_the_workspaces_granted_it() {
    let mut run = Lab::with("n1:8 n2:8", "workspaces: [a, b], queues: [{name: q, nodes: [n1], workspaces: [a]}]")
        .job("granted", 0, 1, "workspace: a, queue: q")
        .job("other", 0, 1, "workspace: b, queue: q")
        .job("default", 0, 1, "workspace: b")
        .job("shared", 0, 1, "workspace: b, queue: shared")
        .run();
    assert_eq!(run.starts(["granted", "default", "shared"]), [0; 3]);
    run.assert_refused("other", &["`b` has not been granted queue `q`"]);
}

#[test]
fn default_is_all_that_no_custom_queue_holds_and_may_reach_zero() {
    assert_eq!(with_q("n1:8 n2:8", "nodes: [n2]").run().capacity("default"), format!("n1{ALL}"));
    with_q("n1:8", "size: {gpus: 8}").job("a", 0, 1, "").run().assert_refused("a", &["no capacity"]);
}

#[test]
fn a_size_is_whole_nodes_first_and_then_a_slice_with_cpus_in_proportion() {
    let run = with_q("n1:8 n2:8 n3:8", "size: {gpus: 10}").run();
    assert_eq!(run.capacity("q"), format!("n1{ALL} n2[0, 1]/16"));
    assert_eq!(run.capacity("default"), format!("n2[2, 3, 4, 5, 6, 7]/48 n3{ALL}"));
    assert_eq!(with_q("small:4 big:8", "size: {gpus: 8}").run().capacity("q"), format!("big{ALL}"));
}

#[test]
fn one_machine_is_divided_between_teams() {
    let mut run = with_q("n1:8", "size: {gpus: 2}")
        .job("own", 0, 10, "queue: q, gpus: 2, cpus: 16, memory: 128Gi")
        .job("rest", 0, 10, "gpus: 6, cpus: 48, memory: 384Gi")
        .job("memory", 0, 10, "queue: q, memory: 129Gi")
        .run();
    assert_eq!([run.place("own"), run.place("rest")], ["n1[0, 1]", "n1[2, 3, 4, 5, 6, 7]"]);
    run.assert_refused("memory", &["129Gi", "128Gi"]);
}

#[test]
fn a_base_job_keeps_to_its_own_queue_even_when_another_is_idle() {
    let mut run = with_q("n1:8 n2:8", "nodes: [n1]").jobs("q", 2, (0, 0), 10, "queue: q, gpus: 8").run();
    assert_eq!((run.starts(["q0", "q1"]), run.node("q1")), ([0, 10], "n1".into()));
}

#[test]
fn a_shared_job_uses_what_is_idle_and_may_span_queues() {
    let mut run = with_q("n1:8", "size: {gpus: 4}")
        .job("owner", 0, 100, "queue: q, gpus: 2")
        .job("spans", 1, 10, "queue: shared, gpus: 6, cpus: 60")
        .job("waits", 2, 10, "queue: shared, gpus: 8")
        .run();
    assert_eq!((run.place("spans"), run.start("waits")), ("n1[2, 3, 4, 5, 6, 7]".into(), 100));
}

#[test]
fn each_queue_has_its_usual_priority_and_a_notebook_is_high() {
    let mut run = with_q("n1:8", "size: {gpus: 4}")
        .job("default", 0, 1, "")
        .job("custom", 0, 1, "queue: q")
        .job("shared", 0, 1, "queue: shared")
        .job("book", 0, 1, "queue: q, kind: notebook")
        .run();
    let priorities = ["default", "custom", "shared", "book"].map(|name| run.job(name).facts.priority.unwrap());
    assert_eq!(priorities, ["medium", "medium", "shared-medium", "high"]);
}

#[test]
fn resizing_trades_with_default_unless_another_queue_is_named() {
    let mut run = with_q("n1:8 n2:8", "size: {gpus: 8}").run();
    let mut resize = |keys: &str| {
        run.apply(&format!("allocations: [{{name: main, queues: [{{{keys}}}]}}]"), false, false).unwrap();
        ["default", "q", "r"].map(|queue| {
            run.layout().queue_size(run.layout().queue_named(Default::default(), queue).unwrap()).gpu / 1000
        })
    };
    assert_eq!(resize("name: r, size: {gpus: 3}, from: q"), [8, 5, 3]);
    assert_eq!(resize("name: r, size: {gpus: 5}"), [6, 5, 5]);
    assert_eq!(resize("name: r, size: {gpus: 1}, from: q"), [6, 9, 1]);
}

#[test]
fn one_file_can_swap_nodes_between_queues() {
    let queues = |q: &str, r: &str| format!("queues: [{{name: q, nodes: [{q}]}}, {{name: r, nodes: [{r}]}}]");
    let run = Lab::with("n1:8 n2:8", &queues("n1", "n2")).edit(1, &queues("n2", "n1")).run();
    assert_eq!([run.capacity("q"), run.capacity("r")], [format!("n2{ALL}"), format!("n1{ALL}")]);
    assert_says(&Lab::with("n1:8", &queues("n1", "n1")).refusal(), &["`n1`", "queue `q` holds"]);
}

#[test]
fn a_resize_affects_new_starts_at_once() {
    let mut run = with_q("n1:8", "size: {gpus: 2}")
        .jobs("q", 2, (0, 0), 100, "queue: q, gpus: 2")
        .edit(10, "queues: [{name: q, size: {gpus: 4}}]")
        .run();
    assert_eq!(run.starts(["q0", "q1"]), [0, 10]);
}

#[test]
fn running_jobs_finish_where_they_are_after_a_resize_and_still_occupy_their_node() {
    let mut run = Lab::new("n1:8")
        .job("old", 0, 100, "gpus: 8, priority: low")
        .edit(10, "queues: [{name: q, nodes: [n1], workspaces: [default]}]")
        .job("new", 20, 10, "queue: q, gpus: 8, priority: high")
        .run();
    assert_eq!([run.story("old"), run.story("new")], ["0-100 succeeded", "100-110 succeeded"]);
}

#[test]
fn a_forced_resize_evicts_only_the_jobs_left_outside_their_queue() {
    let mut run = Lab::new("n1:8 n2:8")
        .job("moved", 0, 100, "gpus: 8, stops_in: 5")
        .job("stays", 0, 100, "gpus: 8")
        .event(10, "force: true, apply: {allocations: [{name: main, queues: [{name: q, nodes: [n1], workspaces: [default]}]}]}")
        .job("new", 11, 10, "queue: q, gpus: 8")
        .run();
    assert_eq!((run.story("moved"), run.start("new")), ("0-15 preempted, 100-200 succeeded".into(), 15));
    assert_eq!(run.victims(), ["moved"]);
}

#[test]
fn deleting_a_queue_or_an_allocation_that_has_work_is_refused_unless_forced() {
    for edit in [delete("q"), Edit::Dissolve { allocation: "main".into() }] {
        let mut run =
            with_q("n1:8", "nodes: [n1]").jobs("q", 2, (0, 0), LONG, "queue: q, gpus: 8, stops_in: 5").run_to(10);
        assert_says(&run.edit(edit.clone(), false).unwrap_err(), &["still has work", "--force"]);
        assert_eq!(run.state("q0"), "running");
        run.edit(edit, true).unwrap();
        assert_eq!([run.finish().story("q0"), run.state("q1")], ["0-15 cancelled", "cancelled"]);
    }
}

#[test]
fn unbinding_lets_running_work_finish_and_holds_waiting_work() {
    let mut run = Lab::with("n1:8", "workspaces: [a, b], queues: []")
        .jobs("a", 2, (0, 0), 100, "workspace: a, gpus: 8")
        .edit(10, "workspaces: [b]")
        .job("b", 20, 10, "workspace: b, gpus: 8")
        .edit(500, "workspaces: [a, b]")
        .run_to(200);
    assert_eq!([run.story("a0"), run.story("b"), run.code("a1")], ["0-100 succeeded", "100-110 succeeded", "held"]);
    assert_says(&run.reason("a1").message, &["no longer bound"]);
    assert_eq!(run.finish().start("a1"), 500);
}

#[test]
fn the_remainder_of_a_size_comes_from_one_node_and_spares_busy_gpus() {
    let run = Lab::with("n1:8 n2:8", "queues: [{name: p, size: {gpus: 4}}, {name: q, size: {gpus: 6}}]").run();
    assert_eq!(run.capacity("q"), "n2[0, 1, 2, 3, 4, 5]/48");
    let mut run = with_q("n1:8 n2:8", "size: {gpus: 16}")
        .job("full", 0, LONG, "queue: q, gpus: 8")
        .job("light", 0, LONG, "queue: q, gpus: 2")
        .run_to(1);
    run.apply("allocations: [{name: main, queues: [{name: q, size: {gpus: 10}}]}]", false, true).unwrap();
    assert_eq!((run.victims().len(), run.capacity("q")), (0, format!("n1{ALL} n2[0, 1]/16")));
}
