//! Lines with many shapes, many claims or many dependencies, which the planner goes through by its indexes.

use allot_core::directive::Report;
use allot_core::job::{State, WorkerEnd};
use allot_core::{JobId, NodeId, Priority, Scheduler, Time, WorkerId};

use crate::lab::Lab;
use crate::property::{Dice, for_each_seed};
use crate::rig::{Rig, request};

/// Jobs that are alike but for their CPUs and memory, on a cluster that they keep full for a day.
fn crowd(dice: &mut Dice) -> Lab {
    let node = |n| format!("{{name: n{n}, gpus: 4, cpus: 12, memory: 32Gi, labels: {{host: n{n}, all: a}}}}");
    // So many nodes make a selector of them all a wide one.
    let idle = dice.pick(&["", "{name: tiny, count: 40, cpus: 1, memory: 1Gi, labels: {all: a}}"]);
    let settings =
        dice.maybe(2, "order", &["fair", "shortest"]) + &dice.maybe(3, "limits", &["{each_user: {running_gpus: 6}}"]);
    let lab = Lab::of(&format!(
        "nodes: [{}, {}, {}, {idle}]\nallocations: [{{name: main, {settings}queues: []}}]",
        node(0),
        node(1),
        node(2)
    ));
    let lab = (0..50).fold(lab, |lab, number| {
        let keys = format!("cpus: {}, memory: {}Gi, ", 2 + dice.below(5), 1 + dice.below(15))
            + &dice.maybe(3, "gpus", &["1", "3"])
            + &dice.maybe(6, "workers", &["3"])
            + &dice.maybe(3, "node_selector", &["{host: n0}", "{host: n1}", "{all: a}"])
            + &dice.maybe(3, "time_limit", &["30m", "2h", "9h"])
            + &dice.maybe(5, "priority", &["low", "high"])
            + &dice.maybe(2, "stops_in", &["5", "20"])
            + &dice.maybe(2, "user", &["x", "y"]);
        lab.job(&format!("j{number}"), dice.below(20_000), dice.pick(&[100, 1000, 10_000, 30_000]), &keys)
    });
    let down = dice.below(30_000);
    lab.event(down, "drain: n1").event(down + 5000, "undrain: n1")
}

#[test]
fn the_invariants_hold_for_lines_of_jobs_that_differ_only_in_size() {
    for_each_seed("0..60", |seed, dice| {
        let lab = crowd(dice);
        let waits = std::panic::catch_unwind(|| lab.run().all().iter().filter(|job| job.wait > 0.0).count());
        assert!(waits.unwrap_or_else(|_| panic!("seed {seed} failed on:\n{}", lab.text())) > 5, "too few jobs waited");
    });
}

#[test]
fn an_array_takes_a_node_from_many_small_jobs_as_each_of_them_stops() {
    let lab = (0..12).fold(Lab::of("nodes: [{name: n, cpus: 12}]"), |lab, n| {
        lab.job(&format!("low{n}"), 0, 1000, &format!("priority: low, on_preempt: end, stops_in: {}", 1 + n * 5 % 12))
    });
    let jobs = lab.job("high", 10, 100, "priority: high, array: 0-11").run().all();
    let mut starts = Vec::from_iter(jobs[12..].iter().map(|job| job.attempts[0].start as u64));
    starts.sort_unstable();
    assert_eq!(starts, Vec::from_iter(11..=22));
}

fn started(scheduler: &Scheduler, id: JobId) -> usize {
    scheduler.cell().members(id).filter(|job| job.attempt().is_some()).count()
}

