//! Best fit: the node with least free GPU, then CPU, then memory, then the first; on it, the fullest GPU that fits.

use super::{Policy, Question, by_free_room};
use crate::NodeId;
use crate::resources::Devices;

pub struct Pack;

impl Policy for Pack {
    fn choose(&mut self, question: Question) -> Option<(NodeId, Devices)> {
        let Question { rooms, demand, .. } = question;
        let mut best = None;
        for reach in rooms.reaches(demand) {
            // A node has at least its reach free.
            if best.is_some_and(|((gpu, _, _), _)| gpu < reach) {
                break;
            }
            let classes = rooms.fitting_within(reach..=reach, demand);
            best = best.into_iter().chain(question.first_of_the_best(classes.map(by_free_room))).min();
        }
        let (_, node) = best?;
        Some((node, rooms.room(node)?.fullest_devices(demand)))
    }
}
