//! Each policy, through its index, against a plain scan of every node.

use std::cmp::Reverse;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::resources::Resources;
use crate::room::Room;

#[test]
fn the_index_changes_no_choice() {
    let mut dice = ChaCha8Rng::seed_from_u64(1);
    let mut pick = |choices: &[u64]| choices[dice.random_range(0..choices.len())];
    let (mut index, mut nodes) = (RoomIndex::default(), vec![None; 40]);
    let model = |node: usize| ["a", "b"][node % 2];
    let mut placed = 0;
    for step in 0..20_000 {
        let node = step * 7 % nodes.len();
        let gpus = (0..4).map(|_| pick(&[0, 0, 300, 700, 1000]) as u16).collect();
        nodes[node] = Some(Room { cpu: pick(&[0, 2, 4]), memory: pick(&[1, 8]), gpus, ..Room::default() })
            .filter(|_| pick(&[0, 1, 1]) == 1);
        index.set(NodeId(node as u32), &Some(model(node).into()), nodes[node].clone());

        let size = Resources { gpu: pick(&[0, 300, 500, 1000, 2000]), cpu: pick(&[1, 3]), memory: pick(&[0, 4]) };
        let demand = Demand { size, ..Demand::default() };
        let shape = Shape { models: vec!["a".to_owned(); pick(&[0, 1]) as usize], ..Shape::default() };
        let banned = pick(&[2, 5, 1000]) as u32;
        let allowed = |node: NodeId| node.0 % banned != 1;
        let rooms = (0..).map(NodeId).zip(&nodes).filter_map(|(node, room)| Some((node, room.as_ref()?)));
        let fitting = rooms
            .filter(|&(node, room)| allowed(node) && shape.accepts_model(model(node.index())) && room.fits(&demand));
        let free = fitting.map(|(node, room)| ((room.size().gpu, room.cpu, room.memory), node));
        let plain = [("pack", free.clone().min()), ("spread", free.min_by_key(|&(free, node)| (Reverse(free), node)))];
        for (name, expected) in plain {
            let chosen = by_name(name).unwrap().choose(&index, &shape, &demand, &allowed);
            assert_eq!(chosen.as_ref().map(|(node, _)| *node), expected.map(|(_, node)| node), "{name} at step {step}");
            if let Some((node, devices)) = chosen {
                assert!(nodes[node.index()].clone().unwrap().take(&demand, &devices), "{name} at step {step}");
                placed += 1;
            }
        }
    }
    assert!(placed > 20_000);
}
