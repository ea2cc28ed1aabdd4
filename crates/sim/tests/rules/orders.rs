//! Orders `fair` and `capacity`.

use crate::lab::{LONG, Lab, Run, assert_says};

const DAY: u64 = 86_400;

fn lab(nodes: &str, keys: &str) -> Lab {
    Lab::with(nodes, &format!("queues: [], workspaces: [a, b], {keys}"))
}

/// How many jobs run whose names begin with each prefix.
fn running<const N: usize>(run: &mut Run, prefixes: [&str; N]) -> [usize; N] {
    let jobs = run.all();
    prefixes.map(|prefix| {
        jobs.iter().filter(|job| job.facts.name.starts_with(prefix) && job.facts.state == "running").count()
    })
}

#[test]
fn fair_lets_a_newcomer_pass_a_flood_and_evicts_nobody() {
    for (order, starts) in [("fifo", 500), ("fair", 100), ("fair, backfill: false", 100)] {
        let lab = lab("n1:8", &format!("order: {order}")).job("flood", 0, 100, "workspace: a, gpus: 8, array: 0-4");
        let mut run = lab.job("late", 10, 100, "workspace: b, gpus: 8").run();
        assert_eq!((run.start("late"), run.victims().len()), (starts, 0), "{order}");
    }
}

#[test]
fn fair_divides_by_weight_and_then_between_users() {
    let mut run = lab("n1:12", "order: fair, shares: {a: {weight: 2}}")
        .job("gate", 0, 1, "workspace: b, gpus: 12")
        .job("a-x", 0, 100, "workspace: a, user: x, gpus: 1, array: 0-39")
        .job("a-y", 0, 100, "workspace: a, user: y, gpus: 1, array: 0-39")
        .job("b", 0, 100, "workspace: b, gpus: 1, array: 0-39")
        .run_to(0);
    for moment in [50, 150, 250] {
        assert_eq!(running(run.to(moment), ["a-x", "a-y", "b"]), [4, 4, 4]);
    }
    assert_says(
        &run.all().pop().unwrap().facts.reason.unwrap().message,
        &["by fair share", "`b` has weight 1, holds 33%"],
    );
}

#[test]
fn fair_compares_dominant_resources() {
    let mut run = lab("n1:8", "order: fair")
        .job("gate", 0, 1, "workspace: a, gpus: 8, cpus: 64")
        .job("a", 0, 100, "workspace: a, gpus: 1, cpus: 4, array: 0-19")
        .job("b", 0, 100, "workspace: b, gpus: 1, cpus: 16, array: 0-19")
        .run_to(50);
    // A third of b's jobs would not find its CPUs beside five of a's.
    assert_eq!(running(&mut run, ["a", "b"]), [4, 3]);
}

#[test]
fn past_use_counts_decays_and_survives_a_restart() {
    // `a` used ten times as much as `b`, but earlier.
    for (half_life, first) in [("1d", "b"), ("10m", "a")] {
        let mut run =
            Lab::with("n1:8", &format!("queues: [], workspaces: [a, b, c], order: fair, half_life: {half_life}"))
                .job("old", 0, 1000, "workspace: a, gpus: 8")
                .job("recent", 9000, 100, "workspace: b, gpus: 8")
                .job("gate", 9100, 100, "workspace: c, gpus: 8")
                .job("a", 9110, 100, "workspace: a, gpus: 8")
                .job("b", 9120, 100, "workspace: b, gpus: 8")
                .run_to(9150);
        run.restart();
        assert_eq!(run.reason(first).position, Some(1));
        assert_eq!(run.finish().start(first), 9200, "{half_life}");
    }
}

#[test]
fn priority_comes_before_any_order() {
    for order in ["fair", "capacity, shares: {b: {guarantee: 100%}}"] {
        let mut run = lab("n1:8", &format!("order: {order}"))
            .job("hog", 0, 100, "workspace: a, gpus: 8, priority: high")
            .job("starved", 1, 100, "workspace: b, gpus: 8")
            .job("urgent", 2, 100, "workspace: a, gpus: 8, priority: high")
            .run();
        assert_eq!(run.starts(["urgent", "starved"]), [100, 200]);
    }
}

