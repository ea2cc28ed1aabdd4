//! API types that describe a job. Codes and states are strings, so that older clients tolerate new ones.

use std::collections::BTreeMap;

use allot_core::job::{Attempt, Job, Kind, Phase, State, StopCause};
use allot_core::layout::Layout;
use allot_core::resources::Resources;
use allot_core::units::WHOLE;
use allot_core::{Span, Time, explain};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::forecast::{MeasuredUse, RunTime, StartEstimate};
use crate::job::{BatchStatus, JobDetails, sweep};
use crate::network::PlacementStatus;
use crate::value::KindName;

pub fn timestamp(time: Time) -> Timestamp {
    Timestamp::from_millisecond(time.0.try_into().unwrap_or(i64::MAX)).unwrap_or(Timestamp::MAX)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Amounts {
    pub gpus: f64,
    pub cpus: f64,
    /// Memory, in bytes.
    pub memory: u64,
}

impl From<Resources> for Amounts {
    fn from(size: Resources) -> Amounts {
        Amounts { gpus: size.gpu as f64 / WHOLE as f64, cpus: size.cpu as f64 / WHOLE as f64, memory: size.memory }
    }
}

/// Why a job waits, or why it ended as it did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Reason {
    pub code: String,
    pub message: String,
    /// The job's position in its queue, counted from 1.
    pub position: Option<usize>,
    /// The jobs that block this one.
    pub blockers: Vec<String>,
}

impl Reason {
    /// The code of a job that has a worker whose command has exited, but that cannot be removed yet.
    pub const SLOW_TO_END: &str = "ending";

    pub fn new(code: &str, message: String) -> Reason {
        Reason { code: code.to_owned(), message, position: None, blockers: Vec::new() }
    }

    /// Returns why a job is slow to start, is stopping, or ended. It does not cover waiting jobs.
    fn of_stop_or_ending(job: &Job) -> Option<Reason> {
        if let Some(ending) = &job.ending {
            return Some(Reason::new(ending.state.name(), ending.cause.clone()?));
        }
        let mut running = job.live_workers().filter(|(_, worker)| worker.phase == Phase::Running);
        if let Some(delay) = running.find_map(|(_, worker)| worker.delay.as_deref()) {
            return Some(Reason::new(Reason::SLOW_TO_END, delay.to_owned()));
        }
        let Some(stop) = &job.attempt()?.stop else {
            let mut starting = job.live_workers().filter(|(_, worker)| worker.phase == Phase::Starting);
            return starting.find_map(|(_, worker)| {
                Some(Reason::new(State::Starting.name(), worker.delay.as_deref()?.to_owned()))
            });
        };
        let cause = match &stop.cause {
            StopCause::Cancel(cause) => cause.clone(),
            StopCause::Evict(Some(by)) => format!("job {by} is evicting it"),
            StopCause::Evict(None) => "a forced change of capacity is evicting it".to_owned(),
            StopCause::TimeLimit => format!("it reached its time limit of {}", job.time_limit()),
            StopCause::Silent(silence) => format!("it printed nothing for {}", silence.limit),
            StopCause::Worker(worker) => format!("worker {worker} failed or was lost"),
            StopCause::Requeue(user) => format!("{user} is requeuing it"),
            StopCause::Idle(limit) => format!("its GPUs did nothing for {limit}"),
            StopCause::Fault(cause) => cause.clone(),
        };
        Some(Reason::new(State::Stopping.name(), cause))
    }
}

impl From<explain::Reason> for Reason {
    fn from(reason: explain::Reason) -> Reason {
        let blockers = reason.blockers.iter().map(ToString::to_string).collect();
        Reason { position: reason.position, blockers, ..Reason::new(reason.code, reason.message) }
    }
}