#[test]
fn planning_that_is_cut_short_lets_other_queues_in_and_ends_as_it_would_have() {
    let queues = "queues: [{name: q, size: {gpus: 8}, workspaces: [default]}]";
    let mut rig = Rig::new(Lab::with("n1:8 n2:8 n3:8 n4:8", queues));
    let array = rig.enter(request("array: 0-199")).unwrap();
    assert!(!rig.scheduler.plan_until(Time(0), &|| true));
    assert!((1..100).contains(&started(&rig.scheduler, array)));
    assert_eq!(rig.scheduler.next_deadline(), Some(Time(0)));
    assert_eq!(rig.scheduler.explain(array.member(150), Time(0)).unwrap().code, "planning");

    let bystander = rig.enter(request("queue: q")).unwrap();
    let mut uncut = rig.scheduler.clone();
    assert!(!rig.scheduler.plan_until(Time(0), &|| true));
    assert_eq!(started(&rig.scheduler, bystander), 1);

    while !rig.scheduler.plan_until(Time(0), &|| true) {}
    uncut.plan(Time(0));
    assert!(rig.cell().jobs().eq(uncut.cell().jobs()));
    assert_eq!((started(&rig.scheduler, array), rig.scheduler.next_deadline()), (192, None));
}

#[test]
fn a_job_that_must_start_now_or_never_is_not_left_for_the_next_turn() {
    let mut rig = Rig::new(Lab::new("n1:8 n2:8"));
    rig.enter(request("array: 0-99")).unwrap();
    let urgent = rig.enter(request("max_wait: 0")).unwrap();
    let later = rig.enter(request("array: 0-49")).unwrap();
    assert!(!rig.scheduler.plan_until(Time(0), &|| true));
    assert_eq!([urgent, later].map(|id| started(&rig.scheduler, id)), [1, 0]);
}

#[test]
fn a_job_that_loses_its_claim_after_its_max_wait_gets_a_last_try_however_it_is_planned() {
    type Loss = fn(&mut Scheduler, Time, JobId, NodeId);
    let by_priority: Loss = |scheduler, now, id, _| scheduler.prioritise(now, id, Priority::High).unwrap();
    let by_node: Loss = |scheduler, now, _, node| scheduler.set_node_down(now, node, true);
    let cases = [(by_priority, 0, false), (by_priority, 2, false), (by_node, 0, false), (by_node, 0, true)];
    for (lose, planners, is_time_up) in cases {
        let mut rig = Rig::new(Lab::new("n1:8 n2:8"));
        rig.submit("array: 0-1, gpus: 8, priority: low, grace: 100s");
        let id = rig.submit("gpus: 8, max_wait: 1s");
        rig.wait(10);
        let node = rig.cell()[id].claim.as_ref().unwrap().placement[0].node;
        rig.enter(request("array: 0-99, cpus: 0.1, priority: high")).unwrap();
        let mut scheduler = rig.scheduler;
        scheduler.leave_planning_to(planners);
        lose(&mut scheduler, rig.now, id, node);
        while !scheduler.plan_until(rig.now, &|| is_time_up) {}
        assert!(scheduler.cell().job(id).is_some_and(|job| job.claim.is_some()), "{planners} {is_time_up}");
    }
}

#[test]
fn a_job_whose_last_try_fails_expires_and_is_told_its_own_max_wait() {
    let mut rig = Rig::new(Lab::new("n1:8"));
    rig.submit("gpus: 8, priority: low, grace: 100s");
    let id = rig.submit("gpus: 8, max_wait: 1s");
    rig.wait(10);
    rig.submit("gpus: 8, priority: high");
    let ending = rig.job(id).ending.as_ref().unwrap();
    assert_eq!(ending.state, State::Expired);
    assert!(ending.cause.as_ref().unwrap().ends_with("max_wait of 1s"));
}

#[test]
fn an_array_is_changed_only_when_the_last_job_that_it_waits_for_has_ended() {
    let mut rig = Rig::new(Lab::new("n1:8"));
    let parents = [(); 3].map(|()| rig.submit(""));
    let array = rig.submit(&format!("array: 0-4, after: ['{}', '{}', '{}']", parents[0], parents[1], parents[2]));
    let revision = rig.cell()[array.member(0)].revision;
    rig.exit(parents[2], 0);
    rig.exit(parents[0], 0);
    assert_eq!(rig.cell()[array.member(0)].revision, revision);
    assert_eq!(rig.scheduler.explain(array.member(4), rig.now).unwrap().blockers, [parents[1]]);
    assert_eq!(rig.cell().doomed_by(&[parents[1]]).len(), 5);
    rig.exit(parents[1], 0);
    assert_eq!(started(&rig.scheduler, array), 5);
}

