//! Offers to frameworks.

use allot_core::cell::Offer;
use allot_core::job::Origin;
use allot_core::offers::{Answer, Framework, Notice, OfferOrder};
use allot_core::scheduler::Request;
use allot_core::{AllocationId, JobId, NodeId, Priority, Span};

use crate::lab::Lab;
use crate::outside::{TERMS, transact};
use crate::rig::{Rig, request};

fn rig(node: &str, keys: &str) -> Rig {
    Rig::new(Lab::of(&format!(
        "nodes: [{{{node}}}]\nallocations: [{{name: main, workspaces: [a, b], queues: [], {keys}}}]"
    )))
}

/// Its name begins with its workspace's.
fn framework(rig: &Rig, name: &str, priority: Priority) -> Framework {
    let queue = if priority.is_shared() { "shared" } else { "default" };
    let queue = rig.cell().layout().queue_named(AllocationId(0), queue).unwrap();
    Framework { workspace: name[..1].to_owned(), queue, priority, takes_gpus: true, ..Framework::default() }
}

impl Rig {
    fn join(&mut self, name: &str, priority: Priority) {
        let framework = framework(self, name, priority);
        self.scheduler.market_mut().join(name.into(), framework);
    }

    fn offers(&self) -> Vec<(NodeId, Offer)> {
        let nodes = self.cell().layout().node_ids();
        nodes.flat_map(|node| self.cell().offers(node).iter().map(move |offer| (node, offer.clone()))).collect()
    }

    /// `a: 4 CPUs and 4Gi of memory`
    fn on_offer(&mut self) -> String {
        self.settle();
        Vec::from_iter(self.offers().iter().map(|(_, it)| format!("{}: {}", it.framework, it.size))).join("; ")
    }

    fn rescinded(&mut self) -> usize {
        self.scheduler.market_mut().take_notices().iter().filter(|it| matches!(it, Notice::Rescinded(_))).count()
    }

    /// Answers its offers on the first node that has any.
    fn launch(&mut self, name: &str, tasks: &[&str], refuse_for: u64) -> Vec<JobId> {
        let own = Vec::from_iter(self.offers().into_iter().filter(|(_, it)| *it.framework == *name));
        let (node, Offer { priority, .. }) = own[0];
        let queue = if priority.is_shared() { "shared" } else { "default" };
        let task = |keys: &&str| {
            let keys = format!(
                "{keys}, scheduler: {name}, workspace: {}, queue: {queue}, priority: {priority}, on_preempt: end",
                &name[..1]
            );
            self.enter(Request { origin: Origin::Task(String::new()), ..request(&keys) }).unwrap()
        };
        let (jobs, offers) = (Vec::from_iter(tasks.iter().map(task)), Vec::from_iter(own.iter().map(|(_, it)| it.id)));
        let answer = Answer { framework: name, node, offers: &offers, refuse_for: Span::secs(refuse_for) };
        for (&job, result) in jobs.iter().zip(self.scheduler.answer_offers(self.now, answer, &jobs)) {
            result.unwrap_or_else(|conflict| self.scheduler.drop_task(self.now, job, conflict));
        }
        self.settle();
        jobs
    }
}

const SMALL: &str = "name: n1, cpus: 4, memory: 4Gi";
const GUEST: Priority = Priority::SharedMedium;

#[test]
fn the_worked_example_of_mesos_holds() {
    let mut rig = rig(SMALL, "");
    ["a", "b"].into_iter().for_each(|name| rig.join(name, GUEST));
    assert_eq!(rig.on_offer(), "a: 4 CPUs and 4Gi of memory");
    rig.launch("a", &["cpus: 2, memory: 1Gi", "cpus: 1, memory: 2Gi"], 0);
    assert_eq!(rig.on_offer(), "b: 1 CPU and 1Gi of memory");
}

