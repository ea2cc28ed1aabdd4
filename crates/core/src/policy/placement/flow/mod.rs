//! Places the waiting jobs of a shape group together, as a min-cost flow over the costs of `delay`. The idea comes from
//! Firmament.
//!
//! One unit flows from each job to a node, at the job's predicted time there, and on to the sink by one arc for each
//! worker that the node has room for. Each such arc costs more than the last, since jobs of the batch slow each other.

mod solve;

use std::fmt;
use std::str::FromStr;

use rustc_hash::FxHashMap;

use self::solve::{Network, Steps};
use super::delay::Delay;
use super::scorer::choice;
use super::{ScoreContext, Scorer};
use crate::delay::{Choice, Predictor};
use crate::refusal::quoted;
use crate::{JobId, NodeId, Refusal, refuse};

/// The core reads no clock, so a budget is counted in steps that take about this long on the machine of
/// docs/background/performance.md. A step looks at one arc.
const STEPS_A_MILLISECOND: u64 = 400_000;
/// The steps that it costs to predict one job on one node.
const STEPS_PER_PREDICTION: u64 = 25;
const TOLERANCE: f64 = 1.01;
const LARGEST_BATCH: usize = 256;
const LONGEST_BUDGET: u64 = 10_000;

/// The time that one planning pass may spend on one queue, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget(u64);

impl FromStr for Budget {
    type Err = Refusal;
    fn from_str(text: &str) -> Result<Budget, Refusal> {
        let in_units = |unit, size: f64| Some(text.trim().strip_suffix(unit)?.trim().parse::<f64>().ok()? * size);
        match in_units("ms", 1.0).or_else(|| in_units("s", 1000.0)) {
            Some(length) if (1.0..=LONGEST_BUDGET as f64).contains(&length) => Ok(Budget(length.round() as u64)),
            _ => refuse!(Invalid, "{} is not a budget; write a time from 1ms to 10s, such as 50ms", quoted(text)),
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}ms", self.0)
    }
}

/// The node that the solver chose for a job, and the job's predicted cost there.
struct PlannedNode {
    node: NodeId,
    cost: f64,
    /// The node where the job would be quickest if it were alone.
    quickest: NodeId,
}

pub struct Flow {
    budget: Steps,
    left: Steps,
    planned: FxHashMap<JobId, PlannedNode>,
}

impl Flow {
    pub fn new(budget: Option<Budget>) -> Flow {
        let budget = Steps(budget.unwrap_or(Budget(50)).0 * STEPS_A_MILLISECOND);
        Flow { budget, left: budget, planned: FxHashMap::default() }
    }

    /// Plans the current job and those behind it in its shape group, as far as there is room. Returns `None` if no
    /// batch could be planned.
    fn plan_batch(&mut self, context: &ScoreContext) -> Option<()> {
        let first = context.predictor;
        let demand = context.question.demand;
        let cell = first.cell;
        let queue = first.job.queue;
        let others = cell
            .queue(queue)
            .line
            .members(&cell.shape_group_of(first.job))
            .filter(|queue_key| queue_key.job != first.job.id);
        let others: Vec<JobId> = others.map(|queue_key| queue_key.job).take(LARGEST_BATCH - 1).collect();
        if others.is_empty() || self.left.0 == 0 {
            return None;
        }
        let nodes: Vec<(NodeId, usize)> =
            context.nodes().map(|(node, class)| (node, class.room.slots(demand) as usize)).collect();
        // Half of what is left is kept for solving.
        let affordable = (self.left.0 / 2).checked_div(nodes.len() as u64 * STEPS_PER_PREDICTION)? as usize;
        let size = (others.len() + 1).min(nodes.iter().map(|&(_, slots)| slots).sum()).min(affordable);
        if size < 2 {
            return None;
        }
        self.left.spend((size * nodes.len()) as u64 * STEPS_PER_PREDICTION)?;
        let batch: Vec<JobId> = [first.job.id].into_iter().chain(others).take(size).collect();
        let mut costs = Vec::new();
        let mut mean_work = 0.0;
        for &id in &batch {
            let predictor = Predictor::new(cell, cell.queued(id, queue), first.now);
            costs.push(nodes.iter().map(|&(node, _)| predictor.estimate(node, 0.0)).collect::<Vec<f64>>());
            mean_work += predictor.demands.seconds / size as f64;
        }
        // Two jobs slow each other until the shorter ends, which is taken to be at half the mean.
        let rises = nodes.iter().map(|&(node, _)| first.drag(node) * mean_work / first.speed(node)).collect();
        let network = Network { costs, slots: nodes.iter().map(|&(_, slots)| slots).collect(), rises };
        let assigned = network.solve(&mut self.left)?;
        for ((id, at), costs) in batch.into_iter().zip(assigned).zip(&network.costs) {
            let quickest = (0..nodes.len()).min_by(|&a, &b| costs[a].total_cmp(&costs[b]))?;
            let quickest = nodes[if costs[quickest] < costs[at] { quickest } else { at }].0;
            self.planned.insert(id, PlannedNode { node: nodes[at].0, cost: costs[at], quickest });
        }
        Some(())
    }
}

impl Scorer for Flow {
    fn rank(&mut self, context: ScoreContext) -> Vec<Choice> {
        let id = context.predictor.job.id;
        let question = context.question;
        // A flow cannot express that jobs share links, so the rest is planned again once the first have slowed them.
        let is_outdated = |planned: &PlannedNode| {
            self.left.0 > self.budget.0 / 2 && context.predictor.estimate(planned.node, 0.0) > planned.cost * TOLERANCE
        };
        if question.shape.workers() == 1 && self.planned.get(&id).is_none_or(is_outdated) {
            self.plan_batch(&context);
        }
        // A job of another shape group may have taken the planned place meanwhile.
        let has_room = |node| question.rooms.class_of(node).is_some_and(|class| class.takes(question.demand));
        let Some(nodes) = self
            .planned
            .remove(&id)
            .map(|planned| [planned.node, planned.quickest])
            .filter(|&[node, _]| has_room(node) && (question.allowed)(node))
        else {
            return Delay.rank(context);
        };
        let scored = nodes.chunk_by(|a, b| a == b).map(|same| (same[0], context.predictor.delays(&same[..1], 0.0)));
        scored.map(|(node, delays)| choice(node, delays, Some(delays.total()))).collect()
    }

    fn forget(&mut self) {
        self.left = self.budget;
        self.planned.clear();
    }
}
