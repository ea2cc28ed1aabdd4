//! The tree that labels describe: regions, zones, switches, racks and nodes, each of which is a *site*.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::layout::Layout;
use crate::level::Level;
use crate::machine::Machine;
use crate::refusal::quoted;
use crate::{NodeId, Refusal, refuse};

/// The labels that give each level. The first one that a node has is used. The long ones are set by Kubernetes, Google,
/// AWS and NVIDIA's Topograph.
const LABELS: [&[&str]; 4] = [
    &["region"],
    &["zone", "topology.kubernetes.io/zone"],
    &[
        "switch",
        "cloud.google.com/gce-topology-block",
        "topology.k8s.aws/network-node-layer-2",
        "network.topology.nvidia.com/spine",
    ],
    &[
        "rack",
        "topology.kubernetes.io/rack",
        "cloud.google.com/gce-topology-subblock",
        "topology.k8s.aws/network-node-layer-3",
        "network.topology.nvidia.com/leaf",
    ],
];

impl Level {
    fn label(self, machine: &Machine) -> Option<&str> {
        let own = machine.region.as_ref().filter(|_| self == Level::Region);
        own.or_else(|| LABELS[self as usize].iter().find_map(|key| machine.labels.get(*key))).map(String::as_str)
    }
}

/// A region, zone, switch, rack or node. A node's site has the same number as the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site(u32);

impl Site {
    const NONE: Site = Site(u32::MAX);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<NodeId> for Site {
    fn from(node: NodeId) -> Site {
        Site(node.0)
    }
}

/// A site and the sites that contain it, by level. Sorting by chain puts neighbours together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chain([Site; 5]);

impl Chain {
    const EMPTY: Chain = Chain([Site::NONE; 5]);

    pub fn at(&self, level: Level) -> Option<Site> {
        Some(self.0[level as usize]).filter(|&site| site != Site::NONE)
    }

    /// Returns the chain's sites, widest first.
    pub fn sites(&self) -> impl DoubleEndedIterator<Item = Site> + Clone {
        self.0.into_iter().filter(|&site| site != Site::NONE)
    }

    /// Returns the level at which two chains diverge, and the largest site of each that the other is not in.
    pub fn fork(&self, other: &Chain) -> Option<(Level, [Option<Site>; 2])> {
        let at = (0..5).find(|&at| self.0[at] != other.0[at])?;
        let branch = |chain: &Chain| chain.0[at..].iter().copied().find(|&site| site != Site::NONE);
        Some((Level::NAMED[at].1, [branch(self), branch(other)]))
    }

    fn with(mut self, level: Level, site: Site) -> Chain {
        self.0[level as usize] = site;
        self
    }
}

/// The tree of a cluster's sites.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    chains: Vec<Chain>,
    /// The names of the sites that are not nodes. Those sites are numbered after the nodes.
    names: Vec<String>,
    /// The sites that have each name. Several may share one.
    named: FxHashMap<String, Vec<Site>>,
}

/// Parses a name such as `zone=a` into its level and label. Returns `None` for a node's name.
fn group_name(name: &str) -> Option<(Level, &str)> {
    let (level, label) = name.split_once('=')?;
    Some((level.parse().ok().filter(|&level| level != Level::Node)?, label.trim())).filter(|_| !label.trim().is_empty())
}

impl Topology {
    pub fn of(layout: &Layout) -> Topology {
        let mut topology = Topology { chains: vec![Chain::EMPTY; layout.nodes.len()], ..Topology::default() };
        topology.add(Chain::EMPTY, Level::Region, "outside the cluster".to_owned());
        let mut known: FxHashMap<(Option<Site>, Level, &str), Site> = FxHashMap::default();
        let mut paths = Vec::new();
        for (id, node) in layout.node_ids().zip(&layout.nodes) {
            let mut chain = Chain::EMPTY;
            let machine = &node.machine;
            let labels = || Level::NAMED[..4].iter().filter_map(|&(_, level)| Some((level, level.label(machine)?)));
            for (depth, (level, label)) in labels().enumerate().filter(|_| !node.retired) {
                let site = *known.entry((chain.sites().next_back(), level, label)).or_insert_with(|| {
                    let site = topology.add(chain, level, format!("{level}={label}"));
                    let path: Vec<&str> = labels().take(depth + 1).map(|(_, label)| label).collect();
                    if depth > 0 {
                        paths.push((site, format!("{level}={}", path.join("/"))));
                    }
                    site
                });
                chain = chain.with(level, site);
            }
            topology.chains[id.index()] = chain.with(Level::Node, id.into());
            if !node.retired {
                topology.named.insert(machine.name.clone(), vec![id.into()]);
            }
        }
        for (site, path) in paths {
            let name = &mut topology.names[site.index() - layout.nodes.len()];
            if topology.named[name].len() > 1 {
                name.clone_from(&path);
            }
            topology.named.entry(path).or_default().push(site);
        }
        // A link may lead to a site that has no nodes, such as a bucket's region.
        let ends = layout.links.iter().flat_map(|link| [&link.from, &link.to]).chain(&layout.registry);
        for (level, label) in ends.filter_map(|end| group_name(end)) {
            let name = format!("{level}={label}");
            if !topology.named.contains_key(&name) {
                topology.add(Chain::EMPTY, level, name);
            }
        }
        topology
    }

