//! API types that describe allocations, queues, workspaces, nodes and the server.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::cell::Cell;
use allot_core::layout::{Layout, QueueKind, Workspace};
use allot_core::policy::placement;
use allot_core::units::{WHOLE, decimal};
use allot_core::{AllocationId, NodeId, QueueId, Span, Time};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::settings::{LimitsEntry, Shares};
use crate::status::Amounts;

fn node_names(layout: &Layout, nodes: impl Iterator<Item = NodeId>) -> Vec<String> {
    nodes.collect::<BTreeSet<_>>().into_iter().map(|node| layout[node].machine.name.clone()).collect()
}

/// An allocation, which is capacity reserved for a project, and its current use.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AllocationStatus {
    pub name: String,
    pub project: String,
    pub owner: String,
    pub region: Option<String>,
    pub size: Amounts,
    /// What it lacks of its stated size, while there are too few nodes.
    #[serde(default)]
    pub shortfall: Option<Amounts>,
    pub used: Amounts,
    pub nodes: Vec<String>,
    pub workspaces: Vec<String>,
    /// The names of its queues, or null when queues are off.
    pub queues: Option<Vec<String>>,
    /// The limits that apply across all the allocation's queues.
    pub limits: Option<LimitsEntry>,
    pub price: Option<String>,
    /// The total billed to the project for this allocation so far, as a decimal amount for each currency.
    pub billed: BTreeMap<String, String>,
}

impl AllocationStatus {
    pub fn new(cell: &Cell, id: AllocationId, now: Time) -> AllocationStatus {
        let layout = cell.layout();
        let row = &layout[id];
        let queues = layout.queues_of(id);
        let billed = row.bill(&row.project, Time(0), now);
        AllocationStatus {
            name: row.name.clone(),
            project: row.project.clone(),
            owner: row.owner.clone(),
            region: row.region.clone(),
            size: layout.allocation_size(id).into(),
            shortfall: row
                .size
                .as_ref()
                .and_then(|size| size.shortfall(layout.allocation_size(id)))
                .map(|it| it.amounts().into()),
            used: cell.used_in(id).into(),
            nodes: node_names(layout, queues.clone().flat_map(|(queue, _)| layout.parts(queue)).map(|(node, _)| node)),
            workspaces: row.workspaces.iter().cloned().collect(),
            queues: row.has_queues().then(|| queues.map(|(_, queue)| queue.name.clone()).collect()),
            limits: row.policies.limits.as_ref().map(LimitsEntry::of),
            price: row.price.as_ref().map(ToString::to_string),
            billed: billed.into_iter().map(|(currency, amount)| (currency.to_owned(), decimal(amount, 6))).collect(),
        }
    }
}

/// A queue's capacity, current use and scheduling settings.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueueStatus {
    pub name: String,
    pub allocation: String,
    /// `default`, `custom` or `shared`.
    pub kind: String,
    /// The queue's capacity. For `shared`, this is what the other queues are not using now.
    pub size: Amounts,
    /// What it lacks of its stated size, while there are too few nodes.
    #[serde(default)]
    pub shortfall: Option<Amounts>,
    pub used: Amounts,
    /// This queue's GPUs that shared and borrowing jobs hold.
    pub gpus_lent: f64,
    /// The number of jobs waiting in the queue.
    pub waiting: usize,
    pub nodes: Vec<String>,
    /// The workspaces that may use it.
    pub workspaces: Vec<String>,
    pub backfill: bool,
    pub placement: String,
    /// The `alpha` of placement `dacs`, if one is set: a number, or `auto`.
    #[serde(default)]
    pub alpha: Option<String>,
    /// The `budget` of placement `flow`, if one is set.
    #[serde(default)]
    pub budget: Option<String>,
    /// How long a job may wait for a better place under placement `delay`, in seconds.
    #[serde(default)]
    pub patience: f64,
    pub order: String,
    /// The shares that are set explicitly, by workspace.
    pub shares: Shares,
    /// The queue's own limits. The allocation's limits also apply.
    pub limits: Option<LimitsEntry>,
    pub borrow: bool,
    /// The priorities that jobs in this queue may have.
    pub priorities: Vec<String>,
    /// The longest grace period that a job gets, in seconds.
    pub max_grace: f64,
    /// For how many seconds a job's GPUs may do nothing.
    #[serde(default)]
    pub max_idle: Option<f64>,
    /// The half-life of past use under order `fair`, in seconds.
    pub half_life: f64,
    /// The time limit for jobs that set none, in seconds.
    pub default_time_limit: Option<f64>,
    /// The longest time limit that a job may set, in seconds.
    pub max_time_limit: Option<f64>,
}

