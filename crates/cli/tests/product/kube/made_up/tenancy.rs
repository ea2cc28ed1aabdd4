//! Workers as a namespace and a cluster's tools want them.

use serde_json::json;

use super::Lab;
use crate::kube::await_node;
use crate::site::{assert_says, eventually};

#[test]
#[ignore = "needs a control plane"]
fn a_worker_fits_under_a_limit_range_and_doctor_names_a_namespace_that_refuses_it() {
    let lab = Lab::new(&[("a", json!({}))]);
    let limits = json!([{"type": "Container", "default": {"cpu": "500m", "memory": "1Gi"}, "min": {"cpu": "200m"}}]);
    lab.space.create([
        json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "r"}, "spec": {"limits": limits}}),
    ]);
    eventually("doctor to be content", || {
        lab.site.try_allot("doctor").out.contains("accepts a job's pod").then_some(())
    });
    for (cpus, expected) in [("4", ["4", "4"]), ("0.1", ["200m", "500m"])] {
        let id = lab.site.submit(&format!("--cpus {cpus}"), "true");
        let pod = eventually("a pod", || lab.space.list(&format!("pods -l allot/job={id}")).pop());
        let resources = &pod["spec"]["containers"][0]["resources"];
        assert_eq!([&resources["requests"]["cpu"], &resources["limits"]["cpu"]], expected);
    }

    lab.space.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=baseline", lab.space.name));
    lab.site.write("host.yaml", "kubernetes: {pod_template: {spec: {hostNetwork: true}}}");
    lab.site.allot("apply -f host.yaml");
    assert_says(&lab.site.try_allot("doctor").out, &["workspace `default` would be refused", "hostNetwork"]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_driver_upgrade_has_the_jobs_with_gpus_save_and_move() {
    let lab = Lab::new(&[("a", json!({})), ("b", json!({}))]);
    let ([id, pod, node], [plain, ..]) = (lab.run("--gpus 1"), lab.run(""));
    lab.space
        .kubectl(&format!("label node {} nvidia.com/gpu-driver-upgrade-state=pod-deletion-required", lab.named(&node)));
    assert_eq!(lab.await_deletion(&pod)["deletionGracePeriodSeconds"], 30);
    await_node(&lab.site, &lab.named(&node), "/state", json!("upgrading"));
    lab.remove(&pod);
    eventually("another attempt", || (lab.site.outcomes(&id) == ["lost", "running"]).then_some(()));
    assert_eq!(lab.site.outcomes(&plain), ["running"]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_gang_fetches_its_images_side_by_side_and_has_the_address_before_it_starts() {
    let mut lab = Lab::new(&[("a", json!({})), ("b", json!({}))]);
    lab.site.submit("--workers 2 --gpus 8", "true");
    let pods = eventually("its pods", || Some(lab.space.list("pods")).filter(|pods| pods.len() == 2));
    let [first, second] = [0, 1].map(|at| pods[at]["metadata"]["name"].as_str().unwrap());
    lab.await_binding(second);
    assert_eq!(
        lab.space.list(&format!("secrets --field-selector metadata.name={second}")),
        Vec::<serde_json::Value>::new()
    );
    assert_eq!(pods[1]["spec"]["containers"][0]["envFrom"][0]["secretRef"], json!({"name": second}));

    lab.site.crash();
    lab.site.start();
    lab.space.patch(&format!("pod {first} --subresource status"), json!({"status": {"podIP": "10.0.0.7"}}));
    let address = format!("get secret {second} -o 'go-template={{{{base64decode .data.MASTER_ADDR}}}}'");
    eventually("the address", || (lab.space.run("kubectl", &address, "").out == "10.0.0.7").then_some(()));
}

#[test]
#[ignore = "needs a control plane"]
fn the_chart_names_no_uid_on_openshift() {
    let lab = Lab::without_server(&[], "");
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/allot");
    for (flags, uids) in [("", 2), ("--api-versions security.openshift.io/v1", 0)] {
        let manifests = lab.space.run("helm", &format!("template {chart} --set probe.enabled=true {flags}"), "").out;
        assert_eq!((manifests.matches("runAsUser").count(), manifests.matches("runAsNonRoot").count()), (uids, 2));
    }
}
