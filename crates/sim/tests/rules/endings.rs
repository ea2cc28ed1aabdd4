//! Endings and faults. Where workers must differ, the test reports for them itself.

use allot_core::directive::{Directive, Report};
use allot_core::job::{Job, Outcome, State, WorkerEnd};
use allot_core::{JobId, Scheduler, Span, Time, WorkerId};

use crate::lab::{LONG, Lab, assert_says};

/// A scheduler whose first job has started, with the test as its executor.
struct ByHand {
    scheduler: Scheduler,
    now: Time,
    finished: Vec<Job>,
}

const FIRST: fn() -> JobId = || JobId::from_serial(1);

fn exit(code: i32) -> WorkerEnd {
    WorkerEnd::Exited { code, signalled: false, note: None }
}

impl ByHand {
    /// A second job waits for the same room.
    fn new(keys: &str) -> ByHand {
        let run = Lab::new("n1:8").job("first", 0, LONG, keys).job("second", 0, LONG, "gpus: 8").run_to(0);
        ByHand { scheduler: run.0.scheduler().clone(), now: Time(0), finished: Vec::new() }
    }

    fn end(&mut self, attempt: u32, worker: u32, end: WorkerEnd) -> Vec<Directive> {
        self.scheduler
            .report(self.now, Report::Ended { worker: WorkerId { job: FIRST(), attempt, worker }, at: self.now, end });
        self.plan()
    }

    fn plan(&mut self) -> Vec<Directive> {
        self.scheduler.plan(self.now);
        self.scheduler.cell().audit().unwrap();
        let outbox = self.scheduler.take_outbox();
        self.finished.extend(outbox.finished.into_iter().map(std::sync::Arc::unwrap_or_clone));
        outbox.directives
    }

    fn first(&self) -> &Job {
        self.scheduler.cell().job(FIRST()).or(self.finished.first()).unwrap()
    }

    fn outcomes(&self) -> Vec<Outcome> {
        self.first().attempts.iter().filter_map(|attempt| Some(attempt.result.as_ref()?.outcome)).collect()
    }

    fn second(&self) -> State {
        self.scheduler.cell()[JobId::from_serial(2)].state()
    }
}

#[test]
fn a_job_succeeds_when_all_its_workers_exit_0_and_holds_its_room_until_then() {
    let mut hand = ByHand::new("workers: 2, gpus: 4");
    assert_eq!(hand.end(1, 0, exit(0)), []);
    assert_eq!((hand.first().state(), hand.second()), (State::Running, State::Pending));
    hand.end(1, 1, exit(0));
    assert_eq!(
        (hand.first().state(), hand.first().exit_code(), hand.second()),
        (State::Succeeded, Some(0), State::Starting)
    );
}

#[test]
fn one_failing_worker_stops_the_others_and_its_code_is_the_jobs() {
    let mut hand = ByHand::new("workers: 2, gpus: 4");
    let other = WorkerId { job: FIRST(), attempt: 1, worker: 0 };
    assert_eq!(hand.end(1, 1, exit(3)), [Directive::Stop { worker: other, kill_at: Time(30_000) }]);
    assert_eq!((hand.first().state(), hand.second()), (State::Stopping, State::Pending));
    hand.end(1, 0, exit(143));
    assert_eq!((hand.first().state(), hand.first().exit_code()), (State::Failed, Some(3)));
}

#[test]
fn a_lost_worker_makes_the_attempt_lost_even_after_a_failure_and_spends_no_retry() {
    let mut hand = ByHand::new("workers: 2, gpus: 4");
    hand.end(1, 0, exit(1));
    hand.end(1, 1, WorkerEnd::Lost("the machine restarted".into()));
    assert_eq!((hand.outcomes(), hand.first().state()), (vec![Outcome::Lost], State::Starting));
}

#[test]
fn a_late_or_repeated_report_cannot_change_a_newer_attempt() {
    let mut hand = ByHand::new("gpus: 8, retries: 1");
    hand.end(1, 0, exit(1));
    let before = hand.first().clone();
    for (attempt, worker) in [(1, 0), (2, 7), (3, 0)] {
        assert_eq!(hand.end(attempt, worker, exit(9)), []);
    }
    assert_eq!((hand.first(), before.attempts.len()), (&before, 2));
}

