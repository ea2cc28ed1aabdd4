//! On a real control plane, with nodes that are only objects. Each test has its own, which its allocation selects.

mod autoscaler;
mod budgets;
mod devices;
mod fit;
mod gpus;
mod growth;
mod measured;
mod nodes;
mod outages;
mod outsiders;
mod rights;
mod tenancy;
mod topology;
mod volumes;
mod workers;

use serde_json::{Value, json};

use super::{Space, pod_spec, with};
use crate::site::{Site, eventually};

struct Lab {
    site: Site,
    space: Space,
}

impl Lab {
    /// Each node has 8 GPUs and 8 CPUs, but for what its keys say.
    fn without_server(nodes: &[(&str, Value)], kubernetes: &str) -> Lab {
        let space = Space::new("ALLOT_TEST_CONTROL_PLANE");
        let site = space.site(&format!("node_selector: {{test: {}}}, placement: pack", space.name), kubernetes);
        let lab = Lab { site, space };
        if !nodes.is_empty() {
            lab.space.create(nodes.iter().map(|(name, more)| lab.node(name, more.clone())));
        }
        lab
    }

    fn new(nodes: &[(&str, Value)]) -> Lab {
        let mut lab = Lab::without_server(nodes, "");
        lab.site.start();
        lab
    }

    fn named(&self, name: &str) -> String {
        format!("{}-{name}", self.space.name)
    }

    /// Something that has no namespace, under a name of this test's.
    fn global(&self, version: &str, kind: &str, name: &str, more: Value) -> Value {
        let metadata = json!({"name": self.named(name), "labels": {"test": self.space.name}});
        with(json!({"apiVersion": version, "kind": kind, "metadata": metadata}), more)
    }

    fn node(&self, name: &str, more: Value) -> Value {
        let size = json!({"cpu": 8, "memory": "64Gi", "pods": 110, "nvidia.com/gpu": 8});
        let labels = json!({"kubernetes.io/hostname": self.named(name)});
        with(
            self.global("v1", "Node", name, json!({"metadata": {"labels": labels}, "status": {"allocatable": size}})),
            more,
        )
    }

    /// The pod's node, by the name that the test gave it.
    #[track_caller]
    fn await_binding(&self, pod: &str) -> String {
        let node = eventually(&format!("pod {pod} to be bound"), || {
            Some(self.space.get(&format!("pod {pod}"))["spec"]["nodeName"].as_str()?.to_owned())
        });
        node.strip_prefix(&self.named("")).unwrap().to_owned()
    }

    /// Waits until allot has told the pod this, and checks that it is still waiting.
    #[track_caller]
    fn await_event(&self, pod: &str, words: &str) {
        let events = || {
            self.space
                .kubectl(&format!("get events --field-selector involvedObject.name={pod} -o jsonpath={{..message}}"))
        };
        let node = || self.space.get(&format!("pod {pod}"))["spec"]["nodeName"].clone();
        eventually(&format!("{words:?} in the events of pod {pod}"), || {
            let (is_told, node) = (events().contains(words), node());
            assert!(node.is_null(), "pod {pod} is on {node}");
            is_told.then_some(())
        });
    }

    /// What a kubelet does once a pod's containers have gone.
    fn remove(&self, pods: &str) {
        self.space.kubectl(&format!("delete pod {pods} --force --grace-period 0 --wait=false"));
    }

    #[track_caller]
    fn await_deletion(&self, pod: &str) -> Value {
        let metadata = || self.space.get(&format!("pod {pod}"))["metadata"].clone();
        eventually(&format!("pod {pod} to be told to go"), || {
            Some(metadata()).filter(|it| it["deletionTimestamp"].is_string())
        })
    }

    /// A pod that is on a node without allot's doing.
    fn foreign(&self, name: &str, node: &str, limits: Value, spec: Value) -> Value {
        pod(
            name,
            limits,
            json!({}),
            with(json!({"schedulerName": "default-scheduler", "nodeName": self.named(node)}), spec),
        )
    }
}

fn pod(name: &str, limits: Value, labels: Value, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": with(pod_spec(limits, ""), spec)})
}

/// One that asks for 1 CPU.
fn small(name: &str, spec: Value) -> Value {
    pod(name, json!({"cpu": 1}), json!({}), spec)
}

fn labelled(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}
