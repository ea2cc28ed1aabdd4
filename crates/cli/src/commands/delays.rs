//! Tables of predicted delays, and of the network.

use allot_api::network::{LinkStatus, PlaceStatus, PlacementStatus};
use allot_core::units::{fine_duration, three_figures};
use anyhow::Result;

use crate::output::{self, text};

pub fn print_places(PlacementStatus { policy, places }: &PlacementStatus) -> Result<()> {
    output::line(&match policy {
        Some(policy) if policy.starts_with("dacs") => format!(
            "placement `{policy}` weighed these delays, and took the place with most room within 5% of the best score:"
        ),
        Some(policy) => format!("placement `{policy}` predicted these delays, and took the first place:"),
        None => "its place was not chosen by delay; these delays were predicted for it:".to_owned(),
    })?;
    let row = |place: &PlaceStatus| {
        let unnamed = (place.node_count as usize).saturating_sub(place.nodes.len());
        let nodes = place.nodes.join(", ") + &if unnamed > 0 { format!(" and {unnamed} more") } else { String::new() };
        let [processing, network, crowding] =
            [place.processing_delay, place.network_delay, place.crowding_delay].map(fine_duration);
        [nodes, processing, network, crowding, text(&place.score.map(fine_duration))]
    };
    output::table(["NODES", "PROCESSING", "NETWORK", "CROWDING", "SCORE"], places.iter().map(row))
}

fn bandwidth(bits: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, unit) = units.into_iter().find(|&(size, _)| bits >= size).unwrap_or((1.0, ""));
    format!("{}{unit}bit", three_figures(bits / size))
}

pub fn print_links(links: Vec<LinkStatus>, json: bool) -> Result<()> {
    if json {
        return output::json(&links);
    }
    if links.is_empty() {
        output::note("there are no links, since there is only one node");
        return Ok(());
    }
    let row = |link: LinkStatus| [link.from, link.to, fine_duration(link.rtt), bandwidth(link.bandwidth), link.source];
    output::table(["FROM", "TO", "RTT", "BANDWIDTH", "SOURCE"], links.into_iter().map(row))
}
