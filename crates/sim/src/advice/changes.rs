//! The changes that are worth trying.

use allot_core::layout::{Allocation, Layout, QueueKind};
use allot_core::resources::Resources;
use allot_core::units::WHOLE;

use super::Demand;

const QUEUE_SCALES: [f64; 4] = [0.5, 0.75, 1.5, 2.0];
const ALLOCATION_SCALES: [f64; 4] = [0.5, 0.75, 0.9, 1.25];

pub struct Change {
    /// Of those with one subject, only the best is given.
    pub subject: String,
    pub description: String,
    /// A cluster file.
    pub file: String,
}

/// In whole nodes, where it is at least two of the largest. Each is the key of a `size`, an amount, and its unit.
fn sizes(size: Resources, node: Resources, scales: [f64; 4]) -> Vec<(&'static str, u64, &'static str)> {
    let (key, unit, now, node) =
        if size.gpu > 0 { ("gpus", "GPUs", size.gpu, node.gpu) } else { ("cpus", "CPUs", size.cpu, node.cpu) };
    let step = if now >= 2 * node { node.max(WHOLE) } else { WHOLE };
    let mut amounts = Vec::from(scales.map(|scale| (now as f64 * scale / step as f64).round() as u64 * step));
    amounts.dedup();
    amounts
        .into_iter()
        .filter(|&amount| amount > 0 && amount != now)
        .map(|amount| (key, amount / WHOLE, unit))
        .collect()
}

fn of_allocation(allocation: &Allocation, subject: &str, what: String, keys: String) -> Change {
    let name = &allocation.name;
    let file = format!("allocations: [{{name: \"{name}\", {keys}}}]");
    Change { subject: format!("{name} {subject}"), description: format!("allocation {name}: {what}"), file }
}

pub fn worth_trying(layout: &Layout, demands: &[Demand]) -> Vec<Change> {
    let node =
        layout.nodes().map(|(_, node)| node.machine.size()).max_by_key(|size| (size.gpu, size.cpu)).unwrap_or_default();
    let mut changes = Vec::new();
    for (id, allocation) in layout.allocations() {
        for (key, amount, unit) in sizes(layout.allocation_size(id), node, ALLOCATION_SCALES) {
            changes.push(of_allocation(
                allocation,
                "size",
                format!("resize to {amount} {unit}"),
                format!("size: {{{key}: {amount}}}"),
            ));
        }
        let owners = Vec::from_iter(layout.queues_of(id).filter(|(_, row)| row.kind != QueueKind::Shared));
        if owners.len() > 1 && owners.iter().any(|&(queue, _)| !layout.borrows(queue)) {
            changes.push(of_allocation(
                allocation,
                "borrow",
                "let queues borrow".to_owned(),
                "borrow: true".to_owned(),
            ));
        }
    }
    for demand in demands {
        let (id, row, allocation) = (demand.id, &layout[demand.id], layout.allocation_of(demand.id));
        let mut settings: Vec<(&str, String, String)> = Vec::new();
        let choices = [
            ("order", layout.order_name(id), &["fifo", "fair", "shortest"][..]),
            ("placement", layout.placement(id), &["defrag", "pack"]),
        ];
        for (key, present, values) in choices.into_iter().filter(|_| demand.jobs > 0) {
            let others = values.iter().filter(|value| **value != present);
            settings.extend(others.map(|value| (key, format!("{key} {value}"), format!("{key}: {value}"))));
        }
        settings.extend(
            (demand.jobs > 0 && !layout.backfills(id))
                .then(|| ("backfill", "backfill".to_owned(), "backfill: true".to_owned())),
        );
        for (key, amount, unit) in
            sizes(layout.queue_size(id), node, QUEUE_SCALES).into_iter().filter(|_| row.kind == QueueKind::Custom)
        {
            settings.push(("size", format!("resize to {amount} {unit}"), format!("size: {{{key}: {amount}}}")));
        }
        changes.extend(settings.into_iter().map(|(subject, what, keys)| match (allocation.has_queues(), &row.name) {
            (false, _) => of_allocation(allocation, subject, what, keys),
            (true, name) => Change {
                description: format!("queue {}/{name}: {what}", allocation.name),
                ..of_allocation(
                    allocation,
                    &format!("{name} {subject}"),
                    what,
                    format!("queues: [{{name: \"{name}\", {keys}}}]"),
                )
            },
        }));
    }
    changes
}