#[test]
fn a_failure_alone_spends_retries() {
    let mut run =
        Lab::new("n1:8").job("plain", 0, 10, "exit_code: 7").job("keen", 0, 10, "exit_code: 7, retries: 2").run();
    assert_eq!([run.story("plain"), run.story("keen")], ["0-10 failed", "0-10 failed, 10-20 failed, 20-30 failed"]);
    assert_eq!((run.state("keen"), run.job("keen").facts.exit_code), ("failed".into(), Some(7)));
}

#[test]
fn restart_always_keeps_a_service_running_whatever_its_exit_with_backoff() {
    for (code, outcome) in [(0, "succeeded"), (1, "failed")] {
        let keys = format!("restart: always, exit_code: {code}");
        let mut run = Lab::new("n1:8").job("service", 0, 10, &keys).event(40, "cancel: service").run_to(22);
        assert_eq!(run.code("service"), "backing_off");
        assert_eq!(
            run.finish().story("service"),
            format!("0-10 {outcome}, 11-21 {outcome}, 23-33 {outcome}, 37-40 cancelled")
        );
    }
}

#[test]
fn a_time_limit_counts_for_each_attempt_and_ends_the_job() {
    let mut run = Lab::new("n1:8")
        .job("late", 0, 200, "gpus: 8, priority: low, time_limit: 100, retries: 3")
        .job("high", 60, 10, "gpus: 8")
        .job("exact", 0, 100, "time_limit: 100")
        .run();
    assert_eq!(
        [run.story("late"), run.state("late"), run.state("exact")],
        ["0-60 preempted, 70-170 timed_out", "timed_out", "succeeded"]
    );
}

#[test]
fn max_wait_expires_a_job_that_has_not_started_and_0s_means_now_or_never() {
    let mut run = Lab::with("n1:8", "backfill: false, queues: []")
        .job("now", 0, 100, "gpus: 6, max_wait: 0s")
        .job("never", 0, 10, "gpus: 8, max_wait: 0s")
        .job("next", 0, 10, "gpus: 1, max_wait: 0s")
        .job("brief", 1, 10, "gpus: 8, max_wait: 50")
        .job("just", 2, 10, "gpus: 8, max_wait: 98")
        .run();
    assert_eq!(run.starts(["now", "next", "just"]), [0, 0, 100]);
    assert_eq!(
        ["never", "brief"].map(|name| (run.state(name), run.job(name).end)),
        [("expired".into(), Some(0.0)), ("expired".into(), Some(51.0))]
    );
}

#[test]
fn a_job_that_has_started_once_does_not_expire() {
    let mut run =
        Lab::new("n1:8").job("low", 0, 50, "gpus: 8, priority: low, max_wait: 5").job("high", 10, 100, "gpus: 8").run();
    assert_eq!(run.state("low"), "succeeded");
}

#[test]
fn after_waits_for_success_and_after_any_for_any_ending() {
    let mut run = Lab::new("n1:8")
        .job("good", 0, 10, "")
        .job("bad", 0, 20, "exit_code: 1")
        .job("next", 0, 1, "after: good")
        .job("doomed", 0, 1, "after: [good, bad]")
        .job("chain", 0, 1, "after: doomed")
        .job("anyway", 0, 1, "after_any: [bad, chain]")
        .job("early", 0, 1, "after: late")
        .job("late", 50, 1, "after: bad")
        .job("past", 50, 1, "after: good, after_any: bad")
        .run();
    assert_eq!(run.starts(["next", "anyway", "past"]), [10, 20, 50]);
    assert_eq!(["doomed", "chain", "late"].map(|name| run.state(name)), ["cancelled"; 3]);
    assert_says(&run.reason("doomed").message, &["job 2", "failed"]);
    run.assert_refused("early", &["`late`", "already submitted"]);
}

#[test]
fn a_job_can_wait_for_a_failure_its_namesakes_a_moment_or_its_own_member() {
    let mut run = Lab::new("n1:8")
        .job("good", 0, 10, "")
        .job("bad", 0, 20, "exit_code: 1")
        .job("mixed", 0, 30, "array: 0-2%1")
        .job("rescue", 0, 1, "after_failure: bad")
        .job("needless", 0, 1, "after_failure: good")
        .job("each", 0, 1, "array: 0-2, after_each: mixed")
        .job("any", 0, 1, "after_failure: mixed")
        .job("late", 70, 1, "array: 0-2, after_each: mixed")
        .job("too_late", 70, 1, "after_failure: good")
        .job("timed", 0, 1, "begin: '1970-01-01T00:00:44Z'")
        .job("one", 0, 15, "")
        .job("one", 1, 15, "singleton: true")
        .job("one", 2, 15, "singleton: true")
        .run_to(40);
    assert_eq!(run.code("timed"), "begin_time");
    let second = run.id("mixed").member(1);
    run.0.intervene(|scheduler, now| scheduler.cancel(now, second, "a test"));
    run.restart();
    let starts = |run: &mut crate::lab::Run, name: &str| {
        let named = run.finish().all().into_iter().filter(|job| job.facts.name == name);
        named.map(|job| job.attempts.first().map(|first| first.start as u64)).collect::<Vec<_>>()
    };
    assert_eq!(starts(&mut run, "each"), [Some(30), None, Some(70)]);
    assert_eq!(starts(&mut run, "late"), [Some(70), None, Some(70)]);
    assert_eq!(starts(&mut run, "one"), [Some(0), Some(15), Some(30)]);
    assert_eq!(run.starts(["rescue", "any", "timed"]), [20, 70, 44]);
    assert_eq!(["needless", "too_late"].map(|name| run.state(name)), ["cancelled"; 2]);
}

