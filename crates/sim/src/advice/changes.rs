//! The changes that are worth trying.

use allot_core::layout::{Allocation, Layout, QueueKind};
use allot_core::policy::order::ORDERS;
use allot_core::resources::Resources;
use allot_core::units::WHOLE;

use super::Demand;

const QUEUE_SCALES: [f64; 4] = [0.5, 0.75, 1.5, 2.0];
const ALLOCATION_SCALES: [f64; 4] = [0.5, 0.75, 0.9, 1.25];

/// One candidate change to the cluster.
pub struct Change {
    /// The setting that is changed. Only the best change with each subject is suggested.
    pub subject: String,
    pub description: String,
    /// A cluster file that makes the change.
    pub file: String,
}

/// Returns the other sizes to try, each as a key of `size`, an amount and its unit. They are rounded to whole nodes if
/// `size` is at least twice the largest `node`.
fn sizes(size: Resources, node: Resources, scales: [f64; 4]) -> Vec<(&'static str, u64, &'static str)> {
    let (key, unit, current, node) =
        if size.gpu > 0 { ("gpus", "GPUs", size.gpu, node.gpu) } else { ("cpus", "CPUs", size.cpu, node.cpu) };
    let step = if current >= 2 * node { node.max(WHOLE) } else { WHOLE };
    let mut amounts = Vec::from(scales.map(|scale| (current as f64 * scale / step as f64).round() as u64 * step));
    amounts.dedup();
    amounts
        .into_iter()
        .filter(|&amount| amount > 0 && amount != current)
        .map(|amount| (key, amount / WHOLE, unit))
        .collect()
}

fn allocation_change(allocation: &Allocation, subject: &str, what: String, keys: String) -> Change {
    let name = &allocation.name;
    let file = format!("allocations: [{{name: \"{name}\", {keys}}}]");
    Change { subject: format!("{name} {subject}"), description: format!("allocation {name}: {what}"), file }
}

/// Lists the candidate changes of size, borrowing, queue order, placement and backfill.
pub fn worth_trying(layout: &Layout, demands: &[Demand]) -> Vec<Change> {
    let node =
        layout.nodes().map(|(_, node)| node.machine.size()).max_by_key(|size| (size.gpu, size.cpu)).unwrap_or_default();
    let mut changes = Vec::new();
    for (id, allocation) in layout.allocations() {
        for (key, amount, unit) in sizes(layout.allocation_size(id), node, ALLOCATION_SCALES) {
            changes.push(allocation_change(
                allocation,
                "size",
                format!("resize to {amount} {unit}"),
                format!("size: {{{key}: {amount}}}"),
            ));
        }
        let owners: Vec<_> = layout.queues_of(id).filter(|(_, row)| row.kind != QueueKind::Shared).collect();
        if owners.len() > 1 && owners.iter().any(|&(queue, _)| !layout.borrows(queue)) {
            changes.push(allocation_change(
                allocation,
                "borrow",
                "let queues borrow".to_owned(),
                "borrow: true".to_owned(),
            ));
        }
    }
    for demand in demands {
        let id = demand.id;
        let row = &layout[id];
        let allocation = layout.allocation_of(id);
        let mut settings: Vec<(&str, String, String)> = Vec::new();
        // An order with ceilings does nothing until someone has set them.
        let orders: Vec<&str> =
            ORDERS.iter().filter(|(_, order)| !order.has_ceilings()).map(|&(name, _)| name).collect();
        let choices =
            [("order", layout.order_name(id), &orders[..]), ("placement", layout.placement(id), &["defrag", "pack"])];
        for (key, present, values) in choices.into_iter().filter(|_| demand.jobs > 0) {
            let others = values.iter().filter(|value| **value != present);
            settings.extend(others.map(|value| (key, format!("{key} {value}"), format!("{key}: {value}"))));
        }
        if demand.jobs > 0 && !layout.backfills(id) {
            settings.push(("backfill", "backfill".to_owned(), "backfill: true".to_owned()));
        }
        for (key, amount, unit) in
            sizes(layout.queue_size(id), node, QUEUE_SCALES).into_iter().filter(|_| row.kind == QueueKind::Custom)
        {
            settings.push(("size", format!("resize to {amount} {unit}"), format!("size: {{{key}: {amount}}}")));
        }
        changes.extend(settings.into_iter().map(|(subject, what, keys)| {
            if !allocation.has_queues() {
                return allocation_change(allocation, subject, what, keys);
            }
            let name = &row.name;
            Change {
                description: format!("queue {}/{name}: {what}", allocation.name),
                ..allocation_change(
                    allocation,
                    &format!("{name} {subject}"),
                    what,
                    format!("queues: [{{name: \"{name}\", {keys}}}]"),
                )
            }
        }));
    }
    changes
}
