//! The view of the cell and the transactions for outside schedulers. Queues are keyed by `allocation/queue`.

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

/// The state of the cell, either in full or as changes. Each entry replaces any earlier entry with the same key.
#[derive(Default, Serialize, ToSchema)]
pub struct CellView {
    /// An opaque version to pass as `since` or `unchanged_since`.
    pub version: String,
    pub queues: BTreeMap<String, QueueView>,
    /// The nodes, by name.
    pub nodes: BTreeMap<String, NodeView>,
    /// The jobs delegated to this scheduler, by id. A job that has ended is null.
    #[schema(value_type = BTreeMap<String, JobView>)]
    pub jobs: BTreeMap<String, Option<JobView>>,
}

#[derive(Serialize, ToSchema)]
pub struct QueueView {
    /// Whether backfill is on. Without backfill, a waiting job blocks every job behind it.
    pub backfill: bool,
    /// The number of jobs waiting for allot's own planner.
    pub waiting: usize,
    /// The nodes reserved for those waiting jobs, each with the priority of the job that reserved it.
    pub reserved: BTreeMap<String, String>,
}

impl QueueView {
    pub fn new(cell: &Cell, queue: QueueId) -> QueueView {
        let layout = cell.layout();
        let state = cell.queue(queue);
        let reservers = state.reservers.iter().rev().map(|key| &cell[key.job]);
        let reserved_nodes = reservers
            .flat_map(|job| job.reserved_nodes().iter().map(|reserved_node| (reserved_node.node, job.priority)));
        QueueView {
            backfill: layout.backfills(queue),
            waiting: state.line.length(),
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
    /// The model of each device by its index, if they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_models: Option<Vec<String>>,
    pub speed: f64,
    /// The resources that each queue could use on this node now. Empty while the node accepts no work.
    pub free: BTreeMap<String, RoomView>,
    pub workers: Vec<HoldView>,
    /// The resources offered to frameworks. They are not in `free`, but a job of a higher priority may be placed on
    /// them.
    pub offers: Vec<OfferView>,
}

impl NodeView {
    /// Describes the node, limited to the queues for which `is_seen` is true.
    pub fn new(cell: &Cell, node: NodeId, is_seen: impl Fn(QueueId) -> bool) -> NodeView {
        let layout = cell.layout();
        let machine = &layout[node].machine;
        let free = |queue| Some((queue_key(layout, queue), cell.room(node, queue, &[], |_| false)?.into()));
        let assignments = cell.assignments(node).iter().filter(|assignment| is_seen(assignment.queue));
        let offer = |offer: &Offer| OfferView {
            queue: queue_key(layout, offer.queue),
            priority: offer.priority.to_string(),
            size: offer.size.into(),
        };
        NodeView {
            labels: machine.labels.clone(),
            gpu_model: crate::node::gpu_model(machine),
            gpu_models: machine.mixed_devices().map(|all| all.iter().map(|device| device.model.clone()).collect()),
            speed: cell.network().speeds(node).stated,
            free: layout.queues_on(node).filter(|&queue| is_seen(queue)).filter_map(free).collect(),
            workers: assignments.map(|assignment| HoldView::new(layout, assignment)).collect(),
            offers: cell.offers(node).iter().filter(|offer| is_seen(offer.queue)).map(offer).collect(),
        }
    }
}

/// Resources on a node that are offered to a Mesos framework.
#[derive(Serialize, ToSchema)]
pub struct OfferView {
    pub queue: String,
    pub priority: String,
    #[serde(flatten)]
    pub size: Amounts,
}

/// The free resources of a node that one queue could use.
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

/// A worker on a node. It shows only the details that other teams may see.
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
    fn new(layout: &Layout, assignment: &Assignment) -> HoldView {
        HoldView {
            job: assignment.job.to_string(),
            queue: queue_key(layout, assignment.queue),
            priority: assignment.priority.to_string(),
            state: match assignment.state {
                AssignmentState::Running => "running",
                AssignmentState::Stopping => "stopping",
                AssignmentState::Claim(_) => "claimed",
            },
            size: assignment.demand.size.into(),
            devices: assignment.gpus.to_vec(),
        }
    }
}

/// A job that is delegated to the outside scheduler.
#[derive(Serialize, ToSchema)]
pub struct JobView {
    pub name: String,
    pub user: String,
    pub workspace: String,
    pub queue: String,
    pub priority: String,
    pub state: &'static str,
    /// Whether the job is ready to run and needs only a placement.
    pub waiting: bool,
    pub submitted_at: Timestamp,
    pub workers: u32,
    /// The size of each worker.
    #[serde(flatten)]
    pub size: Amounts,
    /// The named resources that each worker needs.
    pub resources: BTreeMap<String, u64>,
    pub gpu_model: Vec<String>,
    pub node_selector: BTreeMap<String, String>,
    pub nodes: Vec<String>,
    pub within: Option<String>,
    /// The time limit, in seconds.
    pub time_limit: Option<f64>,
    /// The expected run time at speed 1, in seconds.
    pub expected_duration: Option<f64>,
    /// The size of the job's input data in bytes, by the node or site that stores it.
    pub inputs: BTreeMap<String, u64>,
    /// The nodes and devices on which the job's workers run.
    pub placed: Vec<WorkerStatus>,
}

impl JobView {
    pub fn new(cell: &Cell, job: &Job) -> JobView {
        let layout = cell.layout();
        let spec = &job.spec;
        let shape = &job.spec.shape;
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
            gpu_model: shape.models().to_vec(),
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

/// A batch of placements that an outside scheduler asks to commit.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TransactionRequest {
    /// The placements, which are tried in order.
    pub placements: Vec<PlacementRequest>,
    /// Commit no placement unless all are accepted. A gang is never placed in part, whatever this setting.
    #[serde(default)]
    pub all_or_nothing: bool,
    /// A `version` of the cell. If set, any change to a node since that version is a conflict, even if the job still
    /// fits.
    pub unchanged_since: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PlacementRequest {
    pub job: String,
    /// One entry for each of the job's workers.
    pub workers: Vec<WorkerRequest>,
    /// The jobs to evict first. Each must be in this job's way, and have a priority that this job may evict.
    pub evict: Option<Words>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkerRequest {
    pub node: String,
    /// The device indices. The default is the fullest devices that fit.
    pub gpus: Option<Vec<u16>>,
}

#[derive(Serialize, ToSchema)]
pub struct TransactionReply {
    /// One result for each placement, in request order.
    pub results: Vec<PlacementResult>,
}

#[derive(Serialize, ToSchema)]
pub struct PlacementResult {
    pub job: String,
    /// `started`, `claimed` while its victims stop, or `conflict`.
    pub result: &'static str,
    pub conflict: Option<ConflictView>,
}

/// The reason that a placement was rejected.
#[derive(Serialize, ToSchema)]
pub struct ConflictView {
    pub code: &'static str,
    pub message: String,
    /// The node that caused the conflict, if any.
    pub node: Option<String>,
}
