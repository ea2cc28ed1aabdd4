//! The cell as an outside scheduler sees it, and its transactions. Queues go by the key `allocation/queue`.

use std::collections::BTreeMap;

use allot_core::cell::{Assignment, AssignmentState, Cell, Offer};
use allot_core::job::Job;
use allot_core::layout::Layout;
use allot_core::room::Room;
use allot_core::units::WHOLE;
use allot_core::{NodeId, QueueId, Span};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::status::{Amounts, WorkerStatus, timestamp};
use crate::value::Words;

pub fn queue_key(layout: &Layout, queue: QueueId) -> String {
    format!("{}/{}", layout.allocation_of(queue).name, layout[queue].name)
}

/// All of it, or what has changed. Each entry replaces any of that key.
#[derive(Default, Serialize, ToSchema)]
pub struct CellView {
    /// Opaque.
    pub version: String,
    pub queues: BTreeMap<String, QueueView>,
    /// By name.
    pub nodes: BTreeMap<String, NodeView>,
    /// Those that are left to this scheduler, by id. Null for one that has ended.
    #[schema(value_type = BTreeMap<String, JobView>)]
    pub jobs: BTreeMap<String, Option<JobView>>,
}

#[derive(Serialize, ToSchema)]
pub struct QueueView {
    /// Without it, a job that stands in line keeps out every job behind it.
    pub backfill: bool,
    /// Jobs in line for allot's own planner.
    pub waiting: usize,
    /// Nodes that are kept for one of those, each with that job's priority.
    pub reserved: BTreeMap<String, String>,
}

