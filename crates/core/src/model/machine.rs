//! A machine, and whether a worker's constraints admit it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::gpu_model;
use crate::resources::{Counters, Demand, Resources, Shape};
use crate::rules::{Affinity, EVERYWHERE, Mark, NODE_NAME, Requirement, Rules, Taint};
use crate::units::WHOLE;

/// One GPU, or one MIG instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub model: String,
    /// The driver's name for it, by which it keeps its number from one start to the next.
    pub uuid: Option<String>,
    /// A hidden device has a number, and is never handed out.
    pub is_hidden: bool,
    /// How well it is linked to each device, by number. Higher is better, and a missing figure is 0.
    pub links: Vec<u16>,
}

/// A machine, as declared or discovered.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub name: String,
    /// How many device numbers there are, those of hidden devices included.
    pub gpus: u16,
    /// The GPU model, in lower case, unless the devices differ.
    pub model: Option<Arc<str>>,
    /// Each device, by number. The list is empty if nothing but `model` is known of them.
    pub devices: Arc<[Device]>,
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
        let hidden = self.devices.iter().filter(|device| device.is_hidden).count() as u64;
        Resources { gpu: (u64::from(self.gpus) - hidden) * WHOLE, cpu: self.cpu, memory: self.memory }
    }

    pub fn with_devices(self, devices: Vec<Device>) -> Machine {
        let mut machine = Machine { gpus: devices.len() as u16, model: None, devices: devices.into(), ..self };
        if let [only] = machine.models()[..] {
            machine.model = Some(only.into());
        }
        machine
    }

    /// Whether there is a device of this number to hand out.
    pub fn offers(&self, gpu: u16) -> bool {
        gpu < self.gpus && self.devices.get(usize::from(gpu)).is_none_or(|device| !device.is_hidden)
    }

    pub fn offered(&self) -> impl Iterator<Item = u16> {
        (0..self.gpus).filter(|&gpu| self.offers(gpu))
    }

    pub fn model_of(&self, gpu: u16) -> &str {
        self.devices.get(usize::from(gpu)).map_or(self.model.as_deref().unwrap_or_default(), |device| &device.model)
    }

    /// Returns the models that are on offer, in order and each once.
    pub fn models(&self) -> Vec<&str> {
        let offered = self.devices.iter().filter(|device| !device.is_hidden).map(|device| &*device.model);
        let mut models: Vec<&str> = offered.chain(self.model.as_deref()).filter(|model| !model.is_empty()).collect();
        models.sort_unstable();
        models.dedup();
        models
    }

    /// Returns the devices, if they are of several models.
    pub fn mixed_devices(&self) -> Option<&Arc<[Device]>> {
        (self.model.is_none() && !self.devices.is_empty()).then_some(&self.devices)
    }

    /// Returns what these devices count for in a bill, in thousandths of a whole GPU.
    pub fn billed_gpus(&self, gpus: &[u16]) -> u64 {
        (gpus.iter().map(|&gpu| gpu_model::fraction(self.model_of(gpu))).sum::<f64>() * WHOLE as f64).round() as u64
    }

    /// Whether this machine's name, labels and taints admit a worker.
    pub(crate) fn is_selected(&self, shape: &Shape, demand: &Demand) -> bool {
        shape.accepts_node(&self.name, &self.labels) && demand.rules.as_ref().is_none_or(|rules| rules.admit(self))
    }

    /// Whether one of a shape's workers may run here, regardless of free room.
    pub fn suits(&self, shape: &Shape, demand: &Demand) -> bool {
        has_model_for(demand, &self.model, self.mixed_devices()) && self.is_selected(shape, demand)
    }

    /// Whether this machine suits every group that has a nonzero count in `workers`.
    pub fn suits_reserved_node(&self, shape: &Shape, workers: &[u32]) -> bool {
        shape.groups.iter().zip(workers).all(|(group, &count)| count == 0 || self.suits(shape, &group.demand))
    }
}

/// Whether a worker accepts a node's one model, or any of its several.
pub(crate) fn has_model_for(demand: &Demand, model: &Option<Arc<str>>, mixed: Option<&Arc<[Device]>>) -> bool {
    match mixed {
        Some(devices) if demand.size.gpu > 0 || !demand.models.is_empty() => {
            devices.iter().any(|device| !device.is_hidden && demand.accepts_model(&device.model))
        }
        _ => demand.accepts_model(model.as_deref().unwrap_or_default()),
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
