//! The invariants, checked the slow way for tests.

use super::{Assignment, AssignmentState, Cell};
use crate::resources::Resources;
use crate::units::WHOLE;

impl Cell {
    /// Returns the first invariant that does not hold.
    pub fn audit(&self) -> Result<(), String> {
        if Cell::restore(self.save()).indexes != self.indexes {
            return Err("the indexes differ from those recomputed from the jobs".to_owned());
        }
        for (id, node) in self.layout.nodes() {
            let name = &node.machine.name;
            let owned: Resources = node.slices.iter().map(|slice| slice.part.size()).sum();
            let mut devices: Vec<u16> = node.slices.iter().flat_map(|slice| slice.part.gpus.clone()).collect();
            devices.sort_unstable();
            if !node.machine.size().covers(owned) || !devices.is_sorted_by(|a, b| a < b) {
                return Err(format!("the slices of {name} overlap"));
            }
            // A node that shrank under a forced edit may be overfull with jobs that are stopping.
            if exceeds(
                &node.machine,
                self.assignments(id).iter().filter(|assignment| assignment.state == AssignmentState::Running),
            ) {
                return Err(format!("running work exceeds {name}"));
            }
        }
        Ok(())
    }
}

/// Whether the assignments exceed a machine, any of its GPUs or any of its counters.
pub(crate) fn exceeds<'a>(
    machine: &crate::machine::Machine,
    assignments: impl Iterator<Item = &'a Assignment> + Clone,
) -> bool {
    let on_device = |device: u16| -> u64 {
        assignments
            .clone()
            .filter(|assignment| assignment.gpus.contains(&device))
            .map(|assignment| u64::from(assignment.demand.share()))
            .sum()
    };
    let of_counter = |name: &String| -> u64 {
        assignments.clone().filter_map(|assignment| assignment.demand.counters.get(name)).sum()
    };
    !machine.size().covers(assignments.clone().map(|assignment| assignment.demand.size).sum())
        || assignments.clone().any(|assignment| {
            assignment.gpus.iter().any(|&device| device >= machine.gpus || on_device(device) > WHOLE)
                || assignment
                    .demand
                    .counters
                    .keys()
                    .any(|name| of_counter(name) > machine.counters.get(name).copied().unwrap_or(0))
        })
}
