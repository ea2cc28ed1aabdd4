//! A job in Slurm's words, and finding jobs by Slurm's ids and filters.

use std::collections::BTreeSet;

use allot_api::job::Batch;
use allot_api::people::UserStatus;
use allot_api::query::{FreshnessQuery, JobFilter};
use allot_api::status::{AttemptStatus, JobStatus};
use allot_api::value::Array;
use allot_core::job::State;
use allot_core::refusal::quoted;
use allot_core::scheduler::ArraySpec;
use allot_core::{JobId, RefusalKind};
use allot_executor::host;
use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::client::{Client, has_code};
use crate::slurm::getopt::Parsed;
use crate::slurm::pattern::{NO_INDEX, Names};
use crate::slurm::site::DEFAULT_QUEUE;
use crate::slurm::{hostlist, values};

/// Each of Slurm's states, with its short form. allot has no job in those after the first line.
const STATES: &str = "PENDING:PD RUNNING:R COMPLETING:CG COMPLETED:CD CANCELLED:CA FAILED:F TIMEOUT:TO PREEMPTED:PR \
    DEADLINE:DL OUT_OF_MEMORY:OOM REQUEUED:RQ \
    SUSPENDED:S NODE_FAIL:NF BOOT_FAIL:BF CONFIGURING:CF RESIZING:RS REQUEUE_HOLD:RH REVOKED:RV SPECIAL_EXIT:SE STOPPED:ST";

fn states() -> impl Iterator<Item = (&'static str, &'static str)> {
    STATES.split_whitespace().filter_map(|entry| entry.split_once(':'))
}

pub fn short_state(state: &str) -> &'static str {
    states().find(|&(long, _)| long == state).map_or("?", |(_, short)| short)
}

/// Returns the long names of the states that an option lists.
pub fn parse_states(words: &[&str]) -> Result<Vec<&'static str>> {
    let mut all = Vec::new();
    for word in words.iter().map(|word| word.to_uppercase()) {
        let before = all.len();
        all.extend(states().filter(|&(long, short)| [long, short, "ALL"].contains(&&*word)).map(|(long, _)| long));
        anyhow::ensure!(all.len() > before, "{} is not a state; write one such as PENDING, R or all", quoted(&word));
    }
    Ok(all)
}

/// The caller. Programs know them by their Unix account, which may not be their name in allot.
#[derive(Clone)]
pub struct Me {
    pub name: String,
    pub account: String,
    pub uid: u32,
}

impl Me {
    pub async fn load(client: &Client) -> Result<Me> {
        let name = client.get::<UserStatus>(&["me"]).await?.name;
        let uid = rustix::process::getuid().as_raw();
        Ok(Me { account: host::account_name(uid).or(std::env::var("USER").ok()).unwrap_or(name.clone()), name, uid })
    }

    pub fn in_allot<'a>(&'a self, user: &'a str) -> &'a str {
        if user == self.account || user == self.uid.to_string() { &self.name } else { user }
    }
}

/// A job, or those members of an array that have not started and are shown as one.
#[derive(Clone)]
pub struct Job {
    pub status: JobStatus,
    pub id: JobId,
    pub indices: Vec<u32>,
    pub user: String,
    pub uid: Option<u32>,
}

impl Job {
    fn new(status: JobStatus, me: &Me) -> Result<Job> {
        let id: JobId = status.facts.id.parse()?;
        let is_mine = status.facts.user == me.name;
        let user = if is_mine { me.account.clone() } else { status.facts.user.clone() };
        Ok(Job { id, indices: id.array_index().into_iter().collect(), user, uid: is_mine.then_some(me.uid), status })
    }

    pub fn options(&self) -> Batch {
        self.status.batch.as_ref().map(|batch| batch.options.clone()).unwrap_or_default()
    }

    /// Returns its index or indices, as in `2-5%2`.
    pub fn index_text(&self) -> String {
        let limit = self.status.batch.as_ref().and_then(|batch| batch.array_limit).filter(|_| self.indices.len() > 1);
        Array(ArraySpec { indices: self.indices.clone(), limit }).to_string()
    }

    pub fn id_text(&self) -> String {
        if self.indices.len() > 1 {
            format!("{}_[{}]", self.id.serial(), self.index_text())
        } else {
            self.id.to_string()
        }
    }

    /// Returns its `SLURM_JOB_ID`. A member of an array that `sbatch` did not make has only its id.
    pub fn number(&self) -> String {
        match &self.status.batch {
            _ if self.indices.len() > 1 => self.id.serial().to_string(),
            Some(batch) => batch.number.to_string(),
            None => self.id.to_string(),
        }
    }

