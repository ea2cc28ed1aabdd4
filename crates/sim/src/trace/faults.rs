//! A history of nodes' faults and repairs, in the layout of the InfiniteHBD trace.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use allot_api::cluster::EventEntry;
use allot_api::parse;
use allot_api::value::Duration;
use allot_core::units::count;
use allot_core::usage::DAY;
use allot_core::{Refusal, Span, refuse};
use serde::Deserialize;

use crate::Scenario;

const LATEST_DAY: f64 = 36_500.0;

#[derive(Deserialize)]
struct Entry {
    node_id: String,
    /// In days.
    event_time: f64,
    event_type: Kind,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    FaultStart,
    FaultEnd,
}

/// Gives each of the trace's nodes one of the scenario's: its namesake if all have one, and otherwise nodes at even steps.
/// Those for which there is none are left out.
fn pair<'a>(ids: BTreeSet<&'a str>, names: &'a [String]) -> BTreeMap<&'a str, &'a str> {
    let known: BTreeSet<&str> = names.iter().map(String::as_str).collect();
    if ids.is_subset(&known) {
        return ids.into_iter().map(|id| (id, id)).collect();
    }
    let paired = ids.len().min(names.len());
    ids.into_iter().zip(0..paired).map(|(id, place)| (id, &*names[place * names.len() / paired])).collect()
}

/// Adds a file's faults to a scenario's events, and returns a sentence on what was read.
pub fn add_faults(scenario: &mut Scenario, path: &Path) -> Result<String, Refusal> {
    let file = path.display();
    let mut entries: Vec<Entry> = parse::yaml_file(path)?;
    if entries.is_empty() {
        refuse!(Invalid, "{file} has no faults; export it again, or leave `--faults` out");
    }
    if let Some(entry) = entries.iter().find(|entry| !(0.0..=LATEST_DAY).contains(&entry.event_time)) {
        refuse!(
            Invalid,
            "{file} has an `event_time` of {}; give days from the start, 0 to {LATEST_DAY}",
            entry.event_time
        );
    }
    entries.sort_by(|a, b| a.event_time.total_cmp(&b.event_time));
    let names: Vec<String> = scenario.cluster.spec()?.nodes.into_iter().map(|machine| machine.name).collect();
    let ids: BTreeSet<&str> = entries.iter().map(|entry| &*entry.node_id).collect();
    let all_nodes = ids.len();
    let nodes = pair(ids, &names);
    let mut open: BTreeMap<&str, u32> = BTreeMap::new();
    let mut faults = 0;
    for Entry { node_id, event_time, event_type } in &entries {
        let Some(&node) = nodes.get(&**node_id) else { continue };
        let event =
            EventEntry { at: Some(Duration(Span((event_time * DAY.0 as f64) as u64))), ..EventEntry::default() };
        // A node that has two faults at once is back when both are repaired.
        let open = open.entry(node).or_default();
        *open = if *event_type == Kind::FaultStart { *open + 1 } else { open.saturating_sub(1) };
        faults += usize::from(*event_type == Kind::FaultStart);
        match (event_type, *open) {
            (Kind::FaultStart, 1) => scenario.cluster.events.push(EventEntry { fault: Some(node.to_owned()), ..event }),
            (Kind::FaultEnd, 0) => scenario.cluster.events.push(EventEntry { repair: Some(node.to_owned()), ..event }),
            _ => {}
        }
    }
    Ok(format!("{file}: read {} on {} of its {}", count(faults, "fault"), nodes.len(), count(all_nodes, "node")))
}
