//! Other people's pods: labels, gangs and preemption.

use serde_json::{Value, json};

use super::{Lab, labelled, pod, small};
use crate::kube::{Space, gpus, job_of, with};
use crate::site::{Site, assert_says, eventually};

#[test]
#[ignore = "needs a control plane"]
fn labels_are_checked_like_a_submission_and_fixed_at_admission() {
    let lab = Lab::new(&[("a", json!({}))]);
    let asking = |name, labels| pod(name, gpus(8), labels, json!({}));
    lab.space.create([
        asking("first", json!({})),
        asking("waits", json!({"allot/priority": "low"})),
        asking("typo", json!({"allot/priority": "hihg"})),
        asking("mixed", json!({"allot/queue": "shared", "allot/priority": "high"})),
        asking("misnamed", json!({"allot/qeue": "shared"})),
        pod("huge", gpus(9), json!({}), json!({})),
    ]);
    lab.await_event("typo", "did you mean `high`?");
    lab.await_event("mixed", "is not one of queue `shared`");
    lab.await_event("misnamed", "did you mean `queue`?");
    lab.await_event("huge", "8 GPUs in all");
    lab.await_event("waits", "number 1 of 1");

    lab.space.kubectl("label pod waits allot/priority=high --overwrite");
    lab.space.kubectl("label pod typo allot/priority=low --overwrite");
    let (waits, mended) = (job_of(&lab.site, "waits"), job_of(&lab.site, "typo"));
    assert_eq!(lab.site.column("jobs", "priority"), ["medium", "low", "low"]);

    lab.space.kubectl("delete pod waits");
    assert_says(&lab.site.await_state(&waits, "cancelled")["reason"].to_string(), &["waits was deleted"]);
    lab.site.allot(&format!("cancel {mended}"));
    lab.space.await_none("pods --field-selector metadata.name=typo");
    lab.site.allot("cancel 1");
    lab.await_deletion("first");
    assert!(!lab.space.get("pod first")["status"].to_string().contains("DisruptionTarget"), "a cancel is no eviction");
    assert_says(&lab.site.refusal(&format!("resubmit {mended}")), &["have their controller make new ones"]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_namespace_that_is_bound_to_no_workspace_gets_nothing() {
    let lab = Lab::new(&[("a", json!({}))]);
    let stranger = Lab { site: Site::without_server(), space: Space::new("ALLOT_TEST_CONTROL_PLANE") };
    stranger.space.create([small("stray", json!({}))]);
    stranger.await_event("stray", "belongs to no workspace");
    lab.site.allot("workspace bind guests");
    assert_says(&lab.site.refusal("submit -w guests -- true"), &["workspace `guests` has no namespace"]);

    lab.site
        .write("more.yaml", &format!("kubernetes: {{workspaces: {{guests: {{namespace: {}}}}}}}", stranger.space.name));
    lab.site.allot("apply -f more.yaml");
    assert_eq!(lab.site.await_state(&job_of(&lab.site, "stray"), "starting")["workspace"], "guests");
}

#[test]
#[ignore = "needs a control plane"]
fn with_no_cluster_file_namespace_default_is_workspace_default() {
    let mut lab = Lab::without_server(&[("a", json!({}))], "");
    lab.site.serve_flags = "--executor kubernetes".to_owned();
    lab.site.start();
    let name = lab.named("pod");
    let pod = small(&name, json!({"nodeSelector": {"test": lab.space.name}}));
    assert_eq!(lab.space.run("kubectl", "create -n default -f -", &pod.to_string()).err, "");
    assert_eq!(lab.site.await_state(&job_of(&lab.site, &name), "starting")["workspace"], "default");
    lab.remove(&format!("{name} -n default"));
    assert_says(&lab.site.refusal("submit -- true"), &["needs an image"]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_pod_group_of_unequal_members_starts_together_is_evicted_together_and_survives_a_restart() {
    let no_gpus = with(labelled(json!({"kind": "cpu"})), json!({"status": {"allocatable": {"nvidia.com/gpu": 0}}}));
    let mut lab = Lab::new(&[("a", json!({})), ("b", json!({})), ("c", no_gpus)]);
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/allot");
    let definition =
        lab.space.run("helm", &format!("template {chart} --set podGroupCrd=true -s templates/pod-group.yaml"), "");
    assert_eq!(lab.space.run("kubectl", "apply -f -", &definition.out).code, 0, "{}", definition.err);
    lab.space.await_kind("podgroups.scheduling.x-k8s.io");

    let labels =
        json!({"scheduling.x-k8s.io/pod-group": "ray", "allot/queue": "shared", "allot/priority": "shared-low"});
    let worker = |name: &str, count| pod(name, gpus(count), labels.clone(), json!({}));
    lab.space.create([
        pod("head", json!({"cpu": 2}), labels.clone(), json!({"nodeSelector": {"kind": "cpu"}})),
        worker("w1", 8),
    ]);
    lab.await_event("head", "create PodGroup `ray`");
    lab.space.create([json!({"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup", "metadata": {"name": "ray"}, "spec": {"minMember": 3}})]);
    lab.await_event("head", "needs 3 pods to start together, and has 2");

    lab.space.create([lab.foreign("squatter", "b", gpus(8), json!({})), worker("w2", 6)]);
    lab.await_event("head", "queue_full");
    let id = job_of(&lab.site, "head");
    lab.site.crash();
    lab.site.start();
    lab.remove("squatter");
    assert_eq!(["head", "w1", "w2"].map(|pod| lab.await_binding(pod)), ["c", "a", "b"]);
    assert_eq!(lab.site.column("jobs --all", "name"), ["ray"]);

    // A member that is replaced gets the room of the one that went, and the rest run on.
    lab.remove("w2");
    lab.space.create([worker("w3", 6)]);
    assert_eq!(lab.await_binding("w3"), "b");
    lab.space.create([pod(
        "owner",
        gpus(8),
        json!({}),
        json!({"nodeSelector": {"kubernetes.io/hostname": lab.named("a")}}),
    )]);
    let graces: [Value; 2] = ["head", "w1"].map(|pod| lab.await_deletion(pod)["deletionGracePeriodSeconds"].clone());
    assert_eq!(graces, [1, 1], "`shared-low` has no grace, and 0 would be a force delete");
    lab.await_event("owner", "victims_stopping");
    lab.remove("head w1");
    assert_eq!(lab.await_binding("owner"), "a");
    lab.site.await_state(&id, "preempted");
}

#[test]
#[ignore = "needs a control plane"]
fn a_deployment_has_its_pods_placed_and_those_beyond_a_gangs_size_follow_one_by_one() {
    let lab = Lab::new(&[("a", json!({}))]);
    let labels = json!({"app": "x", "allot/gang": "x", "allot/gang-size": "2"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod("", gpus(2), json!({}), json!({"restartPolicy": "Always"}))["spec"]});
    let spec = json!({"replicas": 5, "selector": {"matchLabels": {"app": "x"}}, "template": template});
    lab.space.create([json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "x"}, "spec": spec})]);
    let shapes = || {
        lab.site
            .column("jobs", "workers")
            .into_iter()
            .zip(lab.site.column("jobs", "state"))
            .map(|(n, state)| format!("{n} {state}"))
    };
    eventually("four to be placed", || {
        shapes().eq(["2 starting", "1 starting", "1 starting", "1 pending"]).then_some(())
    });
}

/// Case 21.
#[test]
#[ignore = "needs a control plane"]
fn a_job_whose_pod_is_always_refused_fails_with_the_message_and_evicts_only_once() {
    let lab = Lab::new(&[("a", json!({}))]);
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let check =
        json!({"expression": "!object.spec.containers[0].image.contains('banned')", "message": "that image is banned"});
    let here = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": lab.space.name}}});
    let (version, kind) = ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy");
    let binding = json!({"policyName": lab.named("ban"), "validationActions": ["Deny"], "matchResources": here});
    lab.space.create([
        lab.global(
            version,
            kind,
            "ban",
            json!({"spec": {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}}),
        ),
        lab.global(version, &format!("{kind}Binding"), "ban", json!({"spec": binding})),
    ]);
    eventually("the rule to hold", || {
        (lab.space.run("kubectl", "run x --image banned --dry-run=server", "").code != 0).then_some(())
    });

    let doomed = lab.site.submit("--gpus 8 --priority high --image banned", "true");
    let other = lab.site.submit("--gpus 8", "true");
    assert_says(&lab.site.await_state(&doomed, "failed")["reason"].to_string(), &["that image is banned"]);
    assert_eq!([lab.site.outcomes(&doomed), lab.site.outcomes(&other)], [["lost"], ["running"]]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_full_quota_holds_a_job_back_until_it_has_room() {
    let lab = Lab::new(&[("a", json!({}))]);
    lab.space.set_quota("few", "pods=0");
    let id = lab.site.submit("", "true");
    crate::kube::await_reason(&lab.site, &id, "quota: few");
    lab.space.kubectl("delete quota few");
    lab.site.await_state(&id, "starting");
}

#[test]
#[ignore = "needs a control plane"]
fn a_gang_is_not_tried_again_until_its_quota_has_room_for_all_of_it() {
    let lab = Lab::new(&[("a", json!({}))]);
    lab.space.set_quota("few", "requests.nvidia.com/gpu=3");
    let refusal = lab.site.refusal("submit --workers 4 --gpus 1 -- true");
    crate::site::assert_says(&refusal, &["need 4 of `requests.nvidia.com/gpu`", "`few` allows 3"]);
    lab.space.create([pod("other", gpus(1), json!({}), json!({"schedulerName": "nobody"}))]);
    let id = lab.site.submit("--workers 3 --gpus 1", "true");
    let mut revisions = std::collections::BTreeSet::new();
    crate::site::eventually("several probes", || {
        let status = lab.site.status(&id);
        revisions.extend((status["reason"]["code"] == "backing_off").then(|| status["revision"].to_string()));
        (revisions.len() > 2).then_some(())
    });
    assert_eq!(lab.site.outcomes(&id), ["lost"]);
    lab.space.kubectl("delete quota few");
    lab.site.await_state(&id, "starting");
}

#[test]
#[ignore = "needs a control plane"]
fn a_pod_with_an_absurd_grace_is_a_job_like_any_other() {
    let lab = Lab::new(&[("a", json!({}))]);
    lab.space.create([pod("slow", gpus(1), json!({}), json!({"terminationGracePeriodSeconds": 4_000_000_000u64}))]);
    lab.await_binding("slow");
    assert_eq!(lab.site.column("jobs", "name"), ["slow"]);
    assert!(!lab.site.try_allot("doctor").out.contains("cannot be read"));
}

#[test]
#[ignore = "needs a control plane"]
fn the_finished_pods_of_an_earlier_run_do_not_count_towards_a_gang() {
    let lab = Lab::new(&[("a", json!({}))]);
    let member = |name| pod(name, gpus(1), json!({"allot/gang": "g", "allot/gang-size": "2"}), json!({}));
    lab.space.create(["old1", "old2"].map(member));
    for name in ["old1", "old2"] {
        lab.await_binding(name);
        lab.space.patch(&format!("pod {name} --subresource status"), json!({"status": {"phase": "Succeeded"}}));
    }
    lab.site.await_state("1", "succeeded");
    lab.space.create([member("new")]);
    lab.await_event("new", "needs 2 pods to start together, and has 1");
}

#[test]
#[ignore = "needs a control plane"]
fn pods_state_their_work_in_annotations_and_nodes_their_speed_in_labels() {
    let node = |rack: &str, speed: &str| labelled(json!({"rack": rack, "allot/speed": speed}));
    let lab = Lab::new(&[
        ("a", node("one", "0.5")),
        ("b", node("one", "1")),
        ("c", node("two", "2")),
        ("d", node("x", "fast")),
    ]);
    lab.site.allot("allocation set main --placement delay");
    let stating = |name: &str, limits, facts| {
        with(pod(name, limits, json!({}), json!({})), json!({"metadata": {"annotations": facts}}))
    };
    let near = json!({"allot/expected-duration": "1s", "allot/inputs": format!("{}=1Ti", lab.named("a"))});
    lab.space.create([
        stating("computes", json!({"cpu": 1}), json!({"allot/expected-duration": "1h"})),
        stating("reads", json!({"cpu": 1}), near),
        stating("wrong", json!({"cpu": 1}), json!({"allot/inputs": "10Gi"})),
    ]);
    assert_eq!([lab.await_binding("computes"), lab.await_binding("reads")], ["c", "a"]);
    lab.await_event("wrong", "`allot/inputs`: `10Gi` is not an input");

    let gang = json!({"allot/gang": "g", "allot/gang-size": "3", "allot/within": "rack"});
    lab.space
        .create([("big", 8), ("one", 4), ("two", 4)].map(|(name, count)| stating(name, gpus(count), gang.clone())));
    assert_eq!(["big", "one", "two"].map(|pod| lab.await_binding(pod)), ["b", "a", "a"]);
}
