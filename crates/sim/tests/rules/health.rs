//! Faults, quarantine and probation, and what is learned from failures.

use allot_core::cell::{Hardware, Source};

use crate::lab::{LONG, Lab, Run, assert_says};

const GPU_2: &str = "node_bad: n1, gpu: 2";

/// Returns what is quarantined or on probation.
fn doubts(run: &Run) -> Vec<String> {
    let cell = run.0.scheduler().cell();
    let all = cell.layout().node_ids().flat_map(|node| cell.status(node).quarantines.iter().map(move |it| (node, it)));
    all.map(|(node, it)| format!("{} {}", Hardware { node, gpu: it.gpu }.name(cell.layout()), it.state())).collect()
}

fn failed(run: &mut Run) -> usize {
    run.finish().0.summary().failed
}

/// Runs to the end, and returns whether anything was ever quarantined.
fn ever_quarantines(lab: &Lab) -> bool {
    let mut run = lab.run_to(0);
    while let Some(next) = run.0.next_moment() {
        run.0.run_to(next);
        if !doubts(&run).is_empty() {
            return true;
        }
    }
    false
}

#[test]
fn bad_hardware_costs_a_sweep_no_job_that_may_retry_and_at_most_three_that_may_not() {
    let places = [
        ("n1:4", GPU_2),
        ("n1:2", "node_bad: n1, gpu: 0"),
        ("n1:1 n2:1 n3:1", "node_bad: n1"),
        ("n1:2 n2:2", "node_bad: n1"),
        ("n1:8 n2:8", "node_bad: n1"),
    ];
    for (nodes, bad) in places {
        for (duration, fails_after) in [(1, "10ms"), (5, "4s"), (60, "1s"), (3600, "30s"), (7200, "4min")] {
            for (retries, most) in [(1, 0), (0, 3)] {
                let lab = Lab::new(nodes).event(0, &format!("{bad}, fails_after: {fails_after}"));
                let keys = format!("gpus: 1, array: 1-40, retries: {retries}");
                let lost = failed(&mut lab.job("sweep", 0, duration, &keys).run());
                assert!(lost <= most, "{lost} were lost on {nodes}, of {duration}s each with {retries} retries");
            }
        }
    }
}

#[test]
fn a_sweep_that_outlasts_the_probation_loses_no_more() {
    let lab = Lab::new("n1:8 n2:8").event(0, "node_bad: n1, fails_after: 4min");
    // The invariants would be checked at each of its many reviews.
    let mut simulation = lab.job("sweep", 0, 86_400, "gpus: 1, array: 1-40").load().unwrap();
    simulation.run(|_, _| {});
    assert_eq!(simulation.summary().failed, 3);
}

#[test]
fn a_retry_that_finds_only_the_same_gpu_free_is_not_lost_to_it() {
    let lab = Lab::new("n1:4").event(0, GPU_2).job("sweep", 0, 86_400, "gpus: 1, array: 1-4, retries: 1");
    assert_eq!(failed(&mut lab.run()), 0);
}

#[test]
fn a_member_that_is_at_fault_itself_comes_to_an_end_and_closes_nothing() {
    let lab = Lab::new("n1:4").job("trial", 0, 5000, "gpus: 1, array: 1-3");
    let lab = lab.job("trial", 0, 10, "gpus: 1, exit_code: 1, retries: 1");
    let mut run = lab.run();
    assert_eq!((failed(&mut run), ever_quarantines(&lab)), (1, false));
    assert!(run.all().iter().all(|job| job.attempts.len() <= 3));
}

#[test]
fn a_sweep_is_not_lost_while_the_only_free_gpu_is_the_bad_one() {
    for (retries, most) in [(1, 0), (0, 3)] {
        let lab = Lab::new("n1:4").event(0, "node_bad: n1, gpu: 3").job("theirs", 0, 86_400, "gpus: 3, user: bob");
        let mut run = lab.job("sweep", 100, 600, &format!("gpus: 1, array: 1-40, retries: {retries}")).run();
        assert_eq!(failed(&mut run), most);
        assert!(run.all().iter().all(|job| job.attempts.len() <= 3));
    }
}

#[test]
fn jobs_that_are_submitted_one_by_one_are_a_sweep_too() {
    for (gap, retries, most) in [(0, 1, 0), (0, 0, 3), (20, 1, 0), (20, 0, 14)] {
        let keys = format!("gpus: 1, retries: {retries}");
        let lab = Lab::new("n1:4").event(0, "node_bad: n1, gpu: 3");
        let lost = failed(&mut (0..40).fold(lab, |lab, n| lab.job(&format!("c{n}"), gap * n, 250, &keys)).run());
        assert!(lost <= most, "{lost} were lost, {gap}s apart with {retries} retries");
    }
}

