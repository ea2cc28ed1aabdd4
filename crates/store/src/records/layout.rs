//! The rows of `layout`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_core::layout::*;
use allot_core::machine::{Device, Machine};
use allot_core::resources::{Counters, Devices, Resources};
use allot_core::rules::{Labels, Taint};
use allot_core::usage::BilledSlice;
use allot_core::{AllocationId, Priority, QueueId, Span, Time};

use super::{record, variants};

// Format 1 stored the layout whole, and the upgrade reads it so.
record! {
    Layout as LayoutRecord {
        "nodes" => nodes: Vec<Node>,
        "allocations" => allocations: Vec<Allocation>,
        "queues" => queues: Vec<Queue>,
        "workspaces" => workspaces: BTreeMap<String, Workspace>,
        "instance_types" => instance_types: BTreeMap<String, InstanceType>,
        "links" => links: Vec<Link>,
    }
    optional {
        "registry" => registry: Option<String>,
    }
}

record! {
    Node as NodeRecord {
        "machine" => machine: Machine,
        "declared" => declared: bool,
        "retired" => retired: bool,
        "slices" => slices: Vec<Slice>,
    }
    optional {
        "former_slices" => former_slices: Vec<Slice>,
        "missing_gpus" => missing_gpus: Vec<(u16, QueueId)>,
    }
}

record! {
    Machine as MachineRecord {
        "name" => name: String,
        "gpus" => gpus: u16,
        "cpu" => cpu: u64,
        "memory" => memory: u64,
        "speed" => speed: u64,
    }
    optional {
        "model" => model: Option<Arc<str>>,
        "counters" => counters: Counters,
        "labels" => labels: Labels,
        "region" => region: Option<String>,
        "contention" => contention: u64,
        "taints" => taints: Vec<Taint>,
        "picks_devices" => picks_devices: bool,
        "devices" => devices: Arc<[Device]>,
    }
}

record! {
    Device as DeviceRecord {
        "model" => model: String,
    }
    optional {
        "uuid" => uuid: Option<String>,
        "hidden" => is_hidden: bool,
        "links" => links: Vec<u16>,
    }
}

record! {
    BilledSlice as BilledSliceRecord {
        "queue" => queue: QueueId,
        "part" => part: Part,
    }
    optional {
        "gpu" => gpu: Option<u64>,
    }
}

record! {
    Slice as SliceRecord {
        "queue" => queue: QueueId,
        "part" => part: Part,
    }
}

record! {
    Part as PartRecord {
        "gpus" => gpus: Devices,
        "cpu" => cpu: u64,
        "memory" => memory: u64,
    }
}

record! {
    Allocation as AllocationRecord {
        "name" => name: String,
        "retired" => retired: bool,
        "project" => project: String,
        "owner" => owner: String,
        "takes_new_nodes" => takes_new_nodes: bool,
        "workspaces" => workspaces: BTreeSet<String>,
        "policies" => policies: Policies,
        "node_timeout" => node_timeout: Span,
        "default_queue" => default_queue: QueueId,
    }
    optional {
        "region" => region: Option<String>,
        "price" => price: Option<Price>,
        "selector" => selector: Labels,
        "size" => size: Option<Size>,
        "node_pools" => node_pools: Vec<NodePool>,
        "states_node_timeout" => node_timeout_given: bool,
        "shared_queue" => shared_queue: Option<QueueId>,
        "terms" => terms: Vec<BillingTerm>,
    }
}

record! {
    BillingTerm as BillingTermRecord {
        "from" => from: Time,
        "project" => project: String,
        "size" => size: Resources,
    }
    optional {
        "price" => price: Option<Price>,
    }
}

record! {
    Price as PriceRecord {
        "currency" => currency: String,
        "gpu_hour" => gpu_hour: u64,
        "cpu_hour" => cpu_hour: u64,
    }
}

record! {
    Queue as QueueRecord {
        "name" => name: String,
        "retired" => retired: bool,
        "allocation" => allocation: AllocationId,
        "kind" => kind: QueueKind,
        "workspaces" => workspaces: BTreeSet<String>,
        "policies" => policies: Policies,
    }
    optional {
        "size" => size: Option<Size>,
    }
}

record! {
    Size as SizeRecord {}
    optional {
        "gpu" => gpu: Option<u64>,
        "cpu" => cpu: Option<u64>,
        "memory" => memory: Option<u64>,
        "model" => model: Option<String>,
    }
}

record! {
    NodePool as NodePoolRecord {
        "machine" => machine: Machine,
        "max_nodes" => max_nodes: u32,
    }
}

variants! {
    QueueKind as QueueKindRecord {
        "default" => Default,
        "custom" => Custom,
        "shared" => Shared,
    }
}

record! {
    Policies as PoliciesRecord {}
    optional {
        "placement" => placement: Option<String>,
        "patience" => patience: Option<Span>,
        "order" => order: Option<String>,
        "backfill" => backfill: Option<bool>,
        "borrow" => borrow: Option<bool>,
        "max_grace" => max_grace: Option<Span>,
        "max_idle" => max_idle: Option<Span>,
        "probation" => probation: Option<Span>,
        "half_life" => half_life: Option<Span>,
        "shares" => shares: Option<BTreeMap<String, Share>>,
        "default_time_limit" => default_time_limit: Option<Span>,
        "max_time_limit" => max_time_limit: Option<Span>,
        "priorities" => priorities: Option<Vec<Priority>>,
        "limits" => limits: Option<Limits>,
    }
}

record! {
    Share as ShareRecord {
        "weight" => weight: u64,
        "guarantee" => guarantee: u64,
        "ceiling" => ceiling: u64,
    }
}

record! {
    Limits as LimitsRecord {
        "workspaces" => workspaces: LimitsByName,
        "users" => users: LimitsByName,
    }
}

record! {
    LimitsByName as LimitsByNameRecord {
        "each" => each: Limit,
        "named" => named: BTreeMap<String, Limit>,
    }
}

record! {
    Limit as LimitRecord {}
    optional {
        "running_gpus" => running_gpus: Option<u64>,
        "waiting_jobs" => waiting_jobs: Option<u64>,
    }
}

record! {
    Workspace as WorkspaceRecord {
        "jobs" => jobs: Defaults,
        "notebooks" => notebooks: Defaults,
    }
}

record! {
    Defaults as DefaultsRecord {}
    optional {
        "allocation" => allocation: Option<String>,
        "queue" => queue: Option<String>,
    }
}

record! {
    InstanceType as InstanceTypeRecord {
        "models" => models: Vec<String>,
    }
    optional {
        "gpu" => gpu: Option<u64>,
        "cpu" => cpu: Option<u64>,
        "memory" => memory: Option<u64>,
    }
}

record! {
    Link as LinkRecord {
        "from" => from: String,
        "to" => to: String,
    }
    optional {
        "rtt_micros" => rtt_micros: Option<u64>,
        "bits_per_second" => bits_per_second: Option<u64>,
    }
}
