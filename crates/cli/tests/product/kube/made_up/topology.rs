//! Required pod affinity and topology spread, beside the real kube-scheduler.

use std::collections::BTreeMap;
use std::process::Stdio;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Lab, labelled, pod};
use crate::kube::with;
use crate::site::{Guard, eventually};

const NODES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const CASES: u64 = 60;

/// Three zones of racks. Node `e` is tainted, and `f` is in no zone. The keys are the test's own, since every node of
/// the cluster counts in a spread.
fn lab() -> (Lab, [String; 2]) {
    let lab = Lab::without_server(&[], "");
    let [zone, rack] = ["zone", "rack"].map(|key| lab.named(key));
    lab.space.create(NODES.into_iter().zip(["1", "1", "2", "2", "3", ""]).map(|(name, place)| {
        let labels = if place.is_empty() { json!({&rack: name}) } else { json!({&zone: place, &rack: name}) };
        let taints = if name == "e" { json!([{"key": "busy", "effect": "NoSchedule"}]) } else { json!([]) };
        lab.node(name, with(labelled(labels), json!({"spec": {"taints": taints}})))
    }));
    (lab, [zone, rack])
}

/// Returns a few pods that have nodes, and one that waits. No other case's selectors match them.
fn case(lab: &Lab, keys: &[String; 2], name: &str, scheduler: &str, seed: u64) -> Vec<Value> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let labels = |rng: &mut ChaCha8Rng| json!({"case": name, "app": (["x", "x", "y"].choose(rng))});
    let mut pods: Vec<Value> = (0..rng.random_range(0..4))
        .map(|number| {
            let placed = lab.foreign(&format!("{name}-{number}"), NODES.choose(rng).unwrap(), json!({}), json!({}));
            with(placed, labelled(labels(rng)))
        })
        .collect();
    let terms = (0..*[0, 0, 1, 2].choose(rng).unwrap())
        .map(|_| json!({"topologyKey": keys.choose(rng), "labelSelector": {"matchLabels": labels(rng)}}));
    let terms: Vec<Value> = terms.collect();
    let spreads = keys.iter().take(rng.random_range(usize::from(terms.is_empty())..3)).map(|key| {
        json!({
            "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": labels(rng)},
            "maxSkew": ([1, 1, 2].choose(rng)), "minDomains": ([1, 1, 4].choose(rng)),
            "nodeAffinityPolicy": (["Honor", "Ignore"].choose(rng)), "nodeTaintsPolicy": (["Honor", "Ignore"].choose(rng)),
        })
    });
    let spreads: Vec<Value> = spreads.collect();
    let pinned = json!({&keys[1]: NODES.choose(rng), "test": lab.space.name});
    let spec = json!({
        "schedulerName": scheduler, "nodeSelector": pinned, "topologySpreadConstraints": spreads,
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
    });
    pods.push(pod(name, json!({}), labels(rng), spec));
    pods
}

impl Lab {
    /// `case` gives the objects for a name, a scheduler and a seed, among them a pod of that name.
    pub(super) fn compare_with_kube_scheduler(mut self, case: impl Fn(&Lab, &str, &str, u64) -> Vec<Value>) {
        let peer = self.named("peer");
        let config = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": self.space.cluster.join("kubeconfig")},
            "leaderElection": {"leaderElect": false}, "profiles": [{"schedulerName": peer}],
        });
        self.site.write("scheduler.json", &config.to_string());
        let mut command = std::process::Command::new("bash");
        command.args(["-c", r#". "$0/env" && exec kube-scheduler --secure-port 0 --config "$1""#]);
        command.arg(&self.space.cluster).arg(self.site.path("scheduler.json")).stderr(Stdio::null());
        let cases = (0..CASES).flat_map(|seed| [("ours", "allot"), ("theirs", &peer)].map(|side| (seed, side)));
        let pods = cases.flat_map(|(seed, (side, scheduler))| case(&self, &format!("{side}-{seed}"), scheduler, seed));
        self.space.create(pods);
        // Both begin with everything in view, so that a first refusal stands.
        self.site.start();
        let _scheduler = Guard(command.spawn().unwrap());

        let mut is_placed = BTreeMap::new();
        let mut undecided = vec!["any pod".to_owned()];
        while !undecided.is_empty() {
            let known = is_placed.len();
            eventually(&format!("a verdict on {undecided:?}"), || {
                undecided.clear();
                for pod in self.space.list("pods") {
                    let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
                    let has_node = pod["spec"]["nodeName"].is_string();
                    if has_node || pod["status"]["conditions"][0]["reason"] == "Unschedulable" {
                        is_placed.insert(name, has_node);
                    } else {
                        undecided.push(format!("{name}: {}", pod["status"]["conditions"]));
                    }
                }
                (is_placed.len() > known).then_some(())
            });
        }
        let [ours, theirs] = ["ours", "theirs"]
            .map(|side| Vec::from_iter((0..CASES).filter(|seed| is_placed[&format!("{side}-{seed}")])));
        assert_eq!(ours, theirs);
        assert!((10..50).contains(&ours.len()), "{} of {CASES} show too little", ours.len());
    }
}

#[test]
#[ignore = "needs a control plane"]
fn seeded_pods_are_placed_by_both_schedulers_or_by_neither() {
    let (lab, keys) = lab();
    lab.compare_with_kube_scheduler(|lab, name, scheduler, seed| case(lab, &keys, name, scheduler, seed));
}

#[test]
#[ignore = "needs a control plane"]
fn replicas_that_come_at_once_are_spread_or_kept_together() {
    let (mut lab, [zone, _]) = lab();
    lab.site.start();
    let selector = |app| json!({"matchLabels": {"app": app}});
    let spread = json!({"topologyKey": zone, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector("apart"), "nodeTaintsPolicy": "Honor"});
    let term = json!({"topologyKey": zone, "labelSelector": selector("near")});
    let near = json!({"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    let zones = |app: &str, cpus: u32, spec: Value| {
        let names = Vec::from_iter((0..6).map(|number| format!("{app}-{number}")));
        lab.space.create(names.iter().map(|name| pod(name, json!({"cpu": cpus}), json!({"app": app}), spec.clone())));
        names.iter().filter(|name| ["a", "b"].contains(&&*lab.await_binding(name))).count()
    };
    assert_eq!(zones("apart", 0, json!({"topologySpreadConstraints": [spread]})), 3);
    assert_eq!(zones("near", 2, near) % 6, 0);
}
