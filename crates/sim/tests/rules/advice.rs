//! Advice from history.

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_sim::advice::{Advice, Adviser};

use crate::lab::Lab;

fn advise(lab: Lab) -> Advice {
    let adviser = Adviser::new(parse::yaml::<ClusterFile>(&lab.text(), "it").unwrap().into()).unwrap();
    let effects = adviser.changes.iter().map(|change| adviser.simulate(Some(change)).unwrap()).collect();
    let unchanged = adviser.simulate(None).unwrap().unwrap();
    adviser.conclude(unchanged, effects)
}

const JOB: &str = "gpus: 8, allocation: main, queue: q";

fn lab(nodes: u32, size: u32) -> Lab {
    Lab::of(&format!(
        "nodes: [{{name: n, count: {nodes}, gpus: 8}}]
allocations: [{{name: main, price: {{currency: USD, gpu_hour: 1}}, queues: [{{name: q, size: {{gpus: {size}}}, workspaces: [default]}}], workspaces: [default]}}]"
    ))
}

#[test]
fn a_crowded_queue_beside_an_idle_one_is_told_to_borrow_or_grow() {
    let advice = advise(lab(4, 16).jobs("j", 30, (0, 30), 100, JOB));
    let names = Vec::from_iter(advice.changes.iter().map(|it| &*it.change));
    assert_eq!(names[..2], ["allocation main: let queues borrow", "queue main/q: resize to 32 GPUs"]);
    assert!(advice.unchanged.mean_wait > 100.0 && advice.changes[0].effect.mean_wait == 0.0);
}

#[test]
fn capacity_that_nothing_uses_is_given_up_for_a_smaller_bill() {
    let advice = advise(lab(8, 8).jobs("j", 10, (0, 200), 100, JOB));
    let [only] = &advice.changes[..] else { panic!("{} changes", advice.changes.len()) };
    assert_eq!(only.change, "allocation main: resize to 32 GPUs");
    assert_eq!([advice.unchanged.bill["USD"], only.effect.bill["USD"]], [64.0 * 720.0, 32.0 * 720.0]);
}

#[test]
fn demand_that_has_grown_is_taken_to_go_on_growing() {
    let advice = advise(lab(4, 16).jobs("early", 20, (0, 300), 100, JOB).jobs("late", 40, (6000, 150), 100, JOB));
    let queue = advice.demand.iter().find(|it| it.queue == "q").unwrap();
    assert_eq!([queue.past, queue.projected].map(|gpus| (gpus * 10.0).round()), [40.0, 80.0]);
}
