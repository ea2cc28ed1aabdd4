//! Claims, with the cluster's own volume controller binding them.

use serde_json::{Value, json};

use super::{Lab, labelled, small};
use crate::kube::{await_reason, with};
use crate::site::{assert_says, eventually};

fn zoned() -> [(&'static str, Value); 3] {
    ["a", "b", "c"].map(|name| (name, labelled(json!({"zone": name}))))
}

fn mounting(claim: &str) -> Value {
    json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}]})
}

impl Lab {
    fn class(&self, provisioner: &str, mode: &str, more: Value) -> Value {
        let keys = with(json!({"provisioner": provisioner, "volumeBindingMode": mode}), more);
        self.global("storage.k8s.io/v1", "StorageClass", "class", keys)
    }

    fn claim(&self, name: &str, access: &str) -> Value {
        let spec = json!({"storageClassName": self.named("class"), "accessModes": [access], "resources": {"requests": {"storage": "2Gi"}}});
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
    }

    #[track_caller]
    fn await_selection(&self, claim: &str) -> String {
        eventually("a node to be selected", || {
            let annotations = &self.space.get(&format!("pvc {claim}"))["metadata"]["annotations"];
            Some(annotations["volume.kubernetes.io/selected-node"].as_str()?.strip_prefix(&self.named(""))?.to_owned())
        })
    }

    fn volume(&self, zone: &str, size: &str, more: Value) -> Value {
        let terms = json!([{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}]);
        let spec = json!({"storageClassName": self.named("class"), "accessModes": ["ReadWriteOnce"], "capacity": {"storage": size},
            "local": {"path": "/data"}, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}});
        self.global("v1", "PersistentVolume", zone, json!({"spec": with(spec, more)}))
    }
}

#[test]
#[ignore = "needs a control plane"]
fn a_pod_waits_for_its_claim_and_then_goes_where_the_volume_is() {
    let lab = Lab::new(&zoned());
    lab.space.create([small("user", mounting("data"))]);
    lab.await_event("user", "persistentvolumeclaim `data` is not in namespace");
    lab.space.create([lab.class("example.com/disk", "Immediate", json!({})), lab.claim("data", "ReadWriteOncePod")]);
    lab.await_event("user", "is not bound to a volume yet");
    let promised =
        json!({"accessModes": ["ReadWriteOncePod"], "claimRef": {"namespace": lab.space.name, "name": "data"}});
    lab.space.create([lab.volume("c", "2Gi", promised)]);
    assert_eq!(lab.await_binding("user"), "c");

    lab.space.create([small("second", mounting("data"))]);
    lab.await_event("second", "the ReadWriteOncePod claim");
}

#[test]
#[ignore = "needs a control plane"]
fn a_claim_that_waits_for_its_first_consumer_gets_its_node_selected_before_the_pod_is_bound() {
    let mut lab = Lab::without_server(&zoned(), &format!("pod_template: {}", json!({"spec": mounting("data")})));
    lab.site.start();
    assert_says(&lab.site.refusal("submit -- true"), &["persistentvolumeclaim `data` is not in namespace"]);
    let allowed = json!({"allowedTopologies": [{"matchLabelExpressions": [{"key": "zone", "values": ["b", "c"]}]}]});
    lab.space
        .create([lab.class("example.com/disk", "WaitForFirstConsumer", allowed), lab.claim("data", "ReadWriteOnce")]);
    let id = eventually("the claim to be seen", || {
        Some(lab.site.try_allot("submit --gpus 8 -- true")).filter(|said| said.code == 0)
    })
    .out;

    await_reason(&lab.site, id.trim(), "waits for the volume");
    assert_eq!(lab.await_selection("data"), "b");
    let pod = lab.space.list("pods").remove(0);
    assert!(pod["spec"]["nodeName"].is_null(), "{pod}");
    // What a provisioner does.
    lab.space.create([lab.volume("b", "2Gi", json!({"claimRef": {"namespace": lab.space.name, "name": "data"}}))]);
    assert_eq!(lab.await_binding(pod["metadata"]["name"].as_str().unwrap()), "b");
    await_reason(
        &lab.site,
        &lab.site.submit("--gpus 8", "true"),
        "2 nodes outside the reach of persistentvolumeclaim `data`",
    );
}

#[test]
#[ignore = "needs a control plane"]
fn a_local_volume_that_is_large_enough_is_promised_to_a_claim() {
    let lab = Lab::new(&zoned());
    let class = lab.class("kubernetes.io/no-provisioner", "WaitForFirstConsumer", json!({}));
    let claims = ["one", "two"].map(|name| lab.claim(name, "ReadWriteOnce"));
    lab.space.create(
        [class, lab.volume("a", "1Gi", json!({})), lab.volume("c", "5Gi", json!({}))].into_iter().chain(claims),
    );
    lab.space.create([small("first", mounting("one"))]);
    assert_eq!(lab.await_binding("first"), "c");
    assert_eq!(lab.space.get("pvc one")["spec"]["volumeName"], lab.named("c"));
    lab.space.create([small("second", mounting("two"))]);
    lab.await_event("second", "is free for persistentvolumeclaim `two`");
}

#[test]
#[ignore = "needs a control plane"]
fn a_drivers_capacity_and_its_limit_on_attached_volumes_decide_the_node() {
    let mut lab = Lab::without_server(&zoned(), "");
    let pool = |zone: &str, size: &str| {
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIStorageCapacity", "metadata": {"name": zone},
            "storageClassName": lab.named("class"), "nodeTopology": {"matchLabels": {"zone": zone}}, "capacity": size})
    };
    let driver =
        json!({"spec": {"drivers": [{"name": "disk.example.com", "nodeID": "b", "allocatable": {"count": 1}}]}});
    lab.space.create([
        lab.class("disk.example.com", "WaitForFirstConsumer", json!({})),
        lab.global("storage.k8s.io/v1", "CSINode", "b", driver),
        lab.foreign("first", "b", json!({}), mounting("one")),
    ]);
    lab.space.create([pool("a", "1Gi"), pool("b", "9Gi")]);
    lab.space.create(["one", "two"].map(|name| lab.claim(name, "ReadWriteOnce")));
    lab.site.start();
    lab.space.create([small("second", mounting("two"))]);
    lab.await_event("second", "can attach its volumes");
    lab.remove("first");
    assert_eq!(lab.await_selection("two"), "b");
}

#[test]
#[ignore = "needs a control plane"]
fn a_gang_that_loses_a_pod_before_it_starts_lets_its_room_go_and_forms_again() {
    let lab = Lab::new(&zoned());
    lab.space
        .create([lab.class("example.com/disk", "WaitForFirstConsumer", json!({})), lab.claim("data", "ReadWriteOnce")]);
    let member = |name, spec| with(small(name, spec), labelled(json!({"allot/gang": "g", "allot/gang-size": "2"})));
    lab.space.create([member("ready", json!({})), member("slow", mounting("data"))]);
    lab.await_selection("data");
    lab.remove("slow");
    lab.await_event("ready", "needs 2 pods to start together, and has 1");
    lab.space.create([member("next", json!({}))]);
    assert_eq!(["ready", "next"].map(|pod| lab.await_binding(pod)), ["a", "a"]);
}
