//! Laying a step's tasks out on what its job has free.

use serde::{Deserialize, Serialize};

use super::allocation::evenly;

/// How many GPUs a step asks for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum StepGpus {
    PerNode(u32),
    PerTask(u32),
    TasksPerGpu(u32),
    Total(u32),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StepRequest {
    pub nodes: usize,
    pub tasks: u32,
    pub cpus_per_task: u32,
    pub gpus: StepGpus,
    /// The nodes that it may use, those that it must use first.
    pub allowed: Vec<usize>,
    pub required: usize,
    /// Whether it shares with other steps, and so neither waits for them nor makes them wait.
    pub overlaps: bool,
    pub overcommits: bool,
}

/// What is free of one node, or what a step has of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub node: usize,
    pub tasks: u32,
    pub cpus: u32,
    pub gpus: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub enum StepAnswer {
    Waiting,
    Granted { step: u32, shares: Vec<Share> },
    NeverFits,
}

/// Returns the step's share of each of its nodes, in their order, or `None` if it does not fit.
pub fn lay_out(request: &StepRequest, free: &[Share]) -> Option<Vec<Share>> {
    let mut candidates: Vec<&Share> = request.allowed.iter().map(|&node| free.get(node)).collect::<Option<_>>()?;
    // Steps that run side by side go to different nodes while there are some.
    candidates.get_mut(request.required..)?.sort_by_key(|node| std::cmp::Reverse((node.gpus.len(), node.cpus)));
    let total_gpus = evenly(if let StepGpus::Total(gpus) = request.gpus { gpus } else { 0 }, request.nodes);
    let tasks = evenly(request.tasks, request.nodes);
    let mut chosen = Vec::new();
    for (place, node) in candidates.into_iter().enumerate() {
        let Some(&tasks) = tasks.get(chosen.len()) else { break };
        let cpus = if request.overcommits { 1 } else { tasks.saturating_mul(request.cpus_per_task) };
        let gpus = match request.gpus {
            StepGpus::PerNode(gpus) => gpus,
            StepGpus::PerTask(each) => each.saturating_mul(tasks),
            StepGpus::TasksPerGpu(each) => tasks.div_ceil(each),
            StepGpus::Total(_) => total_gpus[chosen.len()],
        };
        match node.gpus.get(..gpus as usize).filter(|_| cpus <= node.cpus) {
            Some(gpus) => chosen.push(Share { node: node.node, tasks, cpus, gpus: gpus.into() }),
            None if place < request.required => return None,
            None => {}
        }
    }
    chosen.sort_by_key(|share| share.node);
    (chosen.len() == request.nodes).then_some(chosen)
}