/// The fields that real and simulated jobs have in common.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct JobFacts {
    pub id: String,
    pub name: String,
    /// `pending`, `starting`, `running` or `stopping`; then `succeeded`, `failed`, `cancelled`, `preempted`,
    /// `timed_out` or `expired`.
    pub state: String,
    pub kind: String,
    pub user: String,
    pub workspace: String,
    pub allocation: String,
    /// The job's queue. This and `priority` are null in an allocation without queues.
    pub queue: Option<String>,
    pub priority: Option<String>,
    pub workers: u32,
    /// The size of each worker.
    #[serde(flatten)]
    pub size: Amounts,
    /// The time limit, in seconds.
    pub time_limit: Option<f64>,
    /// The exit code, which is null until the job ends. A job killed by signal n has 128 + n.
    pub exit_code: Option<i32>,
    pub reason: Option<Reason>,
    pub array_index: Option<u32>,
}

impl JobFacts {
    pub fn new(job: &Job, layout: &Layout, waiting: Option<explain::Reason>) -> JobFacts {
        let spec = &job.spec;
        let allocation = layout.allocation_of(job.spec.queue);
        let has_queues = allocation.has_queues() || layout[spec.queue].retired;
        JobFacts {
            id: job.id.to_string(),
            name: spec.name.clone(),
            state: job.state().name().to_owned(),
            kind: KindName(spec.kind).to_string(),
            user: spec.user.clone(),
            workspace: spec.workspace.clone(),
            allocation: allocation.name.clone(),
            queue: has_queues.then(|| layout[spec.queue].name.clone()),
            priority: has_queues.then(|| job.priority.to_string()),
            workers: spec.shape.workers(),
            size: spec.shape.groups.first().map(|group| group.demand.size.into()).unwrap_or_default(),
            time_limit: spec.time_limit.map(Span::as_secs_f64),
            exit_code: job.exit_code(),
            reason: waiting.map(Reason::from).or_else(|| Reason::of_stop_or_ending(job)),
            array_index: job.id.array_index(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.state.parse().is_ok_and(State::has_ended)
    }

    pub fn is(&self, state: State) -> bool {
        self.state == state.name()
    }
}

/// The node and devices of one worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WorkerStatus {
    pub node: String,
    /// Device indices. Null on Kubernetes, where the kubelet picks the devices.
    pub gpus: Option<Vec<u16>>,
}

impl WorkerStatus {
    pub fn at(placement: &allot_core::job::WorkerPlacement, layout: &Layout) -> WorkerStatus {
        let machine = &layout[placement.node].machine;
        WorkerStatus { node: machine.name.clone(), gpus: (!machine.picks_devices).then(|| placement.gpus.to_vec()) }
    }
}

/// The fields that real and simulated attempts have in common. An attempt is one run of a job.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AttemptFacts {
    /// The attempt's number, counted from 1.
    pub number: u32,
    /// How the attempt ended: one of a job's final states, `lost` or `requeued`.
    pub outcome: Option<String>,
    pub exit_code: Option<i32>,
    pub cause: Option<String>,
    /// Whether the attempt ran on other queues' idle capacity, under the rules of `shared-medium`.
    #[serde(default)]
    pub borrowed: bool,
    /// The job that evicted this attempt.
    pub evicted_by: Option<String>,
    pub workers: Vec<WorkerStatus>,
    /// What its user should know of the attempt, such as an error that a GPU reported.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The delays predicted for the attempt. Present if the placement policy scores delays, or the job sets the keys
    /// that they depend on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<PlacementStatus>,
}

