//! Gangs that require one rack or zone, under any placement.

use crate::lab::{LONG, Lab, Run, assert_says};

const GANG: &str = "workers: 2, gpus: 8, within: rack";

/// Racks `a` and `b` have two nodes each, and `c` one.
fn racks(placement: &str) -> Lab {
    let node = |name: &str| format!("{{name: {name}, gpus: 8, labels: {{zone: z, rack: {}, is: {name}}}}}", &name[..1]);
    let nodes = ["c1", "a1", "b1", "a2", "b2"].map(node).join(", ");
    Lab::of(&format!("nodes: [{nodes}]\nallocations: [{{name: main, queues: [], placement: {placement}}}]"))
}

fn on(node: &str, keys: &str) -> String {
    format!("gpus: 8, node_selector: {{is: {node}}}, {keys}")
}

fn nodes(run: &mut Run, name: &str) -> String {
    let workers = run.job(name).attempts.pop().unwrap().facts.workers;
    workers.into_iter().map(|worker| worker.node).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_placement_keeps_it_in_one_rack() {
    for placement in "defrag pack spread delay dacs least-allocated elasticfog tsra nas kcss".split(' ') {
        let mut run = racks(placement).job("busy", 0, 9, &on("a2", "")).job("gang", 1, 9, GANG).run();
        assert_eq!(nodes(&mut run, "gang"), "b1 b2", "{placement}");
    }
}

#[test]
fn one_that_no_rack_could_hold_is_refused() {
    let job = |within: &str| racks("pack").job("it", 0, 9, &format!("workers: 3, gpus: 8, within: {within}")).run();
    job("rack").assert_refused("it", &["within one rack", "at most 2 such workers in any one rack"]);
    job("switch").assert_refused("it", &["a `switch` label"]);
    assert_eq!(job("zone").state("it"), "succeeded");
}

#[test]
fn it_reserves_the_rack_that_clears_first_and_is_not_starved() {
    let mut run = racks("pack")
        .job("a", 0, 500, &on("a1", "time_limit: 500"))
        .job("b", 0, 100, &on("b1", "time_limit: 100"))
        .job("gang", 1, 9, GANG)
        .jobs("small", 20, (2, 10), 300, "gpus: 8, time_limit: 300")
        .run_to(1);
    assert_eq!(run.code("gang"), "fragmented");
    assert_says(&run.reason("gang").message, &["24 GPUs", "at most 1 such worker in any one rack"]);
    assert_eq!((run.finish().start("gang"), nodes(&mut run, "gang")), (100, "b1 b2".into()));
}

#[test]
fn it_evicts_in_the_rack_where_least_is_lost() {
    let mut run = racks("delay")
        .job("old", 0, LONG, &on("a1", "priority: low"))
        .job("young", 50, LONG, &on("b2", "priority: low"))
        .job("gang", 60, 9, GANG)
        .run();
    assert_eq!((run.victims(), nodes(&mut run, "gang")), (vec!["young".to_owned()], "b1 b2".into()));
}

#[test]
fn it_leaves_a_rack_that_an_endless_job_holds_for_one_that_turns_over() {
    let busy = [("b1", 100), ("b2", 150), ("c1", LONG), ("a1", LONG), ("a2", LONG)].into_iter().zip(0..);
    let lab = busy.fold(racks("pack"), |lab, ((node, seconds), at)| lab.job(node, at, seconds, &on(node, "")));
    assert_eq!(lab.job("gang", 9, 9, GANG).jobs("small", 30, (10, 0), 100, "gpus: 8").run().start("gang"), 200);
}

#[test]
fn it_gives_up_its_seats_when_new_labels_leave_no_rack_for_it() {
    let moved = |name: &str| format!("{{name: {name}, gpus: 8, labels: {{rack: {name}, is: {name}}}}}");
    let mut run = racks("pack")
        .job("a", 0, 100, &on("a1", "time_limit: 100"))
        .job("b", 0, 500, &on("b1", "time_limit: 500"))
        .job("gang", 1, 9, GANG)
        .event(2, &format!("apply: {{nodes: [{}, {}]}}", moved("a2"), moved("b2")))
        .job("later", 3, 9, &on("a2", ""))
        .run();
    assert_eq!((run.code("gang"), run.start("later")), ("never_fits".into(), 3));
}
