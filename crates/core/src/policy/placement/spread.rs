//! The opposite of `pack`: the node with most free GPU, then CPU, then memory, then the first; on it, the emptiest GPU.

use std::cmp::Reverse;

use super::{Policy, Question, by_free_room};
use crate::NodeId;
use crate::resources::Devices;

pub struct Spread;

impl Policy for Spread {
    fn choose(&mut self, question: Question) -> Option<(NodeId, Devices)> {
        let Question { rooms, demand, .. } = question;
        let best_of = |reach| question.first_of_the_best(rooms.fitting_from_roomiest(reach, demand).map(by_free_room));
        let (_, node) = rooms.reaches(demand).filter_map(best_of).min_by_key(|&(free, node)| (Reverse(free), node))?;
        let mut devices: Vec<(u16, u16)> = rooms.room(node)?.devices_for(demand).collect();
        devices.sort_by_key(|&(_, free)| Reverse(free));
        Some((node, devices.into_iter().take(demand.device_count()).map(|(device, _)| device).collect()))
    }
}