    fn add(&mut self, around: Chain, level: Level, name: String) -> Site {
        let site = Site(self.chains.len() as u32);
        self.chains.push(around.with(level, site));
        self.named.entry(name.clone()).or_default().push(site);
        self.names.push(name);
        site
    }

    pub fn site_count(&self) -> usize {
        self.chains.len()
    }

    /// Returns the number of sites that are not nodes. `outside` is the first of them.
    pub fn group_count(&self) -> usize {
        self.names.len()
    }

    /// Returns the names of the sites that only a link or the registry mentions. Each may be a bucket's site, or a
    /// typo.
    pub fn nodeless<'a>(&'a self, layout: &'a Layout) -> impl Iterator<Item = &'a str> {
        let held: BTreeSet<Site> = layout.node_ids().flat_map(|node| self.chain(node).sites()).collect();
        let groups = (self.outside().0 + 1..self.chains.len() as u32).map(Site);
        groups.filter(move |site| !held.contains(site)).map(|site| self.name(layout, site))
    }

    /// Returns the site that stands for anywhere outside the cluster. It is far from every other site.
    pub fn outside(&self) -> Site {
        Site((self.chains.len() - self.names.len()) as u32)
    }

    pub fn chain(&self, site: impl Into<Site>) -> &Chain {
        &self.chains[site.into().index()]
    }

    pub fn node(&self, site: Site) -> Option<NodeId> {
        (site < self.outside()).then_some(NodeId(site.0))
    }

    /// Returns the smallest labelled site that is or contains `site`. If there is none, it returns `site`.
    pub fn locality(&self, site: Site) -> Site {
        self.chain(site).sites().rfind(|&other| self.node(other).is_none()).unwrap_or(site)
    }

    pub fn name<'a>(&'a self, layout: &'a Layout, site: Site) -> &'a str {
        match self.node(site) {
            Some(node) => &layout[node].machine.name,
            None => &self.names[site.index() - self.outside().index()],
        }
    }

    fn lookup(&self, name: &str) -> &[Site] {
        let tidied = || self.named.get(&group_name(name).map(|(level, label)| format!("{level}={label}"))?);
        self.named.get(name).or_else(tidied).map_or(&[], Vec::as_slice)
    }

    pub fn find(&self, name: &str) -> Option<Site> {
        if let &[site] = self.lookup(name) { Some(site) } else { None }
    }

    pub fn node_named(&self, name: &str) -> Option<NodeId> {
        self.node(self.find(name)?)
    }

    /// Refuses a name unless it matches exactly one site. The message suggests only sites that hold a `known` node.
    pub fn check(&self, layout: &Layout, name: &str, known: impl Iterator<Item = NodeId>) -> Result<(), Refusal> {
        let found = self.lookup(name);
        if found.len() == 1 {
            return Ok(());
        }
        let known: BTreeSet<Site> = known.flat_map(|node| self.chain(node).sites()).collect();
        let names = |of_nodes| {
            known
                .iter()
                .filter(move |&&site| self.node(site).is_some() == of_nodes)
                .map(|&site| self.name(layout, site))
        };
        match found {
            [] if !name.contains('=') => Err(Refusal::unknown("node", name, names(true))),
            [] if group_name(name).is_none() => refuse!(
                Invalid,
                "{} is not a site; write a node's name, or rack=NAME, switch=NAME, zone=NAME or region=NAME",
                quoted(name)
            ),
            [] => Err(Refusal::unknown("site", name, names(false))),
            several => {
                let example = several
                    .iter()
                    .find(|site| known.contains(site))
                    .map_or("rack=ZONE/RACK", |&site| self.name(layout, site));
                refuse!(
                    Invalid,
                    "{} names several sites; add the labels above it, as in {}",
                    quoted(name),
                    quoted(example)
                )
            }
        }
    }
}
