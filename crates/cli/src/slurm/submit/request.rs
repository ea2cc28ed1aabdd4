//! Turning the options of `sbatch`, `srun` or `salloc` into a job. Keys that the job has already are left as they are.

use std::collections::BTreeMap;

use allot_api::admin::{ServerStatus, WorkspaceStatus};
use allot_api::job::{Batch, JobFile};
use allot_api::node::NodeStatus;
use allot_api::query::FreshnessQuery;
use allot_api::status::Amounts;
use allot_api::value::*;
use allot_core::job::OnPreempt;
use allot_core::refusal::quoted;
use allot_core::units::{WHOLE, listing};
use allot_core::{RefusalKind, Span, Time};
use anyhow::{Context, Result, bail, ensure};

use super::size::{Size, Wanted};
use crate::client::{Client, has_code};
use crate::slurm::allocation::real_names;
use crate::slurm::options::{self, NOTICED, Options};
use crate::slurm::site::{self, Partition, Partitions};
use crate::slurm::{environment, getopt, values};

pub struct Request<'a> {
    pub client: &'a Client,
    pub options: &'a Options,
    pub job: &'a mut JobFile,
    /// Whether a partition that does not exist is passed over, as `allot submit` does.
    pub ignores_partition: bool,
    /// The options that have no effect, each with the reason.
    pub ignored: Vec<String>,
}

/// Returns the keys that `--dependency` stands for.
pub async fn dependencies(client: &Client, text: &str) -> Result<JobFile> {
    let mut keys = JobFile::default();
    for part in text.split_terminator(',') {
        let (kind, ids) = part.split_once(':').unwrap_or(("afterany", part));
        let key = match &*kind.to_lowercase() {
            _ if part == "singleton" => {
                keys.singleton = true;
                continue;
            }
            _ if part.contains('?') => bail!("allot has no `?` in --dependency; join them with commas to wait for all"),
            "afterok" => &mut keys.after,
            "afterany" => &mut keys.after_any,
            "afternotok" => &mut keys.after_failure,
            "aftercorr" => &mut keys.after_each,
            _ => bail!(
                "--dependency {} has no equivalent; use afterok, afterany, afternotok, aftercorr or singleton",
                quoted(part)
            ),
        };
        let mut all = Words::of(key).to_vec();
        for id in ids.split(':') {
            // A member of an array may be named by its plain number.
            match client.status_with(id.trim_end_matches("_*"), FreshnessQuery::NO_ESTIMATE).await {
                Err(error) if has_code(&error, RefusalKind::NotFound) => bail!("--dependency: {error}"),
                found => all.push(found.context("--dependency")?.facts.id),
            }
        }
        *key = Words::many(all);
    }
    Ok(keys)
}

/// Returns the `allocation` and the `queue` of a job in a partition.
pub fn destination(queue: &Partition) -> (Option<String>, Option<String>) {
    (Some(queue.allocation.clone()), queue.queue.clone())
}

