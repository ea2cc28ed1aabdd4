//! Figures over a whole run, and over parts of its workload. Times are in seconds.

use std::collections::BTreeMap;

use allot_core::job::{Attempt, Job, Outcome, State};
use allot_core::units::WHOLE;
use allot_core::{Span, Time};
use serde::Serialize;

use crate::Simulation;

const NODES_LISTED: usize = 16;

/// The size classes of jobs, each with its upper bound on a job's total GPUs, in thousandths.
const SIZES: [(&str, u64); 7] = [
    ("no GPU", 0),
    ("part of a GPU", WHOLE - 1),
    ("1 GPU", WHOLE),
    ("2 to 4 GPUs", 4 * WHOLE),
    ("5 to 8 GPUs", 8 * WHOLE),
    ("9 to 32 GPUs", 32 * WHOLE),
    ("over 32 GPUs", u64::MAX),
];

/// Statistics over a set of jobs.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Figures {
    /// The number of accepted jobs. Refused jobs are counted only in `refused`.
    pub jobs: usize,
    pub refused: usize,
    /// The number of jobs still waiting or running at the end.
    pub unfinished: usize,
    pub expired: usize,
    pub timed_out: usize,
    pub failed: usize,
    pub mean_wait: f64,
    pub p99_wait: f64,
    pub max_wait: f64,
    /// The mean time from arrival to end, over the jobs that ended.
    pub mean_completion: f64,
    /// The mean time spent computing, over the jobs that ended.
    pub mean_processing_delay: f64,
    /// The mean time spent fetching and syncing, over the jobs that ended.
    pub mean_network_delay: f64,
    pub preemptions: usize,
    /// GPU seconds that evicted attempts had run and no checkpoint kept.
    pub work_lost: f64,
    /// The attempts that a fault, bad hardware or a silent node has ended.
    pub faults: usize,
    /// GPU seconds that those had run and no checkpoint kept.
    pub work_lost_to_faults: f64,
    /// The share of the allocations' GPU time that the jobs held.
    pub gpu_allocation: f64,
}

/// The figures of one workspace or size class.
#[derive(Clone, Debug, Serialize)]
pub struct Part {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
}

/// The figures of a whole run, with breakdowns by workspace and by job size.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub figures: Figures,
    pub end: f64,
    pub by_workspace: Vec<Part>,
    pub by_size: Vec<Part>,
    /// How many workers each node had, counting each job's latest attempt. It is empty for a large cluster.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub workers_by_node: BTreeMap<String, usize>,
}

impl std::ops::Deref for Summary {
    type Target = Figures;
    fn deref(&self) -> &Figures {
        &self.figures
    }
}

/// Sums over some jobs, in milliseconds and GPU thousandths.
#[derive(Default)]
struct Sums {
    waits: Vec<Span>,
    ended: usize,
    refused: usize,
    expired: usize,
    timed_out: usize,
    completion: u128,
    /// The processing delay and the network delay, in seconds.
    delays: [f64; 2],
    preemptions: usize,
    held: u128,
    lost: u128,
    failed: usize,
    faults: usize,
    lost_to_faults: u128,
}

pub(crate) fn end_of(attempt: &Attempt, now: Time) -> Time {
    attempt.result.as_ref().map_or(now, |result| result.at)
}

pub(crate) fn was_preempted(attempt: &Attempt) -> bool {
    attempt.result.as_ref().is_some_and(|result| result.outcome == Outcome::Preempted)
}

impl Sums {
    fn add(&mut self, job: &Job, simulation: &Simulation) {
        let now = simulation.now;
        let gpus = u128::from(job.spec.shape.total().gpu);
        let history = simulation.history(job);
        self.waits.push(job.wait(now));
        self.expired += usize::from(job.state() == State::Expired);
        self.timed_out += usize::from(job.state() == State::TimedOut);
        self.preemptions += history.preemptions as usize;
        self.held += gpus * u128::from(history.ran.0);
        self.lost += gpus * u128::from(history.ran_until_evicted.0.saturating_sub(history.checkpointed.0));
        self.failed += usize::from(job.state() == State::Failed);
        self.faults += history.faults as usize;
        self.lost_to_faults +=
            gpus * u128::from(history.ran_until_faults.0.saturating_sub(history.checkpointed_at_faults.0));
        if let Some(ending) = &job.ending {
            self.ended += 1;
            let [processing, network] = simulation.delays(job);
            self.delays = [self.delays[0] + processing, self.delays[1] + network];
            self.completion += u128::from((ending.at - job.spec.submitted).0);
        }
    }

    fn figures(mut self, gpu_time: u128) -> Figures {
        let jobs = self.waits.len();
        let mean = |total: u128, count: usize| total as f64 / 1000.0 / count.max(1) as f64;
        self.waits.sort_unstable();
        let at = |rank: usize| self.waits.get(rank.wrapping_sub(1)).copied().unwrap_or_default().as_secs_f64();
        Figures {
            jobs,
            unfinished: jobs - self.ended,
            refused: self.refused,
            expired: self.expired,
            timed_out: self.timed_out,
            mean_wait: mean(self.waits.iter().map(|wait| u128::from(wait.0)).sum(), jobs),
            p99_wait: at((jobs * 99).div_ceil(100)),
            max_wait: at(jobs),
            mean_completion: mean(self.completion, self.ended),
            mean_processing_delay: self.delays[0] / self.ended.max(1) as f64,
            mean_network_delay: self.delays[1] / self.ended.max(1) as f64,
            preemptions: self.preemptions,
            work_lost: self.lost as f64 / 1000.0 / WHOLE as f64,
            failed: self.failed,
            faults: self.faults,
            work_lost_to_faults: self.lost_to_faults as f64 / 1000.0 / WHOLE as f64,
            gpu_allocation: self.held as f64 / gpu_time.max(1) as f64,
        }
    }
}