#[test]
fn a_spread_gang_waits_for_a_node_each_unless_its_queue_has_too_few() {
    let mut run = Lab::new("n1:8 n2:8")
        .job("blocker", 0, 10, "gpus: 8, exclude_nodes: n1")
        .job("apart", 1, 5, "workers: 2, gpus: 1, spread: true")
        .job("many", 20, 5, "workers: 3, gpus: 1, spread: true")
        .run();
    assert_eq!((run.node("blocker"), run.starts(["apart", "many"])), ("n2".to_owned(), [10, 20]));
}

#[test]
fn an_array_keeps_to_its_limit_and_its_id_stands_for_all_its_members() {
    let mut run = Lab::new("n1:8")
        .job("array", 0, 10, "array: 0-4%2")
        .job("after", 0, 1, "after: array")
        .job("endless", 0, LONG, "array: 0-2%1")
        .event(5, "cancel: endless")
        .run();
    let of = |run: &mut crate::lab::Run, name: &str| {
        run.all().into_iter().filter(|job| job.facts.name == name).collect::<Vec<_>>()
    };
    assert_eq!(
        of(&mut run, "array").iter().map(|job| job.attempts[0].start).collect::<Vec<_>>(),
        [0.0, 0.0, 10.0, 10.0, 20.0]
    );
    assert_eq!(
        of(&mut run, "endless").iter().map(|job| (job.end, job.attempts.len())).collect::<Vec<_>>(),
        [(Some(5.0), 1), (Some(5.0), 0), (Some(5.0), 0)]
    );
    assert_eq!(run.start("after"), 30);
}

#[test]
fn a_launch_fault_frees_its_room_backs_off_and_spends_no_retry_but_not_for_ever() {
    let mut hand = ByHand::new("gpus: 8");
    let fault = || WorkerEnd::LaunchFault("no more processes".into());
    hand.end(1, 0, fault());
    assert_eq!((hand.first().state(), hand.second()), (State::Pending, State::Starting));
    hand.scheduler.cancel(hand.now, JobId::from_serial(2), "");
    let second = WorkerId { job: JobId::from_serial(2), attempt: 1, worker: 0 };
    hand.scheduler.report(hand.now, Report::Ended { worker: second, at: hand.now, end: WorkerEnd::NeverLaunched });
    hand.plan();
    hand.finished.clear();

    let mut pauses = Vec::new();
    while let Some(next) = hand.scheduler.next_deadline() {
        pauses.push(next - hand.now);
        hand.now = next;
        hand.plan();
        hand.end(pauses.len() as u32 + 1, 0, fault());
    }
    assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64].map(Span::secs));
    assert_eq!((hand.first().state(), hand.first().retry_counters.failures), (State::Failed, 0));
    assert_says(hand.first().ending.as_ref().unwrap().cause.as_ref().unwrap(), &["no more processes"]);
}

#[test]
fn a_job_that_can_never_launch_fails_at_once_with_the_cause() {
    let mut hand = ByHand::new("gpus: 8, retries: 5");
    hand.end(1, 0, WorkerEnd::Unlaunchable { code: 127, cause: "there is no program".into() });
    assert_eq!(
        (hand.first().state(), hand.first().exit_code(), hand.second()),
        (State::Failed, Some(127), State::Starting)
    );
}

