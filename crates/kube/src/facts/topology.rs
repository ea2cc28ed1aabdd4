//! Required pod affinity and topology spread, which depend on where other pods are. Each becomes a node affinity that
//! holds until one of those comes or goes.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::machine::Machine;
use allot_core::rules::{Affinity, Labels, Requirement, Rules, Test};
use k8s_openapi::api::core::v1::{PodSpec, TopologySpreadConstraint};

use super::constraints::requirements;
use super::peers::AntiAffinityTerm;
use super::{Peers, Pod};

#[derive(Clone, Debug, PartialEq)]
struct Spread {
    key: String,
    max_skew: usize,
    min_domains: usize,
    /// With `None` it counts no pod.
    selector: Option<Vec<Requirement>>,
    honours_affinity: bool,
    honours_taints: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    /// Each term of pod affinity, with its topology key. One that is `None` matches no pod.
    terms: Vec<(String, Option<AntiAffinityTerm>)>,
    spreads: Vec<Spread>,
}

/// The cluster as a pod's topology sees it.
pub struct Surroundings<'a> {
    pub nodes: &'a BTreeMap<&'a str, Machine>,
    /// Every other pod that has a node or is about to, with that node.
    pub placed: &'a [(&'a Pod, &'a Machine)],
    pub peers: &'a Peers,
}

fn within<'a>(source: &str, key: &str, domains: impl IntoIterator<Item = &'a String>) -> Affinity {
    let test = Test::In(domains.into_iter().cloned().collect());
    Affinity { source: source.to_owned(), alternatives: vec![vec![Requirement { key: key.to_owned(), test }]] }
}

impl Spread {
    fn of(entry: &TopologySpreadConstraint, labels: &Labels) -> Spread {
        let own_values =
            entry.match_label_keys.iter().flatten().filter_map(|key| Some(Requirement::equal(key, labels.get(key)?)));
        Spread {
            key: entry.topology_key.clone(),
            max_skew: entry.max_skew.max(1) as usize,
            min_domains: entry.min_domains.unwrap_or(1).max(1) as usize,
            selector: entry.label_selector.as_ref().map(|it| requirements(it).into_iter().chain(own_values).collect()),
            honours_affinity: entry.node_affinity_policy.as_deref() != Some("Ignore"),
            honours_taints: entry.node_taints_policy.as_deref() == Some("Honor"),
        }
    }

    fn matches(&self, pod: &Pod) -> bool {
        self.selector.as_ref().is_some_and(|all| all.iter().all(|wanted| wanted.holds_for(&pod.labels)))
    }

    fn affinity(&self, pod: &Pod, all: &[Spread], Surroundings { nodes, placed, .. }: &Surroundings) -> Affinity {
        let tolerant = Rules { tolerations: pod.constraints.tolerations.clone(), ..Rules::default() };
        let is_eligible = |machine: &Machine| {
            all.iter().all(|spread| machine.labels.contains_key(&spread.key))
                && (!self.honours_affinity || pod.constraints.affinities.iter().all(|it| it.admits(machine)))
                && (!self.honours_taints || tolerant.admit(machine))
        };
        let eligible = nodes.values().filter(|machine| is_eligible(machine));
        let mut counts: BTreeMap<&String, usize> = eligible.map(|machine| (&machine.labels[&self.key], 0)).collect();
        // kube-scheduler counts nothing for an empty selector.
        let counts_any = self.selector.as_ref().is_some_and(|all| !all.is_empty());
        for (other, machine) in
            placed.iter().filter(|(other, _)| counts_any && other.key.namespace == pod.key.namespace)
        {
            if other.deletion.is_none() && self.matches(other) && is_eligible(machine) {
                *counts.entry(&machine.labels[&self.key]).or_default() += 1;
            }
        }
        let least = counts.values().copied().min().filter(|_| counts.len() >= self.min_domains).unwrap_or(0);
        counts.retain(|_, count| *count + usize::from(self.matches(pod)) <= least + self.max_skew);
        within("its topology spread", &self.key, counts.into_keys())
    }
}

impl Topology {
    pub fn of(namespace: &str, labels: &Labels, spec: &PodSpec) -> Topology {
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.pod_affinity.as_ref());
        let terms =
            affinity.into_iter().flat_map(|it| it.required_during_scheduling_ignored_during_execution.iter().flatten());
        let spreads =
            spec.topology_spread_constraints.iter().flatten().filter(|it| it.when_unsatisfiable != "ScheduleAnyway");
        Topology {
            terms: terms.map(|term| (term.topology_key.clone(), AntiAffinityTerm::of(namespace, term))).collect(),
            spreads: spreads.map(|entry| Spread::of(entry, labels)).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.terms.is_empty() && self.spreads.is_empty()
    }

    fn attracts(&self, other: &Pod, peers: &Peers) -> bool {
        self.terms.iter().all(|(_, term)| term.as_ref().is_some_and(|term| peers.matches(term, other.peer())))
    }

    /// Whether another pod's place bears on this one's.
    pub fn depends_on(&self, other: &Pod, peers: &Peers) -> bool {
        !self.terms.is_empty() && self.attracts(other, peers) || self.spreads.iter().any(|spread| spread.matches(other))
    }

    pub fn affinities(&self, pod: &Pod, around: &Surroundings) -> Vec<Affinity> {
        let has_key = |machine: &Machine| self.terms.iter().any(|(key, _)| machine.labels.contains_key(key));
        let wanted =
            around.placed.iter().filter(|(other, machine)| has_key(machine) && self.attracts(other, around.peers));
        let beside: Vec<&Machine> = wanted.map(|&(_, machine)| machine).collect();
        // The first of the pods that want to be together may go anywhere.
        let is_first = beside.is_empty() && self.attracts(pod, around.peers);
        let beside = if is_first { around.nodes.values().collect() } else { beside };
        let of_term = |(key, _): &(String, _)| {
            within(
                "its pod affinity",
                key,
                beside.iter().filter_map(|machine| machine.labels.get(key)).collect::<BTreeSet<_>>(),
            )
        };
        let of_spread = |spread: &Spread| spread.affinity(pod, &self.spreads, around);
        self.terms.iter().map(of_term).chain(self.spreads.iter().map(of_spread)).collect()
    }
}
