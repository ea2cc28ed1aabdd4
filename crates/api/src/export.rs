//! Exports a layout as the cluster file that would recreate it.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::layout::{Allocation, Layout, NodePool, Policies, QueueKind, Size};
use allot_core::machine::Machine;
use allot_core::network::Topology;
use allot_core::resources::{Resources, WORKER_SLOTS};
use allot_core::units::WHOLE;
use allot_core::{AllocationId, NodeId, QueueId};
use serde_json::Value;

use crate::cluster::*;
use crate::settings::Settings;
use crate::value::*;

fn words<'a>(names: impl IntoIterator<Item = &'a String>) -> Option<Words> {
    Some(Words::Many(names.into_iter().cloned().collect()))
}

/// Returns the stated size, or else the queues' nodes if they own only whole ones, or else the size of what they own. A
/// size may resolve to other nodes when the file is applied to a fresh cluster.
fn capacity(
    layout: &Layout,
    stated: &Option<Size>,
    queues: impl Iterator<Item = QueueId>,
) -> (Option<Words>, Option<SizeEntry>) {
    if let Some(size) = stated {
        return (None, Some(size.into()));
    }
    let mut held: BTreeMap<NodeId, Resources> = BTreeMap::new();
    for (node, part) in queues.flat_map(|queue| layout.parts(queue)) {
        let sum = held.entry(node).or_default();
        *sum = *sum + part.size();
    }
    let machines = held.keys().map(|&node| &layout[node].machine);
    if held.iter().all(|(&node, &size)| size == layout[node].machine.size()) {
        return (words(machines.map(|machine| &machine.name)), None);
    }
    let models: BTreeSet<_> =
        machines.filter(|machine| machine.gpus > 0).map(|machine| machine.model.as_deref()).collect();
    let size: Resources = held.values().copied().sum();
    let is_all_gpu_nodes = held.keys().all(|&node| layout[node].machine.gpus > 0);
    let entry = SizeEntry {
        gpus: Some(WholeGpus(size.gpu / WHOLE)),
        gpu_model: models
            .first()
            .copied()
            .flatten()
            .filter(|_| models.len() == 1 && is_all_gpu_nodes)
            .map(str::to_owned),
        cpus: Some(Cpus(size.cpu)),
        memory: Some(Memory(size.memory)),
    };
    (None, Some(entry))
}

fn queue(layout: &Layout, id: QueueId) -> Option<QueueEntry> {
    let row = &layout[id];
    let entry = QueueEntry { name: row.name.clone(), ..QueueEntry::default() }.with(&Settings::of(&row.policies));
    if row.kind != QueueKind::Custom {
        return (row.policies != Policies::default()).then_some(entry);
    }
    let (nodes, size) = capacity(layout, &row.size, [id].into_iter());
    Some(QueueEntry { nodes, size, workspaces: words(&row.workspaces), ..entry })
}

fn node_pool(NodePool { machine, max_nodes }: &NodePool) -> NodePoolEntry {
    let NodeEntry { name, labels, gpus, gpu_model, resources, .. } = node(machine);
    let (cpus, memory) = (Cpus(machine.cpu), Memory(machine.memory));
    NodePoolEntry { name, max_nodes: NodeCount(*max_nodes), labels, gpus, gpu_model, cpus, memory, resources }
}

fn allocation(layout: &Layout, id: AllocationId, row: &Allocation) -> AllocationEntry {
    let queues = layout.queues_of(id).map(|(queue, _)| queue);
    let (nodes, size) = if row.takes_new_nodes {
        (row.selector.is_empty().then(|| Words::One("all".to_owned())), None)
    } else {
        capacity(layout, &row.size, queues.clone().filter(|&queue| layout[queue].kind != QueueKind::Shared))
    };
    let price = row.price.as_ref().map(|price| PriceEntry {
        currency: price.currency.clone(),
        gpu_hour: Some(Money(price.gpu_hour)),
        cpu_hour: Some(Money(price.cpu_hour)),
    });
    let entry = AllocationEntry {
        name: row.name.clone(),
        nodes,
        node_selector: Some(row.selector.clone()).filter(|labels| !labels.is_empty()),
        size,
        project: Some(row.project.clone()),
        owner: Some(row.owner.clone()),
        region: row.region.clone(),
        price,
        workspaces: words(&row.workspaces),
        node_timeout: row.given_node_timeout().map(Duration),
        node_pools: (!row.node_pools.is_empty()).then(|| row.node_pools.iter().map(node_pool).collect()),
        queues: row.has_queues().then(|| queues.filter_map(|id| queue(layout, id)).collect()),
        ..AllocationEntry::default()
    };
    entry.with(&Settings::of(&row.policies))
}

