//! Sizes that outlive their nodes, and nodes that an autoscaler adds.

use serde_json::{Value, json};

use super::autoscaler::Autoscaler;
use super::{Lab, labelled};
use crate::kube::{await_node, await_reason, with};
use crate::site::{assert_says, eventually};

impl Lab {
    /// `queues` and `more` are keys of the allocation.
    fn with_queues(nodes: &[(&str, Value)], queues: &str, more: &str) -> Lab {
        let mut lab = Lab::without_server(nodes, "");
        lab.site.start();
        let selector = format!("node_selector: {{test: {}}}", lab.space.name);
        lab.site.write("more.yaml", &format!("allocations: [{{name: main, {selector}, queues: [{queues}], {more}}}]"));
        lab.site.allot("apply -f more.yaml");
        lab
    }

    #[track_caller]
    fn await_gpus<const N: usize>(&self, queues: [&str; N], gpus: [u32; N]) {
        let has = || {
            queues.map(|queue| self.site.json(&format!("queue show {queue}"))["size"]["gpus"].as_f64().unwrap() as u32)
        };
        eventually(&format!("{queues:?} to have {gpus:?}"), || (has() == gpus).then_some(()));
    }

    fn placeholders(&self) -> Vec<Value> {
        let all = self.space.list("pods -n default -l allot/placeholder");
        let is_own = |pod: &Value| pod["spec"]["nodeSelector"]["test"] == self.space.name;
        all.into_iter().filter(is_own).collect()
    }

    /// Waits for so many pods that cluster-autoscaler would act on, and returns the GPUs of each.
    #[track_caller]
    fn await_unschedulable(&self, count: usize) -> Vec<String> {
        let is_marked = |pod: &Value| {
            let condition = &pod["status"]["conditions"][0];
            json!([condition["type"], condition["status"], condition["reason"]])
                == json!(["PodScheduled", "False", "Unschedulable"])
        };
        let pods = eventually(&format!("{count} unschedulable pods"), || {
            Some(self.placeholders()).filter(|pods| pods.len() == count && pods.iter().all(is_marked))
        });
        let gpus = |pod: &Value| {
            pod["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"].as_str().unwrap().to_owned()
        };
        pods.iter().map(gpus).collect()
    }

    /// Adds a node as a cloud does: its GPUs come later.
    fn scale_up(&self, name: &str) {
        let bare = json!({"status": {"allocatable": {"nvidia.com/gpu": 0}}});
        self.space.create([self.node(name, with(labelled(json!({"pool": "gpu"})), bare))]);
        await_node(&self.site, &self.named(name), "/gpus", json!(0.0));
        self.set_status(name, json!({"allocatable": {"nvidia.com/gpu": 8}}));
        await_node(&self.site, &self.named(name), "/gpus", json!(8.0));
    }
}

const TWO_QUEUES: &str =
    "{name: x, size: {gpus: 8}, workspaces: [default]}, {name: y, size: {gpus: 8}, workspaces: [default]}";
const POOL: &str = "node_pools: [{name: gpu, max_nodes: 5, labels: {pool: gpu}, gpus: 8, cpus: 8, memory: 64Gi}]";

