//! How fast nodes are, and how far apart. A measurement comes first, then the cluster file's `links`, then a guess.
//!
//! Nothing is kept for each pair of nodes. Times are in seconds, and bandwidths in bytes a second.

mod domains;
mod survey;
#[cfg(test)]
mod tests;
mod topology;

use rustc_hash::FxHashMap;

pub use self::survey::{Processor, Reading, Sample, Survey};
pub use self::topology::{Chain, Site, Topology};
use crate::NodeId;
use crate::layout::Layout;
use crate::level::Level;
use crate::units::WHOLE;

const GBIT: f64 = 1e9 / 8.0;
/// The assumed round trip and bandwidth between two sites, by the level at which they diverge.
const DEFAULT: [(f64, f64); 5] =
    [(0.08, GBIT), (0.002, 5.0 * GBIT), (0.0003, 10.0 * GBIT), (0.0002, 20.0 * GBIT), (0.0001, 25.0 * GBIT)];

/// A node's port or a link, whose bandwidth transfers share. Each direction is a separate wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Wire {
    Out(NodeId),
    Between(Site, Site),
    In(NodeId),
}

/// Where a route's figures come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Measured,
    /// The figures are inferred from measurements between each end and other sites.
    Inferred,
    Declared,
    Labels,
}

/// The round trip and bandwidth from one site to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub rtt: f64,
    /// The bandwidth of one transfer, with nothing else going on.
    pub bandwidth: f64,
    pub basis: Basis,
    /// The link between the ports, where one is known, and its capacity.
    link: Option<(Site, Site, f64)>,
}

/// A node's declared and measured speed and contention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speeds {
    pub stated: f64,
    /// The measured speed of the node's CPUs, relative to the median node's.
    pub measured: Option<f64>,
    /// How much longer a worker takes when others use all of the node's CPUs, as a fraction of its time alone.
    pub contention: f64,
    pub measured_contention: Option<f64>,
    /// The node's CPUs, in thousandths.
    pub cpu: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Declared {
    rtt: Option<f64>,
    bandwidth: Option<f64>,
}

/// The best readings seen. Load and slow ends only ever make a reading worse than the link is.
#[derive(Clone, Copy, Debug, Default)]
struct Best {
    rtt: Option<f64>,
    bandwidth: f64,
}

impl Best {
    fn see(&mut self, reading: &Reading) {
        self.rtt = Some(self.rtt.map_or(reading.rtt, |rtt| rtt.min(reading.rtt)));
        self.bandwidth = self.bandwidth.max(reading.bytes_per_second);
    }
}

/// A model of the cluster's network and node speeds, built from a layout and a survey.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub topology: Topology,
    pub registry: Site,
    speeds: Vec<Speeds>,
    /// Each node's outgoing and incoming bandwidth.
    ports: Vec<[f64; 2]>,
    stand_ins: Vec<Option<Site>>,
    /// The declared links, each entered in both directions.
    declared: FxHashMap<(Site, Site), Declared>,
    /// The bandwidth of each site's fastest declared link to another site.
    fastest_links: Vec<Option<f64>>,
    measured: FxHashMap<(Site, Site), Best>,
    /// Each site's best readings to its siblings and from them.
    uplinks: Vec<[Best; 2]>,
}

impl Network {
    pub fn new(layout: &Layout, survey: &Survey) -> Network {
        let topology = Topology::of(layout);
        let registry = layout.registry.as_ref().and_then(|name| topology.find(name)).unwrap_or(topology.outside());
        let mut network = Network { topology, registry, ..Network::default() };
        network.declare(layout);
        network.take_readings(&survey.readings);
        network.take_speeds(layout, &survey.processors);
        network
    }