#[test]
fn smaller_jobs_respect_a_reservation_even_if_they_outrank_it() {
    let mut run = lab("n1:8 n2:8", "order: fair")
        .job("hog", 0, 9 * DAY, "workspace: a, gpus: 8, time_limit: 10d")
        .job("first", 0, 3000, "workspace: b, gpus: 1, time_limit: 3000")
        .job("big", 1, 10, "workspace: a, gpus: 8")
        .jobs("small", 5, (1800, 3600), 7200, "workspace: b, gpus: 1, time_limit: 2h")
        .run();
    assert_eq!(run.starts(["big", "small0"]), [3000, 3010]);
}

#[test]
fn a_job_that_keeps_being_outranked_goes_first_after_a_day() {
    let mut run = lab("n1:8 n2:8", "order: fair")
        .job("hog", 0, 9 * DAY, "workspace: a, gpus: 8, time_limit: 10d")
        .job("first", 0, 3600, "workspace: b, gpus: 8, time_limit: 1h")
        .job("outranked", 1, 10, "workspace: a, gpus: 8")
        .job("others", 2, 3600, "workspace: b, gpus: 8, array: 0-47")
        .run();
    assert_eq!(run.start("outranked"), 3600 + DAY);
}

#[test]
fn capacity_lends_up_to_the_ceiling_and_restores_guarantees_without_evicting() {
    let mut run = lab("n1:8", "order: capacity, shares: {a: {guarantee: 25%, ceiling: 0.75}, b: {guarantee: 75%}}")
        .job("a", 0, 100, "workspace: a, gpus: 1, array: 0-29")
        .job("b", 50, 100, "workspace: b, gpus: 1, array: 0-29")
        .job("huge", 50, 100, "workspace: a, gpus: 8")
        .run_to(10);
    assert_eq!(running(&mut run, ["a"]), [6]);
    let reason = run.all().pop().unwrap().facts.reason.unwrap();
    assert_eq!(reason.code, "limit_reached");
    assert_says(&reason.message, &["workspace `a` may use at most 75% (6 GPUs", "is guaranteed 25%"]);
    assert_eq!(running(run.to(60), ["a", "b"]), [6, 2]);
    assert_eq!(running(run.to(110), ["a", "b"]), [2, 6]);
    run.assert_refused("huge", &["at most 75%", "needs 8 GPUs"]);
    assert!(run.finish().victims().is_empty());
}

#[test]
fn switching_to_fair_under_running_jobs_counts_their_use_from_then() {
    let mut run = lab("n1:8", "order: fifo")
        .job("hog", 0, LONG, "workspace: a, gpus: 8")
        .job("a", 1, 10, "workspace: a, gpus: 8")
        .job("b", 2, 10, "workspace: b, gpus: 8")
        .edit(50, "order: fair")
        .run();
    assert_eq!(run.starts(["b", "a"]), [LONG, LONG + 10]);
}

#[test]
fn settings_that_cannot_be_meant_are_refused() {
    for (keys, words) in [
        ("order: fare", "did you mean `fair`"),
        ("shares: {a: {guarantee: 60%}, b: {guarantee: 50%}}", "add up to 110%"),
        ("shares: {a: {guarantee: 60%, ceiling: 50%}}", "above its ceiling"),
        ("shares: {a: {ceiling: 50}}", "1 without the %"),
        ("shares: {a: {weight: 0}}", "positive number"),
        ("shares: {c: {weight: 2}}", "unknown workspace `c`"),
        ("half_life: 0", "`half_life` of 0s"),
    ] {
        assert_says(&lab("n1:8", keys).refusal(), &[words]);
    }
}

#[test]
fn without_backfill_too_a_job_that_is_outranked_goes_first_after_a_day() {
    for order in ["fair", "capacity"] {
        let lab = Lab::with("n1:8", &format!("workspaces: [a, b], order: {order}"));
        let lab = lab.job("hog", 0, 9_000_000, "workspace: a, gpus: 1").job("b0", 0, 3600, "workspace: b, gpus: 1");
        let lab =
            lab.job("big", 1, 600, "workspace: a, gpus: 7").jobs("later", 60, (2, 0), 3600, "workspace: b, gpus: 1");
        let start = lab.run().start("big");
        assert!(start <= 27 * 3600, "{order}: {start}");
    }
}
