//! Parts of GPUs, and GPUs and nodes that go bad.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::measured::export;
use super::{Lab, labelled};
use crate::kube::{await_node, await_reason};
use crate::monitoring::Prometheus;
use crate::site::{assert_says, eventually};

impl Lab {
    /// Submits a job and has its pod run. Returns its id, its pod and its node.
    #[track_caller]
    pub(super) fn run(&self, flags: &str) -> [String; 3] {
        let id = self.site.submit(&format!("--cpus 0.1 {flags}"), "true");
        let pod = eventually("a pod", || self.space.list(&format!("pods -l allot/job={id}")).pop());
        let pod = pod["metadata"]["name"].as_str().unwrap().to_owned();
        let node = self.await_binding(&pod);
        self.space.patch(&format!("pod {pod} --subresource status"), json!({"status": {"phase": "Running"}}));
        self.site.await_state(&id, "running");
        [id, pod, node]
    }

    pub(super) fn end(&self, pod: &str, terminated: Value) {
        let name = self.space.get(&format!("pod {pod}"))["spec"]["containers"][0]["name"].take();
        let state = json!({"terminated": terminated});
        let container =
            json!({"name": name, "state": state, "image": "", "imageID": "", "ready": false, "restartCount": 0});
        let status = json!({"status": {"phase": "Failed", "containerStatuses": [container]}});
        self.space.patch(&format!("pod {pod} --subresource status"), status);
    }

    pub(super) fn set_status(&self, node: &str, status: Value) {
        self.space.patch(&format!("node {} --subresource status", self.named(node)), json!({"status": status}));
    }
}

#[test]
#[ignore = "needs a control plane"]
fn slices_and_replicas_are_models_of_their_own_and_count_as_parts() {
    let product = |name: &str, replicas: &str| {
        labelled(json!({"nvidia.com/gpu.product": name, "nvidia.com/gpu.replicas": replicas}))
    };
    let lab = Lab::new(&[
        ("mig", product("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "1")),
        ("shared", product("NVIDIA-A100-SXM4-40GB-SHARED", "4")),
        ("whole", product("NVIDIA-A100-SXM4-40GB", "1")),
    ]);
    for (node, model) in [("mig", "a100-1g.5gb"), ("shared", "a100-shared4"), ("whole", "a100")] {
        await_node(&lab.site, &lab.named(node), "/gpu_model", json!(model));
    }
    lab.site.allot("allocation set main --limits '{each_user: {running_gpus: 11}}'");
    assert_eq!(lab.run("--gpus 8")[2], "whole");
    for flags in ["--gpus 1", "--gpus 1 --gpu-model a100"] {
        let id = lab.site.submit(flags, "true");
        await_reason(&lab.site, &id, "GPU");
        assert_eq!(lab.site.status(&id)["state"], "pending");
        lab.site.allot(&format!("cancel {id}"));
    }
    assert_eq!(lab.run("--gpus 8 --gpu-model a100-shared4")[2], "shared");
    assert_eq!(lab.run("--gpus 6 --gpu-model a100-1g.5gb")[2], "mig");
    await_reason(&lab.site, &lab.site.submit("--gpus 2 --gpu-model a100-1g.5gb", "true"), "limit_reached");
}

#[test]
#[ignore = "needs a control plane"]
fn a_node_that_loses_a_gpu_is_not_overbooked() {
    let lab = Lab::new(&[("a", json!({}))]);
    let [[first, pod, _], _] = [lab.run("--gpus 2"), lab.run("--gpus 6")];
    lab.set_status("a", json!({"allocatable": {"nvidia.com/gpu": 7}}));
    await_node(&lab.site, &lab.named("a"), "/gpus", json!(7.0));
    lab.site.allot(&format!("cancel {first}"));
    lab.await_deletion(&pod);
    lab.remove(&pod);
    lab.site.await_state(&first, "cancelled");

    let too_large = lab.site.submit("--gpus 2 --cpus 0.1 --priority low", "true");
    lab.run("--gpus 1");
    assert_eq!(lab.site.outcomes(&too_large), [""; 0]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_condition_of_its_gpus_quarantines_a_node_until_it_clears() {
    let lab = Lab::new(&[("a", json!({}))]);
    let condition = |name, status| json!({"conditions": [{"type": name, "status": status}]});
    for (name, bad, good) in [("GpuXidError", "True", "False"), ("AcceleratedHardwareReady", "False", "True")] {
        lab.set_status("a", condition(name, bad));
        await_node(&lab.site, &lab.named("a"), "/state", json!("quarantined"));
        let id = lab.site.submit("--gpus 1", "true");
        await_reason(&lab.site, &id, name);
        lab.site.allot(&format!("cancel {id}"));
        lab.set_status("a", condition(name, good));
        await_node(&lab.site, &lab.named("a"), "/quarantines/0/state", json!("probation"));
    }
    lab.run("--gpus 1");
}

#[test]
#[ignore = "needs a control plane"]
fn a_start_error_of_the_nodes_closes_it_and_the_job_goes_elsewhere() {
    let lab = Lab::new(&[("a", json!({})), ("b", json!({}))]);
    let [id, pod, node] = lab.run("--gpus 1");
    let message = "nvidia-container-cli: initialization error: nvml error: driver/library version mismatch";
    lab.end(&pod, json!({"exitCode": 128, "reason": "StartError", "message": message}));

    await_node(&lab.site, &lab.named(&node), "/state", json!("quarantined"));
    let place = eventually("another attempt", || lab.site.status(&id).pointer("/attempts/1/workers/0/node").cloned());
    assert_ne!(place, lab.named(&node));
    assert_eq!(lab.site.outcomes(&id)[0], "lost");
}

#[test]
#[ignore = "needs a Kubernetes control plane and Prometheus"]
fn prometheus_tells_of_xids_and_only_those_of_the_hardware_close_a_node() {
    let mut lab = Lab::without_server(&[("a", json!({}))], "");
    let page = Arc::new(Mutex::new(String::new()));
    let served = page.clone();
    let prometheus = Prometheus::scraping(&lab.site, &export(move || served.lock().unwrap().clone()), "none");
    lab.site.serve_flags += &format!(" --prometheus {}", prometheus.url);
    lab.site.start();
    let [id, pod, _] = lab.run("--gpus 1");
    let node = lab.named("a");
    let device = format!(r#"gpu="3",UUID="GPU-1",Hostname="{node}",namespace="{}",pod="{pod}""#, lab.space.name);
    let report = |xid: u32| *page.lock().unwrap() = format!("DCGM_FI_DEV_XID_ERRORS{{{device}}} {xid}\n");

    report(31);
    eventually("a note", || lab.site.allot(&format!("status {id}")).contains("Xid 31").then_some(()));
    assert_eq!(lab.site.json(&format!("node show {node}"))["state"], "ready");

    let [other, its_pod, _] = lab.run("--gpus 1");
    report(79);
    await_node(&lab.site, &node, "/state", json!("quarantined"));
    // No series names this pod, as when it has ended before the exporter's next look.
    lab.end(&its_pod, json!({"exitCode": 1, "startedAt": jiff::Timestamp::now().to_string()}));
    eventually("a requeue", || (lab.site.outcomes(&other) == ["lost"]).then_some(()));
    lab.await_deletion(&pod);
    lab.remove(&pod);
    eventually("a requeue", || (lab.site.outcomes(&id) == ["lost"]).then_some(()));
    assert_says(&lab.site.allot(&format!("why {id}")), &["Xid 79", "GPU 3"]);
}
