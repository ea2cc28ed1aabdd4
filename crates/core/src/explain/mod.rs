//! Why a job waits: one code, and one sentence with the numbers, its place in line and the jobs in its way.

mod health;
mod shortage;

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub(crate) use self::shortage::never_fits;
use self::shortage::{objections, shortage};
use crate::cell::{
    Assignment, AssignmentState, Cell, Feasibility, NodeStatus, Offer, QueuedJob, ShadowTime, ShadowTimes,
};
use crate::index::RoomIndex;
use crate::job::Condition;
use crate::planner::{Horizon, Planner};
use crate::resources::{Resources, Shape};
use crate::units::{bytes, count, jobs, listing};
use crate::{JobId, NodeId, QueueId, Span, Time};

/// How many nodes a sentence draws its examples from.
const NODES_SAMPLED: usize = 8;
const BLOCKERS_LISTED: usize = 32;

/// Why a job waits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    pub code: &'static str,
    pub message: String,
    /// The job's number in line, counted from 1, or `None` if it is out of line.
    pub position: Option<usize>,
    pub blockers: Vec<JobId>,
}

/// What has been worked out, at one moment, of why each shape does not start in each queue.
pub(crate) type ReasonsByShape = FxHashMap<(QueueId, Arc<Shape>), Reason>;

pub(crate) struct Explainer<'a> {
    pub cell: &'a Cell,
    pub planner: &'a mut Planner,
    pub by_shape: &'a mut ReasonsByShape,
    pub job: QueuedJob<'a>,
    pub now: Time,
    /// Whether a job that fits may not have been looked at yet.
    pub planning_lags: bool,
    pub is_scaling_up: bool,
}

fn reason(code: &'static str, message: String, blockers: Vec<JobId>) -> Reason {
    Reason { code, message, position: None, blockers }
}