    /// Returns a number that is higher for a higher priority, and 0 for a job that is held.
    pub fn priority(&self) -> u8 {
        let named = self.status.facts.priority.as_deref().and_then(|name| name.parse().ok());
        if self.reason() == "JobHeldUser" { 0 } else { named.unwrap_or(allot_core::Priority::Medium) as u8 + 1 }
    }

    pub fn partition(&self) -> &str {
        self.status.facts.queue.as_deref().unwrap_or(DEFAULT_QUEUE)
    }

    /// Returns the attempt that runs, or that ended the job.
    pub fn attempt(&self) -> Option<&AttemptStatus> {
        self.status.attempts.last().filter(|_| !self.status.facts.is(State::Pending))
    }

    pub fn restarts(&self) -> u32 {
        self.status.attempts.last().map_or(0, |last| last.facts.number - u32::from(self.attempt().is_some()))
    }

    /// submitit takes `CONFIGURING` for an end, so a job that is starting is `RUNNING`.
    pub fn state(&self) -> &'static str {
        let facts = &self.status.facts;
        let lacked_memory = facts.reason.as_ref().is_some_and(|reason| reason.message.contains("ran out of"));
        match facts.state.parse() {
            Ok(State::Pending) => "PENDING",
            Ok(State::Starting | State::Running) => "RUNNING",
            Ok(State::Stopping) => "COMPLETING",
            Ok(State::Succeeded) => "COMPLETED",
            Ok(State::Cancelled) => "CANCELLED",
            Ok(State::Preempted) => "PREEMPTED",
            Ok(State::TimedOut) => "TIMEOUT",
            Ok(State::Expired) => "DEADLINE",
            Ok(State::Failed) if lacked_memory => "OUT_OF_MEMORY",
            Ok(State::Failed) | Err(_) => "FAILED",
        }
    }

    pub fn reason(&self) -> &'static str {
        let Some(reason) = &self.status.facts.reason else { return "None" };
        match &*reason.code {
            "held" => "JobHeldUser",
            "dependency" => "Dependency",
            "begin_time" | "backing_off" => "BeginTime",
            "limit_reached" if reason.position.is_none() => "JobArrayTaskLimit",
            "limit_reached" => "AssocGrpGRES",
            "never_fits" => "PartitionConfig",
            "nodes_down" | "scaling_up" => "ReqNodeNotAvail",
            "failed" => "NonZeroExitCode",
            "timed_out" => "TimeLimit",
            _ if !self.status.facts.is(State::Pending) => "None",
            _ if reason.position > Some(1) => "Priority",
            _ => "Resources",
        }
    }

    /// Returns the exit code and the signal, as in `3:0`.
    pub fn exit_code(&self) -> String {
        match self.status.facts.exit_code.unwrap_or(0) {
            signalled @ 129..=159 => format!("0:{}", signalled - 128),
            code => format!("{code}:0"),
        }
    }

    pub fn nodes(&self) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        let workers = self.attempt().into_iter().flat_map(|attempt| &attempt.facts.workers);
        workers.map(|worker| &*worker.node).filter(|node| seen.insert(*node)).collect()
    }

    pub fn node_list(&self) -> String {
        hostlist::compress(&self.nodes())
    }

    pub fn cpus_per_node(&self) -> u64 {
        self.status.facts.size.cpus.ceil() as u64
    }

    pub fn cpus(&self) -> u64 {
        self.cpus_per_node() * u64::from(self.status.facts.workers)
    }

    /// Lists what it has on so many nodes, as in `cpu=8,gres/gpu=2,mem=2G,node=2`.
    pub fn tres(&self, nodes: u32) -> String {
        let size = self.status.facts.size;
        let gpus = (size.gpus > 0.0).then(|| format!("gres/gpu={}", size.gpus * f64::from(nodes)));
        let memory =
            (size.memory > 0).then(|| format!("mem={}", values::show_memory((size.memory >> 20) * u64::from(nodes))));
        let parts = [
            Some(format!("cpu={}", self.cpus_per_node() * u64::from(nodes))),
            gpus,
            memory,
            Some(format!("node={nodes}")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(",")
    }

    pub fn gres(&self) -> Option<String> {
        let gpus = self.status.facts.size.gpus;
        (gpus > 0.0).then(|| format!("gres:gpu:{gpus}"))
    }

    pub fn limit(&self) -> Option<u64> {
        self.status.facts.time_limit.map(|seconds| seconds as u64)
    }

    pub fn start(&self) -> Option<Timestamp> {
        self.attempt().map(|attempt| attempt.started_at)
    }

    pub fn elapsed(&self) -> u64 {
        let end = self.status.ended_at.unwrap_or_else(Timestamp::now);
        self.start().map_or(0, |start| start.duration_until(end).as_secs().max(0) as u64)
    }

    /// Returns when it ended, or else when its time limit will end it.
    pub fn end(&self) -> Option<Timestamp> {
        self.status.ended_at.or_else(|| self.start()?.checked_add(std::time::Duration::from_secs(self.limit()?)).ok())
    }

    /// Returns the paths of its standard input, output and error.
    pub fn files(&self) -> [String; 3] {
        let options = self.options();
        let names = Names {
            job: self.number().parse().unwrap_or(self.id.serial()),
            member: self
                .id
                .array_index()
                .map(|index| (self.id.serial(), if self.indices.len() > 1 { NO_INDEX } else { index })),
            name: &self.status.facts.name,
            user: &self.user,
            restarts: self.restarts(),
            node: self.nodes().first().unwrap_or(&"%N"),
            ..Names::default()
        };
        let folder = std::path::Path::new(self.status.workdir.as_deref().unwrap_or_default());
        let path = |pattern: &str| folder.join(names.expand(pattern)).to_string_lossy().into_owned();
        let output = options.output.as_deref().or(options.default_output.then(|| names.default_pattern()));
        [options.input.as_deref(), output, options.error.as_deref().or(output)]
            .map(|it| path(it.unwrap_or("/dev/null")))
    }
}

/// Shows the members of an array that have not started, and that wait for the same reason, as one row.
pub fn fold_arrays(jobs: Vec<Job>) -> Vec<Job> {
    let mut folded: Vec<Job> = Vec::new();
    let kind = |job: &Job| {
        (job.status.attempts.is_empty(), job.id.root(), job.state(), job.reason().replace("Priority", "Resources"))
    };
    for job in jobs {
        match folded.last_mut() {
            Some(last) if job.status.attempts.is_empty() && kind(last) == kind(&job) => {
                last.indices.extend(job.indices)
            }
            _ => folded.push(job),
        }
    }
    folded
}

/// Returns the jobs that one of Slurm's ids names: `12`, `12_3`, `12_[3-5]` or a member's number.
pub async fn find(client: &Client, me: &Me, id: &str) -> Result<Vec<Job>> {
    let (array, indices) = match id.split_once("_[") {
        Some((array, indices)) => (array, Some(indices.trim_end_matches(']').parse::<Array>()?.0.indices)),
        None => (id.trim_end_matches("_*"), None),
    };
    array
        .parse::<JobId>()
        .ok()
        .with_context(|| format!("{} is not a job's id; write one such as 12 or 12_3", quoted(id)))?;
    let mut found = match client.status_with(array, FreshnessQuery::QUICK).await {
        Err(error) if has_code(&error, RefusalKind::NotFound) => Vec::new(),
        found => vec![found?],
    };
    if found.first().is_some_and(|job| job.array.is_some()) {
        found = client.quick_jobs(&JobFilter { array: Some(array.to_owned()), ..JobFilter::default() }).await?;
    }
    let is_named = |job: &JobStatus| {
        indices.as_ref().is_none_or(|all| job.facts.array_index.is_some_and(|it| all.binary_search(&it).is_ok()))
    };
    found.into_iter().filter(is_named).map(|status| Job::new(status, me)).collect()
}

/// Returns the jobs with these ids, or with none those that pass `filter`. Then it applies the command line's filters.
pub async fn select(client: &Client, me: &Me, line: &Parsed, ids: &[&str], mut filter: JobFilter) -> Result<Vec<Job>> {
    let mut users: Vec<_> = line.list("user").into_iter().map(|user| me.in_allot(user)).collect();
    users.extend(line.has("me").then_some(&*me.name));
    let names = line.list("name");
    let nodes = hostlist::expand(&line.list("nodelist").join(","))?;
    let mut jobs = Vec::new();
    if ids.is_empty() {
        let only = |list: &[&str]| if let [one] = list { Some((*one).to_owned()) } else { None };
        filter.user = only(&users).or(filter.user);
        filter.name = only(&names).filter(|name| !name.contains(['*', '?']));
        jobs =
            client.quick_jobs(&filter).await?.into_iter().map(|status| Job::new(status, me)).collect::<Result<_>>()?;
    }
    for some in ids.chunks(8) {
        jobs.extend(
            futures_util::future::try_join_all(some.iter().map(|id| find(client, me, id))).await?.into_iter().flatten(),
        );
    }
    jobs.sort_by_key(|job| job.id);
    jobs.dedup_by_key(|job| job.id);
    let allows = |list: &[&str], value: &str| list.is_empty() || list.contains(&value);
    let (partitions, accounts) = (line.list("partition"), line.list("account"));
    jobs.retain(|job| {
        let facts = &job.status.facts;
        allows(&users, &facts.user)
            && allows(&names, &facts.name)
            && (allows(&partitions, job.partition()) || partitions.contains(&&*facts.allocation))
            && allows(&accounts, &facts.workspace)
            && (nodes.is_empty() || job.nodes().iter().any(|node| nodes.iter().any(|it| it == node)))
    });
    Ok(jobs)
}