    fn declare(&mut self, layout: &Layout) {
        self.fastest_links = vec![None; self.topology.site_count()];
        for link in &layout.links {
            let Some((from, to)) = self.topology.find(&link.from).zip(self.topology.find(&link.to)) else { continue };
            let rtt = link.rtt_micros.map(|micros| micros as f64 / 1e6);
            let bandwidth = link.bits_per_second.map(|bits| bits.max(1) as f64 / 8.0);
            for (one, other) in [(from, to), (to, from)] {
                let known = self.declared.entry((one, other)).or_default();
                *known = Declared { rtt: rtt.or(known.rtt), bandwidth: bandwidth.or(known.bandwidth) };
                let fastest = self.fastest_links[one.index()].get_or_insert(0.0);
                *fastest = fastest.max(bandwidth.filter(|_| one != other).unwrap_or(0.0));
            }
        }
        // A port is as fast as the inside of the smallest site that declares an inner bandwidth, or as any faster link
        // from within that site.
        let port = |node: NodeId| {
            let mut fastest = 0f64;
            for site in self.topology.chain(node).sites().rev() {
                if let Some(inside) = self.declared.get(&(site, site)).and_then(|link| link.bandwidth) {
                    return [fastest.max(inside); 2];
                }
                fastest = fastest.max(self.fastest_links[site.index()].unwrap_or(0.0));
            }
            [fastest.max(DEFAULT[Level::Node as usize].1); 2]
        };
        self.ports = layout.node_ids().map(port).collect();
        let stand_in = |own: Site| {
            Some(self.topology.locality(own)).filter(|&site| site != own && self.fastest_links[own.index()].is_none())
        };
        self.stand_ins = layout.node_ids().map(|node| stand_in(node.into())).collect();
    }

    fn take_readings(&mut self, readings: &[Reading]) {
        if readings.is_empty() {
            return;
        }
        self.uplinks = vec![Default::default(); self.topology.site_count()];
        for reading in readings {
            let Some((_, [Some(from), Some(to)])) = self.fork(reading.from.into(), reading.to.into()) else { continue };
            self.measured.entry((from, to)).or_default().see(reading);
            self.uplinks[from.index()][0].see(reading);
            self.uplinks[to.index()][1].see(reading);
        }
        let mut ports = vec![[0f64; 2]; self.ports.len()];
        for reading in readings {
            for (side, node) in [reading.from, reading.to].into_iter().enumerate() {
                ports[node.index()][side] = ports[node.index()][side].max(reading.bytes_per_second);
            }
        }
        // Only a reading with a sibling node measures a port. One from further away measures the link in between.
        for ((known, seen), uplinks) in self.ports.iter_mut().zip(ports).zip(&self.uplinks) {
            for side in 0..2 {
                known[side] = if uplinks[side].rtt.is_some() { seen[side] } else { known[side].max(seen[side]) };
            }
        }
    }

    fn take_speeds(&mut self, layout: &Layout, processors: &[Processor]) {
        let declared = layout.nodes.iter().map(|node| &node.machine).map(|machine| Speeds {
            stated: machine.speed.max(1) as f64 / WHOLE as f64,
            measured: None,
            measured_contention: None,
            contention: machine.contention as f64 / WHOLE as f64,
            cpu: machine.cpu.max(1) as f64,
        });
        self.speeds = declared.collect();
        let mut paces: Vec<f64> = processors.iter().map(|processor| processor.pace).collect();
        paces.sort_unstable_by(f64::total_cmp);
        for Processor { node, pace, contention } in processors {
            let speeds = &mut self.speeds[node.index()];
            speeds.measured = Some(pace / paces[paces.len() / 2]);
            speeds.measured_contention = *contention;
        }
    }

    pub fn speeds(&self, node: NodeId) -> &Speeds {
        &self.speeds[node.index()]
    }

    /// Resolves a site's name. An unknown name, such as that of a node that has left, is taken to be outside the
    /// cluster.
    pub fn site(&self, name: &str) -> Site {
        self.topology.find(name).unwrap_or(self.topology.outside())
    }

    fn fork(&self, from: Site, to: Site) -> Option<(Level, [Option<Site>; 2])> {
        self.topology.chain(from).fork(self.topology.chain(to))
    }

