//! Every hard constraint is heeded, or named.

use serde_json::{Value, json};

use super::{Lab, labelled, pod, small};
use crate::kube::{IMAGE, await_node, await_reason, gpus, with};
use crate::site::assert_says;

fn affinity(terms: Value) -> Value {
    json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
}

fn apart(kind: &str, app: &str, over: &str) -> Value {
    let terms = json!([{"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": over}]);
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": terms}}})
}

#[test]
#[ignore = "needs a control plane"]
fn taints_selectors_affinity_and_extended_resources_decide_the_node() {
    let taints = |effect| json!({"spec": {"taints": [{"key": "team", "value": "x", "effect": effect}]}});
    let lab = Lab::new(&[
        ("a", with(taints("NoSchedule"), labelled(json!({"size": "1"})))),
        ("b", with(taints("PreferNoSchedule"), labelled(json!({"size": "2"})))),
        ("c", with(labelled(json!({"size": "10"})), json!({"status": {"allocatable": {"example.com/fpga": 1}}}))),
    ]);
    let on = |operator, values: &[&str]| json!({"matchExpressions": [{"key": "size", "operator": operator, "values": values}]});
    let by_name = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [lab.named("c")]}]});
    let tolerant = |value| json!({"nodeSelector": {"size": "1"}, "tolerations": [{"key": "team", "value": value}]});
    let fpga = |name| pod(name, json!({"example.com/fpga": 1}), json!({}), json!({}));
    lab.space.create([
        small("plain", json!({})),
        small("tolerant", tolerant("x")),
        small("above", affinity(json!([on("Gt", &["2"])]))),
        small("either", affinity(json!([on("In", &["7"]), on("NotIn", &["1", "10"])]))),
        small("named", affinity(json!([by_name]))),
        fpga("fpga-1"),
        fpga("fpga-2"),
        small("intolerant", tolerant("y")),
        small("nowhere", affinity(json!([on("Lt", &["1"])]))),
    ]);
    let nodes = ["plain", "tolerant", "above", "either", "named", "fpga-1"].map(|pod| lab.await_binding(pod));
    assert_eq!(nodes, ["b", "a", "c", "b", "c", "c"]);
    lab.await_event("fpga-2", "0 of `example.com/fpga` free");
    lab.await_event("intolerant", "taint team=x:NoSchedule");
    lab.await_event("nowhere", "3 nodes outside its node affinity (size<1)");
    assert_eq!(lab.space.get("pod nowhere")["status"]["conditions"][0]["reason"], "Unschedulable");

    lab.space.kubectl(&format!("taint node {} team-", lab.named("a")));
    assert_eq!(lab.await_binding("intolerant"), "a");
}

#[test]
#[ignore = "needs a control plane"]
fn host_ports_keep_pods_apart_and_are_freed_by_eviction() {
    let lab = Lab::new(&[("a", json!({})), ("b", json!({}))]);
    let port = |more| json!({"containers": [{"name": "main", "image": IMAGE, "ports": [with(json!({"containerPort": 80, "hostPort": 8080}), more)]}]});
    lab.space.create([lab.foreign("agent", "a", json!({}), port(json!({"hostIP": "10.0.0.1"})))]);
    await_node(&lab.site, &lab.named("a"), "/state", json!("ready"));
    let pods = [
        ("all", json!({})),
        ("udp", json!({"protocol": "UDP"})),
        ("other", json!({"hostIP": "10.0.0.2"})),
        ("third", json!({})),
    ];
    lab.space.create(pods.map(|(name, more)| small(name, port(more))));
    assert_eq!(["all", "udp", "other"].map(|pod| lab.await_binding(pod)), ["b", "a", "a"]);
    lab.await_event("third", "host port 8080/TCP keeps it off");

    lab.space.create([with(small("urgent", port(json!({}))), labelled(json!({"allot/priority": "high"})))]);
    lab.await_deletion("all");
    lab.remove("all");
    assert_eq!(lab.await_binding("urgent"), "b");
}

