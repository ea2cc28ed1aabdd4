//! A machine, and whether a worker's constraints admit it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::resources::{Counters, Demand, Resources, Shape};
use crate::rules::{Affinity, EVERYWHERE, Mark, NODE_NAME, Requirement, Rules, Taint};
use crate::units::WHOLE;

/// A machine, as declared or discovered.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub name: String,
    pub gpus: u16,
    /// In lower case.
    pub model: Option<Arc<str>>,
    pub cpu: u64,
    pub memory: u64,
    pub counters: Counters,
    pub labels: BTreeMap<String, String>,
    pub region: Option<String>,
    /// In thousandths of the reference speed.
    pub speed: u64,
    /// In thousandths: how much longer a worker takes for all of its CPUs being in others' use.
    pub contention: u64,
    pub taints: Vec<Taint>,
    /// The node picks each worker's GPUs itself, so our device indices are only bookkeeping.
    pub picks_devices: bool,
}

impl Machine {
    pub fn size(&self) -> Resources {
        Resources { gpu: u64::from(self.gpus) * WHOLE, cpu: self.cpu, memory: self.memory }
    }

    pub(crate) fn is_selected(&self, shape: &Shape, demand: &Demand) -> bool {
        shape.accepts_node(&self.name, &self.labels) && demand.rules.as_ref().is_none_or(|rules| rules.admit(self))
    }

    /// Whether one of a shape's workers may stand here, room apart.
    pub fn suits(&self, shape: &Shape, demand: &Demand) -> bool {
        shape.accepts_model(self.model.as_deref().unwrap_or_default()) && self.is_selected(shape, demand)
    }

    /// The same for so many workers of each group.
    pub fn suits_reserved_node(&self, shape: &Shape, workers: &[u32]) -> bool {
        shape.groups.iter().zip(workers).all(|(group, &count)| count == 0 || self.suits(shape, &group.demand))
    }
}

impl Affinity {
    pub fn admits(&self, Machine { name, labels, .. }: &Machine) -> bool {
        let holds = |it: &Requirement| if it.key == NODE_NAME { it.passes(Some(name)) } else { it.holds_for(labels) };
        self.alternatives.iter().any(|requirements| requirements.iter().all(holds))
    }
}

impl Mark {
    /// Names the nodes that a mark with a scope reaches from this one.
    pub fn domain<'a>(&self, machine: &'a Machine) -> Option<&'a str> {
        match self.scope.as_deref()? {
            EVERYWHERE => Some(EVERYWHERE),
            label => machine.labels.get(label).map(String::as_str),
        }
    }
}

impl Rules {
    fn untolerated<'a>(&self, machine: &'a Machine) -> Option<&'a Taint> {
        machine.taints.iter().find(|taint| !self.tolerations.iter().any(|toleration| toleration.covers(taint)))
    }

    pub fn admit(&self, machine: &Machine) -> bool {
        self.blocked.is_none()
            && self.untolerated(machine).is_none()
            && self.affinities.iter().all(|affinity| affinity.admits(machine))
    }

    /// Why a node is not admitted, in words that follow a number of nodes.
    pub fn objection(&self, machine: &Machine) -> Option<String> {
        match self.affinities.iter().find(|affinity| !affinity.admits(machine)) {
            Some(affinity) => Some(format!("outside {affinity}")),
            None => self.untolerated(machine).map(|taint| format!("with taint {taint}, which it does not tolerate")),
        }
    }
}