#[test]
#[ignore = "needs a control plane"]
fn queues_keep_their_sizes_and_their_jobs_while_every_node_is_replaced() {
    let mut lab = Lab::with_queues(&[("a", json!({})), ("b", json!({}))], TWO_QUEUES, "");
    for (queue, new) in [("x", "c"), ("y", "d")] {
        let [id, pod, old] = lab.run(&format!("--gpus 8 -q {queue}"));
        lab.space.create([lab.node(new, json!({}))]);
        lab.space.kubectl(&format!("delete node {}", lab.named(&old)));
        // The old node is still listed, for the pod that may be on it.
        let nodes = || lab.site.json(&format!("queue show {queue}"))["nodes"].take();
        eventually("the new node", || (nodes() == json!([lab.named(new)])).then_some(()));
        lab.remove(&pod);
        eventually("another attempt", || (lab.site.outcomes(&id) == ["lost", "running"]).then_some(()));
        lab.site.crash();
        lab.site.start();
    }
    lab.await_gpus(["x", "y", "default"], [8, 8, 0]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_shortfall_is_shared_and_shown_and_refuses_no_job() {
    let lab = Lab::with_queues(&[("a", json!({})), ("b", json!({}))], TWO_QUEUES, "");
    lab.space.kubectl(&format!("delete node {}", lab.named("a")));
    lab.await_gpus(["x", "y"], [4, 4]);
    assert_says(&lab.site.allot("queue list"), &["(4 short)"]);
    assert_says(&lab.site.try_allot("doctor").out, &["queue `x` lacks 4 GPUs"]);
    lab.site.write("now.yaml", &lab.site.allot("export"));
    assert_eq!(lab.site.read("now.yaml").matches("gpus: 8").count(), 2);
    assert_eq!(lab.site.allot("apply -f now.yaml --prune"), "nothing to change\n");
    assert_says(&lab.site.refusal("submit -q x --gpus 8 --workers 2 -- true"), &["ask for less"]);
    assert_says(&lab.site.refusal("queue resize x --gpus 9"), &["can have at most"]);

    let id = lab.site.submit("-q x --gpus 8", "true");
    await_reason(&lab.site, &id, "lacks 4 GPUs");
    lab.space.create([lab.node("c", json!({}))]);
    lab.site.await_state(&id, "starting");
    lab.await_gpus(["x", "y"], [8, 8]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_job_is_not_refused_while_the_device_plugin_restarts() {
    let lab = Lab::new(&[("a", json!({}))]);
    lab.set_status("a", json!({"allocatable": {"nvidia.com/gpu": 0}}));
    await_node(&lab.site, &lab.named("a"), "/gpus", json!(0.0));
    lab.site.refusal("submit --gpus 9 -- true");
    let id = lab.site.submit("--gpus 8", "true");
    await_reason(&lab.site, &id, "device plugin");
    lab.set_status("a", json!({"allocatable": {"nvidia.com/gpu": 8}}));
    lab.site.await_state(&id, "starting");
}

#[test]
#[ignore = "needs a control plane"]
fn a_gang_at_zero_nodes_gets_exactly_the_nodes_that_it_needs_from_an_autoscaler_and_lets_them_go() {
    let lab = Lab::with_queues(&[], "{name: x, size: {gpus: 32}, workspaces: [default]}", POOL);
    let mut autoscaler = Autoscaler::new(&lab);
    // Its CPUs make each worker need a node, whose GPUs are then so little used that only its protection keeps it.
    let id = lab.site.submit("-q x --gpus 1 --cpus 6 --workers 2", "true");
    autoscaler
        .run_until("its pods to be bound", |_| lab.space.list("pods --field-selector spec.nodeName!=").len() == 2);
    autoscaler.run_until("its placeholders to go", |_| lab.placeholders().is_empty());
    assert_eq!((autoscaler.asked, autoscaler.nodes().len()), (2, 2));

    lab.site.allot(&format!("cancel {id}"));
    lab.remove(&format!("-l allot/job={id}"));
    autoscaler.run_until("the nodes to go", |autoscaler| autoscaler.nodes().is_empty());
    assert_eq!((autoscaler.asked, lab.site.outcomes(&id).len()), (2, 1));
}

#[test]
#[ignore = "needs a control plane"]
fn only_jobs_that_could_run_ask_for_nodes_and_the_queue_that_asked_gets_them() {
    let queues =
        "{name: idle, size: {gpus: 8}, workspaces: [default]}, {name: x, size: {gpus: 24}, workspaces: [default]}";
    let mut lab = Lab::with_queues(&[], queues, POOL);
    assert_says(&lab.site.refusal("submit -q x --gpus 8 --workers 4 -- true"), &["node_pools"]);
    let held = lab.site.submit("--gpus 8 --hold", "true");
    lab.site.submit(&format!("--gpus 8 --after {held}"), "true");
    let id = lab.site.submit("-q x --gpus 4 --workers 3", "true");
    await_reason(&lab.site, &id, "scaling_up");
    assert_eq!(lab.await_unschedulable(2), ["8", "8"]);

    lab.site.crash();
    lab.site.start();
    lab.scale_up("a");
    // An autoscaler counts the idle node for one of them.
    lab.await_gpus(["x"], [8]);
    await_reason(&lab.site, &id, "scaling_up");
    lab.await_unschedulable(2);
    lab.scale_up("b");
    lab.site.await_state(&id, "starting");
    lab.await_gpus(["x", "idle", "default"], [16, 0, 0]);
    lab.await_unschedulable(0);
    let pods = eventually("its pods", || Some(lab.space.list("pods")).filter(|pods| pods.len() == 3));
    for notes in pods.iter().map(|pod| &pod["metadata"]["annotations"]) {
        let protections =
            [&notes["cluster-autoscaler.kubernetes.io/safe-to-evict"], &notes["karpenter.sh/do-not-disrupt"]];
        assert_eq!(protections, ["false", "true"]);
    }

    lab.site.allot(&format!("cancel {id}"));
    lab.remove(&format!("-l allot/job={id}"));
    lab.site.await_state(&id, "cancelled");
    // An idle node goes to the next queue that asks, which an autoscaler would count on.
    let next = lab.site.submit("-q idle --gpus 8", "true");
    lab.site.await_state(&next, "starting");
    lab.await_unschedulable(0);
    lab.await_gpus(["x", "idle"], [8, 8]);
}

#[test]
#[ignore = "needs a control plane"]
fn jobs_ask_for_no_more_than_their_limit_and_their_pool_allow() {
    let lab = Lab::with_queues(&[], "", &format!("{POOL}, limits: {{each_user: {{running_gpus: 16}}}}"));
    let id = lab.site.submit("--gpus 4 --array 1-20", "true");
    assert_eq!(lab.await_unschedulable(2), ["8", "8"]);
    lab.site.allot("allocation set main --limits {}");
    lab.await_unschedulable(5);
    lab.site.allot(&format!("cancel {id}"));
    lab.await_unschedulable(0);
}

#[test]
#[ignore = "needs a control plane"]
fn a_full_pool_gives_its_idle_gpus_to_the_queues_that_have_work() {
    let queues = TWO_QUEUES.replace("gpus: 8", "gpus: 4");
    let lab = Lab::with_queues(&[], &queues, &POOL.replace("max_nodes: 5", "max_nodes: 1"));
    lab.scale_up("a");
    lab.run("-q x --gpus 4");
    lab.run("-q y --gpus 4");
    lab.await_unschedulable(0);
}

#[test]
#[ignore = "needs a control plane"]
fn a_size_and_a_ceiling_bound_what_is_asked_for() {
    let shares = "order: capacity, shares: {default: {ceiling: 50%}}";
    let queues = format!("{{name: x, size: {{gpus: 32, cpus: 4}}, workspaces: [default], {shares}}}");
    let lab = Lab::with_queues(&[], &queues, POOL);
    lab.site.refusal("submit -q x --gpus 8 --cpus 6 -- true");
    let id = lab.site.submit("-q x --gpus 8 --array 1-4", "true");
    lab.await_unschedulable(2);
    lab.site.allot(&format!("cancel {id}"));
    lab.await_unschedulable(0);
}

#[test]
#[ignore = "needs a control plane"]
fn a_queue_whose_gpus_stay_away_makes_do_with_idle_ones() {
    let lab = Lab::with_queues(
        &[("a", json!({})), ("b", json!({}))],
        "{name: x, size: {gpus: 8}, workspaces: [default]}",
        "",
    );
    lab.set_status("a", json!({"allocatable": {"nvidia.com/gpu": 0}}));
    lab.await_gpus(["x", "default"], [0, 8]);
    assert_eq!(lab.run("-q x --gpus 8")[2], "b");
    lab.set_status("a", json!({"allocatable": {"nvidia.com/gpu": 8}}));
    lab.await_gpus(["x", "default"], [8, 8]);
    assert_eq!(lab.site.json("queue show x")["nodes"], json!([lab.named("b")]));
}