    /// Returns the route between two sites, or `None` from a node to itself. A site that is not a node stands for some
    /// point within it.
    pub fn route(&self, from: Site, to: Site) -> Option<Route> {
        let (source, target) = (self.topology.node(from), self.topology.node(to));
        let (level, branches) = self.fork(from, to).or(source.is_none().then_some((Level::Node, [None; 2])))?;
        let branches = branches[0].zip(branches[1]).filter(|_| !self.uplinks.is_empty());
        // One stream shows nothing of how many the uplink of a rack or a switch would carry.
        let surveyed = |(rtt, bandwidth), basis| {
            let link = branches.filter(|_| !matches!(level, Level::Rack | Level::Switch));
            Route { rtt, bandwidth, basis, link: link.map(|(from, to)| (from, to, bandwidth)) }
        };
        let (rtt, bandwidth) = DEFAULT[level as usize];
        let guess = branches.and_then(|pair| self.inferred(pair)).map(|figures| surveyed(figures, Basis::Inferred));
        let guess = guess.unwrap_or(Route { rtt, bandwidth, basis: Basis::Labels, link: None });
        let mut route = self.declared_route(from, to, guess);
        if let Some(&Best { rtt: Some(rtt), bandwidth }) = branches.and_then(|pair| self.measured.get(&pair)) {
            let declared = route.link.filter(|_| route.basis == Basis::Declared);
            route = surveyed((rtt, bandwidth), Basis::Measured);
            route.link = declared.map(|(one, other, capacity)| (one, other, capacity.max(bandwidth))).or(route.link);
        }
        for (side, node) in [source, target].into_iter().enumerate() {
            route.bandwidth = route.bandwidth.min(node.map_or(f64::MAX, |node| self.ports[node.index()][side]));
        }
        Some(route)
    }

    fn inferred(&self, (from, to): (Site, Site)) -> Option<(f64, f64)> {
        let (out, into) = (self.uplinks[from.index()][0], self.uplinks[to.index()][1]);
        Some((out.rtt?.max(into.rtt?), out.bandwidth.min(into.bandwidth)))
    }

    /// Overrides `guess` with declared links. Each figure comes from the link between the smallest sites that gives it.
    fn declared_route(&self, from: Site, to: Site, guess: Route) -> Route {
        let linked = |site| {
            let inside_out = (0..).zip(self.topology.chain(site).sites().rev());
            inside_out.filter(|(_, site)| self.fastest_links[site.index()].is_some())
        };
        let mut rtt = (u32::MAX, None);
        let mut bandwidth = (u32::MAX, None);
        for (rise, one) in linked(from) {
            for (other_rise, other) in linked(to) {
                let Some(link) = self.declared.get(&(one, other)) else { continue };
                let rise = rise + other_rise;
                if link.rtt.is_some() && rise < rtt.0 {
                    rtt = (rise, link.rtt);
                }
                if let Some(capacity) = link.bandwidth.filter(|_| rise < bandwidth.0) {
                    bandwidth = (rise, Some((one, other, capacity)));
                }
            }
        }
        let (_, rtt) = rtt;
        let (_, link) = bandwidth;
        Route {
            rtt: rtt.unwrap_or(guess.rtt),
            bandwidth: link.map_or(guess.bandwidth, |(.., bandwidth)| bandwidth),
            basis: if rtt.is_some() || link.is_some() { Basis::Declared } else { guess.basis },
            // The inside of a site is a switch, where only ports are shared.
            link: link.map_or(guess.link, |link| (link.0 != link.1).then_some(link)),
        }
    }

    /// Returns the site that can represent a node in all routes from outside that site, apart from the node's own port.
    pub fn stand_in(&self, node: NodeId) -> Option<Site> {
        self.stand_ins[node.index()]
    }

    /// Returns the wires that a transfer uses, each with its capacity.
    pub fn wires(&self, from: Site, to: Site, route: &Route) -> impl Iterator<Item = (Wire, f64)> + use<> {
        let out = self.topology.node(from).map(|node| (Wire::Out(node), self.ports[node.index()][0]));
        let into = self.topology.node(to).map(|node| (Wire::In(node), self.ports[node.index()][1]));
        let link = route.link.map(|(one, other, capacity)| (Wire::Between(one, other), capacity));
        [out, link, into].into_iter().flatten()
    }
}
