//! The opposite of `pack`: the node with most free GPU, then CPU, then memory, then the first; on it, the emptiest GPU.

use std::cmp::Reverse;

use super::Policy;
use crate::NodeId;
use crate::index::{NodeFilter, RoomIndex};
use crate::resources::{Demand, Devices, Shape};

pub struct Spread;

impl Policy for Spread {
    fn choose(
        &self,
        rooms: &RoomIndex,
        shape: &Shape,
        demand: &Demand,
        allowed: NodeFilter,
    ) -> Option<(NodeId, Devices)> {
        let node = super::first_of_the_best(rooms.fitting_from_roomiest(shape, demand), allowed)?;
        let mut devices: Vec<(u16, u16)> = (0..).zip(rooms.room(node)?.gpus.iter().copied()).collect();
        devices.sort_by_key(|&(_, free)| Reverse(free));
        Some((node, devices.into_iter().take(demand.device_count()).map(|(device, _)| device).collect()))
    }
}