/// Each takes one task from each offer that holds one. Returns who launched, in order.
fn share_out(mut rig: Rig, wants: &[(&str, u64, u64)]) -> String {
    wants.iter().for_each(|(name, ..)| rig.join(name, GUEST));
    rig.settle();
    let mut story = Vec::new();
    while let Some((_, offer)) = rig.offers().pop() {
        let &(name, cpus, memory) = wants.iter().find(|(name, ..)| **name == *offer.framework).unwrap();
        if offer.size.cpu >= cpus * 1000 && offer.size.memory >= memory << 30 {
            rig.launch(name, &[&format!("cpus: {cpus}, memory: {memory}Gi")], 0);
            story.push(name);
        } else {
            rig.launch(name, &[], 60);
        }
    }
    story.join(" ")
}

#[test]
fn offers_go_by_weighted_dominant_share_or_by_priority() {
    let cell = |keys| rig("name: n1, cpus: 9, memory: 18Gi", keys);
    assert_eq!(share_out(cell(""), &[("b", 3, 1), ("a", 1, 4)]), "b a a b a");
    assert_eq!(share_out(cell(""), &[("a1", 3, 1), ("a2", 1, 4)]), "a1 a2 a2 a1 a2");
    let (weighted, equal) = (|| cell("shares: {b: {weight: 2}}"), [("a", 1, 1), ("b", 1, 1)]);
    assert_eq!(share_out(weighted(), &equal), "a b b a b b a b b");
    // A team gains nothing by having more frameworks.
    assert_eq!(share_out(cell(""), &[("b", 1, 1), ("a1", 1, 1), ("a2", 1, 1)]), "b a1 a2 b a1 b a2 b a1");
    let mut strict = weighted();
    strict.scheduler.market_mut().order = OfferOrder::Priority;
    assert_eq!(share_out(strict, &equal), "b b b b b b b b b");
}

#[test]
fn an_offer_locks_its_room_against_equals_until_it_times_out() {
    let mut rig = rig(SMALL, "");
    rig.join("a", GUEST);
    rig.settle();
    let equal = rig.submit("workspace: b, queue: shared");
    assert!(rig.scheduler.explain(equal, rig.now).unwrap().message.contains("on offer to a framework"));
    rig.wait(29);
    assert_eq!((rig.states([equal]), rig.rescinded()), (["pending"], 0));
    rig.wait(1);
    assert_eq!((rig.states([equal]), rig.rescinded(), &*rig.on_offer()), (["starting"], 1, ""));
    rig.wait(30);
    assert_eq!(rig.on_offer(), "a: 3 CPUs and 4Gi of memory");
}

#[test]
fn an_owner_has_an_offer_rescinded_before_any_task_is_evicted() {
    let mut rig = rig(SMALL, "");
    rig.join("a", GUEST);
    rig.settle();
    let task = rig.launch("a", &["cpus: 2"], 0)[0];
    let first = rig.submit("workspace: b, cpus: 2");
    assert_eq!((rig.states([task, first]), rig.rescinded(), &*rig.on_offer()), (["starting"; 2], 1, ""));
    let second = rig.submit("workspace: b, cpus: 2");
    rig.exit(task, 143);
    assert_eq!(rig.states([task, second]), ["preempted", "starting"]);
}

#[test]
fn a_higher_priority_in_its_own_queue_has_it_rescinded_too() {
    let mut rig = rig(SMALL, "");
    rig.join("a", Priority::Medium);
    rig.settle();
    let urgent = rig.submit("workspace: b, priority: high");
    assert_eq!((rig.states([urgent]), rig.rescinded()), (["starting"], 1));
    assert_eq!(rig.on_offer(), "a: 3 CPUs and 4Gi of memory");
}

#[test]
fn an_owners_framework_is_offered_what_guests_hold_and_evicts_them() {
    let mut rig = rig(SMALL, "");
    let guest = rig.submit("workspace: b, queue: shared, cpus: 3");
    rig.join("a", Priority::Medium);
    assert_eq!((&*rig.on_offer(), rig.offers()[0].1.evicts), ("a: 4 CPUs and 4Gi of memory", true));
    let tasks = rig.launch("a", &["cpus: 1", "cpus: 2", "cpus: 2"], 5);
    assert_eq!(rig.states([guest, tasks[0], tasks[1], tasks[2]]), ["stopping", "starting", "pending", "failed"]);
    rig.exit(guest, 143);
    assert_eq!(rig.states([guest, tasks[1]]), ["pending", "starting"]);
}

