//! Jobs that run on other queues' idle capacity.

use crate::lab::{LONG, Lab, assert_says};

/// Queue `a` has n1 and these keys, and `default` has the rest.
fn lab(nodes: &str, keys: &str) -> Lab {
    Lab::with(nodes, &format!("queues: [{{name: a, nodes: [n1], workspaces: [default], {keys}}}]"))
}

#[test]
fn it_is_off_by_default_the_jobs_word_wins_and_notebooks_never_borrow() {
    for (queue, job, starts) in [
        ("", "", 100),
        ("borrow: true", "", 1),
        ("", "borrow: true", 1),
        ("borrow: true", "borrow: false", 100),
        ("borrow: true", "kind: notebook", 100),
        ("", "kind: notebook, borrow: true", 100),
        ("borrow: true", "on_preempt: end", 100),
        ("", "on_preempt: end, borrow: true", 1),
    ] {
        let lab = lab("n1:8 n2:8", queue).job("own", 0, 100, "queue: a, gpus: 8, priority: high");
        let mut run = lab.job("j", 1, 10, &format!("queue: a, gpus: 8, {job}")).run();
        let attempt = run.job("j").attempts.remove(0);
        assert_eq!((attempt.start as u64, attempt.facts.borrowed), (starts, starts == 1), "{queue}; {job}");
    }
}

#[test]
fn a_job_borrows_only_if_it_cannot_start_at_home_even_by_evicting() {
    let lab = lab("n1:8 n2:8", "borrow: true").job("low", 0, 100, "queue: a, gpus: 8, priority: low");
    let mut run = lab.job("j", 10, 50, "queue: a, gpus: 8").run();
    assert_eq!([run.node("j"), run.node("low")], ["n1", "n2"]);
    assert_eq!(run.story("low"), "0-10 preempted, 10-110 succeeded");
}

#[test]
fn the_owners_lowest_priority_evicts_a_borrower_which_returns_to_its_place_in_its_own_line() {
    let mut run = lab("n1:8 n2:8", "borrow: true")
        .job("own", 0, 100, "queue: a, gpus: 8, priority: high")
        .job("first", 1, 50, "queue: a, gpus: 8, priority: high")
        .job("second", 2, 50, "queue: a, gpus: 8, priority: high")
        .job("owner", 20, LONG, "gpus: 8, priority: low")
        .run_to(30);
    let first = run.job("first").facts;
    assert_eq!((first.queue.as_deref(), first.priority.as_deref()), (Some("a"), Some("high")));
    assert_says(&run.reason("first").message, &["it may borrow", "number 1 of 2 in queue `a`"]);
    assert_eq!(run.finish().story("first"), "1-20 preempted, 100-150 succeeded");
    assert_eq!(run.starts(["owner", "second"]), [20, 150]);
}

#[test]
fn a_borrower_evicts_shared_low_and_not_shared_medium() {
    for (priority, starts) in [("shared-low", 5), ("shared-medium", 100)] {
        let mut run = lab("n1:8 n2:8", "borrow: true")
            .job("own", 0, 100, "queue: a, gpus: 8, priority: high")
            .job("shared", 1, LONG, &format!("queue: shared, priority: {priority}, gpus: 8"))
            .job("j", 5, 10, "queue: a, gpus: 8, priority: high")
            .run();
        assert_eq!(run.start("j"), starts, "{priority}");
    }
}

#[test]
fn it_stands_in_the_shared_line_by_arrival() {
    let mut run = lab("n1:8 n2:8", "borrow: true")
        .job("own", 0, LONG, "queue: a, gpus: 8, priority: high")
        .job("owner", 0, 100, "gpus: 8")
        .job("low", 1, 10, "queue: a, gpus: 8, priority: low")
        .job("shared", 2, 10, "queue: shared, gpus: 8")
        .job("high", 3, 10, "queue: a, gpus: 8, priority: high")
        .run();
    assert_eq!(run.starts(["low", "shared", "high"]), [100, 110, 120]);
}

