use super::*;
use crate::layout::{Link, Node};
use crate::machine::Machine;

/// Each node is given as its name and then its labels: `a zone=z rack=r`.
fn layout(
    nodes: impl IntoIterator<Item = impl AsRef<str>>,
    links: &[(&str, &str, Option<u64>, Option<u64>)],
) -> Layout {
    let node = |words: &str| {
        let labels = words.split(' ').filter_map(|word| word.split_once('='));
        let (name, labels) = (words.split(' ').next().unwrap().into(), labels.map(|(k, v)| (k.into(), v.into())));
        Node {
            machine: Machine { name, labels: labels.collect(), speed: WHOLE, ..Machine::default() },
            ..Node::default()
        }
    };
    let link = |&(from, to, ms, gbit): &(&str, &str, Option<u64>, Option<u64>)| Link {
        from: from.into(),
        to: to.into(),
        rtt_micros: ms.map(|ms| ms * 1000),
        bits_per_second: gbit.map(|gbit| gbit * 1_000_000_000),
    };
    let nodes = nodes.into_iter().map(|words| node(words.as_ref())).collect();
    Layout { nodes, links: links.iter().map(link).collect(), ..Layout::default() }
}

fn reading(from: u32, to: u32, ms: f64, gbit: f64) -> Reading {
    Reading { from: NodeId(from), to: NodeId(to), rtt: ms / 1e3, bytes_per_second: gbit * GBIT }
}

/// Returns a route's round trip in milliseconds, its bandwidth in gigabits a second, and its basis.
fn route_figures(network: &Network, from: &str, to: &str) -> (f64, f64, Basis) {
    let route = network.route(network.site(from), network.site(to)).unwrap();
    ((route.rtt * 1e6).round() / 1e3, route.bandwidth / GBIT, route.basis)
}

const NODES: [&str; 5] = ["a zone=x rack=1", "b zone=x rack=1", "c zone=x rack=2", "d zone=y rack=1", "e zone=z"];

#[test]
fn each_figure_comes_from_the_narrowest_link_that_states_it_and_else_from_labels() {
    let links = [
        ("zone=x", "zone=y", Some(40), Some(2)),
        ("a", "zone=y", None, Some(1)),
        ("rack=x/1", "rack=x/1", None, Some(100)),
        ("c", "c", None, Some(3)),
        ("region=bucket", "zone=x", Some(9), Some(4)),
    ];
    let network = Network::new(&layout(NODES, &links), &Survey::default());
    assert_eq!(route_figures(&network, "d", "b"), (40.0, 2.0, Basis::Declared));
    assert_eq!(route_figures(&network, "a", "d"), (40.0, 1.0, Basis::Declared));
    assert_eq!(route_figures(&network, "a", "b"), (0.1, 100.0, Basis::Declared));
    assert_eq!(route_figures(&network, "a", "c"), (0.2, 3.0, Basis::Labels));
    assert_eq!(route_figures(&network, "a", "e"), (2.0, 5.0, Basis::Labels));
    assert_eq!(route_figures(&network, "region=bucket", "a"), (9.0, 4.0, Basis::Declared));
    assert_eq!(route_figures(&network, "nowhere", "a"), (80.0, 1.0, Basis::Labels));
    assert_eq!(network.route(network.site("a"), network.site("a")), None);
}

#[test]
fn a_name_that_two_racks_have_must_be_given_with_its_path() {
    let layout = layout(NODES, &[]);
    let check = |name| Topology::of(&layout).check(&layout, name, layout.node_ids()).map_err(|refusal| refusal.message);
    assert_eq!([check("rack=2"), check("rack=y/1"), check("Zone = x")], [Ok(()), Ok(()), Ok(())]);
    assert_eq!(check("rack=1").unwrap_err(), "`rack=1` names several sites; add the labels above it, as in `rack=x/1`");
    assert!(check("shelf=1").unwrap_err().contains("is not a site"));
}

#[test]
fn a_reading_overrides_links_and_stands_for_the_sites_that_it_joins() {
    let readings = vec![reading(0, 3, 30.0, 0.5), reading(3, 4, 50.0, 0.25), reading(1, 0, 0.3, 0.125)];
    let layout = layout(NODES, &[("zone=x", "zone=y", Some(40), Some(2))]);
    let network = Network::new(&layout, &Survey { readings, ..Survey::default() });
    assert_eq!(route_figures(&network, "c", "d"), (30.0, 0.5, Basis::Measured));
    assert_eq!(route_figures(&network, "b", "d"), (30.0, 0.125, Basis::Measured), "b's own port is slower");
    assert_eq!(route_figures(&network, "c", "e"), (50.0, 0.25, Basis::Inferred));
    assert_eq!(route_figures(&network, "d", "c"), (40.0, 2.0, Basis::Declared));
}

#[test]
fn samples_and_memory_grow_only_as_the_nodes_do() {
    let labelled = |n: usize| format!("n{n} zone={} switch={} rack={}", n / 2000, n / 200, n / 8);
    for name in [labelled, |n| format!("n{n}")] {
        let layout = layout((0..10_000).map(name), &[]);
        let samples = Topology::of(&layout).samples(layout.node_ids());
        let mut counts = vec![0; 10_000];
        for sample in &samples {
            counts[sample.nodes[1].index()] += 1;
        }
        assert!(counts.iter().all(|count| (3..=12).contains(count)) && samples.len() < 35_000);

        let readings = samples.iter().map(|sample| reading(sample.nodes[0].0, sample.nodes[1].0, 1.0, 7.0)).collect();
        let network = Network::new(&layout, &Survey { readings, ..Survey::default() });
        assert_eq!(network.measured.len(), samples.len());
        for other in (1..10_000).step_by(37) {
            assert_eq!(route_figures(&network, "n0", &format!("n{other}")).1, 7.0, "every pair has a figure");
        }
    }
}
