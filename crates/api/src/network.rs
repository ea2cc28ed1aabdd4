//! API types for network links, predicted placement delays, and the messages between probes and the server.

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

/// The allowed range of a probe's measurement interval, in seconds.
pub const EVERY: RangeInclusive<f64> = 1.0..=30.0 * 86_400.0;
/// A measurement is stale after this many measurement intervals.
pub const STALE_AFTER: f64 = 3.0;

/// A candidate placement and its delays, in seconds, as predicted when the attempt started.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PlaceStatus {
    /// The names of at most 8 of the placement's nodes.
    pub nodes: Vec<String>,
    pub node_count: u32,
    pub processing_delay: f64,
    pub network_delay: f64,
    /// Under `dacs`, the penalty for work already on the nodes. Otherwise, the time that the job would cost other jobs.
    pub crowding_delay: f64,
    /// The score by which the policy ranked this candidate, if that score is a time.
    pub score: Option<f64>,
}

/// The candidate placements that were compared for an attempt.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PlacementStatus {
    /// The policy that chose the placement. Null unless that policy looks at individual nodes.
    pub policy: Option<String>,
    /// The chosen placement, followed by the runners-up.
    pub places: Vec<PlaceStatus>,
}

impl PlacementStatus {
    pub fn new(decision: &PlacementDecision, layout: &Layout) -> PlacementStatus {
        let seconds = |micros: u64| micros as f64 / 1e6;
        let place = |candidate: &PlacementCandidate| PlaceStatus {
            nodes: candidate.nodes.iter().map(|&node| layout[node].machine.name.clone()).collect(),
            node_count: candidate.node_count,
            processing_delay: seconds(candidate.processing),
            network_delay: seconds(candidate.network),
            crowding_delay: seconds(candidate.crowding),
            score: candidate.score.map(seconds),
        };
        PlacementStatus { policy: decision.policy.clone(), places: decision.places.iter().map(place).collect() }
    }
}

/// The network link from one site to another, with the figures that placement uses.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LinkStatus {
    pub from: String,
    pub to: String,
    /// The round-trip time, in seconds.
    pub rtt: f64,
    /// The bandwidth, in bits a second.
    pub bandwidth: f64,
    /// `measured`, `inferred` from other measurements, `declared` in `links`, or guessed from `labels`.
    pub source: String,
}

impl LinkStatus {
    /// Lists the links from `from` to each of `nodes`. Without `from`, lists the declared links and a sample of the
    /// rest.
    pub fn list(layout: &Layout, network: &Network, nodes: &[NodeId], from: Option<NodeId>) -> Vec<LinkStatus> {
        let topology = &network.topology;
        let mut pairs: BTreeSet<[Site; 2]> = BTreeSet::new();
        if let Some(from) = from {
            pairs.extend(nodes.iter().map(|&to| [from.into(), to.into()]));
        } else {
            pairs.extend(topology.samples(nodes.iter().copied()).into_iter().map(|sample| sample.sites));
            let seen: BTreeSet<Site> = nodes.iter().flat_map(|&node| topology.chain(node).sites()).collect();
            let is_open = |site: &Site| seen.contains(site) || topology.node(*site).is_none();
            let ends =
                layout.links.iter().filter_map(|link| Some([topology.find(&link.from)?, topology.find(&link.to)?]));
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

/// A measurement of the link from a peer to the reporting probe.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PeerReport {
    pub node: String,
    /// The round-trip time, in seconds.
    pub rtt: f64,
    /// The bandwidth, in bits a second.
    pub bandwidth: f64,
    /// The seconds since the measurement.
    pub age: f64,
}

/// All of a probe's current measurements, so that a server that has just started need not have them repeated.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ProbeReport {
    /// The address at which other probes reach this one.
    #[schema(value_type = String)]
    pub address: SocketAddr,
    /// The interval at which each figure should be measured, in seconds.
    pub every: f64,
    /// The CPU speed, as rounds of a fixed calculation per second on one thread.
    pub pace: Option<Aged>,
    pub contention: Option<Aged>,
    pub peers: Vec<PeerReport>,
}

impl ProbeReport {
    pub fn check(&self) -> Result<(), Refusal> {
        check_entries("peers", self.peers.len(), limits::PROBED_PEERS)?;
        let check_range = |key, value: f64, range: RangeInclusive<f64>| {
            if range.contains(&value) {
                Ok(())
            } else {
                refuse!(Invalid, "`{key}` is {value}; give {} to {}", range.start(), range.end())
            }
        };
        check_range("every", self.every, EVERY)?;
        if let Some(pace) = &self.pace {
            check_range("pace", pace.value, 0.001..=1e12)?;
        }
        if let Some(contention) = &self.contention {
            check_range("contention", contention.value, 0.0..=1e6)?;
        }
        for peer in &self.peers {
            check_range("age", peer.age, 0.0..=1e9)?;
            check_range("rtt", peer.rtt, 0.0..=60.0)?;
            check_range("bandwidth", peer.bandwidth, 1.0..=1e15)?;
        }
        Ok(())
    }
}

/// A measurement that the server asks a probe to make.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "measure", rename_all = "snake_case")]
pub enum Errand {
    Peer {
        node: String,
        #[schema(value_type = String)]
        address: SocketAddr,
    },
    Pace,
    /// Measure CPU contention by loading this many threads.
    Contention {
        threads: u32,
    },
    /// A measurement that only a newer version knows.
    #[serde(other)]
    Unknown,
}

/// The server's reply to a probe's report.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ProbeOrders {
    /// A measurement to make at once, before reporting again.
    pub errand: Option<Errand>,
    /// The seconds to wait before the next report, if there is no `errand`.
    pub rest: f64,
}