fn node(machine: &Machine) -> NodeEntry {
    let is_mixed = machine.mixed_devices().is_some();
    NodeEntry {
        name: machine.name.clone(),
        count: None,
        gpus: Some(NodeGpus(machine.offered().count() as u16)),
        gpu_model: machine.model.as_deref().filter(|_| !is_mixed).map(str::to_owned),
        gpu_models: machine.offered().filter(|_| is_mixed).map(|gpu| machine.model_of(gpu).to_owned()).collect(),
        cpus: Some(Cpus(machine.cpu)),
        memory: Some(Memory(machine.memory)),
        resources: machine.counters.iter().map(|(name, &amount)| (name.clone(), Amount(amount))).collect(),
        labels: machine.labels.clone(),
        region: machine.region.clone(),
        speed: (machine.speed != WHOLE).then_some(Speed(machine.speed)),
        contention: (machine.contention > 0).then_some(Contention(machine.contention)),
    }
}

impl ClusterFile {
    /// Exports the layout. The result omits real nodes and the executors' settings.
    pub fn of(layout: &Layout) -> ClusterFile {
        let topology = Topology::of(layout);
        let is_live = |name: &String| topology.find(name).is_some();
        let links = layout.links.iter().filter(|link| is_live(&link.from) && is_live(&link.to)).map(|link| LinkEntry {
            from: link.from.clone(),
            to: link.to.clone(),
            rtt: link.rtt_micros.map(Latency),
            bandwidth: link.bits_per_second.map(Bandwidth),
        });
        let instance_types = layout.instance_types.iter().map(|(name, row)| {
            let gpu_model = words(&row.models).filter(|_| !row.models.is_empty());
            let gpus = row.gpu.map(Gpus);
            let cpus = row.cpu.map(Cpus);
            let memory = row.memory.map(Memory);
            (name.clone(), InstanceTypeEntry { gpus, gpu_model, cpus, memory })
        });
        let workspaces = layout.workspaces.iter().map(|(name, row)| WorkspaceEntry {
            name: name.clone(),
            default_allocation: row.jobs.allocation.clone(),
            default_queue: row.jobs.queue.clone(),
            notebook_allocation: row.notebooks.allocation.clone(),
            notebook_queue: row.notebooks.queue.clone(),
        });
        ClusterFile {
            nodes: layout.nodes().filter(|(_, row)| row.declared).map(|(_, row)| node(&row.machine)).collect(),
            links: (!layout.links.is_empty()).then(|| links.collect()),
            registry: layout.registry.clone().filter(is_live),
            instance_types: instance_types.collect(),
            allocations: layout.allocations().map(|(id, row)| allocation(layout, id, row)).collect(),
            workspaces: workspaces.collect(),
            ..ClusterFile::default()
        }
    }

    /// Exports the layout with its real nodes turned into pretend ones.
    pub fn for_simulation(layout: &Layout) -> ClusterFile {
        let mut nodes: Vec<_> = layout.nodes().map(|(_, row)| node(&row.machine)).collect();
        for node in &mut nodes {
            node.resources.remove(WORKER_SLOTS);
        }
        ClusterFile { nodes, ..ClusterFile::of(layout) }
    }

    /// Renders the file as a person would write it: without unset keys, and with names first.
    pub fn to_yaml(&self) -> Result<String, String> {
        let mut file = serde_json::to_value(self).map_err(|error| error.to_string())?;
        tidy(&mut file);
        if let Some(keys) = file.as_object_mut() {
            keys.retain(|_, value| *value != Value::Array(Vec::new()));
        }
        serde_saphyr::to_string(&NamesFirst(&file)).map_err(|error| error.to_string())
    }
}

/// Keys whose values are the user's own data, in which an empty map or a quoted number has a meaning.
const VERBATIM: [&str; 3] = ["pod_template", "labels", "node_selector"];
/// Keys for which an empty map means the same as no value.
const SAME_IF_EMPTY: [&str; 8] =
    ["instance_types", "local", "labels", "resources", "each_workspace", "each_user", "users", "workspaces"];

/// Removes unset keys, and rewrites sizes and numbers in their readable forms.
fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                tidy(item);
            }
        }
        Value::Object(keys) => keys.retain(|key, value| {
            match (&**key, value.as_str().and_then(|text| text.parse::<u64>().ok())) {
                ("memory" | "log_limit", Some(bytes)) if bytes > 0 => *value = exact_size(bytes).into(),
                ("gpus" | "cpus" | "running_gpus" | "waiting_jobs" | "weight" | "speed", Some(number)) => {
                    *value = number.into()
                }
                _ if VERBATIM.contains(&&**key) => {}
                _ => tidy(value),
            }
            !(value.is_null() || SAME_IF_EMPTY.contains(&&**key) && value.as_object().is_some_and(|map| map.is_empty()))
        }),
        _ => {}
    }
}

fn exact_size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(4);
    format!("{}{}", bytes >> (10 * power), ["", "Ki", "Mi", "Gi", "Ti"][power as usize])
}

struct NamesFirst<'a>(&'a Value);

impl serde::Serialize for NamesFirst<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(NamesFirst)),
            Value::Object(keys) => {
                let mut keys: Vec<_> = keys.iter().map(|(key, value)| (key, NamesFirst(value))).collect();
                keys.sort_by_key(|(key, _)| *key != "name");
                serializer.collect_map(keys)
            }
            scalar => scalar.serialize(serializer),
        }
    }
}
