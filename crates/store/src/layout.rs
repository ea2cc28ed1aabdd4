//! The layout as rows, so that an edit costs what it changes, and the record of which queues have had each node.

use std::collections::BTreeMap;

use allot_core::layout::{Allocation, Layout};
use allot_core::usage::BilledSlice;
use allot_core::{NodeId, Time};

use crate::records::{Stored, decode, encode};
use crate::sql::{Connection, Value, sql};
use crate::{Error, Reader, Result};

const NODE: &str = "node";
const ALLOCATION: &str = "allocation";
/// An allocation gains a billing term whenever its size changes, so each term is a row. Its key is the allocation's
/// number and its own, as in `0/3`.
const TERM: &str = "term";
const QUEUE: &str = "queue";
const WORKSPACE: &str = "workspace";
const INSTANCE_TYPE: &str = "instance_type";
const LINK: &str = "link";
const REGISTRY: &str = "registry";

/// Rows to write, by kind and key. `None` removes one.
#[derive(Default)]
struct Difference(Vec<(&'static str, String, Option<String>)>);

impl Difference {
    fn compare<T: Stored + PartialEq>(
        &mut self,
        kind: &'static str,
        key: impl ToString,
        old: Option<&T>,
        new: Option<&T>,
    ) {
        if old != new {
            self.0.push((kind, key.to_string(), new.map(encode)));
        }
    }

    fn compare_lists<T: Stored + PartialEq>(&mut self, kind: &'static str, prefix: &str, old: &[T], new: &[T]) {
        for index in 0..old.len().max(new.len()) {
            self.compare(kind, format_args!("{prefix}{index}"), old.get(index), new.get(index));
        }
    }

    fn compare_maps<T: Stored + PartialEq>(
        &mut self,
        kind: &'static str,
        old: &BTreeMap<String, T>,
        new: &BTreeMap<String, T>,
    ) {
        for name in old.keys().chain(new.keys().filter(|name| !old.contains_key(*name))) {
            self.compare(kind, name, old.get(name), new.get(name));
        }
    }

    fn between(old: &Layout, new: &Layout) -> Difference {
        let Layout { nodes, allocations, queues, workspaces, instance_types, links, registry } = new;
        let without_terms = |all: &[Allocation]| -> Vec<Allocation> {
            all.iter().map(|allocation| Allocation { terms: Vec::new(), ..allocation.clone() }).collect()
        };
        let mut rows = Difference::default();
        rows.compare_lists(NODE, "", &old.nodes, nodes);
        rows.compare_lists(ALLOCATION, "", &without_terms(&old.allocations), &without_terms(allocations));
        for (index, allocation) in allocations.iter().enumerate() {
            let old_terms = old.allocations.get(index).map_or(&[][..], |old| &old.terms);
            rows.compare_lists(TERM, &format!("{index}/"), old_terms, &allocation.terms);
        }
        rows.compare_lists(QUEUE, "", &old.queues, queues);
        rows.compare_maps(WORKSPACE, &old.workspaces, workspaces);
        rows.compare_maps(INSTANCE_TYPE, &old.instance_types, instance_types);
        rows.compare_lists(LINK, "", &old.links, links);
        rows.compare(REGISTRY, "", old.registry.as_ref(), registry.as_ref());
        rows
    }
}

/// Updates the stored rows from the layout `old` to the layout `new`.
pub(crate) async fn write_layout(connection: &mut Connection, old: &Layout, new: &Layout) -> Result<()> {
    let mut changed = Vec::new();
    for (kind, key, record) in Difference::between(old, new).0 {
        match record {
            Some(record) => changed.push([kind.into(), key.into(), record.into()]),
            None => {
                _ = connection
                    .execute(sql("DELETE FROM layout WHERE kind = $1 AND name = $2").bind(kind).bind(key))
                    .await?
            }
        }
    }
    let put = ("INSERT INTO layout VALUES", "ON CONFLICT (kind, name) DO UPDATE SET record = excluded.record");
    connection.insert(put, changed.into_iter()).await
}

/// Adds a row for each node that is divided differently in `new`.
pub(crate) async fn write_ownership(connection: &mut Connection, old: &Layout, new: &Layout, at: Time) -> Result<()> {
    let mut rows: Vec<[Value; 3]> = Vec::new();
    for (index, node) in new.nodes.iter().enumerate() {
        let slices = BilledSlice::all_of(node);
        if slices != old.nodes.get(index).map(BilledSlice::all_of).unwrap_or_default() {
            rows.push([(index as u64).into(), at.0.into(), encode(&slices).into()]);
        }
    }
    connection.insert(("INSERT INTO ownership (node, since, slices) VALUES", ""), rows.into_iter()).await
}

/// Selects the layout's rows. Numbers are text in the table, so shorter names sort first. Each allocation also comes
/// before its terms.
pub(crate) const LAYOUT_ROWS: &str = "SELECT kind, name, record FROM layout ORDER BY kind, length(name), name";

pub(crate) fn read_layout(rows: Vec<(String, String, String)>) -> Result<Layout> {
    let mut layout = Layout::default();
    for (kind, key, record) in rows {
        let damaged =
            |cause: String| Error::Damaged(format!("{kind} {key} of its configuration cannot be read ({cause})"));
        add_row(&mut layout, &kind, &key, &record).map_err(|error| damaged(error.to_string()))?;
    }
    Ok(layout)
}

fn add_row(layout: &mut Layout, kind: &str, key: &str, record: &str) -> anyhow::Result<()> {
    /// Ids are indexes into these lists, so a gap would give every later row another's id.
    fn push<T: Stored>(list: &mut Vec<T>, key: &str, record: &str) -> anyhow::Result<()> {
        anyhow::ensure!(key == list.len().to_string(), "the row before it is missing");
        list.push(decode(record)?);
        Ok(())
    }
    match kind {
        NODE => push(&mut layout.nodes, key, record)?,
        ALLOCATION => push(&mut layout.allocations, key, record)?,
        TERM => {
            let (allocation, key) = key.split_once('/').unwrap_or_default();
            let Some(allocation) = layout.allocations.get_mut(allocation.parse::<usize>()?) else {
                anyhow::bail!("its allocation is missing");
            };
            push(&mut allocation.terms, key, record)?;
        }
        QUEUE => push(&mut layout.queues, key, record)?,
        WORKSPACE => _ = layout.workspaces.insert(key.to_owned(), decode(record)?),
        INSTANCE_TYPE => _ = layout.instance_types.insert(key.to_owned(), decode(record)?),
        LINK => push(&mut layout.links, key, record)?,
        REGISTRY => layout.registry = Some(decode(record)?),
        _ => anyhow::bail!("there is no such kind"),
    }
    Ok(())
}

/// How a node has been divided among queues from a moment on, until its next such row.
pub struct OwnershipChange {
    pub sequence: u64,
    pub node: NodeId,
    pub since: Time,
    pub slices: Vec<BilledSlice>,
}

impl Reader {
    /// Returns a page of the changes after number `sequence`, oldest first. It is empty only when there are no more.
    pub async fn ownership_after(&self, sequence: u64) -> Result<Vec<OwnershipChange>> {
        let select =
            "SELECT sequence, node, since, slices FROM ownership WHERE sequence > $1 ORDER BY sequence LIMIT 10000";
        let mut changes = Vec::new();
        for (sequence, node, since, slices) in
            self.lookups.rows::<(i64, i64, i64, String)>(sql(select).bind(sequence)).await?
        {
            changes.push(OwnershipChange {
                sequence: sequence as u64,
                node: NodeId(node as u32),
                since: Time(since as u64),
                slices: decode(&slices)?,
            });
        }
        Ok(changes)
    }
}
