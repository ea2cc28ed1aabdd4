//! ML Space identifies things by UUIDs. allot derives them from names, and also accepts a name in place of a UUID.

use allot_core::layout::{Allocation, Layout};
use allot_core::refusal::quoted;
use allot_core::{AllocationId, QueueId, Refusal, RefusalKind, refuse};
use sha2::{Digest, Sha256};

use crate::access::{Caller, Right};

/// The region that is reported for an allocation that has none. Such an allocation matches any region.
const NO_REGION: &str = "local";

pub fn uuid(noun: &str, name: &str) -> String {
    let hash = hex::encode(Sha256::digest(format!("{noun}/{name}")));
    format!("{}-{}-4{}-8{}-{}", &hash[..8], &hash[8..12], &hash[12..15], &hash[15..18], &hash[18..30])
}

pub fn queue_uuid(layout: &Layout, queue: QueueId) -> String {
    uuid("queue", &format!("{}/{}", layout.allocation_of(queue).name, layout[queue].name))
}

/// Whether `id` is this name or its UUID.
pub fn stands_for(id: &str, noun: &str, name: &str) -> bool {
    id == name || id.eq_ignore_ascii_case(&uuid(noun, name))
}

pub fn not_found(noun: &str, id: &str, lister: &str) -> Refusal {
    Refusal::new(RefusalKind::NotFound, format!("there is no {noun} {}; `mls {lister} list` lists them", quoted(id)))
}

/// Returns the name of the workspace with this id. An unknown id is returned unchanged, to be refused like any unknown
/// name.
pub fn workspace_name(layout: &Layout, id: &str) -> String {
    layout.workspaces.keys().find(|name| stands_for(id, "workspace", name)).map_or(id, String::as_str).to_owned()
}

/// Returns the name of a workspace that must exist, since an edit that named any other would create it.
pub fn existing_workspace(layout: &Layout, id: &str) -> Result<String, Refusal> {
    Some(workspace_name(layout, id))
        .filter(|name| layout.workspaces.contains_key(name))
        .ok_or_else(|| not_found("workspace", id, "ws"))
}

pub fn workspace(caller: &Caller, id: &str) -> Result<String, Refusal> {
    caller.must(Right::SeeWorkspace(&workspace_name(caller.layout(), id)))?;
    existing_workspace(caller.layout(), id)
}

pub fn allocations(caller: &Caller) -> impl Iterator<Item = (AllocationId, &Allocation)> {
    caller.layout().allocations().filter(|(_, allocation)| caller.may(Right::SeeAllocation(allocation)))
}

pub fn allocation(caller: &Caller, id: &str) -> Result<AllocationId, Refusal> {
    let found = allocations(caller).find(|(_, allocation)| stands_for(id, "allocation", &allocation.name));
    found.map(|(id, _)| id).ok_or_else(|| not_found("allocation", id, "allocation"))
}

pub fn queue(caller: &Caller, id: &str) -> Result<QueueId, Refusal> {
    let layout = caller.layout();
    let visible =
        allocations(caller).filter(|(_, allocation)| allocation.has_queues()).flat_map(|(id, _)| layout.queues_of(id));
    let mut found =
        visible.filter(|(queue, row)| row.name == id || id.eq_ignore_ascii_case(&queue_uuid(layout, *queue)));
    match (found.next(), found.next()) {
        (Some((queue, _)), None) => Ok(queue),
        (Some(_), Some(_)) => refuse!(Invalid, "several allocations have a queue {}; give its id", quoted(id)),
        _ => Err(not_found("queue", id, "queue")),
    }
}

pub fn region(allocation: &Allocation) -> &str {
    allocation.region.as_deref().unwrap_or(NO_REGION)
}

/// Whether an allocation is in a region. If either side names no region, it is.
pub fn is_in(allocation: &Allocation, region: Option<&str>) -> bool {
    allocation.region.as_ref().zip(region).is_none_or(|(own, asked)| own == asked)
}

/// Refuses a region that is not the workspace's. A workspace is bound to one region at most.
pub fn check_region(layout: &Layout, workspace: &str, asked: Option<&str>) -> Result<(), Refusal> {
    match layout.bindings(workspace).find(|(_, allocation)| !is_in(allocation, asked)) {
        Some((_, allocation)) => {
            let asked = quoted(asked.unwrap_or_default());
            refuse!(Invalid, "workspace `{workspace}` has nothing in region {asked}; name `{}`", region(allocation))
        }
        None => Ok(()),
    }
}