#[test]
fn filters_suppression_and_lists_of_nodes_hold_offers_back() {
    let mut rig = rig("name: n, count: 2, cpus: 4", "");
    let only_second = Framework { nodes: ["n-2".to_owned()].into(), ..framework(&rig, "a", GUEST) };
    rig.scheduler.market_mut().join("a".into(), only_second);
    rig.settle();
    assert_eq!(Vec::from_iter(rig.offers().iter().map(|it| it.0)), [rig.node("n-2")]);
    let task = rig.launch("a", &["cpus: 1"], 10)[0];
    rig.wait(9);
    assert_eq!(rig.on_offer(), "");
    rig.wait(1);
    rig.launch("a", &[], 1000);
    // More than it turned down is news.
    rig.exit(task, 0);
    assert_eq!(rig.offers()[0].1.size.cpu, 4000);

    rig.scheduler.market_mut().suppress("a");
    rig.launch("a", &[], 0);
    rig.wait(2000);
    assert_eq!(rig.on_offer(), "");
    rig.scheduler.market_mut().revive("a");
    assert_ne!(rig.on_offer(), "");
}

#[test]
fn reserved_nodes_are_not_offered_and_gpu_nodes_only_to_those_who_ask() {
    let mut rig = rig("name: n, count: 2, gpus: 8, cpus: 8, memory: 8Gi", "");
    rig.submit("workspace: b, gpus: 0.5, time_limit: 1h");
    let without_gpus = Framework { takes_gpus: false, ..framework(&rig, "b", Priority::High) };
    rig.scheduler.market_mut().join("b".into(), without_gpus);
    rig.join("a", Priority::Medium);
    assert_eq!(rig.on_offer(), "a: 7 GPUs, 7 CPUs and 8Gi of memory; a: 8 GPUs, 8 CPUs and 8Gi of memory");
    let gang = rig.submit("workspace: b, gpus: 8, workers: 2");
    (0..2).for_each(|_| _ = rig.launch("a", &[], 0));
    rig.wait(5);
    assert_eq!((rig.job(gang).reserved_nodes().len(), &*rig.on_offer()), (2, ""));
}

#[test]
fn a_framework_that_always_has_one_offer_out_cannot_starve_a_gang() {
    let mut rig = rig("name: n, count: 2, gpus: 8, cpus: 8, memory: 8Gi", "");
    rig.join("a", Priority::Medium);
    rig.settle();
    let gang = rig.submit("workspace: b, gpus: 8, workers: 2");
    rig.launch("a", &[], 0);
    rig.wait(5);
    assert_eq!(rig.offers().len(), 1);
    rig.launch("a", &[], 0);
    assert_eq!(rig.states([gang]), ["starting"]);
}

#[test]
fn an_offer_of_what_is_in_use_leaves_the_other_part_of_a_divided_node_alone() {
    let queues = "queues: [{name: q, size: {cpus: 8}, workspaces: [b]}]";
    let text = format!("nodes: [{{name: n1, cpus: 16}}]\nallocations: [{{name: main, workspaces: [a, b], {queues}}}]");
    let mut rig = Rig::new(Lab::of(&text));
    rig.submit("workspace: a, cpus: 8, priority: low");
    rig.join("a", Priority::Medium);
    assert!(rig.on_offer().starts_with("a: 8 CPUs"));
    let neighbour = rig.submit("workspace: b, queue: q, cpus: 8, priority: low");
    assert_eq!((rig.states([neighbour]), rig.rescinded()), (["starting"], 0));
}

#[test]
fn an_outside_schedulers_job_takes_what_is_on_offer_at_a_lower_priority() {
    let mut rig = rig(SMALL, "");
    rig.join("a", Priority::Medium);
    let [equal, urgent] =
        ["medium", "high"].map(|it| rig.submit(&format!("workspace: b, scheduler: own, priority: {it}")));
    assert_eq!(transact(&mut rig, TERMS, &[(equal, "n1", &[]), (urgent, "n1", &[])]), "no_room Started");
    assert_eq!(rig.rescinded(), 1);
}
