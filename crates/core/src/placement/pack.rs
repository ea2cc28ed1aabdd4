//! Best fit: the node with least free GPU, then CPU, then memory, then the first; on it, the fullest GPU that fits.

use super::Policy;
use crate::NodeId;
use crate::index::{NodeFilter, RoomIndex};
use crate::resources::{Demand, Devices, Shape};

pub struct Pack;

impl Policy for Pack {
    fn choose(
        &self,
        rooms: &RoomIndex,
        shape: &Shape,
        demand: &Demand,
        allowed: NodeFilter,
    ) -> Option<(NodeId, Devices)> {
        let node = super::first_of_the_best(rooms.fitting(shape, demand), allowed)?;
        Some((node, rooms.room(node)?.fullest_devices(demand)))
    }
}
