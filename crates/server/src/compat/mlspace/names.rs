//! ML Space knows things by UUIDs. Ours follow from their names, and a name is taken for one too.

use allot_core::layout::{Allocation, Layout};
use allot_core::refusal::quoted;
use allot_core::{AllocationId, QueueId, Refusal, RefusalKind, refuse};
use sha2::{Digest, Sha256};

use crate::access::{Caller, Right};

/// What an allocation with no region is said to be in. It serves whichever is asked for.
const NO_REGION: &str = "local";

pub fn uuid(noun: &str, name: &str) -> String {
    let hash = hex::encode(Sha256::digest(format!("{noun}/{name}")));
    format!("{}-{}-4{}-8{}-{}", &hash[..8], &hash[8..12], &hash[12..15], &hash[15..18], &hash[18..30])
}

pub fn queue_uuid(layout: &Layout, queue: QueueId) -> String {
    uuid("queue", &format!("{}/{}", layout.allocation_of(queue).name, layout[queue].name))
}

pub fn stands_for(id: &str, noun: &str, name: &str) -> bool {
    id == name || id.eq_ignore_ascii_case(&uuid(noun, name))
}

pub fn not_found(noun: &str, id: &str, lister: &str) -> Refusal {
    Refusal::new(RefusalKind::NotFound, format!("there is no {noun} {}; `mls {lister} list` lists them", quoted(id)))
}

/// An id that is nobody's stays as it is, to be refused as any unknown name would be.
pub fn workspace_name(layout: &Layout, id: &str) -> String {
    layout.workspaces.keys().find(|name| stands_for(id, "workspace", name)).map_or(id, String::as_str).to_owned()
}

/// For an edit, in which naming any other would create it.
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
    caller.layout().allocations().filter(|(_, it)| caller.may(Right::SeeAllocation(it)))
}

pub fn allocation(caller: &Caller, id: &str) -> Result<AllocationId, Refusal> {
    let found = allocations(caller).find(|(_, it)| stands_for(id, "allocation", &it.name));
    found.map(|(id, _)| id).ok_or_else(|| not_found("allocation", id, "allocation"))
}

pub fn queue(caller: &Caller, id: &str) -> Result<QueueId, Refusal> {
    let layout = caller.layout();
    let seen = allocations(caller).filter(|(_, it)| it.has_queues()).flat_map(|(id, _)| layout.queues_of(id));
    let mut found = seen.filter(|(queue, it)| it.name == id || id.eq_ignore_ascii_case(&queue_uuid(layout, *queue)));
    match (found.next(), found.next()) {
        (Some((queue, _)), None) => Ok(queue),
        (Some(_), Some(_)) => refuse!(Invalid, "several allocations have a queue {}; give its id", quoted(id)),
        _ => Err(not_found("queue", id, "queue")),
    }
}

pub fn region(allocation: &Allocation) -> &str {
    allocation.region.as_deref().unwrap_or(NO_REGION)
}

pub fn is_in(allocation: &Allocation, region: Option<&str>) -> bool {
    allocation.region.as_ref().zip(region).is_none_or(|(own, asked)| own == asked)
}

/// A workspace is bound to one region at most.
pub fn check_region(layout: &Layout, workspace: &str, asked: Option<&str>) -> Result<(), Refusal> {
    match layout.bindings(workspace).find(|(_, it)| !is_in(it, asked)) {
        Some((_, it)) => {
            let asked = quoted(asked.unwrap_or_default());
            refuse!(Invalid, "workspace `{workspace}` has nothing in region {asked}; name `{}`", region(it))
        }
        None => Ok(()),
    }
}
