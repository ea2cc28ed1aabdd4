//! The network and the delays of places, as the API gives them, and what passes between probes and the server.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use allot_core::job::{PlacementCandidate, PlacementDecision};
use allot_core::layout::Layout;
use allot_core::network::{Basis, Network, Site};
use allot_core::{NodeId, Refusal, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::limits;
use crate::value::check_entries;

/// The seconds that a probe may leave between measurements.
pub const EVERY: RangeInclusive<f64> = 1.0..=30.0 * 86_400.0;
/// A figure is stale when it is so many times as old as that.
pub const STALE_AFTER: f64 = 3.0;

/// Times are in seconds, as predicted at the start.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PlaceStatus {
    /// At most 8 of them.
    pub nodes: Vec<String>,
    pub node_count: u32,
    pub processing_delay: f64,
    pub network_delay: f64,
    /// Under `dacs` its penalty for work already there. Otherwise the time that it would cost other jobs.
    pub crowding_delay: f64,
    /// What the policy went by, if that is a time.
    pub score: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PlacementStatus {
    /// Null where no policy that looks at single nodes chose the place.
    pub policy: Option<String>,
    /// The chosen one, and then the runners-up.
    pub places: Vec<PlaceStatus>,
}

impl PlacementStatus {
    pub fn new(decision: &PlacementDecision, layout: &Layout) -> PlacementStatus {
        let seconds = |micros: u64| micros as f64 / 1e6;
        let place = |it: &PlacementCandidate| PlaceStatus {
            nodes: it.nodes.iter().map(|&node| layout[node].machine.name.clone()).collect(),
            node_count: it.node_count,
            processing_delay: seconds(it.processing),
            network_delay: seconds(it.network),
            crowding_delay: seconds(it.crowding),
            score: it.score.map(seconds),
        };
        PlacementStatus { policy: decision.policy.clone(), places: decision.places.iter().map(place).collect() }
    }
}

/// One direction between two sites, as placement takes it to be.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LinkStatus {
    pub from: String,
    pub to: String,
    /// In seconds.
    pub rtt: f64,
    /// In bits a second.
    pub bandwidth: f64,
    /// `measured`, `inferred` from other measurements, `declared` in `links`, or guessed from `labels`.
    pub source: String,
}

impl LinkStatus {
    /// From one of `nodes` to each of the others. With none named, the declared links and a sample of the rest.
    pub fn list(layout: &Layout, network: &Network, nodes: &[NodeId], from: Option<NodeId>) -> Vec<LinkStatus> {
        let topology = &network.topology;
        let mut pairs: BTreeSet<[Site; 2]> = BTreeSet::new();
        if let Some(from) = from {
            pairs.extend(nodes.iter().map(|&to| [from.into(), to.into()]));
        } else {
            pairs.extend(topology.samples(nodes.iter().copied()).into_iter().map(|sample| sample.sites));
            let seen: BTreeSet<Site> = nodes.iter().flat_map(|&node| topology.chain(node).sites()).collect();
            let is_open = |site: &Site| seen.contains(site) || topology.node(*site).is_none();
            let ends = layout.links.iter().filter_map(|it| Some([topology.find(&it.from)?, topology.find(&it.to)?]));
            let ends = ends.filter(|ends| ends.iter().all(is_open) && ends.iter().any(|site| seen.contains(site)));
            pairs.extend(ends.flat_map(|[from, to]| [[from, to], [to, from]]));
        }
        pairs.into_iter().filter_map(|ends| LinkStatus::between(layout, network, ends)).collect()
    }

    pub fn between(layout: &Layout, network: &Network, ends: [Site; 2]) -> Option<LinkStatus> {
        let route = network.route(ends[0], ends[1])?;
        let source = match route.basis {
            Basis::Measured => "measured",
            Basis::Inferred => "inferred",
            Basis::Declared => "declared",
            Basis::Labels => "labels",
        };
        let [from, to] = ends.map(|site| network.topology.name(layout, site).to_owned());
        Some(LinkStatus { from, to, rtt: route.rtt, bandwidth: (route.bandwidth * 8.0).round(), source: source.into() })
    }
}

/// A figure, and how many seconds ago it was measured.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Aged {
    pub value: f64,
    pub age: f64,
}

/// From a peer to the probe that reports it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PeerReport {
    pub node: String,
    /// In seconds, as is the age.
    pub rtt: f64,
    /// In bits a second.
    pub bandwidth: f64,
    pub age: f64,
}

/// All that a probe knows, so that a server which has just started needs nothing measured again.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ProbeReport {
    /// Where other probes reach it.
    #[schema(value_type = String)]
    pub address: SocketAddr,
    /// Seconds after which each figure is to be measured again.
    pub every: f64,
    /// Rounds of a fixed calculation in a second, on one thread.
    pub pace: Option<Aged>,
    pub contention: Option<Aged>,
    pub peers: Vec<PeerReport>,
}

impl ProbeReport {
    pub fn check(&self) -> Result<(), Refusal> {
        check_entries("peers", self.peers.len(), limits::PROBED_PEERS)?;
        let ranged = |key, value: f64, range: RangeInclusive<f64>| match range.contains(&value) {
            true => Ok(()),
            false => refuse!(Invalid, "`{key}` is {value}; give {} to {}", range.start(), range.end()),
        };
        ranged("every", self.every, EVERY)?;
        self.pace.iter().try_for_each(|pace| ranged("pace", pace.value, 0.001..=1e12))?;
        self.contention.iter().try_for_each(|contention| ranged("contention", contention.value, 0.0..=1e6))?;
        self.peers.iter().try_for_each(|peer| {
            ranged("age", peer.age, 0.0..=1e9)?;
            ranged("rtt", peer.rtt, 0.0..=60.0).and(ranged("bandwidth", peer.bandwidth, 1.0..=1e15))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "measure", rename_all = "snake_case")]
pub enum Errand {
    Peer {
        node: String,
        #[schema(value_type = String)]
        address: SocketAddr,
    },
    Pace,
    /// By loading this many threads.
    Contention {
        threads: u32,
    },
    /// One that a later server knows of.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ProbeOrders {
    /// To do at once, and then report again.
    pub errand: Option<Errand>,
    /// Otherwise, seconds until the next report.
    pub rest: f64,
}