impl AttemptFacts {
    pub fn new(attempt: &Attempt, layout: &Layout) -> AttemptFacts {
        let result = attempt.result.as_ref();
        AttemptFacts {
            number: attempt.number,
            outcome: result.map(|result| result.outcome.name().to_owned()),
            exit_code: result.and_then(|result| result.exit_code),
            cause: result.and_then(|result| result.cause.clone()),
            borrowed: attempt.borrowed.is_some(),
            evicted_by: attempt.stop.as_ref().and_then(|stop| match stop.cause {
                StopCause::Evict(by) => by.map(|by| by.to_string()),
                _ => None,
            }),
            workers: attempt.workers.iter().map(|worker| WorkerStatus::at(&worker.placement, layout)).collect(),
            notes: attempt.notes.clone(),
            placement: attempt.decision.as_ref().map(|decision| PlacementStatus::new(decision, layout)),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AttemptStatus {
    #[serde(flatten)]
    pub facts: AttemptFacts,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// Why it was told to stop: `cancel`, `evict`, `requeue`, `time_limit`, `silence`, `idle`, a `fault` of the hardware or a
    /// failed `worker`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_cause: Option<String>,
    /// The worker whose failure ended it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_worker: Option<u32>,
    /// Whether it has been warned of its time limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub warned: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ArrayStatus {
    pub size: u64,
    /// How many members are in each state.
    pub states: BTreeMap<String, u64>,
    /// How many of the pending members are on hold.
    #[serde(default)]
    pub held: u64,
}

/// A job's request, state, attempts and estimates.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct JobStatus {
    #[serde(flatten)]
    pub facts: JobFacts,
    /// Whether the job belongs to another team. If so, only its id, state, allocation, size and priority are given.
    #[serde(default)]
    pub hidden: bool,
    #[serde(default)]
    pub description: Option<String>,
    #[serde(default)]
    pub instance_type: Option<String>,
    pub command: Vec<String>,
    /// The value of each parameter, for a member of a sweep.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, String>,
    /// Whether `command` is cut short. Lists show only the start of a long command.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub command_truncated: bool,
    /// The folder that it runs in. For a snapshot, that is its copy.
    pub workdir: Option<String>,
    /// The id of the snapshot that it runs.
    #[serde(default)]
    pub snapshot_id: Option<String>,
    #[serde(default)]
    pub git: Option<crate::job::Git>,
    /// The file that its log is also written to.
    #[serde(default)]
    pub output: Option<String>,
    /// Set for a job that runs as a Slurm batch script does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<BatchStatus>,
    /// Whether it has a terminal.
    #[serde(default)]
    pub pty: bool,
    /// The seconds for which it runs with no client attached. Null if it needs none.
    #[serde(default)]
    pub detach_timeout: Option<f64>,
    pub image: Option<String>,
    /// The seconds between the stop signal and SIGKILL, after the queue's `max_grace` is applied.
    #[serde(default)]
    pub grace: Option<f64>,
    #[serde(default)]
    pub stop_signal: Option<String>,
    #[serde(default)]
    pub signal_to: Option<String>,
    /// For how many seconds its GPUs may do nothing, by its own `max_idle` or its queue's.
    #[serde(default)]
    pub max_idle: Option<f64>,
    /// How long before the time limit the job is warned, in seconds.
    #[serde(default)]
    pub warn_before: Option<f64>,
    /// How many times the job may be requeued at its time limit. Null if it ends there instead.
    #[serde(default)]
    pub max_requeues: Option<u32>,
    /// The original job or array that this one is a copy of, directly or through other copies.
    #[serde(default)]
    pub copy_of: Option<String>,
    /// The names of the variables in the job's `env`. Values are never shown.
    pub env_names: Vec<String>,
    /// The job's pods, if they were created outside allot. Each is `namespace/name`, in worker order.
    #[serde(default)]
    pub pods: Vec<String>,
    /// The outside scheduler or Mesos framework that places the job.
    #[serde(default)]
    pub scheduler: Option<String>,
    /// Whether the job is an application master.
    #[serde(default)]
    pub master: bool,
    /// The application master that started the job.
    #[serde(default)]
    pub parent: Option<String>,
    pub submitted_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// The estimated start. Its fields are null in the replies to a submission and to a wait.
    #[serde(flatten)]
    pub start: StartEstimate,
    /// The jobs that this one is expected to evict in order to start.
    #[serde(default)]
    pub estimated_victims: Vec<String>,
    /// The predicted run time. Null if the job has ended, or its run time has no known upper bound.
    #[serde(default)]
    pub predicted_run_time: Option<RunTime>,
    /// Why the user's past jobs give no run time prediction.
    #[serde(default)]
    pub run_time_unknown: Option<String>,
    /// The measured resource use of the latest attempt, if it has been sampled.
    #[serde(default)]
    pub measured_use: Option<MeasuredUse>,
    /// Smaller resource requests that would have been enough.
    #[serde(default)]
    pub suggestions: Vec<String>,
    pub attempts: Vec<AttemptStatus>,
    /// A number that changes whenever the job changes.
    pub revision: u32,
    /// Set if the id names a whole array. The state, reason and exit code are then those of its most informative
    /// member.
    pub array: Option<ArrayStatus>,
    /// A warning for each part of the request that is not honoured.
    pub warnings: Vec<String>,
}

/// Returns a warning if the job sets a key that its queue's placement policy ignores.
fn ignored_key_warning(job: &Job, layout: &Layout) -> Option<String> {
    let work = job.spec.work.as_ref().filter(|_| job.ending.is_none())?;
    let policy = layout.placement(job.spec.queue);
    let key = match work.patience {
        _ if job.spec.scheduler.is_some() => return None,
        Some(patience) if patience > Span::ZERO && policy != "delay" => "patience",
        _ if !work.inputs.is_empty() && !layout.scores_nodes(job.spec.queue) => "inputs",
        _ => return None,
    };
    Some(format!("placement `{policy}` does not look at `{key}`; placement `delay` does"))
}

/// Returns a warning for each queue that the job may run under whose `max_grace` is less than the job's grace.
fn capped_graces(job: &Job, layout: &Layout) -> impl Iterator<Item = String> {
    let home = job.spec.queue;
    let grace = job.spec.grace;
    let may_borrow = job.spec.borrow.unwrap_or_else(|| layout.borrows(home)) && job.spec.kind == Kind::Job;
    let shared = layout.allocation_of(home).shared_queue;
    let borrowed = shared.filter(|&shared| may_borrow && layout.max_grace(shared) != layout.max_grace(home));
    let queues = [(home, "")].into_iter().chain(borrowed.map(|shared| (shared, "while it borrows, ")));
    queues.filter(move |&(queue, _)| layout.max_grace(queue) < grace).map(move |(queue, when)| {
        let most = layout.max_grace(queue);
        let title = layout.title(queue);
        format!("{when}its grace of {grace} is capped at {most} by the `max_grace` of {title}")
    })
}

/// Returns a warning for each thing that the job asks for and does not get.
pub fn warnings(job: &Job, layout: &Layout) -> Vec<String> {
    ignored_key_warning(job, layout).into_iter().chain(capped_graces(job, layout)).collect()
}

/// Returns the script and its arguments, for a batch script that format 1 stored inside a wrapper.
fn wrapped_script(command: &[String]) -> Option<Vec<String>> {
    let ([_, _, wrapper, path], rest) = command.split_first_chunk()?;
    let arguments = rest.iter().skip_while(|word| *word != "/dev/fd/9").skip(1);
    wrapper.contains("unset SBATCH_SCRIPT").then(|| [path].into_iter().chain(arguments).cloned().collect())
}

impl JobStatus {
    pub fn new(job: &Job, details: &JobDetails, layout: &Layout, waiting: Option<explain::Reason>) -> JobStatus {
        let attempt = |attempt: &Attempt| AttemptStatus {
            facts: AttemptFacts::new(attempt, layout),
            started_at: timestamp(attempt.started),
            stop_cause: attempt.stop.as_ref().map(|stop| stop.cause.name().to_owned()),
            failed_worker: match attempt.stop.as_ref().map(|stop| &stop.cause) {
                Some(StopCause::Worker(worker)) => Some(*worker),
                Some(_) => None,
                None => (0..).zip(&attempt.workers).find_map(|(number, worker)| {
                    matches!(worker.end()?, allot_core::job::WorkerEnd::Exited { code: 1.., .. }).then_some(number)
                }),
            },
            warned: attempt.warned,
            ended_at: attempt.result.as_ref().map(|result| timestamp(result.at)),
        };
        let mut command = wrapped_script(&details.argv).unwrap_or_else(|| details.argv.clone());
        // These jobs are started by a wrapper script, whose arguments end with `--`.
        if details.translation.is_some() || job.spec.kind == Kind::Notebook {
            command.drain(..command.iter().position(|word| word == "--").map_or(0, |at| at + 1));
        }
        let mut facts = JobFacts::new(job, layout, waiting);
        let point = job.id.array_index().map(|index| details.sweep.point(index)).unwrap_or_default();
        if !point.is_empty() {
            facts.name = sweep::member_name(&facts.name, &point);
            command = command.iter().map(|word| sweep::substitute(word, &point)).collect();
        }
        let output = details.output_file(job.id).map(|path| sweep::substitute(&path, &point));
        JobStatus {
            facts,
            params: point.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            hidden: false,
            description: details.description.clone(),
            instance_type: details.instance_type.clone(),
            command,
            command_truncated: false,
            workdir: details.folder(job.id),
            snapshot_id: details.snapshot.clone(),
            git: details.git.clone(),
            output,
            batch: BatchStatus::new(job, details),
            pty: details.terminal.is_some(),
            detach_timeout: details.longest_detachment().map(|timeout| timeout.as_secs_f64()),
            image: details.image.clone(),
            grace: Some(job.spec.grace.min(layout.max_grace(job.standing().queue)).as_secs_f64()),
            stop_signal: Some(details.stop_signal.name().to_owned()),
            signal_to: Some(details.signal_to.name().to_owned()),
            warn_before: job.spec.warning.map(|warning| warning.before.as_secs_f64()),
            max_requeues: job.spec.max_requeues,
            max_idle: layout.max_idle_of(job).map(Span::as_secs_f64),
            copy_of: job.spec.copy_of.map(|id| id.to_string()),
            env_names: details.env_names.clone(),
            pods: job
                .spec
                .origin
                .external_workers()
                .iter()
                .map(|pod| format!("{}/{}", pod.namespace, pod.name))
                .collect(),
            scheduler: job.spec.scheduler.as_deref().map(str::to_owned),
            master: job.spec.is_master,
            parent: job.spec.parent.map(|parent| parent.to_string()),
            submitted_at: timestamp(job.spec.submitted),
            ended_at: job.ending.as_ref().map(|ending| timestamp(ending.at)),
            attempts: job.attempts.iter().map(attempt).collect(),
            start: StartEstimate::default(),
            estimated_victims: Vec::new(),
            predicted_run_time: None,
            run_time_unknown: None,
            measured_use: job.attempts.last().and_then(|last| last.measured.as_deref()).map(MeasuredUse::from),
            suggestions: allot_core::right_sizing::smaller_request(job),
            revision: job.revision,
            array: None,
            warnings: details
                .translation
                .iter()
                .flat_map(|translation| translation.warnings.clone())
                .chain(warnings(job, layout))
                .chain(job.attempts.last().into_iter().flat_map(|last| last.notes.clone()))
                .collect(),
        }
    }

    /// Reduces the status to the fields that other teams may see.
    pub fn outline(self) -> JobStatus {
        let JobFacts { id, state, allocation, priority, workers, size, .. } = self.facts;
        let facts = JobFacts { id, state, allocation, priority, workers, size, ..JobFacts::default() };
        JobStatus { facts, hidden: true, ..JobStatus::default() }
    }
}
