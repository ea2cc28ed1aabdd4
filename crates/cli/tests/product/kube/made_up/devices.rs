//! Devices that come by DRA.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Lab, pod};
use crate::kube::{await_node, gpus, job_of, with};
use crate::site::eventually;

const API: &str = "resource.k8s.io/v1";

fn no_plugin() -> Value {
    json!({"status": {"allocatable": {"nvidia.com/gpu": 0}}})
}

impl Lab {
    fn driver(&self) -> String {
        format!("{}.test", self.space.name)
    }

    fn device_class(&self) -> Value {
        let selectors = json!([{"cel": {"expression": format!("device.driver == '{}'", self.driver())}}]);
        let config = json!([{"opaque": {"driver": self.driver(), "parameters": {"of": "class"}}}]);
        let more = json!({"metadata": {"labels": {"allot/gpu-class": "true"}}, "spec": {"selectors": selectors, "config": config}});
        self.global(API, "DeviceClass", "gpu", more)
    }

    /// A pool of one slice, with a GPU for each amount of memory. They are on two buses in turn.
    fn slice(&self, name: &str, node: &str, memory: &[u32]) -> Value {
        let devices = (0..).zip(memory).map(|(number, memory)| {
            let attributes = json!({"productName": {"string": "NVIDIA H100 80GB"}, "bus": {"int": number % 2}, "pool": {"string": name}});
            json!({"name": format!("gpu-{number}"), "attributes": attributes, "capacity": {"memory": {"value": format!("{memory}Gi")}}})
        });
        let pool = json!({"name": name, "generation": 1, "resourceSliceCount": 1});
        let spec = json!({"driver": self.driver(), "nodeName": self.named(node), "pool": pool, "devices": Vec::from_iter(devices)});
        self.global(API, "ResourceSlice", name, json!({"spec": spec}))
    }

    fn request(&self, count: u32, expression: &str) -> Value {
        let expression = expression.replace("OWN", &format!("['{}']", self.driver()));
        json!({"deviceClassName": self.named("gpu"), "count": count, "selectors": [{"cel": {"expression": expression}}]})
    }

    fn devices_of(&self, claim: &str) -> Vec<Value> {
        let claim = self.space.get(&format!("resourceclaim {claim}"));
        let results = claim["status"]["allocation"]["devices"]["results"].as_array().unwrap().iter();
        results.map(|result| result["device"].clone()).collect()
    }
}

/// A claim, and a pod of the same name that has it.
fn claiming(name: &str, devices: Value, spec: Value) -> [Value; 2] {
    let claim =
        json!({"apiVersion": API, "kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": devices}});
    [
        claim,
        pod(
            name,
            json!({}),
            json!({}),
            with(json!({"resourceClaims": [{"name": "own", "resourceClaimName": name}]}), spec),
        ),
    ]
}

fn exactly(request: Value) -> Value {
    json!({"requests": [{"name": "gpus", "exactly": request}]})
}