#[test]
fn jobs_of_several_gpus_close_none_until_it_is_known_which() {
    for (gpus, retries, most) in [(4, 0, 3), (4, 1, 0), (6, 3, 0)] {
        let keys = format!("gpus: {gpus}, array: 1-12, retries: {retries}");
        let lab = Lab::new("n1:8").event(0, GPU_2).job("sweep", 0, 100, &keys);
        let mut run = lab.job("small", 5000, 100, "gpus: 1, array: 1-40, retries: 1").run_to(0);
        let mut closed = std::collections::BTreeSet::new();
        while let Some(next) = run.0.next_moment() {
            closed.extend(doubts(run.to(next.0.div_ceil(1000))).into_iter().filter(|it| it.ends_with("quarantined")));
        }
        assert_eq!(Vec::from_iter(closed), ["GPU 2 of `n1` quarantined"]);
        let lost = failed(&mut run);
        assert!(lost <= most, "{lost} of {gpus} GPUs were lost with {retries} retries");
    }
}

#[test]
fn a_job_that_always_fails_does_not_spin_on_probation() {
    let lab = Lab::new("n1:4").event(0, "fault: n1, gpu: 3").event(5, "repair: n1, gpu: 3");
    let lab = lab.job("theirs", 1, 5000, "gpus: 3").job("bad", 10, 2, "gpus: 1, exit_code: 1");
    assert_eq!(lab.run().story("bad"), "10-12 lost, 5001-5003 failed");
}

#[test]
fn two_bad_gpus_are_both_avoided_though_only_one_of_four_may_be_closed() {
    let lab = Lab::new("n1:4").event(0, GPU_2).event(0, "node_bad: n1, gpu: 3");
    let mut run = lab.job("sweep", 0, 60, "gpus: 1, array: 1-40, retries: 1").run_to(200);
    assert_eq!(doubts(&run), ["GPU 2 of `n1` quarantined", "GPU 3 of `n1` probation"]);
    assert_eq!(failed(&mut run), 0);
}

#[test]
fn a_retry_waits_a_little_for_other_hardware_and_holds_nobody_up() {
    let lab = Lab::new("n1:2").job("other", 0, 25, "gpus: 1").job("flaky", 0, 5, "gpus: 1, exit_code: 1, retries: 2");
    let mut run = lab.job("behind", 1, 2, "gpus: 1").run_to(10);
    assert_says(&run.reason("flaky").message, &["again in 25s", "GPU 1 of `n1`"]);
    assert_eq!(
        (run.start("behind"), run.finish().story("flaky")),
        (5, "0-5 failed, 25-30 failed, 30-35 failed".into())
    );
    let lab = Lab::new("n1:2").job("other", 0, LONG, "gpus: 1").job("flaky", 0, 5, "gpus: 1, exit_code: 1, retries: 1");
    assert_eq!(lab.run().story("flaky"), "0-5 failed, 35-40 failed");
    let lab = Lab::new("n1:1").job("flaky", 0, 5, "gpus: 1, exit_code: 1, retries: 1");
    assert_eq!(lab.run().story("flaky"), "0-5 failed, 5-10 failed");
}

#[test]
fn the_retries_that_it_cost_are_given_back() {
    let lab = Lab::new("n1:4").event(0, GPU_2).job("sweep", 0, 1000, "gpus: 1, array: 1-6, retries: 1");
    let mut run = lab.run_to(1700);
    let cell = run.0.scheduler().cell();
    assert!(cell.jobs().all(|job| job.retry_counters.failures == 0));
    let causes: Vec<_> = run.all().into_iter().filter_map(|job| job.attempts.first()?.facts.cause.clone()).collect();
    assert_eq!(causes, ["it exited with code 1; GPU 2 of `n1` was found to be at fault, so that spends no retry"; 3]);
}

