//! Checks each policy that goes by room, with its index and caches, against a plain scan of every node.

use std::cmp::Reverse;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::defrag::Worth;
use super::*;
use crate::mix::Mix;
use crate::resources::{Group, Resources};
use crate::room::Room;

const MODELS: [&str; 3] = ["a", "a", "b"];

fn model(node: NodeId) -> Option<Arc<str>> {
    Some(MODELS[node.index() % MODELS.len()].into())
}

fn check(seed: u64, node_count: u32) -> usize {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut pick = |choices: &[u64]| choices[rng.random_range(0..choices.len())];
    let mut index = RoomIndex::default();
    let mut capacity = RoomIndex::default();
    let mut mix = Mix::default();
    let empty = Room { cpu: 8, memory: 8, gpus: [1000; 4].into_iter().collect(), ..Room::default() };
    for node in (0..node_count).map(NodeId) {
        capacity.set(node, &model(node), Some(empty.clone()));
    }
    let mut nodes = vec![None; node_count as usize];
    let by_room =
        |&(name, _): &(_, _)| if let Ok(Placer::ByRoom(policy)) = by_name(name) { Some((name, policy)) } else { None };
    let mut policies: Vec<_> = POLICIES.iter().filter_map(by_room).collect();
    let mut placed = 0;
    for step in 0..4000 {
        let node = NodeId(step * 7 % node_count);
        let gpus = (0..4).map(|_| pick(&[0, 0, 300, 700, 1000, 1000]) as u16).collect();
        nodes[node.index()] = Some(Room { cpu: pick(&[0, 2, 4, 8]), memory: pick(&[1, 8]), gpus, ..Room::default() })
            .filter(|_| pick(&[0, 1, 1, 1]) == 1);
        index.set(node, &model(node), nodes[node.index()].clone());

        let gpus: &[u64] = if step < 2000 { &[0, 300, 500, 1000, 2000] } else { &[300, 700, 1000, 4000] };
        let size = Resources { gpu: pick(gpus), cpu: pick(&[1, 3]), memory: pick(&[0, 4]) };
        let demand = Demand { size, models: vec!["b".to_owned(); pick(&[0, 0, 1]) as usize], ..Demand::default() };
        let groups = vec![Group { workers: 1, demand: demand.clone() }];
        let shape = Arc::new(Shape { groups, ..Shape::default() });
        mix.see(&shape, 1);
        let every = pick(&[2, 5, 1000, 1000]) as u32;
        let only = pick(&[0, 0, 0, 1]) == 1;
        let allowed = |node: NodeId| (node.0 % every == 1) == only;

        let rooms = (0..).map(NodeId).zip(&nodes).filter_map(|(node, room)| Some((node, room.as_ref()?)));
        let suits = |node: NodeId| allowed(node) && demand.accepts_model(&model(node).unwrap());
        let fitting = rooms.filter(|&(node, room)| suits(node) && room.fits(&demand));
        let fitting: Vec<(NodeId, Class)> = fitting.map(|(node, room)| (node, Class::of(room, &model(node)))).collect();
        let worth = Worth::learn(mix.edition(), &capacity);
        let question = Question {
            shape: &shape,
            demand: &demand,
            rooms: &index,
            allowed: &allowed,
            capacity: &capacity,
            mix: mix.edition(),
        };
        let mut last = None;
        for (name, policy) in policies.iter_mut().rev() {
            let expected = match *name {
                "spread" => fitting.iter().min_by_key(|(_, class)| Reverse(class.free())),
                "pack" => fitting.iter().min_by_key(|(_, class)| class.free()),
                "defrag" => fitting.iter().min_by_key(|(_, class)| (worth.least_loss(class, &demand).0, class.free())),
                other => panic!("{other} has no plain version"),
            };
            last = policy.choose(question);
            assert_eq!(last.as_ref().map(|(node, _)| *node), expected.map(|(node, _)| *node), "{name} at step {step}");
            if let Some((node, devices)) = &last {
                assert!(nodes[node.index()].clone().unwrap().take(&demand, devices), "{name} at step {step}");
            }
        }
        // Taking the best places is what empties the shortlists.
        if let Some((node, devices)) = last {
            assert!(nodes[node.index()].as_mut().unwrap().take(&demand, &devices));
            index.set(node, &model(node), nodes[node.index()].clone());
            placed += 1;
        }
    }
    placed
}

#[test]
fn no_index_or_cache_changes_a_choice() {
    for (seed, nodes) in [(1, 12), (2, 40), (3, 300)] {
        assert!(check(seed, nodes) > 1000);
    }
}