#[test]
#[ignore = "needs a control plane"]
fn jobs_and_other_peoples_claims_share_a_nodes_slices_under_the_queues_rules() {
    let lab = Lab::new(&[("a", no_plugin())]);
    let mut unfinished = lab.slice("half", "a", &[80]);
    unfinished["spec"]["pool"]["resourceSliceCount"] = json!(2);
    lab.space.create([lab.device_class(), lab.slice("a", "a", &[40, 40, 80, 80]), unfinished]);
    await_node(&lab.site, &lab.named("a"), "/gpus", json!(4.0));
    assert_eq!(lab.site.json("queue show default")["size"]["gpus"], 4.0);

    let large = lab.request(2, "device.capacityOWN.memory.isGreaterThan(quantity('50Gi'))");
    let template = json!({"apiVersion": API, "kind": "ResourceClaimTemplate", "metadata": {"name": "t"}, "spec": {"spec": {"devices": exactly(large)}}});
    let claims = json!({"resourceClaims": [{"name": "own", "resourceClaimTemplateName": "t"}]});
    lab.space.create([template, pod("theirs", json!({}), json!({"allot/priority": "low"}), claims)]);
    lab.await_binding("theirs");
    let made = lab.space.list("resourceclaims").remove(0);
    assert_eq!(lab.devices_of(made["metadata"]["name"].as_str().unwrap()), ["gpu-2", "gpu-3"]);
    assert_eq!(
        json!([
            made["metadata"]["finalizers"],
            made["status"]["reservedFor"][0]["name"],
            made["status"]["allocation"]["devices"]["config"][0]["source"]
        ]),
        json!([["resource.kubernetes.io/delete-protection"], "theirs", "FromClass"])
    );
    assert_eq!(lab.site.status(&job_of(&lab.site, "theirs"))["gpus"], 2.0);

    let [_, own, _] = lab.run("--gpus 1 --gpu-model h100");
    assert_eq!(lab.devices_of(&own), ["gpu-0"]);
    assert!(!lab.space.get(&format!("pod {own}"))["spec"]["containers"][0]["resources"].to_string().contains("nvidia"));

    let id = lab.site.submit("--gpus 3", "true");
    lab.await_deletion("theirs");
    lab.remove("theirs");
    let next = eventually("a pod", || lab.space.list(&format!("pods -l allot/job={id}")).pop());
    let next = next["metadata"]["name"].as_str().unwrap();
    lab.await_binding(next);
    assert_eq!(lab.devices_of(next), ["gpu-1", "gpu-2", "gpu-3"]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_claim_that_cannot_be_met_waits_and_says_why_and_one_of_another_scheduler_is_counted() {
    let lab = Lab::new(&[("a", no_plugin())]);
    lab.space.create([lab.device_class(), lab.slice("a", "a", &[40, 40])]);
    await_node(&lab.site, &lab.named("a"), "/gpus", json!(2.0));
    let no_class = with(lab.request(1, "true"), json!({"deviceClassName": "absent"}));
    for (name, request, words) in [
        ("many", lab.request(3, "true"), "no node has the devices"),
        ("faulty", lab.request(1, "device.attributesOWN.colour == 'red'"), "a selector of its devices fails"),
        ("classless", no_class, "DeviceClass `absent` does not exist"),
    ] {
        lab.space.create(claiming(name, exactly(request), json!({})));
        lab.await_event(name, words);
    }
    lab.space.create([pod("plain", gpus(1), json!({}), json!({}))]);
    lab.await_event("plain", "device plugin");

    let spec = json!({"schedulerName": "other", "nodeName": lab.named("a")});
    lab.space.create(claiming("foreign", exactly(lab.request(1, "true")), spec));
    let result = json!({"request": "gpus", "driver": lab.driver(), "pool": "a", "device": "gpu-0"});
    let consumer =
        json!({"resource": "pods", "name": "foreign", "uid": lab.space.get("pod foreign")["metadata"]["uid"]});
    let status = json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [consumer]});
    lab.space.patch("resourceclaim foreign --subresource status", json!({"status": status}));
    await_node(&lab.site, &lab.named("a"), "/used_by_others/gpus", json!(1.0));
    assert_eq!(lab.devices_of(&lab.run("--gpus 1")[1]), ["gpu-1"]);
}

/// A pool of the case's own, and a pod that claims from it.
fn case(lab: &Lab, name: &str, scheduler: &str, seed: u64) -> Vec<Value> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let memory = Vec::from_iter((0..rng.random_range(1..6)).map(|_| *[40, 80].choose(rng).unwrap()));
    let request = |rng: &mut ChaCha8Rng| {
        let tests =
            ["true", "device.attributesOWN.bus == 0", "device.capacityOWN.memory.compareTo(quantity('80Gi')) >= 0"];
        let expression = format!("device.attributesOWN.pool == '{name}' && {}", tests.choose(rng).unwrap());
        match rng.random_range(0..6) {
            0 => with(lab.request(1, &expression), json!({"allocationMode": "All", "count": null})),
            _ => lab.request(rng.random_range(1..3), &expression),
        }
    };
    let requests = (0..rng.random_range(1..3)).map(|number| match rng.random_range(0..4) {
        0 => json!({"name": format!("r{number}"), "firstAvailable": (["x", "y"].map(|way| with(request(rng), json!({"name": way}))))}),
        _ => json!({"name": format!("r{number}"), "exactly": request(rng)}),
    });
    let requests = Vec::from_iter(requests);
    let constraints =
        Vec::from_iter(rng.random_bool(0.4).then(|| json!({"matchAttribute": format!("{}/bus", lab.driver())})));
    let spec = json!({"schedulerName": scheduler, "nodeSelector": {"test": lab.space.name}});
    let node = if scheduler == "allot" { "a" } else { "b" };
    let claim = json!({"requests": requests, "constraints": constraints});
    [lab.slice(name, node, &memory)].into_iter().chain(claiming(name, claim, spec)).collect()
}

#[test]
#[ignore = "needs a control plane"]
fn seeded_claims_are_met_by_both_schedulers_or_by_neither() {
    let lab = Lab::without_server(&[("a", no_plugin()), ("b", no_plugin())], "");
    lab.space.create([lab.device_class()]);
    lab.compare_with_kube_scheduler(case);
}
