//! Whether a job would finish sooner by waiting for a place that is busy now.

use super::{Opening, gang, rank_singly};
use crate::delay::Choice;
use crate::index::Class;
use crate::job::DelayWait;
use crate::policy::placement::{Question, ScoreContext};
use crate::resources::Resources;
use crate::{NodeId, Span};

/// Running jobs' ends are only estimates, so waiting must promise to save this fraction of the time.
const MARGIN: f64 = 0.1;

fn slots(free: Resources, need: Resources) -> u32 {
    let amounts = free.amounts().into_iter().zip(need.amounts()).filter(|&(_, need)| need > 0.0);
    amounts.map(|(free, need)| (free / need) as u32).min().unwrap_or(u32::MAX)
}

/// Returns the most workers that a node is expected to have room for within `within` seconds, and when.
fn opening(context: &ScoreContext, node: NodeId, all: Resources, within: f64) -> Option<Opening> {
    let Question { rooms, shape, demand, .. } = context.question;
    let predictor = context.predictor;
    let cell = predictor.cell;
    let room = rooms.room(node)?;
    let assignments = cell
        .assignments(node)
        .iter()
        .filter(|assignment| assignment.queue == predictor.job.queue && !assignment.is_claim());
    let mut ends: Vec<(f64, Resources)> =
        assignments.map(|assignment| (predictor.time_left(assignment), assignment.demand.size)).collect();
    ends.sort_by(|a, b| a.0.total_cmp(&b.0));
    // Jobs that already wait for the node go first. Each adds its run time, scaled by its share of the node.
    let part = |size: Resources| crate::policy::order::dominant_share(size.amounts(), all);
    let earlier = cell.delayed_for(node).filter(|(other, _)| other.queue_key() < predictor.job.queue_key());
    let queued: f64 = earlier
        .map(|(other, delay_wait)| delay_wait.runs_for.as_secs_f64() * part(other.spec.shape.groups[0].demand.size))
        .sum();

    let mut free = room.size();
    let mut best = Opening { node, workers: room.slots(demand), ready: 0.0 };
    for (ready, size) in ends.into_iter().map(|(left, size)| (left + queued, size)).take_while(|end| end.0 <= within) {
        free = free + size;
        let workers = slots(free, demand.size).min(shape.workers());
        if workers > best.workers {
            best = Opening { node, workers, ready: ready.max(1e-3) };
        }
    }
    (best.workers > 0).then_some(Opening { workers: best.workers.min(shape.workers()), ..best })
}

/// Returns a wait for a busy place, if the job would finish there clearly sooner than at `best`.
pub(super) fn better_later(context: &ScoreContext, best: &Choice, patience: Span) -> Option<DelayWait> {
    let Question { shape, demand, allowed, .. } = context.question;
    let predictor = context.predictor;
    let to_beat = best.delays.total() * (1.0 - MARGIN);
    let nodes = || predictor.cell.queue(predictor.job.queue).available.fitting_nodes(demand, &|_, _| true);
    let within = to_beat.min(patience.as_secs_f64());
    let opening = |(node, class): (NodeId, &Class)| {
        (predictor.could_beat(node, within, to_beat) && allowed(node))
            .then(|| opening(context, node, class.room.size(), within))?
    };
    let frees_room_in_time = |(node, _): &(NodeId, _)| {
        predictor.cell.assignments(*node).iter().any(|assignment| predictor.time_left(assignment) <= within)
    };
    let mut later =
        nodes().filter(frees_room_in_time).filter_map(opening).filter(|opening| opening.ready > 0.0).peekable();
    later.peek()?;
    let places = match shape.workers() {
        1 => rank_singly(context, later.map(|opening| (opening.node, opening.ready))),
        _ => gang::rank(context, nodes().filter_map(opening).collect()),
    };
    let (ready, Choice { mut nodes, delays, .. }) = places.into_iter().next()?;
    let gain = best.delays.total() - ready - delays.total();
    nodes.dedup();
    (ready > 0.0 && ready + delays.total() < to_beat).then(|| DelayWait {
        nodes,
        ready: predictor.now + Span::of_secs_f64(ready),
        runs_for: Span::of_secs_f64(delays.own()),
        gain: Span::of_secs_f64(gain),
        until: predictor.now + Span::of_secs_f64(ready + gain).min(patience),
    })
}