impl QueueStatus {
    pub fn new(cell: &Cell, id: QueueId) -> QueueStatus {
        let layout = cell.layout();
        let state = cell.queue(id);
        let row = &layout[id];
        let allocation = layout.allocation_of(id);
        let others =
            layout.queues_of(row.allocation).filter(|&(other, _)| other != id && row.kind == QueueKind::Shared);
        let lent = layout.parts(id).filter(|_| row.kind != QueueKind::Shared).flat_map(|(node, part)| {
            let borrowers = cell
                .assignments(node)
                .iter()
                .filter(|assignment| assignment.priority.is_shared() && !assignment.is_claim());
            borrowers.flat_map(|assignment| {
                assignment
                    .gpus
                    .iter()
                    .filter(|gpu| part.gpus.contains(gpu))
                    .map(|_| f64::from(assignment.demand.share()))
            })
        });
        let (placement, parameter) = placement::parts(layout.placement(id));
        let given = |name| parameter.filter(|_| placement::parameter_of(placement) == Some(name)).map(str::to_owned);
        QueueStatus {
            name: row.name.clone(),
            allocation: allocation.name.clone(),
            kind: row.kind.name().to_owned(),
            size: (layout.queue_size(id) - others.map(|(other, _)| cell.queue(other).used).sum()).into(),
            shortfall: layout.shortfall(id).map(|it| it.amounts().into()),
            used: state.used.into(),
            gpus_lent: lent.fold(0.0, |sum, share| sum + share) / WHOLE as f64,
            waiting: state.line.length(),
            nodes: node_names(layout, layout.parts(id).map(|(node, _)| node)),
            workspaces: allocation.workspaces.iter().filter(|name| layout.may_use(name, id)).cloned().collect(),
            backfill: layout.backfills(id),
            placement: placement.to_owned(),
            alpha: given("alpha"),
            budget: given("budget"),
            patience: layout.patience(id).as_secs_f64(),
            order: layout.order_name(id).to_owned(),
            shares: layout.shares(id).map(Shares::of).unwrap_or_default(),
            limits: row.policies.limits.as_ref().map(LimitsEntry::of),
            borrow: layout.borrows(id),
            priorities: layout
                .priorities(id)
                .filter(|_| allocation.has_queues())
                .map(|priority| priority.to_string())
                .collect(),
            half_life: layout.half_life(id).as_secs_f64(),
            default_time_limit: layout.default_time_limit(id).map(Span::as_secs_f64),
            max_time_limit: layout.max_time_limit(id).map(Span::as_secs_f64),
            max_grace: layout.max_grace(id).as_secs_f64(),
            max_idle: layout.max_idle(id).map(Span::as_secs_f64),
        }
    }
}

/// A workspace, the capacity that it may use, and where its jobs and notebooks go by default.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct WorkspaceStatus {
    pub name: String,
    pub allocations: Vec<String>,
    /// The custom queues that the workspace may use.
    pub queues: Vec<String>,
    /// The entries of `queues` with their allocations, since queue names are unique only within an allocation.
    #[serde(default)]
    pub grants: Vec<Grant>,
    pub default_allocation: Option<String>,
    pub default_queue: Option<String>,
    pub notebook_allocation: Option<String>,
    pub notebook_queue: Option<String>,
}

