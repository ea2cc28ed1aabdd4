//! Finds a close set of nodes for a gang. A few sets are built, by labels and by links, and each is predicted in full.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::Opening;
use crate::NodeId;
use crate::delay::Choice;
use crate::level::Level;
use crate::network::Site;
use crate::policy::placement::ScoreContext;
use crate::policy::placement::scorer::TopK;

/// How many racks, switches and so on are tried, for each level.
const SITES_TRIED: usize = 8;
/// How many sets are grown along links, each from one of the best nodes.
const SEEDS: usize = 4;
/// A set is grown among this many of the best nodes.
const GROWN_AMONG: usize = 256;
/// Of those nodes, only this many that are nearest to the seed are considered.
const POOL: usize = 48;

/// An opening, and the time that one worker would take there.
#[derive(Clone, Copy)]
struct Rated {
    opening: Opening,
    time: f64,
    locality: Site,
}

/// Takes room from each opening in turn until all workers fit. Returns `None` if they do not.
fn fill(openings: impl Iterator<Item = Opening>, workers: u32) -> Option<Vec<Opening>> {
    let mut missing = workers;
    let taken = openings.map_while(|opening| {
        let workers = Some(opening.workers.min(missing)).filter(|&workers| workers > 0)?;
        missing -= workers;
        Some(Opening { workers, ..opening })
    });
    let taken: Vec<Opening> = taken.collect();
    (missing == 0).then_some(taken)
}

/// Adds a set for each of the first few sites, at each level, whose best nodes can hold the gang. `rated` is sorted
/// best first.
fn by_labels(context: &ScoreContext, rated: &[Rated], sets: &mut Vec<Vec<Opening>>) {
    let shape = context.question.shape;
    let topology = &context.predictor.demands.network.topology;
    let workers = shape.workers();
    let levels = Level::NAMED.into_iter().map(|(_, level)| level).filter(|&level| Some(level) >= shape.within);
    for level in levels.rev().map(Some).chain(shape.within.is_none().then_some(None)) {
        let site_of = |node| level.map_or(Some(topology.outside()), |level| topology.chain(node).at(level));
        let mut members: FxHashMap<Site, (u32, Vec<Opening>)> = FxHashMap::default();
        let fills_its_site = |&Rated { opening, .. }: &Rated| {
            if level == Some(Level::Node) {
                return (opening.workers >= workers).then(|| vec![opening]);
            }
            let (room, openings) = members.entry(site_of(opening.node)?).or_default();
            if *room >= workers {
                return None;
            }
            *room += opening.workers;
            openings.push(opening);
            // The roomiest go first, so that the gang spans few nodes.
            (*room >= workers).then(|| {
                openings.sort_by_key(|opening| Reverse(opening.workers));
                std::mem::take(openings)
            })
        };
        let full = rated.iter().filter_map(fills_its_site).take(if level.is_some() { SITES_TRIED } else { 1 });
        sets.extend(full.filter_map(|openings| fill(openings.into_iter(), workers)));
    }
}

/// Grows a set from one node. Each step adds the node that minimizes the slowest worker's time plus the worst link's.
fn grown(context: &ScoreContext, rated: &[Rated], seed: Rated) -> Option<Vec<Opening>> {
    let shape = context.question.shape;
    let demands = &context.predictor.demands;
    let network = demands.network;
    let sync = demands.sync?;
    let steps = demands.seconds / sync.every.as_secs_f64();
    let link_time = |one: NodeId, other: NodeId| {
        let route = network.route(one.into(), other.into());
        route.map_or(0.0, |route| steps * (route.rtt + 2.0 * sync.bytes as f64 / route.bandwidth))
    };
    let domain = network.domain(shape, seed.opening.node)?;
    let others = rated.iter().filter(|other| other.opening.node != seed.opening.node);
    let others = others.filter(|other| network.domain(shape, other.opening.node) == Some(domain));
    let mut pool: Vec<(f64, usize, Rated)> = (0..)
        .zip(others)
        .map(|(rank, other)| (link_time(seed.opening.node, other.opening.node), rank, *other))
        .collect();
    let order = |pace: f64| {
        move |a: &(f64, usize, Rated), b: &(f64, usize, Rated)| {
            (a.0 + a.2.time.max(pace)).total_cmp(&(b.0 + b.2.time.max(pace))).then(a.1.cmp(&b.1))
        }
    };
    if pool.len() > POOL {
        pool.select_nth_unstable_by(POOL, order(seed.time));
        pool.truncate(POOL);
    }
    let mut next = Some(seed);
    let mut pace = seed.time;
    let nodes = std::iter::from_fn(|| {
        let last = next.take()?;
        pace = pace.max(last.time);
        for (worst, _, other) in &mut pool {
            *worst = worst.max(link_time(other.opening.node, last.opening.node));
        }
        let best = (0..pool.len()).min_by(|&a, &b| order(pace)(&pool[a], &pool[b]));
        next = best.map(|at| pool.swap_remove(at).2);
        Some(last.opening)
    });
    fill(nodes, shape.workers())
}

/// Returns the best places for a whole gang, each with the seconds until it is ready.
pub(super) fn rank(context: &ScoreContext, openings: Vec<Opening>) -> Vec<(f64, Choice)> {
    let predictor = context.predictor;
    let topology = &predictor.demands.network.topology;
    let rate = |opening: Opening| Rated {
        opening,
        time: opening.ready + predictor.estimate(opening.node, opening.ready),
        locality: topology.locality(opening.node.into()),
    };
    let mut rated: Vec<Rated> = openings.into_iter().map(rate).collect();
    // The bits of positive floats sort as the floats do.
    rated.sort_unstable_by_key(|rated| {
        (rated.time.to_bits(), Reverse(rated.opening.workers), rated.locality, rated.opening.node)
    });
    let mut sets = Vec::new();
    by_labels(context, &rated, &mut sets);
    sets.extend(
        rated.iter().take(SEEDS).filter_map(|&seed| grown(context, &rated[..rated.len().min(GROWN_AMONG)], seed)),
    );

    let mut top = TopK::new();
    let mut tried = Vec::new();
    for mut set in sets {
        // Neighbours get neighbouring ranks, so that the ring crosses each link once.
        set.sort_by_key(|opening| topology.chain(opening.node));
        let nodes: Vec<NodeId> =
            set.iter().flat_map(|opening| std::iter::repeat_n(opening.node, opening.workers as usize)).collect();
        if !tried.contains(&nodes) {
            let ready = set.iter().map(|opening| opening.ready).fold(0.0, f64::max);
            let delays = predictor.delays(&nodes, ready);
            let score = ready + delays.total();
            top.offer(score, (ready, Choice { nodes: nodes.clone(), delays, score: Some(score) }));
            tried.push(nodes);
        }
    }
    top.entries().collect()
}

/// Returns the nodes with room for the next worker. Once other workers are placed, it returns only the nodes that are
/// as close to the last one as the nearest allowed node is.
pub(super) fn nearest_nodes<'a>(context: &ScoreContext<'a>) -> impl Iterator<Item = NodeId> + use<'a> {
    let topology = &context.predictor.demands.network.topology;
    let last = context.placed.last().map(|placement| topology.chain(placement.node));
    let fork_level = move |node| last?.fork(topology.chain(node)).map_or(Some(Level::Node), |(level, _)| Some(level));
    let nearest = last.and_then(|_| context.nodes().filter_map(|(node, _)| fork_level(node)).max());
    context.fitting_nodes().map(|(node, _)| node).filter(move |&node| fork_level(node) == nearest)
}
