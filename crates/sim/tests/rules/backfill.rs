//! The order of the line, reservations, and who may pass.

use crate::lab::{LONG, Lab, Run, assert_says};

const STRICT: &str = "backfill: false, queues: []";

fn reserved(run: &mut Run, name: &str) -> Vec<String> {
    let id = run.id(name);
    let reserved_nodes = run.0.scheduler().cell()[id].reserved_nodes().iter();
    reserved_nodes.map(|reserved_node| run.layout()[reserved_node.node].machine.name.clone()).collect()
}

#[test]
fn the_line_is_ordered_by_priority_then_arrival() {
    let mut run = Lab::new("n1:8")
        .job("busy", 0, 10, "gpus: 8, priority: high")
        .job("low", 1, 10, "gpus: 8, priority: low")
        .jobs("medium", 2, (2, 1), 10, "gpus: 8")
        .job("high", 5, 10, "gpus: 8, priority: high")
        .run();
    assert_eq!(run.starts(["high", "medium0", "medium1", "low"]), [10, 20, 30, 40]);
}

#[test]
fn without_backfill_nothing_passes_a_job_that_cannot_start() {
    let lab = |keys| {
        Lab::with("n1:8", keys).job("busy", 0, 100, "gpus: 4").job("big", 1, 10, "gpus: 8").job(
            "small",
            2,
            1,
            "priority: low",
        )
    };
    assert_eq!(lab(STRICT).run().start("small"), 100);
    assert_eq!(lab("queues: []").run().start("small"), 2);
    assert_eq!(lab("backfill: false, queues: [{name: default, backfill: true}]").run().start("small"), 2);
}

#[test]
fn a_job_that_waits_for_anything_but_room_blocks_nobody() {
    for order in [STRICT, "queues: []"] {
        let mut run = Lab::with("n1:8 big:16 huge:32", order)
            .job("busy", 0, LONG, "gpus: 1, time_limit: 2d")
            .job("dependency", 0, 10, "gpus: 8, after: busy")
            .job("held", 0, 10, "gpus: 8, hold: true")
            .event(1, "drain: huge")
            .event(1, "node_down: big")
            .job("never_fits", 2, 10, "gpus: 32")
            .edit(3, "nodes: [n1, big]")
            .job("nodes_down", 4, 10, "gpus: 16")
            .job("limit_reached", 4, LONG, "gpus: 4, array: 0-1%1")
            .job("last", 5, 10, "gpus: 1")
            .run_to(5);
        let codes: Vec<String> = run.all().into_iter().filter_map(|job| Some(job.facts.reason?.code)).collect();
        assert_eq!(codes, ["dependency", "held", "never_fits", "nodes_down", "limit_reached"]);
        assert_eq!(run.start("last"), 5);
    }
}

#[test]
fn the_first_blocked_job_reserves_the_nodes_that_clear_earliest_by_time_limits() {
    let mut run = Lab::new("n1:8 n2:8 n3:8 n4:8")
        .job("a", 0, LONG, "gpus: 5, time_limit: 300")
        .job("b", 0, LONG, "gpus: 5")
        .job("c", 0, LONG, "gpus: 5, time_limit: 100")
        .job("d", 0, LONG, "gpus: 5, time_limit: 200")
        .job("gang", 1, 10, "workers: 2, gpus: 8")
        .run_to(1);
    assert_eq!(reserved(&mut run, "gang"), ["n3", "n4"]);
}

#[test]
fn then_those_whose_oldest_job_started_most_recently() {
    let mut run = Lab::new("n1:8 n2:8 n3:8")
        .jobs("busy", 3, (0, 10), LONG, "gpus: 5")
        .job("newest", 30, LONG, "gpus: 1")
        .job("big", 40, 10, "gpus: 8")
        .run_to(40);
    assert_eq!((run.node("newest"), reserved(&mut run, "big")), ("n1".into(), vec!["n3".into()]));
}

#[test]
fn only_the_queues_own_part_of_a_node_is_reserved() {
    let mut run = Lab::with("n1:8", "queues: [{name: q, size: {gpus: 4}, workspaces: [default]}]")
        .job("busy", 0, 100, "queue: q, gpus: 2, time_limit: 100")
        .job("big", 1, 10, "queue: q, gpus: 4")
        .job("default", 2, LONG, "gpus: 2")
        .job("guest", 2, LONG, "queue: shared, priority: shared-low, gpus: 2")
        .run();
    assert_eq!((run.starts(["default", "guest"]), run.place("guest")), ([2, 2], "n1[6, 7]".into()));
}

#[test]
fn a_reservation_is_kept_across_a_restart_and_when_another_node_comes_to_look_better() {
    let mut run = Lab::new("n1:8 n2:8")
        .job("a", 0, 50, "gpus: 5, time_limit: 900")
        .job("b", 0, LONG, "gpus: 5, time_limit: 500")
        .job("brief", 1, 100, "gpus: 3, time_limit: 100")
        .job("big", 2, 10, "gpus: 8")
        .run_to(2);
    assert_eq!(reserved(&mut run, "big"), ["n2"]);
    run.to(60).restart();
    assert_eq!(reserved(&mut run, "big"), ["n2"]);
}

