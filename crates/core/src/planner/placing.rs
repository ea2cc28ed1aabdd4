//! Asking a queue's placement policy where each of a job's workers goes.

use std::collections::VecDeque;

use super::devices::best_devices;
use crate::cell::{Cell, QueuedJob};
use crate::delay::{Choice, Predictor};
use crate::index::{RoomIndex, WorkerFilter};
use crate::job::DelayWait;
use crate::job::{Placement, WorkerPlacement};
use crate::policy::placement::{Placer, Question, ScoreContext};
use crate::{NodeId, Span, Time};

/// The result of a [`PlacementSearch`].
pub(super) enum Found {
    /// The job can start here. The choices are those that were scored for its first worker, or for all its workers.
    Now(Placement, Vec<Choice>),
    /// The job should wait for a better place.
    Later(DelayWait),
}

pub(super) struct PlacementSearch<'a> {
    pub cell: &'a Cell,
    pub job: QueuedJob<'a>,
    pub now: Time,
    pub rooms: &'a mut RoomIndex,
    pub allowed: WorkerFilter<'a>,
    /// The search adds each node whose entry in `rooms` it changes, so that the caller can have it refreshed.
    pub altered: &'a mut Vec<NodeId>,
}

impl PlacementSearch<'_> {
    pub fn run(self, placer: &mut Placer) -> Option<Found> {
        let PlacementSearch { cell, job, now, rooms, allowed, altered } = self;
        let shape = &*job.spec.shape;
        let network = cell.network();
        let capacity = &cell.queue(job.queue).capacity;
        let mix = cell.mix(job.queue).edition();
        let workers = shape.workers() as usize;
        let mut domains = if workers > 1 { network.domains_with_room(rooms, shape, allowed) } else { Vec::new() };
        if workers > 1 && domains.is_empty() {
            return None;
        }
        let mut placement = Vec::with_capacity(workers);
        let mut choices = Vec::new();
        let mut predictor = None;
        let mut intended = VecDeque::new();
        for (group, demand) in shape.each_worker() {
            let has_room_for_all =
                |node| network.domain(shape, node).is_some_and(|domain| domains.binary_search(&domain).is_ok());
            let is_open = |node| (shape.within.is_none() || has_room_for_all(node)) && allowed(node, demand);
            let question = Question { shape, demand, rooms, allowed: &is_open, capacity, mix };
            let (node, gpus) = match placer {
                Placer::ByRoom(policy) => policy.choose(question)?,
                Placer::ByNode(scorer) => {
                    let suits =
                        |&node: &NodeId| is_open(node) && rooms.class_of(node).is_some_and(|class| class.takes(demand));
                    if !intended.front().is_some_and(suits) {
                        let predictor = &*predictor.get_or_insert_with(|| Predictor::new(cell, job, now));
                        let context = ScoreContext { question, predictor, placed: &placement };
                        let ranked = scorer.rank(context);
                        intended = ranked.first()?.nodes.iter().copied().collect();
                        if placement.is_empty() {
                            let delay_left = Some(cell.delay_left(job, now)).filter(|&left| left > Span::ZERO);
                            // A rack with no room now may be the one to wait for.
                            let anywhere = Question { allowed: &|node| allowed(node, demand), ..question };
                            let later = |left| {
                                scorer.better_later(ScoreContext { question: anywhere, ..context }, &ranked[0], left)
                            };
                            if let Some(delay_wait) = delay_left.and_then(later) {
                                return Some(Found::Later(delay_wait));
                            }
                            choices = ranked;
                        }
                    }
                    let node = intended.pop_front()?;
                    (node, rooms.room(node)?.fullest_devices(demand))
                }
            };
            let hardware = (&cell.layout()[node].machine, cell.status(node));
            let gpus = best_devices(hardware, rooms.room(node)?, demand, shape.is_large(), gpus);
            if placement.len() + 1 < workers {
                let left = rooms.room(node).cloned().and_then(|mut room| room.take(demand, &gpus).then_some(room));
                rooms.set(node, &cell.layout()[node].machine.model, left);
                altered.push(node);
                domains.retain(|&domain| Some(domain) == network.domain(shape, node));
            }
            placement.push(WorkerPlacement { node, group, gpus });
        }
        Some(Found::Now(placement, choices))
    }
}