impl QueueView {
    pub fn new(cell: &Cell, queue: QueueId) -> QueueView {
        let (layout, book) = (cell.layout(), cell.queue(queue));
        let reservers = book.reservers.iter().rev().map(|turn| &cell[turn.job]);
        let reserved_nodes = reservers
            .flat_map(|job| job.reserved_nodes().iter().map(|reserved_node| (reserved_node.node, job.priority)));
        QueueView {
            backfill: layout.backfills(queue),
            waiting: book.line.length(),
            reserved: reserved_nodes
                .map(|(node, priority)| (layout[node].machine.name.clone(), priority.to_string()))
                .collect(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct NodeView {
    pub labels: BTreeMap<String, String>,
    pub gpu_model: Option<String>,
    pub speed: f64,
    /// What each queue could use here now. Empty while the node takes no work.
    pub free: BTreeMap<String, RoomView>,
    pub workers: Vec<HoldView>,
    /// What is on offer to frameworks. It is not `free`, but a job of a higher priority may be placed on it.
    pub offers: Vec<OfferView>,
}

impl NodeView {
    /// As far as it concerns these queues.
    pub fn new(cell: &Cell, node: NodeId, is_seen: impl Fn(QueueId) -> bool) -> NodeView {
        let (layout, machine) = (cell.layout(), &cell.layout()[node].machine);
        let free = |queue| Some((queue_key(layout, queue), cell.room(node, queue, &[], |_| false)?.into()));
        let holds = cell.assignments(node).iter().filter(|hold| is_seen(hold.queue));
        let offer = |it: &Offer| OfferView {
            queue: queue_key(layout, it.queue),
            priority: it.priority.to_string(),
            size: it.size.into(),
        };
        NodeView {
            labels: machine.labels.clone(),
            gpu_model: machine.model.as_deref().map(str::to_owned),
            speed: cell.network().speeds(node).stated,
            free: layout.queues_on(node).filter(|&queue| is_seen(queue)).filter_map(free).collect(),
            workers: holds.map(|hold| HoldView::new(layout, hold)).collect(),
            offers: cell.offers(node).iter().filter(|offer| is_seen(offer.queue)).map(offer).collect(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct OfferView {
    pub queue: String,
    pub priority: String,
    #[serde(flatten)]
    pub size: Amounts,
}

#[derive(Serialize, ToSchema)]
pub struct RoomView {
    pub cpus: f64,
    pub memory: u64,
    /// The free part of each device, from 0 to 1, by its index.
    pub gpus: Vec<f64>,
    pub resources: BTreeMap<String, u64>,
}

impl From<Room> for RoomView {
    fn from(room: Room) -> RoomView {
        let Amounts { cpus, memory, .. } = room.size().into();
        let gpus = room.gpus.iter().map(|&free| f64::from(free) / WHOLE as f64).collect();
        RoomView { cpus, memory, gpus, resources: room.counters }
    }
}

/// One worker of any job, with no more said than other teams may know.
#[derive(Serialize, ToSchema)]
pub struct HoldView {
    pub job: String,
    pub queue: String,
    pub priority: String,
    /// `running`, `stopping`, or `claimed` while its victims stop.
    pub state: &'static str,
    #[serde(flatten)]
    pub size: Amounts,
    pub devices: Vec<u16>,
}

impl HoldView {
    fn new(layout: &Layout, hold: &Assignment) -> HoldView {
        HoldView {
            job: hold.job.to_string(),
            queue: queue_key(layout, hold.queue),
            priority: hold.priority.to_string(),
            state: match hold.state {
                AssignmentState::Running => "running",
                AssignmentState::Stopping => "stopping",
                AssignmentState::Claim(_) => "claimed",
            },
            size: hold.demand.size.into(),
            devices: hold.gpus.to_vec(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct JobView {
    pub name: String,
    pub user: String,
    pub workspace: String,
    pub queue: String,
    pub priority: String,
    pub state: &'static str,
    /// Whether all that it lacks is a placement.
    pub waiting: bool,
    pub submitted_at: Timestamp,
    pub workers: u32,
    /// For each worker, as are `resources`.
    #[serde(flatten)]
    pub size: Amounts,
    pub resources: BTreeMap<String, u64>,
    pub gpu_model: Vec<String>,
    pub node_selector: BTreeMap<String, String>,
    pub nodes: Vec<String>,
    pub within: Option<String>,
    /// In seconds, as is the next.
    pub time_limit: Option<f64>,
    pub expected_duration: Option<f64>,
    /// Bytes, by where they lie.
    pub inputs: BTreeMap<String, u64>,
    /// Where it runs.
    pub placed: Vec<WorkerStatus>,
}

impl JobView {
    pub fn new(cell: &Cell, job: &Job) -> JobView {
        let (layout, spec, shape) = (cell.layout(), &job.spec, &job.spec.shape);
        let mut inputs = BTreeMap::new();
        for (at, size) in spec.work.iter().flat_map(|work| &work.inputs) {
            *inputs.entry(at.clone()).or_default() += size;
        }
        JobView {
            name: spec.name.clone(),
            user: spec.user.clone(),
            workspace: spec.workspace.clone(),
            queue: queue_key(layout, spec.queue),
            priority: job.priority.to_string(),
            state: job.state().name(),
            waiting: cell.awaits_its_scheduler(job),
            submitted_at: timestamp(spec.submitted),
            workers: shape.workers(),
            size: shape.groups[0].demand.size.into(),
            resources: shape.groups[0].demand.counters.clone(),
            gpu_model: shape.models.clone(),
            node_selector: shape.selector.clone(),
            nodes: shape.nodes.clone(),
            within: shape.within.map(|level| level.to_string()),
            time_limit: spec.time_limit.map(Span::as_secs_f64),
            expected_duration: spec.work.as_ref().and_then(|work| work.expected).map(Span::as_secs_f64),
            inputs,
            placed: job.live_workers().map(|(_, worker)| WorkerStatus::at(&worker.placement, layout)).collect(),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TransactionRequest {
    /// Tried in order.
    pub placements: Vec<PlacementRequest>,
    /// Keep none of them unless all are accepted. A gang is whole or absent either way.
    #[serde(default)]
    pub all_or_nothing: bool,
    /// A `version`. Any change to a node since then is a conflict, and not only one that leaves too little room.
    pub unchanged_since: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PlacementRequest {
    pub job: String,
    /// One for each of its workers.
    pub workers: Vec<WorkerRequest>,
    /// Jobs that must leave first. Each must be in its way, and of a priority that it may evict.
    pub evict: Option<Words>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkerRequest {
    pub node: String,
    /// Device indices. The default is the fullest that fit.
    pub gpus: Option<Vec<u16>>,
}

#[derive(Serialize, ToSchema)]
pub struct TransactionReply {
    /// One for each placement, in order.
    pub results: Vec<PlacementResult>,
}

#[derive(Serialize, ToSchema)]
pub struct PlacementResult {
    pub job: String,
    /// `started`, `claimed` while its victims stop, or `conflict`.
    pub result: &'static str,
    pub conflict: Option<ConflictView>,
}

#[derive(Serialize, ToSchema)]
pub struct ConflictView {
    pub code: &'static str,
    pub message: String,
    /// The node at fault, where there is one.
    pub node: Option<String>,
}
