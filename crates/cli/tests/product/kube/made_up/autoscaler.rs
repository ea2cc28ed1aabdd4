//! A stand-in for cluster-autoscaler that follows its FAQ, and knows nothing of allot. It has one pool, of 8-GPU nodes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Lab, labelled};
use crate::kube::with;
use crate::site::eventually;

/// The looks for which a node must be unneeded before it is removed.
const UNNEEDED_LOOKS: u32 = 3;

pub struct Autoscaler<'a> {
    lab: &'a Lab,
    /// Every node that it has asked the cloud for.
    pub asked: usize,
    /// Those of them that have registered.
    arrived: usize,
    unneeded: BTreeMap<String, u32>,
}

fn gpus(pod: &Value) -> u32 {
    let asked = &pod["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"];
    asked.as_str().map_or(0, |count| count.parse().unwrap())
}

fn is_unschedulable(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    pod["spec"]["nodeName"].is_null()
        && conditions
            .any(|it| it["type"] == "PodScheduled" && it["status"] == "False" && it["reason"] == "Unschedulable")
}

/// Of anti-affinity it reads only `Exists`, over hosts.
fn repels(pod: &Value, other: &Value) -> bool {
    let terms = &pod["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let mut keys = terms
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|it| it["labelSelector"]["matchExpressions"][0]["key"].as_str());
    keys.any(|key| !other["metadata"]["labels"][key].is_null())
}

fn fits(pod: &Value, others: &[Value]) -> bool {
    gpus(pod) + others.iter().map(gpus).sum::<u32>() <= 8
        && !others.iter().any(|other| repels(pod, other) || repels(other, pod))
}

impl<'a> Autoscaler<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Autoscaler { lab, asked: 0, arrived: 0, unneeded: BTreeMap::new() }
    }

    pub fn nodes(&self) -> Vec<String> {
        let nodes = self.lab.space.list(&format!("nodes -l test={}", self.lab.space.name));
        nodes.iter().map(|node| node["metadata"]["name"].as_str().unwrap().to_owned()).collect()
    }

    /// One pass of its loop. Nodes come one at a time, and slower than an unneeded one goes.
    fn look(&mut self, may_deliver: bool) {
        let (space, names) = (&self.lab.space, self.nodes());
        let pods = space.list("pods -A");
        let on = |name: &String| pods.iter().filter(|pod| pod["spec"]["nodeName"] == *name).cloned().collect();
        let mut nodes: Vec<Vec<Value>> = names.iter().map(on).collect();
        nodes.extend(vec![Vec::new(); self.asked - self.arrived]);

        let labels = json!({"pool": "gpu", "test": space.name});
        let suits = |pod: &Value| {
            let selector = pod["spec"]["nodeSelector"].as_object();
            selector.is_some_and(|selector| selector.iter().all(|(key, value)| labels[key] == *value)) && gpus(pod) <= 8
        };
        for pod in pods.iter().filter(|pod| is_unschedulable(pod) && suits(pod)) {
            match nodes.iter_mut().find(|others| fits(pod, others)) {
                Some(others) => others.push(pod.clone()),
                None => {
                    nodes.push(vec![pod.clone()]);
                    self.asked += 1;
                }
            }
        }

        // A real one waits ten minutes, which is far longer than any pod waits to be bound.
        let is_unbound = |pod: &Value| pod["metadata"]["namespace"] == space.name && pod["spec"]["nodeName"].is_null();
        let is_settling = pods.iter().any(is_unbound);
        let is_protected =
            |pod: &Value| pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false";
        for (name, pods) in names.into_iter().zip(nodes) {
            let is_needed = is_settling || pods.iter().map(gpus).sum::<u32>() >= 4 || pods.iter().any(is_protected);
            let looks = self.unneeded.entry(name.clone()).or_default();
            *looks = if is_needed { 0 } else { *looks + 1 };
            if *looks == UNNEEDED_LOOKS {
                space.kubectl(&format!("delete node {name}"));
            }
        }

        if may_deliver && self.arrived < self.asked {
            self.arrived += 1;
            let name = format!("n{}", self.arrived);
            let bare = json!({"status": {"allocatable": {"nvidia.com/gpu": 0}}});
            space.create([self.lab.node(&name, with(labelled(json!({"pool": "gpu"})), bare))]);
            self.lab.set_status(&name, json!({"allocatable": {"nvidia.com/gpu": 8}}));
        }
    }

    #[track_caller]
    pub fn run_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        eventually(what, || {
            (0..=UNNEEDED_LOOKS).for_each(|look| self.look(look == 0));
            is_done(self).then_some(())
        });
    }
}
