//! Application masters and their children.

use allot_core::scheduler::Request;
use allot_core::{JobId, Priority, Refusal};

use crate::lab::{Lab, assert_says};
use crate::rig::{Rig, request};

fn child(rig: &mut Rig, master: JobId, keys: &str) -> Result<JobId, Refusal> {
    rig.enter(Request { parent: Some(master), ..request(keys) }).inspect(|_| rig.settle())
}

#[test]
fn children_outlive_a_crash_of_their_master_and_end_with_it() {
    let mut rig = Rig::new(Lab::new("n1:8"));
    let master = rig.submit("master: true, retries: 1");
    let [running, waiting] = [(); 2].map(|()| child(&mut rig, master, "gpus: 8").unwrap());
    rig.exit(master, 1);
    assert_eq!(rig.states([master, running, waiting]), ["starting", "starting", "pending"]);
    rig.exit(master, 0);
    assert_eq!(rig.states([master, running, waiting]), ["succeeded", "stopping", "cancelled"]);
    assert_says(&child(&mut rig, master, "").unwrap_err().message, &["has ended"]);
}

#[test]
fn a_child_keeps_to_its_masters_queue_and_priority() {
    let mut rig = Rig::new(Lab::with(
        "n1:8 n2:8 n3:8",
        "queues: [{name: q, nodes: [n2, n3], workspaces: [default]}], workspaces: [default]",
    ));
    let master = rig.submit("master: true, queue: q, priority: low");
    let placed = child(&mut rig, master, "nodes: n3").unwrap();
    let (job, node) = (rig.job(placed), rig.node("n3"));
    assert_eq!((job.spec.queue, job.priority.name()), (rig.job(master).spec.queue, "low"));
    assert_eq!(job.attempts[0].workers[0].placement.node, node);
    for (keys, words) in [
        ("queue: default", "leave `allocation` and `queue` out"),
        ("priority: medium", "cannot outrank"),
        ("master: true", "cannot have their own"),
        ("nodes: n1", "`nodes` must be those of"),
    ] {
        assert_says(&child(&mut rig, master, keys).unwrap_err().message, &[words]);
    }
}

#[test]
fn no_change_of_priority_lets_a_child_outrank_its_master() {
    let mut rig = Rig::new(Lab::new("n1:8"));
    let master = rig.submit("master: true, gpus: 1");
    let waiting = child(&mut rig, master, "gpus: 8").unwrap();
    let refusal = rig.scheduler.prioritise(rig.now, waiting, Priority::High).unwrap_err();
    assert_says(&refusal.message, &["cannot outrank"]);
    rig.scheduler.prioritise(rig.now, master, Priority::Low).unwrap();
    rig.settle();
    assert_eq!((rig.job(waiting).priority, rig.states([master])), (Priority::Low, ["starting"]));
}
