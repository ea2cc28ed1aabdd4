//! Limits on workspaces and users, and a queue's time limits and priorities.

use crate::lab::{LONG, Lab, assert_says};

fn lab(keys: &str) -> Lab {
    Lab::with("n1:8", &format!("queues: [], workspaces: [a, b], {keys}"))
}

#[test]
fn a_job_at_a_gpu_limit_waits_with_the_numbers_and_blocks_nobody() {
    for backfill in [true, false] {
        let limits = "limits: {each_user: {running_gpus: 4}, users: {y: {running_gpus: 5}}}";
        let mut run = lab(&format!("backfill: {backfill}, {limits}"))
            .job("first", 0, 100, "workspace: a, user: x, gpus: 3")
            .job("second", 1, 100, "workspace: b, user: x, gpus: 2")
            .job("other", 2, LONG, "workspace: a, user: y, gpus: 5")
            .job("cpu", 3, 10, "workspace: a, user: x")
            .job("huge", 4, 10, "workspace: a, user: x, gpus: 5")
            .run_to(5);
        assert_eq!(run.code("second"), "limit_reached");
        assert_says(&run.reason("second").message, &["user `x` may use at most 4 GPUs", "has 3 GPUs", "needs 2 GPUs"]);
        run.assert_refused("huge", &["at most 4 GPUs", "needs 5 GPUs"]);
        assert_eq!(run.finish().starts(["other", "cpu", "second"]), [2, 3, 100]);
    }
}

#[test]
fn an_allocations_limit_counts_across_its_queues_and_a_queues_counts_what_it_borrows() {
    let limits = "limits: {each_workspace: {running_gpus: 8}}";
    let lab = |allocation: &str, queue: &str, second: &str| {
        Lab::with("n1:8 n2:8", &format!("queues: [{{name: q, nodes: [n1], workspaces: [a], {queue}}}], {allocation}"))
            .job("first", 0, 100, "queue: q, gpus: 8")
            .job("second", 1, 100, &format!("gpus: 8, {second}"))
    };
    assert_eq!(lab(limits, "", "queue: default").run().start("second"), 100);
    assert_eq!(lab("", limits, "queue: default").run().start("second"), 1);
    assert_eq!(lab("", limits, "queue: q, borrow: true").run().start("second"), 100);
}

#[test]
fn a_job_at_its_limit_evicts_nobody_and_a_claim_counts_against_the_limit() {
    let mut run = lab("limits: {workspaces: {a: {running_gpus: 4}}}")
        .jobs("low", 2, (0, 0), LONG, "workspace: b, gpus: 4, priority: low, stops_in: 20")
        .jobs("high", 2, (10, 1), 100, "workspace: a, gpus: 4, priority: high")
        .run_to(100);
    assert_eq!((run.victims().len(), run.code("high1")), (1, "limit_reached".to_owned()));
}

#[test]
fn lowering_a_limit_stops_nothing_and_lifting_it_lets_jobs_start() {
    let mut run = lab("")
        .job("runs", 0, LONG, "workspace: a, gpus: 4")
        .edit(10, "limits: {each_workspace: {running_gpus: 2}}")
        .job("waits", 20, 10, "workspace: a, gpus: 1")
        .edit(50, "limits: {}")
        .run();
    assert_eq!((run.start("waits"), run.victims().len()), (50, 0));
}

#[test]
fn too_many_waiting_jobs_are_refused_but_an_evicted_job_always_gets_back_in_line() {
    let mut run = lab("limits: {each_workspace: {waiting_jobs: 2}}")
        .job("runs", 0, 100, "workspace: a, gpus: 8, priority: low")
        .job("array", 1, 10, "workspace: a, gpus: 8, priority: low, array: 0-2")
        .jobs("waits", 3, (2, 1), 10, "workspace: a, gpus: 8, priority: low")
        .job("high", 10, 10, "workspace: b, gpus: 8")
        .run();
    run.assert_refused("array", &["this adds 3", "shorter array"]);
    run.assert_refused("waits2", &["workspace `a` may have at most 2 jobs waiting in allocation `main`, has 2"]);
    assert_eq!(
        (run.code("waits2"), run.story("runs")),
        ("limit_reached".into(), "0-10 preempted, 20-120 succeeded".into())
    );
}

#[test]
fn a_queue_supplies_a_time_limit_and_refuses_a_longer_one() {
    let keys = "max_time_limit: 100, queues: [{name: default, default_time_limit: 50}]";
    let mut run = Lab::with("n1:8", keys)
        .job("usual", 0, LONG, "")
        .job("shared", 0, LONG, "queue: shared")
        .job("long", 0, LONG, "time_limit: 101")
        .job("notebook", 0, 500, "kind: notebook")
        .edit(10, "max_time_limit: none")
        .job("later", 10, 500, "queue: shared")
        .run();
    let stories = ["usual", "shared", "notebook", "later"].map(|name| run.story(name));
    assert_eq!(stories, ["0-50 timed_out", "0-100 timed_out", "0-500 succeeded", "10-510 succeeded"]);
    run.assert_refused("long", &["at most 1m40s, not 1m41s"]);
    assert_says(&lab("default_time_limit: 2h, max_time_limit: 1h").refusal(), &["above its `max_time_limit`"]);
}

#[test]
fn a_queue_allows_only_its_priorities() {
    let mut run = Lab::with("n1:8", "priorities: [low], queues: []")
        .job("usual", 0, 10, "")
        .job("high", 0, 10, "priority: high")
        .job("shared", 0, 10, "queue: shared")
        .job("notebook", 0, 10, "kind: notebook")
        .run();
    assert_eq!(
        ["usual", "shared", "notebook"].map(|name| run.job(name).facts.priority.unwrap()),
        ["low", "shared-medium", "high"]
    );
    run.assert_refused("high", &["does not allow priority `high`; use `low`"]);
    let misplaced = Lab::with("n1:8", "queues: [{name: default, priorities: [shared-low]}]");
    assert_says(&misplaced.refusal(), &["belongs to queue `shared`"]);
}

#[test]
fn a_job_held_back_only_by_its_own_sides_lower_jobs_evicts_them_and_nobody_else() {
    for side in ["each_workspace", "each_user"] {
        let mut run = lab(&format!("limits: {{{side}: {{running_gpus: 4}}}}"))
            .jobs("sweep", 12, (0, 0), 1000, "workspace: a, user: x, gpus: 1, priority: low, stops_in: 20")
            .job("other", 1, LONG, "workspace: b, user: y, gpus: 4, priority: low")
            .job("urgent", 10, 100, "workspace: a, user: x, gpus: 3, priority: high")
            .job("equal", 11, 100, "workspace: a, user: x, gpus: 4, priority: high")
            .run_to(15);
        assert_eq!([run.code("urgent"), run.code("equal")], ["victims_stopping", "limit_reached"]);
        run.restart();
        assert_eq!(run.to(31).victims().len(), 3);
        assert_eq!(run.to(500).starts(["urgent", "equal"]), [30, 150]);
        assert!(run.victims().iter().all(|name| name.starts_with("sweep")));
    }
}

#[test]
fn each_workspaces_pods_count_as_a_user_of_their_own() {
    let mut run = lab("limits: {each_user: {running_gpus: 4}}")
        .jobs("ours", 2, (0, 0), 100, "workspace: a, user: kubernetes, gpus: 4")
        .job("theirs", 1, 100, "workspace: b, user: kubernetes, gpus: 4")
        .run();
    assert_eq!(run.starts(["theirs", "ours1"]), [1, 100]);
}
