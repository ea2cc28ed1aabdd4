//! Queue order `shortest`.

use crate::lab::{Lab, assert_says};

fn lab(keys: &str) -> Lab {
    Lab::with("n1:8", &format!("order: shortest, {keys}"))
}

#[test]
fn the_least_predicted_gpu_time_goes_first_within_a_priority() {
    let past = lab("queues: []").job("x", 0, 500, "user: x, gpus: 8").job("y", 500, 20, "user: y, gpus: 8");
    let lab = past.job("first", 600, 100, "gpus: 8").job("long", 610, 50, "user: x, gpus: 8").job(
        "short",
        620,
        50,
        "user: y, gpus: 8",
    );
    let mut run = lab
        .job("limited", 630, 50, "user: z, gpus: 8, time_limit: 100")
        .job("low", 600, 1, "user: y, priority: low, gpus: 8")
        .run_to(650);
    assert_says(&run.reason("long").message, &["number 3 of 4", "by predicted GPU time"]);
    run.restart();
    assert_eq!(run.finish().starts(["short", "limited", "long", "low"]), [700, 750, 800, 850]);
}

#[test]
fn a_job_of_twice_the_size_is_passed_for_two_hours_at_most() {
    let lab = lab("backfill: false").jobs("short", 200, (0, 90), 100, "gpus: 8, expected_duration: 100");
    let mut run = lab.job("long", 1, 200, "gpus: 8, expected_duration: 200").run();
    // The 81 that arrive in its first two hours go before it.
    assert_eq!(run.start("long"), 8100);
}

#[test]
fn after_an_hour_a_job_reserves_and_no_shorter_one_may_delay_it() {
    let lab = lab("queues: []").jobs("small", 200, (0, 50), 100, "gpus: 4, time_limit: 100");
    let mut run = lab.job("large", 1, 10, "gpus: 8, time_limit: 1d").run();
    assert_eq!(run.start("large"), 3700);
}