#[test]
fn a_node_is_exchanged_for_one_that_has_room_now_or_when_it_becomes_unusable() {
    let lab = || {
        Lab::new("n1:8 n2:8 n3:8")
            .job("a", 0, LONG, "gpus: 8, time_limit: 100")
            .job("b", 0, LONG, "gpus: 8, time_limit: 200")
            .job("c", 0, 50, "gpus: 8, time_limit: 300")
            .job("gang", 1, 10, "workers: 2, gpus: 8")
    };
    let mut run = lab().run_to(1);
    assert_eq!(reserved(&mut run, "gang"), ["n1", "n2"]);
    assert_eq!(reserved(run.to(50), "gang"), ["n1", "n3"]);
    assert_eq!(reserved(&mut lab().event(10, "drain: n1").run_to(10), "gang"), ["n2", "n3"]);
}

#[test]
fn a_later_blocked_job_reserves_too_if_it_can_use_none_of_the_reserved_nodes() {
    let mut run = Lab::of("nodes: [{name: a, gpus: 8, gpu_model: a}, {name: b, gpus: 8, gpu_model: b}]")
        .job("on-a", 0, LONG, "gpus: 4, gpu_model: a, time_limit: 100")
        .job("on-b", 0, LONG, "gpus: 4, gpu_model: b, time_limit: 100")
        .job("first", 1, 10, "gpus: 8, gpu_model: a")
        .job("either", 2, 10, "gpus: 8")
        .job("other", 3, 10, "gpus: 8, gpu_model: b")
        .run_to(3);
    assert_eq!(["first", "either", "other"].map(|name| reserved(&mut run, name).join(" ")), ["a", "", "b"]);
}

#[test]
fn later_jobs_use_all_other_room_freely() {
    let mut run = Lab::new("n1:8 n2:8")
        .job("a", 0, 100, "gpus: 5, time_limit: 100")
        .job("b", 0, 900, "gpus: 5, time_limit: 900")
        .job("big", 1, 10, "gpus: 8")
        .job("later", 2, LONG, "gpus: 3")
        .run();
    assert_eq!((run.starts(["later", "big"]), run.node("later")), ([2, 100], "n2".into()));
}

#[test]
fn a_job_that_ends_by_the_reservations_start_may_pass_even_behind_longer_ones_of_its_shape() {
    let mut run = Lab::new("n1:8")
        .job("busy", 0, 100, "gpus: 4, time_limit: 100")
        .job("big", 1, 10, "gpus: 8")
        .job("endless", 10, 5, "gpus: 1")
        .job("too-long", 10, 5, "gpus: 1, time_limit: 91")
        .job("just", 10, 90, "gpus: 1, time_limit: 90")
        .run();
    assert_eq!(run.starts(["just", "big", "endless", "too-long"]), [10, 100, 110, 110]);
}

#[test]
fn a_job_that_the_blocked_one_may_evict_may_pass_except_shared_low() {
    for order in ["queues: []", "queues: [{name: default, backfill: false}]"] {
        let mut run = Lab::with("n1:8", order)
            .job("busy", 0, 100, "gpus: 4, time_limit: 100")
            .job("big", 1, 10, "gpus: 8")
            .job("scavenger", 2, 5, "gpus: 1, queue: shared, priority: shared-low, time_limit: 5")
            .job("guest", 3, LONG, "gpus: 1, queue: shared")
            .job("low", 4, LONG, "gpus: 1, priority: low")
            .run();
        let low = if order.contains("false") { 110 } else { 4 };
        assert_eq!(run.starts(["guest", "low", "big", "scavenger"]), [3, low, 100, 110]);
    }
}

#[test]
fn while_the_start_is_unknown_any_job_may_pass_and_after_that_the_room_drains() {
    let mut run = Lab::new("n1:8")
        .job("old", 0, 100, "gpus: 4")
        .job("big", 1, 10, "gpus: 8")
        .job("second", 50, 200, "gpus: 2")
        .job("third", 150, 1, "gpus: 1")
        .job("limited", 150, 1, "gpus: 1, time_limit: 1")
        .run();
    assert_eq!(run.starts(["second", "big", "third", "limited"]), [50, 250, 260, 260]);
}

#[test]
fn an_endless_job_on_room_that_is_not_needed_leaves_the_start_known() {
    let mut run = Lab::new("n1:8")
        .job("service", 0, LONG, "gpus: 1")
        .job("busy", 0, 100, "gpus: 5, time_limit: 100")
        .job("big", 1, 10, "gpus: 7")
        .job("endless", 2, 500, "gpus: 1")
        .job("short", 2, 50, "gpus: 1, time_limit: 50")
        .run();
    assert_eq!(run.starts(["short", "big", "endless"]), [2, 100, 110]);
}

#[test]
fn small_jobs_with_limits_do_not_starve_a_big_one() {
    let mut run = Lab::new("n1:8")
        .jobs("small", 60, (0, 70), 590, "gpus: 1, time_limit: 10m")
        .job("big", 1000, 10, "gpus: 8")
        .run();
    assert!(run.start("big") <= 1000 + 600 + 30);
}