/// Totals over the first `attempts` attempts of a job.
#[derive(Clone, Copy, Default)]
pub(crate) struct History {
    attempts: u32,
    preemptions: u32,
    ran: Span,
    ran_until_evicted: Span,
    /// The part of `ran_until_evicted` that checkpoints kept.
    pub checkpointed: Span,
    faults: u32,
    ran_until_faults: Span,
    pub checkpointed_at_faults: Span,
}

impl History {
    /// Returns this history with one more attempt added. If bad hardware failed it, `kept_at_crash` is what it had saved.
    pub fn after(self, attempt: &Attempt, kept_at_crash: Option<Span>, now: Time) -> History {
        let ran = end_of(attempt, now) - attempt.started;
        let was_preempted = was_preempted(attempt);
        let was_lost =
            kept_at_crash.is_some() || attempt.result.as_ref().is_some_and(|result| result.outcome == Outcome::Lost);
        History {
            faults: self.faults + u32::from(was_lost),
            ran_until_faults: self.ran_until_faults + if was_lost { ran } else { Span::ZERO },
            checkpointed_at_faults: self.checkpointed_at_faults + kept_at_crash.unwrap_or_default(),
            attempts: attempt.number,
            preemptions: self.preemptions + u32::from(was_preempted),
            ran: self.ran + ran,
            ran_until_evicted: self.ran_until_evicted + if was_preempted { ran } else { Span::ZERO },
            ..self
        }
    }
}

impl Simulation {
    fn history(&self, job: &Job) -> History {
        let history = self.histories.get(&job.id).copied().unwrap_or_default();
        // A job keeps only its latest attempts, so each attempt is added to the history when the job is requeued.
        let last = job.attempts.last().filter(|attempt| attempt.number > history.attempts);
        last.map_or(history, |attempt| {
            history.after(attempt, self.workers.crashed.get(&(job.id, attempt.number)).copied(), self.now)
        })
    }

    /// Returns the seconds that a job has run, split into processing delay and network delay.
    pub(crate) fn delays(&self, job: &Job) -> [f64; 2] {
        let ran = self.history(job).ran;
        let network =
            self.workers.on_network.get(&job.id).map_or(0, |seconds| (seconds * 1000.0).round() as u64).min(ran.0);
        [Span(ran.0 - network), Span(network)].map(Span::as_secs_f64)
    }

    fn workers_by_node(&self) -> BTreeMap<String, usize> {
        let layout = self.scheduler.cell().layout();
        if layout.nodes.len() > NODES_LISTED {
            return BTreeMap::new();
        }
        let mut counts = vec![0; layout.nodes.len()];
        let workers = self.all_jobs().filter_map(|job| job.attempts.last()).flat_map(|attempt| &attempt.workers);
        for worker in workers {
            counts[worker.placement.node.index()] += 1;
        }
        layout.nodes.iter().map(|node| node.machine.name.clone()).zip(counts).collect()
    }

    pub fn summary(&self) -> Summary {
        let mut whole = Sums::default();
        let mut workspaces: BTreeMap<&str, Sums> = BTreeMap::new();
        let mut sizes: BTreeMap<usize, Sums> = BTreeMap::new();
        let size_of = |gpus: u64| SIZES.partition_point(|&(_, most)| most < gpus);
        for job in self.all_jobs() {
            let size = sizes.entry(size_of(job.spec.shape.total().gpu)).or_default();
            for sums in [&mut whole, workspaces.entry(&job.spec.workspace).or_default(), size] {
                sums.add(job, self);
            }
        }
        let layout = self.scheduler.cell().layout();
        for job in self.refusals.keys().map(|&number| &self.workload.jobs[number].template.file) {
            let instance_type_gpus = || layout.instance_types.get(job.instance_type.as_ref()?)?.gpu;
            let per_worker = job.gpus.as_ref().map(|gpus| gpus.0).or_else(instance_type_gpus).unwrap_or(0);
            whole.refused += 1;
            sizes
                .entry(size_of(per_worker.saturating_mul(job.workers.as_ref().map_or(1, |workers| workers.0.into()))))
                .or_default()
                .refused += 1;
            if let Some(name) =
                job.workspace.as_deref().or(self.default_workspace.as_deref()).or(layout.only_workspace().ok())
            {
                workspaces.entry(name).or_default().refused += 1;
            }
        }
        let part = |name: &str, sums: Sums| Part { name: name.to_owned(), figures: sums.figures(self.gpu_time) };
        Summary {
            figures: whole.figures(self.gpu_time),
            end: Span(self.now.0).as_secs_f64(),
            by_workspace: workspaces.into_iter().map(|(name, sums)| part(name, sums)).collect(),
            by_size: sizes.into_iter().map(|(size, sums)| part(SIZES[size].0, sums)).collect(),
            workers_by_node: self.workers_by_node(),
        }
    }
}

pub(crate) fn size_names() -> impl Iterator<Item = &'static str> {
    SIZES.into_iter().map(|(name, _)| name)
}