/// A custom queue that a workspace may use.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    pub allocation: String,
    pub queue: String,
}

impl WorkspaceStatus {
    pub fn new(layout: &Layout, name: &str, row: &Workspace) -> WorkspaceStatus {
        let granted = layout.queues().filter(|(_, queue)| queue.workspaces.contains(name));
        WorkspaceStatus {
            name: name.to_owned(),
            allocations: layout.bindings(name).map(|(_, allocation)| allocation.name.clone()).collect(),
            queues: granted.clone().map(|(_, queue)| queue.name.clone()).collect(),
            grants: granted
                .map(|(id, queue)| Grant {
                    allocation: layout.allocation_of(id).name.clone(),
                    queue: queue.name.clone(),
                })
                .collect(),
            default_allocation: row.jobs.allocation.clone(),
            default_queue: row.jobs.queue.clone(),
            notebook_allocation: row.notebooks.allocation.clone(),
            notebook_queue: row.notebooks.queue.clone(),
        }
    }
}

/// What a change of configuration did, or with `dry_run` would do.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Applied {
    pub dry_run: bool,
    pub changes: Vec<String>,
    pub cancelled: Vec<String>,
    /// The jobs evicted by `force`. A dry run also lists the jobs that waiting jobs would then evict at once.
    pub evicted: Vec<String>,
    #[serde(flatten)]
    pub effects: crate::forecast::Effects,
    /// A number that differs if the changes do, or the jobs that they harm. Only a dry run has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<u32>,
}

/// The server's version, configuration and current problems.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ServerStatus {
    pub version: String,
    pub url: String,
    /// The SHA-256 fingerprint of the server's certificate, if clients should pin it.
    #[serde(default)]
    pub fingerprint: Option<String>,
    pub pid: u32,
    pub started_at: Timestamp,
    pub executor: String,
    pub container_runtime: Option<String>,
    /// Whether jobs' memory requests are enforced.
    pub enforces_memory: bool,
    /// The number of jobs that have not ended.
    pub jobs: usize,
    /// The number of placements rejected at commit since the server started.
    pub conflicts: u64,
    #[serde(default)]
    pub planners: usize,
    /// The URL at which Mesos frameworks subscribe, if that API is enabled.
    #[serde(default)]
    pub mesos_url: Option<String>,
    /// The Unix account that all users' jobs share when the server does not run as root.
    #[serde(default)]
    pub shared_account: Option<String>,
    /// The folders that every node of a Kubernetes cluster has.
    #[serde(default)]
    pub shared_folders: Vec<String>,
    /// Whether jobs can notify by mail.
    #[serde(default)]
    pub sends_mail: bool,
    /// Current problems, such as a cluster file that cannot be applied.
    #[serde(default)]
    pub troubles: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    /// Jobs run, but something is missing or running low.
    Warning,
    Failed,
}

/// The result of one health check, as shown by `allot doctor`.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Check {
    /// `gpus`, `cgroups`, `database`, `disk`, `kubernetes` or `server`.
    pub subject: String,
    pub state: Health,
    pub finding: String,
    pub remedy: Option<String>,
}

impl Check {
    pub fn ok(subject: &str, finding: impl ToString) -> Check {
        Check { subject: subject.to_owned(), state: Health::Ok, finding: finding.to_string(), remedy: None }
    }

    pub fn warning(subject: &str, finding: impl ToString, remedy: impl ToString) -> Check {
        Check { state: Health::Warning, remedy: Some(remedy.to_string()), ..Check::ok(subject, finding) }
    }

    pub fn failed(subject: &str, finding: impl ToString, remedy: impl ToString) -> Check {
        Check { state: Health::Failed, ..Check::warning(subject, finding, remedy) }
    }
}

/// The content of `server.json`.
#[derive(Clone, Serialize, Deserialize)]
pub struct ServerInfo {
    pub url: String,
    pub token: String,
    pub pid: u32,
    /// The fingerprint of the server's certificate, if clients should pin it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
}
