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
    /// The GPU model, in lower case.
    pub model: Option<Arc<str>>,
    pub cpu: u64,
    pub memory: u64,
    pub counters: Counters,
    pub labels: BTreeMap<String, String>,
    pub region: Option<String>,
    /// The machine's speed, in thousandths of the reference speed.
    pub speed: u64,
    /// How much longer a worker takes when others use all of the machine's CPUs, in thousandths of its time alone.
    pub contention: u64,
    pub taints: Vec<Taint>,
    /// The node picks each worker's GPUs itself, so our device indices are only bookkeeping.
    pub picks_devices: bool,
}

impl Machine {
    pub fn size(&self) -> Resources {
        Resources { gpu: u64::from(self.gpus) * WHOLE, cpu: self.cpu, memory: self.memory }
    }

    /// Whether this machine's name, labels and taints admit a worker.
    pub(crate) fn is_selected(&self, shape: &Shape, demand: &Demand) -> bool {
        shape.accepts_node(&self.name, &self.labels) && demand.rules.as_ref().is_none_or(|rules| rules.admit(self))
    }

    /// Whether one of a shape's workers may run here, regardless of free room.
    pub fn suits(&self, shape: &Shape, demand: &Demand) -> bool {
        shape.accepts_model(self.model.as_deref().unwrap_or_default()) && self.is_selected(shape, demand)
    }

    /// Whether this machine suits every group that has a nonzero count in `workers`.
    pub fn suits_reserved_node(&self, shape: &Shape, workers: &[u32]) -> bool {
        shape.groups.iter().zip(workers).all(|(group, &count)| count == 0 || self.suits(shape, &group.demand))
    }
}

impl Affinity {
    pub fn admits(&self, Machine { name, labels, .. }: &Machine) -> bool {
        let holds = |requirement: &Requirement| {
            if requirement.key == NODE_NAME { requirement.passes(Some(name)) } else { requirement.holds_for(labels) }
        };
        self.alternatives.iter().any(|requirements| requirements.iter().all(holds))
    }
}

impl Mark {
    /// Returns the machine's value for this mark's scope. The mark reaches all nodes that share that value.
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

    /// Returns why a node is not admitted, as a phrase that can follow "3 nodes".
    pub fn objection(&self, machine: &Machine) -> Option<String> {
        match self.affinities.iter().find(|affinity| !affinity.admits(machine)) {
            Some(affinity) => Some(format!("outside {affinity}")),
            None => self.untolerated(machine).map(|taint| format!("with taint {taint}, which it does not tolerate")),
        }
    }
}
