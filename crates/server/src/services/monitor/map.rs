//! The cluster map, as one caller may see it.

use std::collections::BTreeMap;

use allot_api::map::*;
use allot_api::network::LinkStatus;
use allot_core::level::Level;
use allot_core::network::Site;
use allot_core::units::WHOLE;
use allot_core::{NodeId, QueueId, Refusal};

use super::{ClusterSnapshot, NodeHistory};
use crate::access::{Caller, Right};

const LEVELS: [Level; 4] = [Level::Rack, Level::Switch, Level::Zone, Level::Region];
const LINKED_GROUPS: usize = 16;
const DETAILED_NODES: usize = 400;

impl ClusterSnapshot {
    /// Describes one node. `index` gives a queue's position in the map's list of queues, if the caller may see it.
    fn map_node(&self, id: NodeId, index: &impl Fn(QueueId) -> Option<usize>, sees_all: bool) -> MapNode {
        let node = &self.layout[id];
        let snapshot = &self.nodes[id.index()];
        let mut gpus = Vec::<GpuRun>::new();
        for device in node.machine.offered().map(|gpu| &snapshot.devices[usize::from(gpu)]) {
            let owner = device.owner.and_then(index);
            let share = Some(f64::from(device.held) / WHOLE as f64).filter(|&share| 0.0 < share && share < 1.0);
            let run = if owner.is_some() || sees_all {
                GpuRun { count: 1, state: device.state, owner, borrower: device.borrower.and_then(index), share }
            } else {
                GpuRun { count: 1, state: GpuState::Hidden, owner, borrower: None, share: None }
            };
            match gpus.last_mut().filter(|last| GpuRun { count: 1, ..**last } == run) {
                Some(last) => last.count += 1,
                None => gpus.push(run),
            }
        }
        let [cpus, cpus_used] = [node.machine.cpu, snapshot.cpu_used].map(|cpu| cpu as f64 / WHOLE as f64);
        let queue = node.slices.iter().find_map(|slice| index(slice.queue));
        MapNode {
            name: node.machine.name.clone(),
            state: snapshot.state.clone(),
            cpus,
            cpus_used,
            queue,
            gpus,
            devices: Vec::new(),
        }
    }

    fn map_devices(&self, caller: &Caller, id: NodeId, loads: &[DeviceLoad]) -> Vec<MapDevice> {
        let device = |number: u16| {
            let is_seen = caller.sees_gpu(&self.layout, id, number);
            let all = self.nodes[id.index()].holders.iter().filter(|holder| holder.gpus.contains(&number));
            let holders = all.filter(|holder| is_seen && caller.may(Right::SeeOutline(&holder.spec))).map(|holder| {
                let spec = caller.may(Right::SeeJob(&holder.spec)).then_some(&holder.spec);
                let (name, user) = spec.map(|spec| (spec.name.clone(), spec.user.clone())).unzip();
                MapHolder { job: holder.job.to_string(), name, user, waiting: holder.is_waiting }
            });
            let load = loads.get(usize::from(number)).and_then(|device| device.load).filter(|_| is_seen);
            MapDevice { number, load, holders: holders.collect() }
        };
        self.layout[id].machine.offered().map(device).collect()
    }

    fn nodes_for(&self, caller: &Caller, query: &MapQuery) -> Result<Vec<NodeId>, Refusal> {
        let layout = &self.layout;
        if let Some(names) = &query.node {
            if names.split(',').count() > DETAILED_NODES {
                allot_core::refuse!(Invalid, "`node` takes up to {DETAILED_NODES} names; give fewer");
            }
            return names.split(',').map(|name| caller.node_named(layout, name)).collect();
        }
        let allocation = query.allocation.as_deref().map(|name| caller.allocation_named(layout, name)).transpose()?;
        let is_wanted = |node: NodeId| {
            allocation
                .is_none_or(|wanted| layout[node].slices.iter().any(|slice| layout[slice.queue].allocation == wanted))
        };
        Ok(layout.nodes().map(|(id, _)| id).filter(|&id| is_wanted(id) && caller.sees_node(layout, id)).collect())
    }

    pub(super) fn map(&self, caller: &Caller, query: &MapQuery, history: &NodeHistory) -> Result<ClusterMap, Refusal> {
        let layout = &self.layout;
        let topology = &self.network.topology;
        let nodes = self.nodes_for(caller, query)?;
        let is_used = |level: &Level| nodes.iter().any(|&node| topology.chain(node).at(*level).is_some());
        let levels: Vec<_> = LEVELS.into_iter().filter(is_used).collect();
        let by = query.by.as_deref().map(str::parse).transpose()?.or(levels.first().copied());

        let visible = layout.queues().filter(|&(id, _)| caller.may(Right::SeeAllocation(layout.allocation_of(id))));
        let visible: Vec<_> = visible.map(|(id, _)| id).collect();
        let index = |queue| visible.binary_search(&queue).ok();
        let sees_all = caller.may(Right::Administer);
        let mut groups: BTreeMap<Option<Site>, Vec<MapNode>> = BTreeMap::new();
        let is_detailed = nodes.len() <= DETAILED_NODES;
        for node in nodes {
            let mut drawn = self.map_node(node, &index, sees_all);
            if is_detailed {
                drawn.devices = self.map_devices(caller, node, &history.latest_of(node, self.at).devices);
            }
            let site = by.and_then(|level| topology.chain(node).at(level));
            groups.entry(site).or_default().push(drawn);
        }
        let linked = groups.keys().flatten().take(LINKED_GROUPS);
        let pairs = linked.clone().flat_map(|&from| linked.clone().map(move |&to| [from, to]));
        let links = pairs.filter_map(|ends| LinkStatus::between(layout, &self.network, ends)).collect();
        let group = |(site, nodes): (Option<Site>, _)| MapGroup {
            name: site.map(|site| topology.name(layout, site).to_owned()),
            nodes,
        };
        let queue = |&id: &QueueId| {
            let allocation = layout.allocation_of(id);
            MapQueue {
                allocation: allocation.name.clone(),
                name: allocation.has_queues().then(|| layout[id].name.clone()),
            }
        };
        Ok(ClusterMap {
            by: by.map(|level| level.to_string()),
            levels: levels.iter().map(Level::to_string).collect(),
            queues: visible.iter().map(queue).collect(),
            groups: groups.into_iter().map(group).collect(),
            links,
        })
    }
}
