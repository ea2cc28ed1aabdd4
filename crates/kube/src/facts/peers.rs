//! What pods cannot share, as marks: host ports, and the nodes or zones that anti-affinity keeps them apart in.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_core::rules::{Labels, Mark, Requirement, Rules, add_marks};
use allot_core::units::listing;
use k8s_openapi::api::core::v1::{ContainerPort, PodAffinityTerm};

use super::Constraints;
use super::constraints::requirements;

pub const HOST_LABEL: &str = "kubernetes.io/hostname";

/// A host port that a pod binds.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// The port and its protocol, as in `8080/TCP`.
    number: String,
    address: Option<String>,
}

impl Port {
    pub fn of(port: &ContainerPort, on_host_network: bool) -> Option<Port> {
        let number = port.host_port.or(on_host_network.then_some(port.container_port)).filter(|&number| number > 0)?;
        let address = port.host_ip.clone().filter(|address| !["", "0.0.0.0"].contains(&&**address));
        Some(Port { number: format!("{number}/{}", port.protocol.as_deref().unwrap_or("TCP")), address })
    }

    fn mark(&self, rules: &mut Rules) {
        let mark = |place: &str| Arc::new(Mark::new(format!("host port {}{place}", self.number), None));
        let somewhere = mark("");
        let everywhere = mark(" on all addresses");
        match self.address.as_ref().map(|address| mark(&format!(" on {address}"))) {
            Some(here) => {
                add_marks(&mut rules.bears, [&somewhere, &here]);
                add_marks(&mut rules.shuns, [&everywhere, &here]);
            }
            None => {
                add_marks(&mut rules.bears, [&somewhere, &everywhere]);
                add_marks(&mut rules.shuns, [&somewhere]);
            }
        }
    }
}

/// One term of required pod affinity or anti-affinity. The latter binds both the pods that have it and those that it matches.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AntiAffinityTerm {
    labels: Vec<Requirement>,
    namespaces: Vec<String>,
    namespace_labels: Option<Vec<Requirement>>,
    scope: Option<String>,
}

impl AntiAffinityTerm {
    /// Returns `None` for a term with no selector, which matches no pod. The API server has already merged
    /// `matchLabelKeys` into the selector.
    pub fn of(namespace: &str, term: &PodAffinityTerm) -> Option<AntiAffinityTerm> {
        let mut namespaces = term.namespaces.clone().unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(namespace.to_owned());
        }
        Some(AntiAffinityTerm {
            labels: requirements(term.label_selector.as_ref()?),
            namespace_labels: term.namespace_selector.as_ref().map(requirements),
            scope: Some(term.topology_key.clone()).filter(|key| key != HOST_LABEL),
            namespaces,
        })
    }

    fn matches(&self, peer: Peer, namespace_labels: &Labels) -> bool {
        let all_hold =
            |wanted: &Vec<Requirement>, labels| wanted.iter().all(|requirement| requirement.holds_for(labels));
        let is_selected = self.namespace_labels.as_ref().is_some_and(|wanted| all_hold(wanted, namespace_labels));
        (is_selected || self.namespaces.iter().any(|name| name == peer.namespace))
            && all_hold(&self.labels, peer.labels)
    }

    /// Returns the mark of the pods that have this term, and the mark of the pods that it matches. Different terms get
    /// different names.
    fn marks(&self) -> [Arc<Mark>; 2] {
        let joined = |all: &Vec<Requirement>| all.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let selected = self.namespace_labels.iter().map(|labels| format!("namespaces with {{{}}}", joined(labels)));
        let places = self.namespaces.iter().cloned().chain(selected).collect::<Vec<_>>().join(" or ");
        let pods = format!("pods with {{{}}} in {places}", joined(&self.labels));
        let theirs = "another pod's anti-affinity";
        let mark = |name| Mark::new(name, self.scope.clone());
        let of_owners = Mark { public_name: Some(theirs.to_owned()), ..mark(format!("{theirs} to {pods}")) };
        [of_owners, mark(format!("its anti-affinity to {pods}"))].map(Arc::new)
    }
}

/// The parts of a pod that decide which other pods it conflicts with.
#[derive(Clone, Copy)]
pub struct Peer<'a> {
    pub namespace: &'a str,
    pub labels: &'a Labels,
    pub constraints: &'a Constraints,
}

/// The anti-affinity terms of all pods. Only these give a pod marks, so pods that differ in other labels keep one
/// shape.
#[derive(Default)]
pub struct Peers {
    terms: BTreeMap<Arc<AntiAffinityTerm>, (u32, [Arc<Mark>; 2])>,
    pub namespaces: BTreeMap<String, Labels>,
}

impl Peers {
    /// Registers a pod's terms, and returns whether any of them is new.
    pub fn add(&mut self, constraints: &Constraints) -> bool {
        let before = self.terms.len();
        for term in &constraints.anti_affinity_terms {
            self.terms.entry(term.clone()).or_insert_with(|| (0, term.marks())).0 += 1;
        }
        self.terms.len() > before
    }

    pub fn remove(&mut self, constraints: &Constraints) {
        for term in &constraints.anti_affinity_terms {
            if self.terms.get_mut(term).is_some_and(|(pods, _)| std::mem::replace(pods, *pods - 1) == 1) {
                self.terms.remove(term);
            }
        }
    }

    pub fn matches(&self, term: &AntiAffinityTerm, peer: Peer) -> bool {
        term.matches(peer, self.namespaces.get(peer.namespace).unwrap_or(&Labels::new()))
    }

    pub fn mark(&self, peer: Peer, rules: &mut Rules) {
        for port in &peer.constraints.ports {
            port.mark(rules);
        }
        let no_labels = Labels::new();
        let namespace_labels = self.namespaces.get(peer.namespace).unwrap_or(&no_labels);
        for (term, (_, [of_owners, of_matches])) in &self.terms {
            if peer.constraints.anti_affinity_terms.contains(term) {
                add_marks(&mut rules.bears, [of_owners]);
                add_marks(&mut rules.shuns, [of_matches]);
            }
            if term.matches(peer, namespace_labels) {
                add_marks(&mut rules.bears, [of_matches]);
                add_marks(&mut rules.shuns, [of_owners]);
            }
        }
    }

    /// Returns why a gang's members conflict in a way that the core cannot resolve. The core keeps them off each
    /// other's nodes, but not out of each other's zones.
    pub fn gang_conflict<'a>(workers: impl Iterator<Item = (&'a Rules, u32)> + Clone) -> Option<String> {
        let members = workers.enumerate();
        let mut pairs = members.clone().flat_map(|one| members.clone().map(move |other| (one, other)));
        let mark = pairs.find_map(|((one, (rules, count)), (other, (theirs, _)))| {
            let clashes = |mark: &&Arc<Mark>| mark.scope.is_some() && theirs.bears.contains(mark);
            rules.shuns.iter().find(clashes).filter(|_| one != other || count > 1)
        })?;
        let scope =
            listing(mark.scope.iter().filter(|scope| !scope.is_empty()).map(|scope| format!("`{scope}`")), "or");
        Some(match mark.scope.as_deref() {
            Some("") => format!("its workers cannot all have {}; use a claim that is ReadWriteMany", mark.name),
            _ => format!(
                "its workers have anti-affinity to each other over {scope}, which allot does not implement; use `{HOST_LABEL}`"
            ),
        })
    }
}