#[test]
fn once_it_has_reserved_a_job_waits_for_at_most_two_generations() {
    for workers in [1, 2, 3] {
        let mut run = Lab::new("n1:4 n2:4 n3:4")
            .jobs("small", 12, (0, 8), 100, "gpus: 1")
            .job("big", 95, 10, &format!("workers: {workers}, gpus: 4"))
            .job("stream", 96, 100, "gpus: 1, array: 0-99")
            .run();
        assert!(run.start("big") <= 95 + 2 * 100, "{workers} workers: {}", run.start("big"));
    }
}

#[test]
fn a_blocked_line_does_not_hold_up_a_job_that_needs_other_hardware() {
    let mut run = Lab::new("gpu:8 cpu:0")
        .job("many", 0, LONG, "gpus: 8, time_limit: 2d, array: 0-10000")
        .job("cpu", 10, 5, "")
        .run_to(10);
    assert_eq!((run.start("cpu"), run.node("cpu")), (10, "cpu".into()));
}

#[test]
fn a_reservation_keeps_its_date_through_a_flap_of_its_only_node() {
    let mut run = Lab::new("n1:8")
        .job("old", 0, 100, "gpus: 4")
        .job("big", 1, 10, "gpus: 8")
        .job("second", 2, 300, "gpus: 4")
        .event(150, "node_down: n1")
        .event(151, "node_up: n1")
        .job("third", 160, 1000, "gpus: 4")
        .run();
    assert_eq!(run.starts(["big", "third"]), [302, 312]);
}

#[test]
fn a_job_that_must_evict_in_order_to_pass_counts_its_victims_grace() {
    let start = |limit: u64| {
        Lab::new("n1:8")
            .job("busy", 0, 600, "gpus: 4, time_limit: 600")
            .job("low", 0, LONG, "gpus: 4, priority: low, stops_in: 100, grace: 100, on_preempt: end")
            .job("big", 1, 10, "gpus: 8")
            .job("passer", 10, limit, &format!("gpus: 4, time_limit: {limit}"))
            .run()
            .starts(["passer", "big"])
    };
    assert_eq!([start(490), start(491)], [[110, 600], [710, 700]]);
}

#[test]
fn a_reservation_in_shared_holds_on_a_divided_node() {
    let mut run = Lab::with("n1:8", "queues: [{name: q, size: {gpus: 4}}]")
        .job("busy", 0, 100, "queue: shared, gpus: 1, time_limit: 100")
        .job("big", 1, 10, "queue: shared, gpus: 8")
        .job("small", 2, 500, "queue: shared, gpus: 1")
        .run();
    assert_eq!(run.starts(["big", "small"]), [100, 110]);
}

const HOUR: u64 = 3600;

/// `second` waits behind `first`, which ends after an hour. By then `passer` holds half of a node for a day.
fn two_gangs() -> Lab {
    Lab::new("n1:8 n2:8")
        .job("old", 0, HOUR, "gpus: 8")
        .job("older", 0, HOUR, "gpus: 4")
        .job("first", 1, 10, "gpus: 8")
        .job("second", 2, 10, "workers: 2, gpus: 8")
        .job("passer", 3, 24 * HOUR, "gpus: 4")
}

#[test]
fn room_that_a_later_job_holds_is_lent_to_any_job_then_to_brief_ones_and_then_to_none() {
    let mut run = two_gangs()
        .job("early", 3 * HOUR, 10, "gpus: 1")
        .job("unknown", 5 * HOUR, 10, "gpus: 1, user: new")
        .job("limited", 6 * HOUR, 10, "gpus: 1, user: new, time_limit: 1h")
        .job("expected", 7 * HOUR, 10, "gpus: 1, expected_duration: 20m")
        .job("late", 13 * HOUR, 10, "gpus: 1, time_limit: 1m")
        .run_to(8 * HOUR);
    assert_says(&run.reason("unknown").message, &["reserved", "sure to end within 1h"]);
    let after_second = 24 * HOUR + 13;
    assert_eq!(
        run.finish().starts(["early", "unknown", "limited", "expected", "late"]),
        [3 * HOUR, after_second, 6 * HOUR, 7 * HOUR, after_second]
    );
}

#[test]
fn a_job_is_brief_if_its_users_jobs_have_been_and_may_then_overrun() {
    let history = |seconds| two_gangs().job("past", HOUR + 100, seconds, "gpus: 1, user: x");
    let story = |seconds| history(seconds).job("next", 6 * HOUR, 2 * HOUR, "gpus: 1, user: x").run().story("next");
    assert_eq!([story(60), story(2 * HOUR)], ["21600-28800 succeeded", "86413-93613 succeeded"]);
}

#[test]
fn room_is_lent_for_as_long_as_a_job_that_came_first_holds_it() {
    let lab = Lab::new("n1:8").job("old", 0, 24 * HOUR, "gpus: 4").job("big", 1, 10, "gpus: 8");
    assert_eq!(lab.job("late", 20 * HOUR, 10, "gpus: 1").run().start("late"), 20 * HOUR);
}
