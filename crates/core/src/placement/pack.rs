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
        let mut best = None;
        // Classes that differ only in model or in how their free GPU is spread are equally tight.
        for (class, nodes) in rooms.fitting(shape, demand) {
            let free = (class.gpu, class.room.cpu, class.room.memory);
            if best.is_some_and(|(least, _)| least < free) {
                break;
            }
            let first = nodes.iter().find(|&&node| allowed(node)).map(|&node| (free, node));
            best = best.into_iter().chain(first).min();
        }
        let (_, node) = best?;
        Some((node, rooms.room(node)?.fullest_devices(demand)))
    }
}
