//! What workers ask for.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Sub};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::gpu_model;
use crate::level::Level;
use crate::rules::{Mark, Rules};
use crate::units::{WHOLE, bytes, count, listing, milli};

/// GPU device indices on one node.
pub type Devices = SmallVec<[u16; 8]>;

/// Amounts of named resources, of which a node has a fixed number.
pub type Counters = BTreeMap<String, u64>;

/// The counter that limits the number of workers on a node. Each worker takes one.
pub const WORKER_SLOTS: &str = "pods";

/// Formats an amount of a counter for a message.
pub fn counted(name: &str, amount: u64) -> String {
    if name == WORKER_SLOTS { count(amount as usize, "pod slot") } else { format!("{amount} of `{name}`") }
}

/// An amount of resources: GPUs and CPUs in thousandths, and memory in bytes. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resources {
    pub gpu: u64,
    pub cpu: u64,
    pub memory: u64,
}

impl Resources {
    fn combine(self, other: Resources, f: impl Fn(u64, u64) -> u64) -> Resources {
        Resources { gpu: f(self.gpu, other.gpu), cpu: f(self.cpu, other.cpu), memory: f(self.memory, other.memory) }
    }

    pub fn times(self, factor: u32) -> Resources {
        self.combine(self, |amount, _| amount.saturating_mul(factor.into()))
    }

    pub fn part(self, numerator: u64, denominator: u64) -> Resources {
        self.combine(self, |amount, _| (u128::from(amount) * u128::from(numerator) / u128::from(denominator)) as u64)
    }

    /// Returns the amounts of GPU, CPU and memory, in that order.
    pub fn amounts(self) -> [f64; 3] {
        [self.gpu, self.cpu, self.memory].map(|amount| amount as f64)
    }

    pub fn covers(self, need: Resources) -> bool {
        need - self == Resources::default()
    }
}

impl Add for Resources {
    type Output = Resources;
    fn add(self, other: Resources) -> Resources {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Resources {
    type Output = Resources;
    fn sub(self, other: Resources) -> Resources {
        self.combine(other, u64::saturating_sub)
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Resources>>(amounts: I) -> Resources {
        amounts.fold(Resources::default(), Add::add)
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            (self.gpu > 0).then(|| milli(self.gpu, "GPU")),
            Some(milli(self.cpu, "CPU")),
            (self.memory > 0).then(|| format!("{} of memory", bytes(self.memory))),
        ];
        f.write_str(&listing(parts.into_iter().flatten(), "and"))
    }
}

/// What one worker needs. `size.gpu` is a fraction of one GPU or a number of whole ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Demand {
    pub size: Resources,
    /// The acceptable GPU models, in lower case. An empty list accepts any whole GPU.
    pub models: Vec<String>,
    pub counters: Counters,
    /// The worker's constraints. They are always set on clusters whose nodes can have taints.
    pub rules: Option<Arc<Rules>>,
    /// Whether the worker needs a node on which its job has no other.
    pub is_spread: bool,
}

impl Demand {
    pub fn accepts_model(&self, model: &str) -> bool {
        self.size.gpu == 0 && self.models.is_empty() || gpu_model::accepts(&self.models, model)
    }

    pub fn marks(&self) -> &[Arc<Mark>] {
        self.rules.as_ref().map_or(&[], |rules| &rules.bears)
    }

    pub fn device_count(&self) -> usize {
        self.size.gpu.div_ceil(WHOLE) as usize
    }

    /// Returns the thousandths that the worker takes of each of its GPUs.
    pub fn share(&self) -> u16 {
        self.size.gpu.min(WHOLE) as u16
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.size)?;
        self.counters.iter().try_for_each(|(name, &amount)| write!(f, ", plus {}", counted(name, amount)))
    }
}

/// A number of identical workers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group {
    pub workers: u32,
    pub demand: Demand,
}

/// Everything that decides where a job fits. If one waiting job of a shape does not fit, none of them does.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shape {
    /// The groups are placed in this order, so the hardest to place should come first.
    pub groups: Vec<Group>,
    /// The most that one of its devices counts for in limits, in thousandths, if they are all partial GPUs.
    pub gpu_weight: Option<u64>,
    pub selector: BTreeMap<String, String>,
    /// The sorted names of the only nodes that the job may use. An empty list accepts any.
    pub nodes: Vec<String>,
    /// The sorted names of nodes that the job may not use.
    pub excluded: Vec<String>,
    /// All of the job's workers must be in one site of this level.
    pub within: Option<Level>,
}

impl Shape {
    pub fn workers(&self) -> u32 {
        self.groups.iter().map(|group| group.workers).sum()
    }

    /// Returns each worker's group number and demand, in worker order.
    pub fn each_worker(&self) -> impl Iterator<Item = (u16, &Demand)> {
        (0..)
            .zip(&self.groups)
            .flat_map(|(number, group)| std::iter::repeat_n((number, &group.demand), group.workers as usize))
    }

    pub fn total(&self) -> Resources {
        self.groups.iter().map(|group| group.demand.size.times(group.workers)).sum()
    }

    /// Returns what so many thousandths of this shape's devices count for in limits.
    pub fn weigh(&self, gpus: u64) -> u64 {
        self.gpu_weight.map_or(gpus, |weight| (gpus * weight).div_ceil(WHOLE))
    }

    /// Returns the GPU models that the job names. They are the same for all its workers.
    pub fn models(&self) -> &[String] {
        self.groups.first().map_or(&[], |group| &group.demand.models)
    }

    pub fn with_models(mut self, models: &[String]) -> Shape {
        for group in &mut self.groups {
            group.demand.models = models.to_vec();
        }
        self
    }

    /// Whether this shape can rule a node out for anything other than its room and GPU model.
    pub fn has_node_constraints(&self) -> bool {
        !self.selector.is_empty()
            || !self.nodes.is_empty()
            || !self.excluded.is_empty()
            || self.within.is_some()
            || self.groups.iter().any(|group| group.demand.rules.is_some())
    }

    pub fn accepts_node(&self, name: &String, labels: &BTreeMap<String, String>) -> bool {
        self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && (self.nodes.is_empty() || self.nodes.binary_search(name).is_ok())
            && self.excluded.binary_search(name).is_err()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = self.groups.iter().map(|group| match group.workers {
            1 => group.demand.to_string(),
            workers => format!("{} of {} each", count(workers as usize, "worker"), group.demand),
        });
        f.write_str(&listing(groups, "and"))?;
        if !self.models().is_empty() && self.models() != [gpu_model::ANY] {
            write!(f, " with GPU model {}", listing(self.models(), "or"))?;
        }
        if !self.selector.is_empty() {
            let labels = self.selector.iter().map(|(key, value)| format!("{key}={value}"));
            write!(f, " on nodes labelled {}", listing(labels, "and"))?;
        }
        if !self.nodes.is_empty() {
            write!(f, " on {}", listing(self.nodes.iter().map(|name| format!("`{name}`")), "or"))?;
        }
        if self.groups.iter().any(|group| group.demand.is_spread) {
            f.write_str(" on a node each")?;
        }
        if !self.excluded.is_empty() {
            write!(f, " off {}", listing(self.excluded.iter().map(|name| format!("`{name}`")), "and"))?;
        }
        if let Some(level) = &self.within {
            write!(f, " within one {level}")?;
        }
        Ok(())
    }
}
