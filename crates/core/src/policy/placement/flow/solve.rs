//! Min-cost flow by successive shortest paths. Each job in turn is routed to the sink, and earlier jobs are moved if
//! that lowers the cost.

/// The remaining budget of work.
#[derive(Clone, Copy)]
pub struct Steps(pub u64);

impl Steps {
    /// Spends steps. If too few are left, it empties the budget and returns `None`.
    pub fn spend(&mut self, steps: u64) -> Option<()> {
        let left = self.0.checked_sub(steps);
        self.0 = left.unwrap_or(0);
        left.map(drop)
    }
}

pub struct Network {
    /// The cost of each job on each node, indexed by job and then by node.
    pub costs: Vec<Vec<f64>>,
    /// How many jobs each node takes.
    pub slots: Vec<usize>,
    /// How much more each of a node's jobs costs than the one before.
    pub rises: Vec<f64>,
}

impl Network {
    /// Returns each job's node, at the least total cost. Returns `None` if the steps run out or the slots are too few.
    pub fn solve(&self, steps: &mut Steps) -> Option<Vec<usize>> {
        let nodes = self.slots.len();
        let mut placed: Vec<usize> = Vec::new();
        let mut residents: Vec<Vec<usize>> = vec![Vec::new(); nodes];
        // Every placed job is on the node where its cost plus the node's potential is least, so no reduced cost is
        // negative.
        let mut potentials = vec![0.0; nodes];
        for (job, costs) in self.costs.iter().enumerate() {
            let mut distances: Vec<f64> =
                costs.iter().zip(&potentials).map(|(cost, potential)| cost + potential).collect();
            // `movers` holds the job that would move to each node.
            let mut movers = vec![job; nodes];
            let mut is_settled = vec![false; nodes];
            let next_slot = |node: usize| match residents[node].len() {
                full if full == self.slots[node] => f64::INFINITY,
                held => held as f64 * self.rises[node] - potentials[node],
            };
            let (length, mut node) = loop {
                steps.spend(2 * nodes as u64)?;
                let (length, exit) = least((0..nodes).map(|node| (distances[node] + next_slot(node), node)))?;
                let unsettled = (0..nodes).filter(|&node| !is_settled[node]).map(|node| (distances[node], node));
                let Some((distance, nearest)) = least(unsettled).filter(|&(distance, _)| distance < length) else {
                    break (Some(length).filter(|length| length.is_finite())?, exit);
                };
                is_settled[nearest] = true;
                for &resident in &residents[nearest] {
                    steps.spend(nodes as u64)?;
                    let costs = &self.costs[resident];
                    let leaving = distance - costs[nearest] - potentials[nearest];
                    for node in (0..nodes).filter(|&node| !is_settled[node]) {
                        if leaving + costs[node] + potentials[node] < distances[node] {
                            distances[node] = leaving + costs[node] + potentials[node];
                            movers[node] = resident;
                        }
                    }
                }
            };
            for (potential, distance) in potentials.iter_mut().zip(&distances) {
                *potential += (length - distance).max(0.0);
            }
            while movers[node] != job {
                let mover = movers[node];
                let from = std::mem::replace(&mut placed[mover], node);
                residents[from].retain(|&other| other != mover);
                residents[node].push(mover);
                node = from;
            }
            residents[node].push(job);
            placed.push(node);
        }
        Some(placed)
    }
}

/// Returns the candidate with the least cost. Ties go to the first.
fn least(candidates: impl Iterator<Item = (f64, usize)>) -> Option<(f64, usize)> {
    candidates.reduce(|best, other| if other.0 < best.0 { other } else { best })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Returns the total cost of a placement, or `None` if a node is overfull.
    fn total(network: &Network, placed: &[usize]) -> Option<f64> {
        let mut held = vec![0; network.slots.len()];
        let mut total = 0.0;
        for (costs, &node) in network.costs.iter().zip(placed) {
            total += costs[node] + held[node] as f64 * network.rises[node];
            held[node] += 1;
        }
        held.iter().zip(&network.slots).all(|(held, slots)| held <= slots).then_some(total)
    }

    #[test]
    fn it_finds_what_trying_every_placement_finds() {
        let mut solved = 0;
        for seed in 0..2000 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let (jobs, nodes): (u32, usize) = (rng.random_range(1..=6), rng.random_range(1..=4));
            // Half the cases are full of ties.
            let most = if seed % 2 == 0 { 4 } else { 100_000 };
            let mut draw = |most: u32| (0..nodes).map(|_| f64::from(rng.random_range(0..most)) / 7.0).collect();
            let costs = (0..jobs).map(|_| draw(most)).collect();
            let rises = draw(most / 2);
            let network = Network { costs, rises, slots: (0..nodes).map(|_| rng.random_range(0..=3)).collect() };

            let placement = |number: usize| (0..jobs).map(|job| number / nodes.pow(job) % nodes).collect::<Vec<_>>();
            let best = (0..nodes.pow(jobs)).filter_map(|number| total(&network, &placement(number))).reduce(f64::min);
            let found = network.solve(&mut Steps(u64::MAX)).map(|placed| total(&network, &placed).unwrap());
            assert_eq!(found.is_some(), best.is_some(), "seed {seed}");
            assert!(found.zip(best).is_none_or(|(found, best)| found - best < 1e-6), "seed {seed}: {found:?} {best:?}");
            solved += u32::from(found.is_some());
        }
        assert!(solved > 1000);
    }

    #[test]
    fn it_gives_up_when_its_steps_run_out() {
        let network = Network { costs: vec![vec![1.0, 2.0]; 2], slots: vec![1, 1], rises: vec![0.0; 2] };
        assert_eq!((network.solve(&mut Steps(100)), network.solve(&mut Steps(5))), (Some(vec![0, 1]), None));
    }
}