#[test]
fn a_node_that_flaps_takes_no_new_work_and_restarts_nothing() {
    let mut run = Lab::new("n1:8")
        .job("old", 0, 1000, "gpus: 4")
        .job("brief", 0, 50, "")
        .event(10, "node_down: n1")
        .job("new", 20, 10, "gpus: 4")
        .event(100, "node_up: n1")
        .run();
    assert_eq!(
        [run.story("old"), run.story("brief"), run.story("new")],
        ["0-1000 succeeded", "0-100 succeeded", "100-110 succeeded"]
    );
}

#[test]
fn a_silent_nodes_workers_are_lost_after_a_stated_time_and_are_killed_before_their_room_is_reused() {
    let mut run = Lab::with("n1:8 n2:8", "node_timeout: 5m")
        .job("old", 0, 1000, "gpus: 8, stops_in: 20")
        .event(10, "node_down: n1")
        .job("new", 400, 10, "gpus: 8")
        .event(610, "node_up: n1")
        .run_to(500);
    assert_eq!(run.0.running_workers().count(), 2, "the one exception to never running a job twice at once");
    run.restart();
    assert_eq!(
        [run.finish().story("old"), run.story("new"), run.node("new")],
        ["0-310 lost, 310-1310 succeeded", "610-620 succeeded", "n1"]
    );
}

#[test]
fn a_job_that_is_wholly_on_silent_nodes_waits_until_it_is_known_to_be_gone() {
    let lab = || Lab::new("n1:8 n2:8").job("a", 0, 5000, "gpus: 8").event(10, "node_down: n1");
    assert_eq!(lab().event(4000, "node_up: n1").run().story("a"), "0-5000 succeeded");
    assert_eq!(lab().event(1000, "cancel: a").run().story("a"), "0-1000 lost");

    let mut run = lab().run_to(1000);
    let id = run.id("a");
    assert_says(
        &run.0.scheduler().explain_silence(id, run.0.now()).unwrap().message,
        &[&format!("`allot give-up {id}`")],
    );
    run.0.intervene(|scheduler, now| scheduler.give_up(now, id, "ana")).unwrap();
    assert_eq!(run.finish().story("a"), "0-1000 lost, 1000-6000 succeeded");
}

#[test]
fn a_gang_is_given_up_only_while_it_has_workers_on_a_node_that_answers() {
    let lab = || Lab::new("n1:8 n2:8 n3:8").job("gang", 0, 5000, "workers: 2, gpus: 8").event(10, "node_down: n1");
    assert_eq!(lab().run().story("gang"), "0-310 lost, 310-5310 succeeded");
    let both = lab().event(20, "node_down: n2").event(1000, "node_up: n2");
    assert_eq!(both.run().story("gang"), "0-1000 lost, 1000-6000 succeeded");
}

#[test]
fn the_time_until_workers_are_lost_is_set_for_each_allocation() {
    let mut run = Lab::with("n1:8 n2:8 n3:8", "node_timeout: 1m")
        .job("gang", 0, 100, "workers: 2, gpus: 8, stops_in: 5")
        .event(10, "node_down: n1")
        .run();
    assert_eq!(run.story("gang"), "0-75 lost, 75-175 succeeded");
}

#[test]
fn a_drained_node_finishes_its_work_and_takes_no_more() {
    let mut run = Lab::new("n1:8")
        .job("old", 0, 1000, "gpus: 1")
        .event(10, "drain: n1")
        .job("new", 20, 10, "gpus: 1")
        .event(2000, "undrain: n1")
        .run();
    assert_eq!((run.story("old"), run.start("new")), ("0-1000 succeeded".into(), 2000));
}

#[test]
fn a_cancel_outranks_an_eviction_that_is_under_way() {
    let mut run = Lab::new("n1:8")
        .job("low", 0, 100, "gpus: 8, priority: low, stops_in: 20")
        .job("high", 10, 10, "gpus: 8")
        .event(15, "cancel: low")
        .run();
    assert_eq!([run.story("low"), run.state("low")], ["0-30 cancelled", "cancelled"]);
}

#[test]
fn a_worker_lost_across_its_time_limit_requeues() {
    let mut run =
        Lab::with("n1:8 n2:8", "node_timeout: 5m").job("a", 0, 100, "time_limit: 200").event(50, "node_down: n1").run();
    assert_eq!(run.story("a"), "0-350 lost, 350-450 succeeded");
}

#[test]
fn a_job_that_is_lost_again_and_again_backs_off() {
    let mut hand = ByHand::new("gpus: 8");
    for (attempt, pause) in [(1, None), (2, Some(Time(1000)))] {
        hand.end(attempt, 0, WorkerEnd::Lost("its supervisor was killed".into()));
        assert_eq!(hand.first().not_before, pause);
    }
}
