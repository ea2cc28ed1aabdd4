//! Budgets, in simulated time.

use crate::lab::{Lab, assert_says};

const HOUR: u64 = 3600;

fn lab(budget: &str) -> Lab {
    let keys = "queues: [], workspaces: [a, b], price: {currency: EUR, gpu_hour: 2, cpu_hour: 1}";
    Lab::with("n1:8", keys).with_cluster(|cluster| format!("{cluster}\nbudgets: [{{period: day, {budget}}}]"))
}

#[test]
fn new_jobs_wait_for_the_next_period_and_block_nobody() {
    let mut run = lab("workspace: a, gpu_hours: 8")
        .job("ended", 0, HOUR, "workspace: a, gpus: 4")
        .job("long", 0, 5 * HOUR, "workspace: a, gpus: 2")
        .job("in-time", 2 * HOUR - 1, 1, "workspace: a, gpus: 1")
        .job("late", 2 * HOUR, HOUR, "workspace: a, gpus: 8")
        .job("cpu", 3 * HOUR, 10, "workspace: a")
        .job("other", 3 * HOUR, 10 * HOUR, "workspace: b, gpus: 6")
        .run_to(4 * HOUR);
    assert_eq!(run.code("late"), "over_budget");
    assert_says(&run.reason("late").message, &["workspace `a` has spent", "8 GPU hours", "1970-01-02"]);
    let run = run.finish();
    assert_eq!(run.starts(["in-time", "cpu", "other", "late"]), [2 * HOUR - 1, 3 * HOUR, 3 * HOUR, 24 * HOUR]);
    assert!(run.victims().is_empty());
}

#[test]
fn money_counts_cpus_too_and_may_leave_shared_open() {
    let mut run = lab("user: x, money: 10, currency: EUR, when_spent: shared")
        .job("first", 0, HOUR, "workspace: a, user: x, gpus: 1, cpus: 8")
        .job("cpu", HOUR, 10, "workspace: b, user: x")
        .job("shared", HOUR, 10, "workspace: a, user: x, gpus: 1, queue: shared")
        .run();
    assert_eq!(run.starts(["shared", "cpu"]), [HOUR, 24 * HOUR]);
}

#[test]
fn an_evicted_job_resumes_and_a_waiting_one_gives_up_its_reservation() {
    let mut run = lab("workspace: a, gpu_hours: 1")
        .job("victim", 0, 3 * HOUR, "workspace: a, gpus: 4, priority: low")
        .job("gang", 1, HOUR, "workspace: a, gpus: 8, priority: low")
        .job("urgent", HOUR, 100, "workspace: b, gpus: 8, priority: high")
        .job("small", 2 * HOUR, 10 * HOUR, "workspace: b, gpus: 4, priority: low")
        .run();
    assert_eq!(run.starts(["small", "gang"]), [2 * HOUR, 24 * HOUR]);
    assert!(run.job("victim").attempts[1].start < (2 * HOUR) as f64);
}

#[test]
fn a_job_that_requeues_at_its_time_limit_waits_like_a_new_one() {
    let keys = "workspace: a, gpus: 1, time_limit: 2h, on_time_limit: requeue";
    let mut run = lab("workspace: a, gpu_hours: 1").job("endless", 0, 10 * HOUR, keys).run_to(3 * HOUR);
    assert_eq!(run.code("endless"), "over_budget");
}
