//! What changed between two layouts, in words.

use std::collections::{BTreeMap, BTreeSet};

use crate::layout::Layout;
use crate::units::listing;

/// Returns a line for each thing that was added or removed, and for each change to one that stayed. Keys are titles.
fn compare<T>(
    old: BTreeMap<String, T>,
    new: BTreeMap<String, T>,
    change: impl Fn(&T, &T) -> Vec<String>,
) -> Vec<String> {
    let removed = old.keys().filter(|title| !new.contains_key(*title)).map(|title| format!("remove {title}"));
    let rest = new.iter().flat_map(|(title, row)| match old.get(title) {
        None => vec![format!("add {title}")],
        Some(before) => change(before, row).into_iter().map(|what| format!("{title}: {what}")).collect(),
    });
    removed.chain(rest).collect()
}

/// The facts about one thing that are worth reporting, by name.
type Facts = Vec<(&'static str, String)>;

fn changed_facts(old: &Facts, new: &Facts) -> Vec<String> {
    let changed = old.iter().zip(new).filter(|(old, new)| old != new);
    changed.map(|((name, old), (_, new))| format!("{name} was {old}, now {new}")).collect()
}

fn or_none(value: Option<impl ToString>) -> String {
    value.map_or("none".to_owned(), |value| value.to_string())
}

fn allocations(layout: &Layout) -> BTreeMap<String, Facts> {
    let facts = layout.allocations().map(|(id, row)| {
        let facts = vec![
            ("size", layout.allocation_size(id).to_string()),
            ("shortfall", or_none(row.size.as_ref().and_then(|size| size.shortfall(layout.allocation_size(id))))),
            (
                "node_pools",
                listing(row.node_pools.iter().map(|it| format!("{} of `{}`", it.max_nodes, it.machine.name)), "and"),
            ),
            ("queues", if row.has_queues() { "on" } else { "off" }.to_owned()),
            ("workspaces", listing(&row.workspaces, "and")),
            ("node_selector", listing(row.selector.iter().map(|(key, value)| format!("{key}={value}")), "and")),
            ("project", row.project.clone()),
            ("owner", row.owner.clone()),
            ("region", or_none(row.region.as_deref())),
            ("price", or_none(row.price.as_ref())),
            ("limits", or_none(row.policies.limits.as_ref())),
            ("node_timeout", row.given_node_timeout().map_or("none".to_owned(), |timeout| timeout.to_string())),
        ];
        (format!("allocation `{}`", row.name), facts)
    });
    facts.collect()
}

fn queues(layout: &Layout) -> BTreeMap<String, Facts> {
    let facts = layout.queues().map(|(id, row)| {
        let nodes: BTreeSet<_> = layout.parts(id).map(|(node, _)| node).collect();
        let nodes = listing(nodes.into_iter().map(|node| &layout[node].machine.name), "and");
        let facts = vec![
            (
                "capacity",
                if layout.parts(id).next().is_some() { format!("{} on {nodes}", layout.queue_size(id)) } else { nodes },
            ),
            ("workspaces", listing(&row.workspaces, "and")),
            ("shortfall", or_none(layout.shortfall(id).filter(|_| row.size.is_some()))),
            ("backfill", layout.backfills(id).to_string()),
            ("placement", layout.placement(id).to_owned()),
            ("patience", layout.patience(id).to_string()),
            ("order", layout.order_name(id).to_owned()),
            ("half_life", layout.half_life(id).to_string()),
            (
                "shares",
                listing(
                    layout.shares(id).into_iter().flatten().map(|(name, share)| format!("`{name}` {share}")),
                    "and",
                ),
            ),
            ("limits", or_none(row.policies.limits.as_ref())),
            ("borrow", layout.borrows(id).to_string()),
            ("priorities", listing(layout.priorities(id), "and")),
            ("default_time_limit", or_none(layout.default_time_limit(id))),
            ("max_time_limit", or_none(layout.max_time_limit(id))),
            ("max_grace", layout.max_grace(id).to_string()),
            ("max_idle", or_none(layout.max_idle(id))),
            ("probation", layout.probation(id).to_string()),
        ];
        (format!("queue `{}` of `{}`", row.name, layout[row.allocation].name), facts)
    });
    facts.collect()
}

fn workspaces(layout: &Layout) -> BTreeMap<String, Facts> {
    let facts = layout.workspaces.iter().map(|(name, row)| {
        let facts = vec![
            ("allocation for jobs", or_none(row.jobs.allocation.as_deref())),
            ("queue for jobs", or_none(row.jobs.queue.as_deref())),
            ("allocation for notebooks", or_none(row.notebooks.allocation.as_deref())),
            ("queue for notebooks", or_none(row.notebooks.queue.as_deref())),
        ];
        (format!("workspace `{name}`"), facts)
    });
    facts.collect()
}

fn changed<T: PartialEq>(old: &T, new: &T) -> Vec<String> {
    if old != new { vec!["changed".to_owned()] } else { Vec::new() }
}

/// Returns one line for each difference between two layouts.
pub fn differences<'a>(old: &'a Layout, new: &'a Layout) -> Vec<String> {
    let nodes = |layout: &'a Layout| {
        layout.nodes().map(|(_, node)| (format!("node `{}`", node.machine.name), &node.machine)).collect()
    };
    let types = |layout: &'a Layout| {
        layout.instance_types.iter().map(|(name, row)| (format!("instance type `{name}`"), row)).collect()
    };
    let mut lines = compare(nodes(old), nodes(new), changed);
    lines.extend(compare(allocations(old), allocations(new), changed_facts));
    lines.extend(compare(queues(old), queues(new), changed_facts));
    lines.extend(compare(workspaces(old), workspaces(new), changed_facts));
    lines.extend(compare(types(old), types(new), changed));
    lines.extend(changed(&old.links, &new.links).into_iter().map(|what| format!("links: {what}")));
    lines.extend(changed(&old.registry, &new.registry).into_iter().map(|what| format!("registry: {what}")));
    if lines.is_empty() && old != new {
        lines.push("settings: changed".to_owned());
    }
    lines
}