impl Explainer<'_> {
    pub fn reason(mut self) -> Reason {
        if let Some(reason) = self.out_of_line() {
            return reason;
        }
        let cell = self.cell;
        let job = self.job;
        let queue = job.queue;
        let layout = cell.layout();
        let position = cell.position(&job);
        let mut reason = self.in_line();
        reason.message += &self.why_not_borrowing().unwrap_or_default();
        reason.message +=
            &format!("; it is number {position} of {} in {}", cell.queue(queue).line.length(), layout.title(queue));
        if let Some(why) = layout.order(queue).describe(cell, queue, &job.spec) {
            reason.message += &format!(", {why}");
        }
        Reason { position: Some(position), ..reason }
    }

    fn why_not_borrowing(&self) -> Option<String> {
        let guest = self.cell.queued_jobs(&self.job).find(QueuedJob::is_guest).filter(|_| self.job.claim.is_none())?;
        Some(match self.cell.limit_reached(guest) {
            Some(_) => "; a limit keeps it from borrowing".to_owned(),
            None => "; it may borrow, but no other queue has idle room that it could take".to_owned(),
        })
    }

    /// Returns the reason if something other than room and order keeps the job waiting.
    fn out_of_line(&self) -> Option<Reason> {
        let job = self.job;
        let layout = self.cell.layout();
        let id = job.id;
        let workspace = &job.spec.workspace;
        let queue = job.spec.queue;
        let unmet = Vec::from_iter(job.dependencies().filter(|dependency| !self.cell.is_over(dependency.on)));
        let waits_for: Vec<JobId> = unmet.iter().map(|dependency| dependency.on).collect();
        Some(if let Some(cause) = &job.spec.cancel_cause {
            reason("planning", format!("it is being cancelled: {cause}"), Vec::new())
        } else if job.held {
            reason("held", format!("it is on hold; `allot release {id}` puts it back in line"), Vec::new())
        } else if !layout.may_use(workspace, queue) {
            let title = layout.title(queue);
            let allocation = layout.allocation_of(queue);
            let lost = if allocation.workspaces.contains(workspace) {
                format!("is no longer granted {title}")
            } else {
                format!("is no longer bound to allocation `{}`", allocation.name)
            };
            reason("held", format!("workspace `{workspace}` {lost}; it is held until access returns"), Vec::new())
        } else if let Some(budget) = self.cell.over_budget(&job) {
            reason("over_budget", budget.message.clone(), Vec::new())
        } else if !waits_for.is_empty() {
            let all = |condition| unmet.iter().all(|dependency| dependency.condition == condition);
            let verbs = [(Condition::Succeeds, "succeed"), (Condition::Fails, "fail")];
            let verb = verbs.into_iter().find(|&(condition, _)| all(condition)).map_or("end", |(_, verb)| verb);
            reason("dependency", format!("it waits for {} to {verb}", jobs(&waits_for)), waits_for)
        } else if let Some(limit) = job.spec.array_limit.filter(|_| job.parked) {
            let message = format!("array {} runs at most {} at once", id.root(), count(limit as usize, "member"));
            reason("limit_reached", message, Vec::new())
        } else if let Some(scheduler) = job.spec.scheduler.as_ref().filter(|_| self.cell.awaits_its_scheduler(&job)) {
            let limit = self.cell.limit_reached(job).map(|excess| format!("; {excess}")).unwrap_or_default();
            let message = format!("it is left to scheduler `{scheduler}`, which has not placed it yet{limit}");
            reason("left_to_scheduler", message, Vec::new())
        } else if let Some(delay_wait) = &job.delay_wait {
            let nodes = listing(delay_wait.nodes.iter().map(|&node| format!("`{}`", layout[node].machine.name)), "and");
            let [ready, gain, most] = [delay_wait.ready, self.now + delay_wait.gain, delay_wait.until]
                .map(|moment| self.whole_seconds_until(moment));
            let message = format!(
                "it could have started, but should finish {gain} sooner on {nodes}, where room is expected in {ready}; \
                 it looks again within {most}"
            );
            reason("better_place", message, Vec::new())
        } else {
            let delay = self.whole_seconds_until(job.not_before?);
            let Some(last) = job.attempts.last() else {
                return Some(reason("begin_time", format!("it is not to begin for another {delay}"), Vec::new()));
            };
            let cause = last.result.as_ref()?.cause.as_deref().unwrap_or("it exited with code 0");
            reason(
                "backing_off",
                format!("it tries again in {delay}, after its last attempt ended: {cause}"),
                Vec::new(),
            )
        })
    }

    fn whole_seconds_until(&self, moment: Time) -> Span {
        Span::secs((moment - self.now).0.div_ceil(1000))
    }

    fn in_line(&mut self) -> Reason {
        let cell = self.cell;
        let job = self.job;
        let queue = job.spec.queue;
        let shape = &job.spec.shape;
        if let Some(claim) = &job.claim {
            let stop = |id: JobId| cell.job(id)?.attempt()?.stop.as_ref();
            let stopping: Vec<JobId> = claim.awaited.iter().copied().filter(|&id| stop(id).is_some()).collect();
            let wait = match self.whole_seconds_until(claim.due) {
                Span::ZERO => format!("for {} to be confirmed gone", jobs(&stopping)),
                left => format!("at most {left} for {} to stop", jobs(&stopping)),
            };
            let message = format!("it has claimed {shape}, and waits {wait}");
            return reason("victims_stopping", message, stopping);
        }
        if self.is_scaling_up {
            return reason(
                "scaling_up",
                format!("it needs {shape}, and waits for the autoscaler to add nodes"),
                Vec::new(),
            );
        }
        match cell.feasibility(queue, shape) {
            Feasibility::NeverFits if cell.would_fit_later(queue, shape) => return self.capacity_to_come(),
            Feasibility::NeverFits => {
                return self.once_for_shape(|_| reason("never_fits", never_fits(cell, queue, shape), Vec::new()));
            }
            Feasibility::NodesDown => return self.once_for_shape(|this| this.nodes_down()),
            Feasibility::Possible => {}
        }
        if let Some(excess) = cell.limit_reached(job) {
            return reason("limit_reached", excess.to_string(), Vec::new());
        }
        if let Some(first) = (!cell.layout().backfills(queue)).then(|| cell.blocker(job)).flatten() {
            let message = format!("job {first} is ahead and cannot start yet, and without backfill nothing passes it");
            return reason("behind_others", message, vec![first]);
        }
        let allowed = cell.layout().selected_by(shape);
        let rooms = self.planner.rooms(cell, queue, Horizon::furthest(cell, job.queue, job.priority), self.now);
        let would_fit = cell.network().has_room(rooms, shape, &allowed);
        let is_unplanned = would_fit && self.planning_lags && !cell.queue(queue).is_in_flux();
        if let Some(reason) = would_fit.then(|| self.avoiding()).flatten() {
            return reason;
        }
        let planning = || reason("planning", "a planner is looking for its place".to_owned(), Vec::new());
        let reserved = would_fit.then(|| self.reserved()).flatten();
        reserved.or_else(|| is_unplanned.then(planning)).unwrap_or_else(|| self.no_room())
    }

    /// A shape has one feasibility in a queue, and each feasibility has one caller of this.
    fn once_for_shape(&mut self, work_out: impl FnOnce(&mut Self) -> Reason) -> Reason {
        let key = (self.job.spec.queue, self.job.spec.shape.clone());
        if let Some(known) = self.by_shape.get(&key) {
            return known.clone();
        }
        let found = work_out(self);
        self.by_shape.insert(key, found.clone());
        found
    }

    fn suitable_nodes<'b>(&'b self, rooms: &'b RoomIndex) -> impl Iterator<Item = NodeId> {
        let shape = &self.job.spec.shape;
        shape.groups.iter().flat_map(move |group| {
            let nodes = rooms.fitting_nodes(&group.demand, &|_, _| true).map(|(node, _)| node);
            nodes.filter(move |&node| self.cell.layout().selected_by(shape)(node, &group.demand))
        })
    }

    fn capacity_to_come(&self) -> Reason {
        let (cell, job) = (self.cell, self.job);
        let (shape, title) = (&job.spec.shape, cell.layout().title(job.queue));
        let (code, message) = match (cell.limit_reached(job), cell.layout().shortfall(job.queue)) {
            (Some(excess), _) => ("limit_reached", excess.to_string()),
            _ if cell.may_grow_for(&job) => {
                ("scaling_up", format!("it needs {shape}, and nodes are asked for as its turn and their pool allow"))
            }
            (_, Some(missing)) => {
                ("nodes_down", format!("it needs {shape}, and {title} lacks {missing} of its size until nodes join"))
            }
            (_, None) => (
                "nodes_down",
                format!("it needs {shape}, and waits for a device plugin to report its node's GPUs again"),
            ),
        };
        reason(code, message, Vec::new())
    }

    fn nodes_down(&self) -> Reason {
        let cell = self.cell;
        let suitable: BTreeSet<NodeId> = self.suitable_nodes(&cell.queue(self.job.spec.queue).capacity).collect();
        let is_closed = |status: &NodeStatus| status.down_since.is_some() || status.drained || status.closed.is_some();
        let names = suitable.iter().copied().filter(|&node| is_closed(cell.status(node))).map(|node| {
            let status = cell.status(node);
            let state =
                if status.down_since.is_some() { "down" } else { status.closed.as_deref().unwrap_or("drained") };
            format!("`{}` ({state})", cell.layout()[node].machine.name)
        });
        let names = names.chain(self.quarantines(suitable.iter().copied()));
        let message = format!("it needs {}, which does not fit without {}", self.job.spec.shape, listing(names, "or"));
        reason("nodes_down", message, Vec::new())
    }

    /// Returns the reason if the job would fit on room that is reserved for others.
    fn reserved(&self) -> Option<Reason> {
        let mut shadow_times = ShadowTimes::default();
        let reserved_slices = self.cell.reserved_against(self.job, self.now, self.now, &mut shadow_times);
        let reserved_slices = reserved_slices.iter().filter(|&(node, ..)| self.cell.takes_a_worker(self.job, node));
        let owners: Vec<JobId> =
            reserved_slices.map(|(.., owner)| owner).collect::<BTreeSet<_>>().into_iter().collect();
        let owner = self.cell[*owners.first()?].in_own_queue();
        let hint = match shadow_times.of(self.cell, owner, self.now) {
            ShadowTime::At(start) if owner.spec.queue == self.job.spec.queue && start - self.now >= Span::secs(1) => {
                format!(
                    ", and only a job with a time limit of at most {} may pass",
                    Span::secs((start - self.now).0 / 1000)
                )
            }
            ShadowTime::Unknown { only_brief: true } if owner.spec.queue == self.job.spec.queue => {
                format!(", and only a job that is all but sure to end within {} may pass", crate::runs::BRIEF)
            }
            _ => String::new(),
        };
        Some(reason(
            "behind_others",
            format!("the room that it would fit is reserved for {}{hint}", jobs(&owners)),
            owners,
        ))
    }

    fn no_room(&mut self) -> Reason {
        let cell = self.cell;
        let job = self.job;
        let queue = job.spec.queue;
        let shape = &job.spec.shape;
        let nodes: Vec<NodeId> = match job.reserved_nodes() {
            [] => self.suitable_nodes(&cell.queue(queue).available).take(NODES_SAMPLED).collect(),
            reserved_nodes => {
                reserved_nodes.iter().map(|reserved_node| reserved_node.node).take(NODES_SAMPLED).collect()
            }
        };
        let Reason { code, mut message, .. } = self.once_for_shape(|this| {
            let (code, message) = shortage(cell, this.planner.rooms(cell, queue, Horizon::Now, this.now), shape);
            reason(code, message + &objections(cell, queue, shape), Vec::new())
        });
        let need = shape.total();

        // On a node that is divided between queues, only the jobs on this queue's part are in the way.
        let on_our_part = |node: NodeId, assignment: &Assignment| {
            cell.layout().reaches(queue, assignment.queue)
                || cell.is_on_gpus_of(queue, node, assignment)
                || cell.layout()[node].slices.len() == 1
        };
        let assignments = nodes
            .iter()
            .flat_map(|&node| cell.assignments(node).iter().filter(move |assignment| on_our_part(node, assignment)));
        let blocking = assignments
            .filter(|assignment| assignment.state == AssignmentState::Stopping || !cell.yields_to(assignment, job));
        let blockers = blocking.map(|assignment| assignment.job).collect::<BTreeSet<_>>();
        let mut blockers: Vec<JobId> = blockers.into_iter().collect();
        if !blockers.is_empty() {
            message += &format!("; in its way: {}", jobs(&blockers));
        }
        if let Some(master) = job.spec.parent.filter(|master| blockers.contains(master)) {
            message += &format!("; job {master} is its master, and keeps its room for as long as it has children");
        }
        blockers.truncate(BLOCKERS_LISTED);
        let is_ours = |&node: &NodeId| cell.queue(queue).capacity.room(node).is_some();
        let closed = cell.nodes_in_quarantine().iter().copied().filter(is_ours);
        let closed: Vec<String> = self.quarantines(closed.take(NODES_SAMPLED)).collect();
        if !closed.is_empty() {
            message += &format!("; it cannot use {}", listing(closed, "or"));
        }
        let most_taken = nodes
            .iter()
            .max_by_key(|&&node| cell.status(node).outside.as_ref().map(|outside| (outside.size, outside.workers)));
        for &node in &nodes {
            let name = &cell.layout()[node].machine.name;
            let status = cell.status(node);
            for process in status.blocking_processes().iter().filter(|_| need.gpu > 0) {
                let gpu = process.gpu;
                let pid = process.pid;
                let program = &process.name;
                let memory = bytes(process.memory);
                message += &format!(
                    "; GPU {gpu} of `{name}` is held by process {pid} ({program}, {memory}), which is not ours"
                );
            }
            if let Some(outside) = status.outside.as_ref().filter(|_| Some(&node) == most_taken) {
                message += &format!("; {} that allot did not place", count(outside.workers as usize, "pod"));
                message += &if outside.size == Resources::default() {
                    format!(" on `{name}`")
                } else {
                    format!(" with {} on `{name}`", outside.size)
                };
            }
            let locks = |offer: &&Offer| {
                offer.priority >= job.priority && (offer.queue == job.queue || job.priority.is_shared())
            };
            for offer in cell.offers(node).iter().filter(locks) {
                message += &format!("; {} on `{name}` are on offer to a framework", offer.size);
            }
            if !status.lost_workers.is_empty() {
                message += &format!("; `{name}` is still stopping {}", count(status.lost_workers.len(), "lost worker"));
            }
        }
        reason(code, message, blockers)
    }
}
