//! Nodes as they come, change and go, and the cluster file's `kubernetes` section.

use serde_json::json;

use super::{Lab, labelled};
use crate::kube::{await_node, await_reason};
use crate::site::{assert_says, eventually};

impl Lab {
    #[track_caller]
    fn await_nodes(&self, of: &str, names: &[&str]) {
        let expected = json!(names.iter().map(|name| self.named(name)).collect::<Vec<_>>());
        eventually(&format!("{of} to have {names:?}"), || (self.site.json(of)["nodes"] == expected).then_some(()));
    }
}

#[test]
#[ignore = "needs a control plane"]
fn an_allocation_follows_its_labels_and_a_node_that_returns_is_back_in_its_queue() {
    let usual =
        labelled(json!({"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB", "topology.kubernetes.io/zone": "z1"}));
    let lab = Lab::new(&[("a", usual), ("b", json!({}))]);
    let node = lab.site.json(&format!("node show {}", lab.named("a")));
    assert_eq!(
        json!([node["gpu_model"], node["gpus"], node["labels"]["topology.kubernetes.io/zone"]]),
        json!(["a100", 8.0, "z1"])
    );
    lab.site.allot(&format!("queue create prod --nodes {}", lab.named("b")));

    lab.space.create([lab.node("c", json!({}))]);
    lab.await_nodes("allocation show main", &["a", "b", "c"]);
    lab.space.kubectl(&format!("label node {} test=other --overwrite", lab.named("c")));
    lab.space.kubectl(&format!("delete node {}", lab.named("b")));
    lab.await_nodes("allocation show main", &["a"]);
    lab.space.kubectl(&format!("label node {} test={} --overwrite", lab.named("c"), lab.space.name));
    lab.space.create([lab.node("b", json!({}))]);
    lab.await_nodes("queue show prod", &["b"]);
    lab.await_nodes("queue show default", &["a", "c"]);

    lab.site.write("now.yaml", &lab.site.allot("export"));
    assert_eq!(lab.site.allot("apply -f now.yaml --prune"), "nothing to change\n");
}

#[test]
#[ignore = "needs a control plane"]
fn a_cordoned_node_takes_nothing_and_a_deleted_one_stays_until_its_work_is_known_to_be_gone() {
    let lab = Lab::new(&[("a", json!({"spec": {"unschedulable": true}}))]);
    let (name, id) = (lab.named("a"), lab.site.submit("--gpus 8", "true"));
    await_reason(&lab.site, &id, "(cordoned)");
    lab.space.kubectl(&format!("uncordon {name}"));
    let pod = eventually("a pod", || lab.space.list("pods").pop())["metadata"]["name"].as_str().unwrap().to_owned();
    lab.await_binding(&pod);

    lab.space.kubectl(&format!("delete node {name}"));
    await_node(&lab.site, &name, "/state", json!("down"));
    lab.remove(&pod);
    lab.await_nodes("allocation show main", &[]);
    lab.space.create([lab.node("b", json!({}))]);
    eventually("another attempt", || (lab.site.outcomes(&id) == ["lost", "running"]).then_some(()));
}

#[test]
#[ignore = "needs a control plane"]
fn a_bad_section_is_refused_with_its_cause_and_pretend_nodes_are_left_out() {
    let mut lab = Lab::new(&[("a", json!({}))]);
    for (section, words) in [
        ("{pod_template: {spec: {containers: [{volumeMount: []}]}}}", "unknown key `spec.containers[0].volumeMount`"),
        ("{pod_template: {spec: {securityContext: {runAsUser: me}}}}", "spec.securityContext.runAsUser"),
        ("{pod_template: {spec: {nodeName: n1}}}", "allot places its pods"),
        ("{workspaces: {default: {namespace: My_Team}}}", "cannot name a namespace"),
        ("{workspaces: {defualt: {namespace: x}}}", "did you mean `default`?"),
    ] {
        lab.site.write("bad.yaml", &format!("kubernetes: {section}"));
        assert_says(&lab.site.refusal("apply -f bad.yaml"), &[words]);
    }
    lab.site.write("pretend.yaml", "nodes: [{name: n, gpus: 8}]");
    assert_says(&lab.site.allot("apply -f pretend.yaml"), &["pretend `nodes` are left out"]);
    lab.site.crash();
    assert_says(&lab.site.refusal("serve --listen 127.0.0.1:0"), &["the other --executor"]);
}

#[test]
#[ignore = "needs a control plane"]
fn gpus_that_vanish_while_their_plugin_restarts_return_to_their_queues() {
    let lab = Lab::new(&[("a", json!({}))]);
    lab.site.allot("queue create prod --gpus 3");
    for (gpus, in_prod) in [(0, 0.0), (8, 3.0)] {
        let status = json!({"status": {"allocatable": {"nvidia.com/gpu": gpus}}});
        lab.space.patch(&format!("node {} --subresource status", lab.named("a")), status);
        await_node(&lab.site, &lab.named("a"), "/gpus", json!(f64::from(gpus)));
        assert_eq!(lab.site.json("queue show prod")["size"]["gpus"], in_prod);
    }
}

#[test]
#[ignore = "needs a control plane"]
fn a_server_starts_although_its_changed_file_is_refused_and_says_so() {
    let mut lab = Lab::new(&[("a", json!({}))]);
    lab.site.crash();
    lab.site.configure("allocations: [{name: main, queues: [{name: big, size: {gpus: 9}}]}]");
    lab.site.serve_flags += " --executor kubernetes";
    lab.site.start();
    eventually("a word of it", || lab.site.allot("server status").contains("not applied").then_some(()));
}