#[test]
fn it_reserves_nothing_in_shared_and_blocks_nobody_there() {
    for backfill in [true, false] {
        let queues = format!("{{name: a, nodes: [n1], workspaces: [default]}}, {{name: shared, backfill: {backfill}}}");
        let mut run = Lab::with("n1:8 n2:8", &format!("queues: [{queues}]"))
            .job("own", 0, LONG, "queue: a, gpus: 8")
            .job("owner", 0, 100, "gpus: 4, time_limit: 100")
            .job("big", 1, 10, "queue: a, gpus: 8, borrow: true")
            .job("shared", 2, 500, "queue: shared, gpus: 4")
            .run();
        assert_eq!(run.starts(["shared", "big"]), [2, 502], "backfill {backfill}");
    }
}

#[test]
fn it_does_not_jump_its_own_line_onto_its_own_queue() {
    let lab = |other| {
        lab("n1:8 n2:8", "backfill: false")
            .job("own", 0, 100, "queue: a, gpus: 4")
            .job("other", 0, LONG, other)
            .job("head", 1, 10, "queue: a, gpus: 8")
            .job("j", 2, 10, "queue: a, gpus: 4, borrow: true")
    };
    assert_eq!(lab("gpus: 8").run().starts(["head", "j"]), [100, 110]);
    let mut run = lab("gpus: 1").run();
    assert_eq!((run.start("j"), run.node("j")), (2, "n2".to_owned()));
}

#[test]
fn on_a_divided_machine_it_keeps_to_the_others_gpus_unless_it_needs_both() {
    let lab = |other| {
        Lab::with("n1:8", "queues: [{name: a, size: {gpus: 4}, workspaces: [default], borrow: true}]")
            .job("own", 0, LONG, "queue: a, gpus: 2")
            .job("other", 0, LONG, other)
            .job("j", 1, 10, "queue: a, gpus: 4")
    };
    assert_eq!(lab("gpus: 0").run().place("j"), "n1[4, 5, 6, 7]");
    assert_eq!(lab("gpus: 2").run().place("j"), "n1[2, 3, 6, 7]");
}

#[test]
fn a_borrower_survives_a_restart_and_gets_the_grace_of_shared() {
    let queues = "queues: [{name: a, nodes: [n1], workspaces: [default], borrow: true}, {name: shared, max_grace: 5}]";
    let mut run = Lab::with("n1:8 n2:8", queues)
        .job("own", 0, 100, "queue: a, gpus: 8")
        .job("j", 1, 50, "queue: a, gpus: 8, stops_in: 20")
        .job("owner", 20, LONG, "gpus: 8")
        .run_to(10);
    run.restart();
    assert_eq!(run.finish().story("j"), "1-25 preempted, 100-150 succeeded");
}

#[test]
fn a_gang_does_not_add_its_own_idle_room_while_the_job_behind_would_evict_it() {
    let lab = Lab::with("n1:8 n2:8 n3:8", "queues: [{name: a, nodes: [n1, n2], workspaces: [default], borrow: true}]");
    let lab = lab.job("s1", 0, 60, "queue: a, gpus: 8, time_limit: 120").job(
        "s2",
        0,
        90,
        "queue: a, gpus: 8, time_limit: 120",
    );
    let lab = lab.job("gang", 1, 10, "queue: a, workers: 2, gpus: 8");
    let mut run = lab.jobs("later", 20, (2, 0), 60, "queue: a, gpus: 8, time_limit: 120, borrow: false").run();
    assert_eq!(run.story("gang"), "90-100 succeeded");
}

#[test]
fn a_job_that_keeps_giving_up_its_reservation_for_short_loans_comes_to_wait_for_its_own_queue() {
    let own = "queue: a, gpus: 4, time_limit: 120";
    let lab =
        lab("n1:8 n2:8", "").job("s1", 0, 60, own).job("s2", 0, 90, own).jobs("owner", 50, (0, 20), 15, "gpus: 8");
    let mut run = lab.job("big", 1, 60, "queue: a, gpus: 8, borrow: true").jobs("later", 50, (2, 0), 60, own).run();
    let borrowed: Vec<bool> = run.job("big").attempts.iter().map(|attempt| attempt.facts.borrowed).collect();
    assert_eq!(borrowed, [true, true, true, false]);
}
