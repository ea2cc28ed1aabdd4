//! Working out which nodes to ask an autoscaler for, at a bounded rate.

use allot_core::cell::{Change, Outbox};
use allot_core::directive::Directive;
use allot_core::{Scheduler, Span, Time};

use crate::executor::KubeState;

const BETWEEN_ROUNDS: Span = Span::secs(1);

#[derive(Default)]
pub struct Growth {
    is_current: bool,
    /// Whether the layout is such that waiting jobs may bring it nodes, or move its capacity.
    may_move: bool,
    not_before: Time,
}

impl Growth {
    pub fn due(&self) -> Option<Time> {
        (!self.is_current).then_some(self.not_before)
    }

    pub fn note(&mut self, shared: &KubeState, outbox: &Outbox) {
        let has_asked = shared.asks.borrow().as_ref().is_some_and(|asks| !asks.is_empty());
        if has_asked && outbox.directives.iter().any(|directive| matches!(directive, Directive::Start { .. })) {
            shared.placeholders_are_current.send_replace(false);
        }
        if outbox.changes.iter().any(|(_, change)| self.may_move || matches!(change, Change::Layout(_))) {
            self.is_current = false;
        }
    }

    /// Publishes the asks if that is due, and returns whether idle capacity could go to a queue that waits.
    pub fn update(&mut self, shared: &KubeState, scheduler: &mut Scheduler, now: Time) -> bool {
        if self.is_current || now < self.not_before {
            return false;
        }
        let asks = scheduler.ask_for_nodes();
        let (cell, layout) = (scheduler.cell(), scheduler.cell().layout());
        let short = Vec::from_iter(layout.queues().map(|(id, _)| id).filter(|&id| layout.shortfall(id).is_some()));
        let may_move = !short.is_empty() || layout.allocations().any(|(_, row)| !row.node_pools.is_empty());
        *self = Growth { is_current: true, may_move, not_before: now + BETWEEN_ROUNDS };
        let is_asked_for = |machine| asks.iter().any(|ask| !ask.is_met && ask.pool.has(machine));
        let mut owned = layout.nodes().filter(|(_, node)| !node.slices.is_empty());
        let can_move = owned.any(|(id, node)| is_asked_for(&node.machine) && cell.is_spare(id))
            || short.into_iter().any(|queue| cell.idle_part_for(queue).is_some());
        let is_awaited = !*shared.placeholders_are_current.borrow();
        shared.asks.send_if_modified(|old| old.replace(asks.clone()) != Some(asks) || is_awaited);
        can_move
    }
}
