//! What other people's pods bring with them: disruption budgets, priority classes, and other schedulers' gangs.

use serde_json::json;

use super::{Lab, pod};
use crate::kube::{gpus, job_of, with};
use crate::site::eventually;

#[test]
#[ignore = "needs a control plane"]
fn a_budget_is_broken_only_if_nothing_else_makes_room() {
    let lab = Lab::new(&[("a", json!({})), ("b", json!({}))]);
    let served = |name| pod(name, gpus(4), json!({"app": "web", "allot/priority": "low"}), json!({}));
    let budget = json!({"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}});
    lab.space.create([
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"}, "spec": budget}),
        served("web-1"),
        served("web-2"),
    ]);
    assert_eq!(lab.await_binding("web-1"), lab.await_binding("web-2"));
    let [other, its_pod, _] = lab.run("--gpus 8");

    lab.site.submit("--gpus 8 -p high", "true");
    lab.await_deletion(&its_pod);
    assert_eq!(lab.site.status(&job_of(&lab.site, "web-1"))["state"], "starting");
    lab.site.submit("--gpus 8 -p high", "true");
    lab.await_deletion("web-1");
    assert_eq!(lab.site.status(&other)["attempts"].as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "needs a control plane"]
fn a_priority_class_stands_for_a_priority_where_the_queue_has_that() {
    let lab = Lab::new(&[("a", json!({}))]);
    lab.site.write("classes.yaml", "kubernetes: {priority_classes: {system-cluster-critical: high}}");
    lab.site.allot("apply -f classes.yaml");
    let class = json!({"priorityClassName": "system-cluster-critical"});
    for (name, labels, priority) in [
        ("plain", json!({}), "high"),
        ("stated", json!({"allot/priority": "low"}), "low"),
        ("borrows", json!({"allot/queue": "shared"}), "shared-medium"),
    ] {
        lab.space.create([pod(name, gpus(1), labels, class.clone())]);
        assert_eq!(lab.site.status(&job_of(&lab.site, name))["priority"], priority);
    }
}

#[test]
#[ignore = "needs a control plane"]
fn a_gang_that_is_named_for_another_scheduler_starts_whole_or_waits() {
    let lab = Lab::new(&[("a", json!({}))]);
    let member =
        |name, notes| with(pod(name, gpus(1), json!({}), json!({})), json!({"metadata": {"annotations": notes}}));
    let kueue = || json!({"kueue.x-k8s.io/pod-group-name": "k", "kueue.x-k8s.io/pod-group-total-count": "2"});
    let volcano = || json!({"scheduling.k8s.io/group-name": "v"});
    lab.space.create([member("k1", kueue()), member("v1", volcano()), member("kai", json!({"pod-group-name": "n"}))]);
    lab.await_event("k1", "needs 2 pods");
    lab.await_event("v1", "create PodGroup `v`");
    lab.await_event("kai", "has no size; label its pods");

    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "podgroups.scheduling.volcano.sh"},
        "spec": {"group": "scheduling.volcano.sh", "scope": "Namespaced", "names": {"plural": "podgroups", "kind": "PodGroup"},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}]},
    });
    assert_eq!(lab.space.run("kubectl", "apply -f -", &definition.to_string()).code, 0);
    lab.space.await_kind("podgroups.scheduling.volcano.sh");
    let group = json!({"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "v"}, "spec": {"minMember": 2}});
    lab.space.create([group, member("k2", kueue()), member("v2", volcano())]);
    eventually("two gangs", || (lab.site.column("jobs", "workers") == ["2", "2"]).then_some(()));
}