#[test]
#[ignore = "needs a control plane"]
fn anti_affinity_holds_both_ways_by_node_and_by_zone() {
    let zone = |name| labelled(json!({"zone": name}));
    let lab = Lab::new(&[("a", zone("1")), ("b", zone("1")), ("c", zone("2"))]);
    let app = |name: &str, app: &str, spec| with(small(name, spec), labelled(json!({"app": app})));
    let by_host = |app| apart("podAntiAffinity", app, "kubernetes.io/hostname");
    // It is placed before any pod minds its label.
    lab.space.create([app("cache", "cache", json!({}))]);
    assert_eq!(lab.await_binding("cache"), "a");
    lab.space.create([
        small("shy", by_host("cache")),
        app("cache-2", "cache", json!({"nodeSelector": {"kubernetes.io/hostname": lab.named("b")}})),
    ]);
    assert_eq!(lab.await_binding("shy"), "b");
    lab.await_event("cache-2", "another pod's anti-affinity");
    let events = lab.space.list("events --field-selector involvedObject.name=cache-2");
    assert!(events.iter().all(|event| !event["message"].to_string().contains("app=cache")), "{events:?}");

    lab.space.create(["web-1", "web-2", "web-3"].map(|name| app(name, "web", apart("podAntiAffinity", "web", "zone"))));
    assert_eq!(["web-1", "web-2"].map(|pod| lab.await_binding(pod)), ["a", "c"]);
    lab.await_event("web-3", "anti-affinity to pods with {app=web}");
    lab.remove("web-2");
    assert_eq!(lab.await_binding("web-3"), "c");

    let member = |name: &str| {
        with(app(name, "ring", by_host("ring")), labelled(json!({"allot/gang": "ring", "allot/gang-size": "3"})))
    };
    lab.space.create(["r1", "r2", "r3"].map(member));
    let mut nodes = ["r1", "r2", "r3"].map(|pod| lab.await_binding(pod));
    nodes.sort();
    assert_eq!(nodes, ["a", "b", "c"]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_constraint_that_is_not_implemented_keeps_the_pod_waiting_and_is_named() {
    let lab = Lab::new(&[("a", labelled(json!({"zone": "1"})))]);
    let spread = |action| json!({"topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": action}]});
    let member = |name| {
        with(
            small(name, apart("podAntiAffinity", "g", "zone")),
            labelled(json!({"app": "g", "allot/gang": "g", "allot/gang-size": "2"})),
        )
    };
    lab.space.create([
        small("dra", json!({"resourceClaims": [{"name": "tpu", "resourceClaimName": "one"}]})),
        small("near", apart("podAffinity", "x", "zone")),
        member("g1"),
        member("g2"),
        small("gated", json!({"schedulingGates": [{"name": "example.com/later"}]})),
        small("soft", spread("ScheduleAnyway")),
    ]);
    lab.await_event("dra", "ResourceClaim `one` does not exist");
    lab.await_event("near", "its pod affinity");
    lab.await_event("g1", "anti-affinity to each other over `zone`");
    lab.await_binding("soft");
    assert_eq!(lab.site.column("jobs", "name"), ["soft"]);
    lab.space.patch("pod gated", json!({"spec": {"schedulingGates": null}}));
    lab.await_binding("gated");
}

/// Case 17.
#[test]
#[ignore = "needs a control plane"]
fn sidecars_and_overhead_of_a_foreign_pod_are_counted() {
    let lab = Lab::new(&[("a", json!({}))]);
    let sidecar =
        json!({"name": "side", "image": IMAGE, "restartPolicy": "Always", "resources": {"requests": {"cpu": 2}}});
    lab.space.create([lab.global(
        "node.k8s.io/v1",
        "RuntimeClass",
        "vm",
        json!({"handler": "vm", "overhead": {"podFixed": {"cpu": "500m"}}}),
    )]);
    lab.space.create([lab.foreign(
        "daemon",
        "a",
        json!({"cpu": 1}),
        json!({"initContainers": [sidecar], "runtimeClassName": lab.named("vm")}),
    )]);
    await_node(&lab.site, &lab.named("a"), "/used_by_others/cpus", json!(3.5));

    let id = lab.site.submit("--cpus 5", "true");
    assert_says(&lab.site.allot(&format!("why {id}")), &["4.5 CPUs free"]);
    lab.site.await_state(&lab.site.submit("--cpus 4.5", "true"), "starting");
}

/// Case 18.
#[test]
#[ignore = "needs a control plane"]
fn a_nodes_pod_limit_is_heeded_and_named() {
    let lab = Lab::new(&[("a", json!({"status": {"allocatable": {"pods": 3}}}))]);
    lab.space.create(["one", "two"].map(|name| lab.foreign(name, "a", json!({"cpu": "1m"}), json!({}))));
    await_node(&lab.site, &lab.named("a"), "/used_by_others/cpus", json!(0.002));
    let id = lab.site.submit("--workers 2 --cpus 1m", "true");
    await_reason(&lab.site, &id, "the queue has 1 pod slot free");
    lab.remove("one");
    lab.site.await_state(&id, "starting");
}

#[test]
#[ignore = "needs a control plane"]
fn terminating_and_nominated_pods_take_room_and_finished_ones_do_not() {
    let lab = Lab::new(&[("a", json!({}))]);
    let unbound = pod("nominee", gpus(2), json!({}), json!({"schedulerName": "default-scheduler"}));
    lab.space.create([
        lab.foreign("leaving", "a", gpus(4), json!({})),
        lab.foreign("done", "a", gpus(1), json!({})),
        unbound,
    ]);
    lab.space.kubectl("delete pod leaving --wait=false");
    lab.space.patch("pod done --subresource status", json!({"status": {"phase": "Succeeded"}}));
    lab.space.patch("pod nominee --subresource status", json!({"status": {"nominatedNodeName": lab.named("a")}}));
    await_node(&lab.site, &lab.named("a"), "/used_by_others/gpus", json!(6.0));

    lab.space.create([pod("three", gpus(3), json!({}), json!({}))]);
    lab.await_event("three", "2 GPUs free");
    lab.remove("leaving");
    lab.await_binding("three");
}