/// Takes turns in which 100 jobs may end, with room for an array that must not start. Returns the members' final states.
fn end_in_turns(mut scheduler: Scheduler, now: Time, array: JobId) -> Vec<State> {
    let bystander = scheduler.submit(now, request("gpus: 1, priority: high, max_wait: 0"), |_| Vec::new()).unwrap();
    let mut states = Vec::new();
    while !scheduler.cell().is_over(array) {
        assert!(scheduler.next_deadline().is_some_and(|at| at <= now));
        scheduler.take_turn(now, &|| false, 100);
        assert_eq!((started(&scheduler, bystander), started(&scheduler, array)), (1, 0));
        let ended = scheduler.take_outbox().finished;
        assert!((1..=100).contains(&ended.len()));
        states.extend(ended.iter().map(|job| job.state()));
        scheduler.cell().audit().unwrap();
    }
    states
}

#[test]
fn a_large_array_expires_over_several_turns_and_no_member_starts_late() {
    let mut rig = Rig::new(Lab::new("n1:8"));
    let array = rig.enter(request("array: 1-650, max_wait: 1s")).unwrap();
    assert_eq!(end_in_turns(rig.scheduler, Time(2000), array), [State::Expired; 650]);
}

#[test]
fn a_large_array_whose_dependency_has_failed_is_cancelled_over_several_turns_even_after_a_restart() {
    let mut rig = Rig::new(Lab::new("n1:8"));
    let parents = [(); 2].map(|()| rig.submit("hold: true"));
    let array = rig.submit(&format!("array: 1-650%9, after: {}, after_any: {}", parents[0], parents[1]));
    for parent in parents {
        rig.scheduler.cancel(Time(1), parent, "it is not needed");
    }
    let restarted = Scheduler::restore(rig.cell().save());
    assert!(restarted.explain(array.member(650), Time(1)).unwrap().message.contains("is being cancelled"));
    assert_eq!(end_in_turns(restarted, Time(1), array), [State::Cancelled; 650]);
}

#[test]
fn no_member_of_a_large_array_starts_once_it_has_been_cancelled() {
    let mut rig = Rig::new(Lab::new("n1:8"));
    let array = rig.submit("array: 1-651, gpus: 8");
    rig.scheduler.cancel(Time(1), array, "it is not needed");
    rig.scheduler.take_turn(Time(1), &|| false, 1);
    assert_eq!(rig.cell()[array.member(1)].state(), State::Stopping);
    let worker = WorkerId { job: array.member(1), attempt: 1, worker: 0 };
    let end = WorkerEnd::Exited { code: 143, signalled: true, note: None };
    rig.scheduler.report(Time(1), Report::Ended { worker, at: Time(1), end });
    let early = rig.scheduler.take_outbox().finished;
    assert!(early.iter().all(|job| job.state() == State::Cancelled));
    assert_eq!(end_in_turns(rig.scheduler, Time(1), array), vec![State::Cancelled; 651 - early.len()]);
}

#[test]
fn a_waiting_job_that_is_made_smaller_starts_on_room_that_was_too_small() {
    let mut rig = Rig::new(Lab::new("n1:8"));
    rig.submit("cpus: 60");
    let id = rig.submit("cpus: 8");
    let smaller = request("cpus: 4");
    let shape = smaller.shape(rig.cell().layout()).unwrap();
    rig.scheduler.update_waiting(rig.now, id, (smaller, shape), false, |_| Vec::new()).unwrap();
    rig.settle();
    assert_eq!(rig.states([id]), ["starting"]);
}