impl Request<'_> {
    /// Fills in the job, and returns a notice of what is ignored.
    pub async fn fill(mut self) -> Result<Option<String>> {
        let noticed = self.options.names().filter(|name| getopt::has(&[NOTICED], name));
        self.ignored.extend(noticed.map(|name| format!("--{name}")));
        self.fill_plain_keys()?;
        self.fill_account().await?;
        let size = self.fill_place().await?;
        let waits = dependencies(self.client, self.options.get("dependency").unwrap_or_default()).await?;
        *self.job = waits.overlaid(std::mem::take(self.job));
        self.fill_mail().await?;
        crate::job_flags::add_inherited_settings(self.job)?;
        environment::export(self.job, self.options.get("export"));
        self.job.batch = Some(self.batch(size)?.into());
        Ok((!self.ignored.is_empty()).then(|| format!("these options are ignored: {}", self.ignored.join(", "))))
    }

    fn ignore(&mut self, name: &str, reason: &str) {
        let flag = format!("--{name}={}", self.options.get(name).unwrap_or_default());
        self.ignored.push(format!("{} ({reason})", quoted(&flag)));
    }

    fn fill_plain_keys(&mut self) -> Result<()> {
        let options = self.options;
        let array = |text: &str| Ok(text.trim_matches(['[', ']']).trim_end_matches("%0").parse()?);
        let begin = options.parse("begin", |text| values::moment(text, true))?;
        let wait = options.parse("immediate", |text| Ok(if text.is_empty() { 1 } else { values::count(text)? }))?;
        let on_preempt = [("no-requeue", OnPreempt::End), ("requeue", OnPreempt::Requeue)];
        let priority = options.get("qos").and_then(|name| name.parse().ok());
        if options.get("qos").is_some_and(|name| name != "normal") && priority.is_none() {
            self.ignore("qos", "no priority has that name");
        }
        let mut resources = BTreeMap::new();
        for (name, amount) in options.gres().filter(|(name, _)| *name != "gpu") {
            let invalid = || format!("--gres {} is not usable; write gpu:2, or NAME:COUNT", quoted(name));
            resources.insert(name.to_owned(), amount.parse().ok().with_context(invalid)?);
        }
        let keys = JobFile {
            name: options.text("job-name"),
            description: options.text("comment"),
            workdir: options.text("chdir"),
            // Slurm counts in whole minutes.
            time_limit: options
                .parse("time", values::time_limit)?
                .flatten()
                .map(|it| Duration(Span::secs(it.next_multiple_of(60)))),
            array: options.parse("array", array)?,
            hold: options.has("hold"),
            begin: begin.map(|at| Moment(Time(at.as_millisecond().max(0) as u64))),
            max_wait: wait.map(|seconds| Duration(Span::secs(seconds.into()))),
            on_preempt: on_preempt.into_iter().find(|(name, _)| options.has(name)).map(|it| OnPreemptName(it.1)),
            priority,
            resources,
            spread: true,
            ..JobFile::default()
        };
        *self.job = keys.overlaid(std::mem::take(self.job));
        Ok(())
    }

    async fn fill_account(&mut self) -> Result<()> {
        let Some(account) = self.options.get("account").filter(|_| self.job.workspace.is_none()) else { return Ok(()) };
        let workspaces: Vec<WorkspaceStatus> = self.client.get(&["workspaces"]).await?;
        match workspaces.into_iter().find(|workspace| workspace.name.eq_ignore_ascii_case(account)) {
            Some(workspace) => self.job.workspace = Some(workspace.name),
            None => self.ignore("account", "no workspace has that name"),
        }
        Ok(())
    }

    /// Returns the job's queue, which it is given if an option names it.
    async fn fill_partition(&mut self) -> Result<Option<Partition>> {
        let partitions = Partitions::load(self.client, self.job.workspace.as_deref()).await?;
        if let Some(own) = self.job.queue.as_ref().or(self.job.allocation.as_ref()) {
            return Ok(partitions.named(own).cloned());
        }
        let Some(names) = self.options.text("partition") else { return Ok(partitions.default().cloned()) };
        let Some(queue) = names.split(',').find_map(|name| partitions.named(name)) else {
            let known = listing(partitions.all.iter().map(|queue| &queue.name), "or");
            ensure!(self.ignores_partition, "there is no partition {}; use {known}", quoted(&names));
            self.ignore("partition", "no queue has that name");
            return Ok(partitions.default().cloned());
        };
        (self.job.allocation, self.job.queue) = destination(queue);
        Ok(Some(queue.clone()))
    }

    /// Leaves only the nodes that `--constraint` allows, and keeps the job to them.
    fn constrain(&mut self, nodes: &mut Vec<NodeStatus>) -> Result<()> {
        let Some(constraint) = self.options.text("constraint") else { return Ok(()) };
        let mut kept = Vec::new();
        for node in std::mem::take(nodes) {
            let mut has = |feature: &str| site::features(&node).any(|own| own.eq_ignore_ascii_case(feature));
            if site::satisfies(&constraint, &mut has)? {
                kept.push(node);
            }
        }
        ensure!(
            !kept.is_empty(),
            "no node that the job may use has features {}; `sinfo -N -o '%N %f'` lists them",
            quoted(&constraint)
        );
        self.job.nodes = Words::many(kept.iter().map(|node| node.name.clone()).collect());
        *nodes = kept;
        Ok(())
    }

    /// Sizes the job to fill the smallest kind of node that there are enough of, and keeps it off the other kinds.
    fn fill_nodes(&mut self, wanted: &Wanted, size: Size, nodes: &[(&NodeStatus, Amounts)]) -> Option<Amounts> {
        let kind = |node: &NodeStatus| {
            (node.size.gpus as u64, node.size.cpus as u64, node.size.memory >> 32, node.slices.len())
        };
        let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for entry in nodes.iter().filter(|(_, share)| wanted.fits(size, share)) {
            kinds.entry(kind(entry.0)).or_default().push(entry);
        }
        let all = || kinds.values().flatten().copied().collect();
        let chosen: Vec<_> = kinds.values().find(|kind| kind.len() >= size.nodes as usize).cloned().unwrap_or_else(all);
        if chosen.len() < nodes.len() && !chosen.is_empty() {
            self.job.nodes = Words::many(chosen.iter().map(|(node, _)| node.name.clone()).collect());
        }
        let least = |a: Amounts, b: Amounts| Amounts {
            gpus: a.gpus.min(b.gpus),
            cpus: a.cpus.min(b.cpus),
            memory: a.memory.min(b.memory),
        };
        chosen.into_iter().map(|(_, share)| *share).reduce(least)
    }

    async fn fill_place(&mut self) -> Result<Size> {
        let options = self.options;
        let mut wanted = Wanted::new(options)?;
        wanted.nodes = self.job.workers.as_ref().map(|own| (own.0, own.0)).or(wanted.nodes);
        wanted.gpus_per_node = self.job.gpus.as_ref().map(|own| own.0.div_ceil(WHOLE) as u32).or(wanted.gpus_per_node);
        let mut named = real_names([options.hosts("nodelist")?, options.hosts("nodefile")?].concat());
        named.dedup();
        let excluded = real_names(options.hosts("exclude")?);
        // As in recent releases of Slurm, `-N` may choose among more named nodes.
        let range = wanted.node_range(if wanted.nodes.is_some() { 0 } else { named.len() as u32 });
        ensure!(
            named.is_empty() || named.len() as u32 >= range.0,
            "--nodelist names fewer nodes than the job needs; name all {}",
            range.0
        );
        self.job.nodes = self.job.nodes.take().or(Words::many(named));
        self.job.exclude_nodes = self.job.exclude_nodes.take().or(Words::many(excluded));
        self.job.gpu_model = self.job.gpu_model.take().or(wanted.model.clone().map(Words::One));

        // The list of nodes may be long, so it is fetched only if it is needed.
        let is_exclusive = matches!(options.get("exclusive"), Some("" | "exclusive"));
        if options.has("exclusive") && !is_exclusive {
            self.ignore("exclusive", "other jobs may share its nodes");
        }
        let takes_whole = is_exclusive || wanted.takes_all_memory();
        let needs_nodes = range.0 < range.1 || takes_whole || options.has("constraint");
        let queue = if needs_nodes || options.has("partition") { self.fill_partition().await? } else { None };
        let mut nodes: Vec<NodeStatus> = if needs_nodes { self.client.get(&["nodes"]).await? } else { Vec::new() };
        let share = |node: &NodeStatus| site::share(node, queue.as_ref()?);
        let [only, excluded, models] = [&self.job.nodes, &self.job.exclude_nodes, &self.job.gpu_model].map(Words::of);
        let has_model = |node: &NodeStatus| {
            let wanted: Vec<String> = models.iter().map(|model| model.to_lowercase()).collect();
            node.gpu_model.iter().flat_map(|own| own.split(',')).any(|own| allot_core::gpu_model::accepts(&wanted, own))
        };
        nodes.retain(|node| {
            share(node).is_some()
                && (only.is_empty() || only.contains(&node.name))
                && !excluded.contains(&node.name)
                && (models.is_empty() || has_model(node))
        });
        self.constrain(&mut nodes)?;
        let nodes: Vec<_> = nodes.iter().filter_map(|node| Some((node, share(node)?))).collect();

        let mut size = wanted.on_fewest(range, &nodes.iter().map(|(_, share)| *share).collect::<Vec<_>>());
        let whole = if takes_whole { self.fill_nodes(&wanted, size, &nodes) } else { None };
        if let Some(whole) = whole.filter(|_| is_exclusive) {
            size = Size { cpus: whole.cpus as u64, gpus: whole.gpus as u64, ..size };
        }
        wanted.check(size)?;
        size.cpus = self.job.cpus.as_ref().map_or(size.cpus, |own| own.0.div_ceil(WHOLE));
        let memory = match whole {
            Some(whole) if wanted.takes_all_memory() => whole.memory >> 20 << 20,
            whole => wanted.memory(size).min(whole.map_or(u64::MAX, |whole| whole.memory)),
        };
        let job = &mut *self.job;
        job.workers = Some(size.nodes.to_string().parse()?);
        if job.instance_type.is_none() {
            let sets_cpus = size.cpus > 1 || options.has("cpus-per-task");
            job.gpus = job.gpus.take().or((size.gpus > 0).then_some(Gpus(size.gpus.saturating_mul(WHOLE))));
            job.cpus = job.cpus.take().or(sets_cpus.then_some(Cpus(size.cpus.saturating_mul(WHOLE))));
            job.memory = job.memory.take().or((memory > 0).then_some(Memory(memory)));
        }
        Ok(size)
    }

    async fn fill_mail(&mut self) -> Result<()> {
        let occasions = self.options.parse("mail-type", options::occasions)?.unwrap_or_default();
        if occasions.is_empty() || self.job.notify.is_some() {
            return Ok(());
        }
        let addresses = self.options.get("mail-user").unwrap_or_default().split(',');
        let is_mail = |word: &&str| !word.contains("://") && allot_api::notify::Destination::parse(word).is_ok();
        let addresses: Vec<_> = addresses.filter(is_mail).collect();
        if addresses.is_empty() {
            self.ignore("mail-type", "--mail-user gives no address");
        } else if !self.client.get::<ServerStatus>(&["server"]).await?.sends_mail {
            self.ignore("mail-type", "the server sends no mail");
        } else {
            self.job.notify = Words::many(addresses.into_iter().chain(occasions).map(str::to_owned).collect());
        }
        Ok(())
    }

    fn batch(&self, size: Size) -> Result<Batch> {
        let options = self.options;
        Ok(Batch {
            tasks: size.tasks,
            tasks_per_node: options.count("ntasks-per-node"),
            tasks_per_gpu: options.count("ntasks-per-gpu"),
            cpus_per_task: options.count("cpus-per-task"),
            cpus_per_gpu: options.count("cpus-per-gpu"),
            gpus: options.text("gpus"),
            gpus_per_node: options.text("gpus-per-node"),
            gpus_per_task: options.text("gpus-per-task"),
            gpu_bind: options.text("gpu-bind"),
            is_srun: false,
            array: None,
            mem_per_cpu: options.parse("mem-per-cpu", values::memory)?,
            mem_per_gpu: options.parse("mem-per-gpu", values::memory)?,
            distribution: options.text("distribution"),
            overcommit: options.has("overcommit"),
            constraint: options.text("constraint"),
            dependency: options.text("dependency"),
            // The values may be secrets.
            export: options.get("export").map(environment::without_values),
            input: options.text("input"),
            output: options.text("output"),
            error: options.text("error"),
            default_output: true,
            append: options.parse("open-mode", options::appends)?,
            signal: options.parse("signal", options::signal)?,
            submit_dir: std::env::current_dir()?.to_string_lossy().into_owned(),
            submit_host: allot_executor::host::name(),
        })
    }
}