#[test]
fn programs_that_are_at_fault_themselves_close_nothing() {
    let everywhere = Lab::new("n1:4 n2:4").job("bad", 0, 3, "gpus: 1, array: 1-200, exit_code: 1, retries: 1");
    let beside_sound_ones = everywhere.clone().job("good", 0, 20, "gpus: 1, array: 1-50, user: ann");
    let mended = (0..3).fold(Lab::new("n1:4"), |lab, n| lab.job("train", 20 * n, 2, "gpus: 1, exit_code: 1"));
    let mended = mended.job("train", 60, 100, "gpus: 1").job("train", 61, 100, "gpus: 1");
    // Three in ten fail, by their parameters, and so in no order.
    let flaky = (0..600u64).fold(Lab::new("n1:4"), |lab, n| {
        let fails = n > 8
            && n.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(17).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
                < (3 << 32) / 10;
        lab.job("trial", 0, if fails { 2 } else { 20 }, if fails { "gpus: 1, exit_code: 1" } else { "gpus: 1" })
    });
    let too_large = Lab::new("n1:4").job("batch", 0, 60, "gpus: 1, array: 1-3");
    let too_large = too_large.job("batch", 0, 1, "gpus: 1, array: 1-4, exit_code: 1");
    let slowly = Lab::new("n1:4").job("bad", 0, 100, "gpus: 1, exit_code: 1");
    let slowly = slowly.job("bad", 0, 1, "gpus: 1, array: 1-15, exit_code: 1");
    assert!(!ever_quarantines(&too_large) && !ever_quarantines(&slowly));
    for (name, lab) in [("everywhere", everywhere), ("beside", beside_sound_ones), ("mended", mended), ("flaky", flaky)]
    {
        assert!(!ever_quarantines(&lab), "{name}");
    }
}

#[test]
fn one_user_closes_hardware_to_others_only_once_and_a_second_for_longer() {
    let lab = Lab::new("n1:4").event(0, GPU_2).job("sweep", 0, 100, "gpus: 1, array: 1-200, user: ann");
    let mut run = lab.job("theirs", 2000, 1000, "gpus: 1, array: 1-2, user: bob, priority: high").run_to(300);
    assert_eq!(doubts(&run), ["GPU 2 of `n1` quarantined"]);
    run.restart();
    assert_eq!(doubts(run.to(1999)), ["GPU 2 of `n1` probation"]);
    assert_eq!(doubts(run.to(3100)), ["GPU 2 of `n1` quarantined"]);
    let closure = &run.0.scheduler().cell().status(allot_core::NodeId(0)).quarantines[0];
    assert_eq!((&closure.source, (closure.until.unwrap() - closure.since).0), (&Source::Failures(None), 1_200_000));
    assert_eq!(failed(&mut run), 3);
}

#[test]
fn many_users_whose_jobs_run_only_once_are_enough() {
    let lab = Lab::new("n1:1 n2:1").event(0, "node_bad: n1").job("fine", 5, 20, "gpus: 1");
    let lab = (0..12).fold(lab, |lab, n| lab.job(&format!("j{n}"), 30 * n, 15, &format!("gpus: 1, user: u{}", n % 3)));
    assert_eq!(doubts(&lab.run_to(400)), ["node `n1` quarantined"]);
}

#[test]
fn a_fault_requeues_from_the_checkpoint_and_large_jobs_keep_off_the_probation() {
    let lab = |keys| {
        let lab = Lab::with("n1:8 n2:8", keys).event(100, "fault: n1").event(500, "repair: n1");
        lab.job("hit", 0, 300, "gpus: 8, checkpoint_every: 30").job("large", 600, 10, "gpus: 8").job(
            "gang",
            700,
            10,
            "gpus: 8, workers: 2",
        )
    };
    let mut run = lab("queues: []").run_to(0);
    run.0.run(|_, _| {});
    assert_eq!(
        (run.story("hit"), run.node("large"), run.start("gang")),
        ("0-100 lost, 100-310 succeeded".into(), "n2".into(), 700)
    );
    assert_eq!((run.0.summary().faults, run.0.summary().work_lost_to_faults, run.0.summary().end), (1, 80.0, 710.0));
    assert_eq!(doubts(&lab("queues: []").run_to(90_000)), [""; 0]);
    assert_eq!(lab("probation: 0s").run().node("large"), "n1");
}

#[test]
fn a_job_that_needs_a_quarantined_gpu_reserves_nothing_and_says_why() {
    let lab = Lab::new("n1:4").event(0, "fault: n1, gpu: 3").event(100, "repair: n1, gpu: 3");
    let mut run = lab.job("all", 1, 10, "gpus: 4").job("small", 2, 10, "gpus: 3").run_to(50);
    assert_says(&run.reason("all").message, &["GPU 3 of `n1` (quarantined: it has a fault)"]);
    assert_eq!(run.finish().starts(["small", "all"]), [2, 100]);
}
