//! Choosing among a node's free GPUs: the best-linked set, taken so that the sets which remain stay whole.

use std::cmp::Reverse;

use crate::cell::NodeStatus;
use crate::machine::Machine;
use crate::resources::{Demand, Devices};
use crate::room::Room;
use crate::units::WHOLE;

/// With more free devices than this there are too many sets to compare, and only the first are looked at.
const MOST_COMPARED: usize = 16;

/// Returns the devices for a worker, given those that its placement policy chose by free room alone.
pub(super) fn best_devices(
    (machine, status): (&Machine, &NodeStatus),
    room: &Room,
    demand: &Demand,
    is_large: bool,
    chosen: Devices,
) -> Devices {
    let is_free = |gpu: u16| u64::from(room.gpus[usize::from(gpu)]) == WHOLE;
    let are_alike = machine.devices.is_empty() && status.quarantines.is_empty();
    if are_alike || chosen.is_empty() || !chosen.iter().all(|&gpu| is_free(gpu)) {
        return chosen;
    }
    let free: Devices = room.devices_for(demand).map(|(gpu, _)| gpu).filter(|&gpu| is_free(gpu)).collect();
    if free.len() > MOST_COMPARED && chosen.len() > MOST_COMPARED / 2 {
        return chosen;
    }
    let free = &free[..free.len().min(MOST_COMPARED)];
    let link = |a: u16, b: u16| {
        let links = machine.devices.get(usize::from(a)).map_or(&[][..], |device| &device.links);
        u32::from(links.get(usize::from(b)).copied().unwrap_or(0))
    };
    let members = |set: u32| (0..).zip(free).filter(move |(bit, _)| set >> bit & 1 == 1).map(|(_, &gpu)| gpu);
    let links = |from: u32, to: u32| members(from).flat_map(|a| members(to).map(move |b| link(a, b))).sum::<u32>();
    let rank = |&set: &u32| {
        let first_model = members(set).next().map(|gpu| machine.model_of(gpu));
        let is_mixed = members(set).any(|gpu| Some(machine.model_of(gpu)) != first_model);
        // Small jobs try out a GPU that is on probation, and large ones keep off it.
        let misplaced = members(set).filter(|&gpu| status.quarantine_of(Some(gpu)).is_some() == is_large).count();
        (is_mixed, misplaced, Reverse(links(set, set)), links(set, !set))
    };
    let sets = (0..1u32 << free.len()).filter(|set| set.count_ones() as usize == chosen.len());
    sets.min_by_key(rank).map_or(chosen, |set| members(set).collect())
}
