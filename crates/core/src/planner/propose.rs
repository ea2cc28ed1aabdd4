//! Finding one job a place: on free room if there is any, and else by eviction.

use super::{Horizon, Planner};
use crate::cell::{Action, Barred, Cell, Transaction};
use crate::job::{Job, Placement, Spot};
use crate::{JobId, NodeId, Time, placement};

impl Planner {
    /// What would start a waiting job, keeping off the nodes to `avoid`. It does not consider whose turn it is.
    pub fn propose(&mut self, cell: &Cell, id: JobId, avoid: &[NodeId], now: Time) -> Option<Transaction> {
        self.follow(cell, now);
        let job = cell.job(id)?;
        let shape = &job.spec.shape;
        let suitable = |node: NodeId| !avoid.contains(&node) && cell.layout().selected_by(shape)(node);
        // Most waiting jobs fit nowhere, and that is known before looking at any reservation.
        let mut fits_at = |horizon| self.views.rooms(cell, job.spec.queue, horizon).has_room(shape, &suitable);
        let may_start = job.claim.is_some() || fits_at(Horizon::Now);
        let furthest = Horizon::furthest(cell, job);
        let may_claim = job.claim.is_none() && furthest != Horizon::Now;
        if !(may_start || may_claim && fits_at(furthest)) {
            return None;
        }
        let barred = cell.barred(job, now, now, &mut self.outlooks);
        let start = may_start.then(|| self.place(cell, job, &barred, &suitable)).flatten().map(Action::Start);
        let action = start
            .or_else(|| may_claim.then(|| self.evict(cell, job, barred, &suitable, now)).flatten().map(Action::Claim));
        Some(Transaction { job: id, action: action? })
    }

    /// Tries the whole gang on the index itself, which is then marked to be put right.
    fn place(
        &mut self,
        cell: &Cell,
        job: &Job,
        barred: &Barred,
        suitable: &dyn Fn(NodeId) -> bool,
    ) -> Option<Placement> {
        let (layout, queue, shape) = (cell.layout(), job.spec.queue, &job.spec.shape);
        let policy = placement::by_name(layout.placement(queue)).expect("checked when the layout was made");
        let rooms = self.views.rooms(cell, queue, Horizon::Now);

        // This job sees more room where it has a claim, and less where only some of a node's slices are barred.
        let is_sliced = |node: NodeId| job.priority.is_shared() && layout[node].slices.len() > 1;
        let partly_barred = barred.iter().map(|(node, ..)| node).filter(|&node| is_sliced(node));
        let claimed = job.claim.iter().flat_map(|claim| &claim.placement).map(|spot| spot.node);
        let mut altered: Vec<NodeId> = partly_barred.chain(claimed).collect();
        for &node in &altered {
            let room = cell.room(node, queue, &barred.on(node), |hold| hold.job == job.id);
            rooms.set(node, &layout[node].machine.model, room);
        }
        let allowed = |node: NodeId| suitable(node) && (!barred.touches(node) || is_sliced(node));

        let workers = shape.workers() as usize;
        let mut placement = Vec::with_capacity(workers);
        if workers == 1 || rooms.has_room(shape, &allowed) {
            for (group, demand) in shape.each_worker() {
                let Some((node, gpus)) = policy.choose(rooms, shape, demand, &allowed) else { break };
                if placement.len() + 1 < workers {
                    let left = rooms.room(node).cloned().and_then(|mut room| room.take(demand, &gpus).then_some(room));
                    rooms.set(node, &layout[node].machine.model, left);
                    altered.push(node);
                }
                placement.push(Spot { node, group, gpus });
            }
        }
        altered.into_iter().for_each(|node| self.views.mark(queue, node));
        (placement.len() == workers).then_some(placement)
    }
}
