//! What a step's options ask for, given those of its job, and the variables of each of its tasks.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use allot_core::refusal::quoted;
use anyhow::{Context, Result, ensure};

use crate::slurm::agent::tasks;
use crate::slurm::allocation::{Allocation, set, text};
use crate::slurm::environment::{Export, Variables};
use crate::slurm::layout::{Share, StepGpus, StepRequest};
use crate::slurm::options::{self, Options};
use crate::slurm::wire::Task;
use crate::slurm::{hostlist, values};

pub struct Plan {
    pub request: StepRequest,
}

fn variable<'a>(variables: &'a Variables, name: &str) -> Option<&'a str> {
    variables.get(OsStr::new(name))?.to_str()
}

/// Returns the GPUs that an option asks for, or else those that the job's variables do.
fn step_gpus(job: &Allocation, options: &Options, variables: &Variables) -> Result<StepGpus> {
    let count = |name| Ok::<_, anyhow::Error>(options.parse(name, values::gpus)?.map(|(_, count)| count));
    let inherited = |name| variable(variables, name).and_then(|text| values::gpus(text).ok()).map(|(_, count)| count);
    let per_node = options.gpus_per_node()?.map(|(_, count)| count).or(options.has("gres").then_some(0));
    let choices = [
        count("gpus-per-task")?.map(StepGpus::PerTask),
        per_node.map(StepGpus::PerNode),
        count("gpus")?.map(StepGpus::Total),
        options.count("ntasks-per-gpu").map(StepGpus::TasksPerGpu),
        inherited("SLURM_GPUS_PER_TASK").map(StepGpus::PerTask),
        inherited("SLURM_NTASKS_PER_GPU").filter(|&each| each > 0).map(StepGpus::TasksPerGpu),
        inherited("SLURM_GPUS_PER_NODE").map(|gpus| StepGpus::PerNode(gpus.min(job.assignment.gpus))),
    ];
    Ok(choices.into_iter().flatten().next().unwrap_or(StepGpus::PerNode(job.assignment.gpus)))
}

impl Plan {
    pub fn new(job: &Allocation, options: &Options, variables: &Variables) -> Result<Plan> {
        let inherited = |name| variable(variables, name).and_then(|text| values::count(text).ok());
        let find = |name: &String| {
            job.node_named(name)
                .with_context(|| format!("the job has no node {}; name one in $SLURM_JOB_NODELIST", quoted(name)))
        };
        let mut named: Vec<usize> = options.hosts("nodelist")?.iter().map(find).collect::<Result<_>>()?;
        let mut seen = std::collections::BTreeSet::new();
        named.retain(|&node| seen.insert(node));
        let excluded: Vec<usize> = options.hosts("exclude")?.iter().filter_map(|name| job.node_named(name)).collect();
        let first = options.parse("relative", |text| Ok(text.parse::<usize>()?))?;
        let others: Vec<_> = (first.unwrap_or(0)..job.nodes.len())
            .filter(|node| !named.contains(node) && !excluded.contains(node))
            .collect();
        let available = named.len() + others.len();

        let per_node = options.count("ntasks-per-node");
        let mut tasks = options.count("ntasks").or(inherited("SLURM_NTASKS").filter(|_| per_node.is_none()));
        let range = options.parse("nodes", options::node_range)?;
        let most = range.map(|(_, most)| most).or(tasks.zip(per_node).map(|(all, each)| all.div_ceil(each)));
        let mut nodes =
            most.or(inherited("SLURM_JOB_NUM_NODES")).map_or(available, |most| available.min(most as usize));
        ensure!(
            nodes as u32 >= range.map_or(1, |(least, _)| least),
            "the step may use only {available} of the job's nodes; ask for fewer"
        );
        if options.has("pty") {
            ensure!(
                named.first().is_none_or(|&node| node == job.index),
                "--pty runs only on this node; use `allot exec {} --worker N`",
                job.id
            );
            (tasks, named) = (Some(1), vec![job.index]);
        }
        let tasks =
            tasks.unwrap_or(per_node.or(inherited("SLURM_NTASKS_PER_NODE")).unwrap_or(1).saturating_mul(nodes as u32));
        ensure!(
            u64::from(tasks) <= allot_api::limits::TASKS,
            "a step may have {} tasks; ask for fewer",
            allot_api::limits::TASKS
        );
        nodes = nodes.min(tasks as usize);

        let (memory, has) = (options.parse("mem", values::memory)?.unwrap_or(0), job.assignment.memory);
        ensure!(
            has == 0 || memory <= has,
            "the job has only {has} MiB on each node; ask for less, or make the job larger"
        );

        // The job's CPUs for each task hold unless the step has more tasks than they allow.
        let busiest = tasks.div_ceil(nodes as u32);
        let of_job =
            job.assignment.options.cpus_per_task.filter(|each| each.saturating_mul(busiest) <= job.assignment.cpus);
        let required = if first.is_some() { nodes } else { named.len().min(nodes) };
        if named.len() < nodes {
            named.extend(others);
        }
        let request = StepRequest {
            nodes,
            tasks,
            cpus_per_task: options.count("cpus-per-task").or(of_job).unwrap_or(1),
            gpus: step_gpus(job, options, variables)?,
            allowed: named,
            required,
            // A step that a task starts would otherwise wait for that very task.
            overlaps: options.has("overlap") || variable(variables, "SLURM_STEP_ID").is_some(),
            overcommits: options.has("overcommit"),
        };
        Ok(Plan { request })
    }

    /// Returns the GPUs of one task, of those that its step has on its node.
    fn bind(&self, options: &Options, share: &Share, local: usize) -> Vec<u32> {
        let gpus = &share.gpus;
        let binding = options.get("gpu-bind").map(|text| text.trim_start_matches("verbose,"));
        let (kind, value) = binding.map_or(("", ""), |text| text.split_once(':').unwrap_or((text, "")));
        let number = value.parse::<usize>().unwrap_or(1).max(1);
        let (first, count) = match (kind, self.request.gpus) {
            ("none", _) => return gpus.clone(),
            ("single", _) => (local / number, 1),
            ("per_task", _) => (local.saturating_mul(number), number),
            ("map_gpu", _) => {
                (value.split(',').cycle().nth(local).and_then(|place| place.parse().ok()).unwrap_or(local), 1)
            }
            (_, StepGpus::PerTask(each)) => (local * each as usize, each as usize),
            (_, StepGpus::TasksPerGpu(each)) => (local / each as usize, 1),
            _ => return gpus.clone(),
        };
        gpus.iter().cycle().skip(first % gpus.len().max(1)).take(count.min(gpus.len())).copied().collect()
    }

    /// Returns each task with its node, in the order of their ranks.
    pub fn tasks(
        &self,
        job: &Allocation,
        options: &Options,
        (step, shares): (u32, &[Share]),
        mut argv: Vec<OsString>,
        own: &Variables,
    ) -> Result<Vec<(usize, Task)>> {
        // A job that `srun` has made for itself is in that folder already.
        let is_whole_job = variable(own, "SLURM_STEP_ID").is_none() && job.assignment.options.is_srun;
        let folder = std::env::current_dir()?.join(options.get("chdir").filter(|_| !is_whole_job).unwrap_or("."));
        let folder: std::path::PathBuf = folder.components().collect();
        let search_path = own.get(OsStr::new("PATH")).cloned().unwrap_or_default();
        let mut places = std::env::split_paths(&search_path).chain([folder.clone()]).map(|place| place.join(&argv[0]));
        let is_program =
            |path: &std::path::PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
        if Path::new(&argv[0]).components().count() == 1
            && let Some(found) = places.find(is_program)
        {
            argv[0] = found.into();
        }

        let mut shared = Variables::new();
        job.describe(&mut shared);
        let Export { takes_all, named } = Export::parse(options.get("export"));
        let is_kept = |name: &OsString| {
            takes_all || name.as_encoded_bytes().starts_with(b"SLURM") || named.iter().any(|it| name == it.0)
        };
        shared.extend(own.clone().into_iter().filter(|(name, _)| is_kept(name)));
        shared.extend(named.iter().filter_map(|&(name, value)| Some((name.into(), value?.into()))));
        let names: Vec<_> = shares.iter().map(|share| &job.nodes[share.node].name).collect();
        let counts: Vec<_> = shares.iter().map(|share| share.tasks).collect();
        let is_cyclic = options.parse("distribution", options::is_cyclic)?.unwrap_or(false);
        let cpus_per_task = options.count("cpus-per-task");
        let first = &job.nodes[shares[0].node];
        let of_step = [
            ("STEP_ID STEPID", text(step)),
            ("STEP_NODELIST", text(hostlist::compress(&names))),
            ("NNODES STEP_NUM_NODES", text(shares.len())),
            ("NTASKS NPROCS STEP_NUM_TASKS", text(self.request.tasks)),
            ("TASKS_PER_NODE STEP_TASKS_PER_NODE", text(hostlist::counts(&counts))),
            ("LAUNCH_NODE_IPADDR SRUN_COMM_HOST", text(job.nodes[job.index].address.ip())),
            ("STEP_GPUS", None),
        ];
        set(&mut shared, of_step);
        shared.extend(cpus_per_task.map(|each| ("SLURM_CPUS_PER_TASK".into(), each.to_string().into())));
        shared.insert("PWD".into(), folder.clone().into());
        // With these, a bare torchrun joins the step's nodes.
        shared.insert("PET_NNODES".into(), shares.len().to_string().into());
        shared.insert("PET_MASTER_ADDR".into(), first.address.ip().to_string().into());
        let is_default = variable(own, "OMP_NUM_THREADS") == Some(&job.assignment.cpus.to_string());

        // Each entry is a task's place among the step's nodes, and its place on that node.
        let mut places: Vec<(usize, usize)> = counts
            .iter()
            .enumerate()
            .flat_map(|(node, &count)| (0..count as usize).map(move |local| (node, local)))
            .collect();
        if is_cyclic {
            places.sort_by_key(|&(node, local)| (local, node));
        }
        let mut ranks = vec![Vec::new(); shares.len()];
        for (rank, &(node, _)) in places.iter().enumerate() {
            ranks[node].push(rank.to_string());
        }
        let umask = crate::job_flags::umask().into();
        let task = |(rank, &(node, local)): (usize, &(usize, usize))| {
            let share = &shares[node];
            let is_exact = cpus_per_task.is_some() || options.has("exact") || options.has("exclusive");
            let cpus = if is_exact { share.cpus } else { job.assignment.cpus };
            let mut variables = shared.clone();
            let of_task = [
                ("PROCID", text(rank)),
                ("LOCALID", text(local)),
                ("NODEID", text(node)),
                ("GTIDS", text(ranks[node].join(","))),
                ("CPUS_ON_NODE", text(cpus)),
                ("GPUS_ON_NODE", text(share.gpus.len()).filter(|_| !share.gpus.is_empty())),
            ];
            set(&mut variables, of_task);
            variables.insert("SLURMD_NODENAME".into(), names[node].into());
            variables.insert("PET_NODE_RANK".into(), node.to_string().into());
            let gpus = self.bind(options, share, local);
            variables.insert("PET_NPROC_PER_NODE".into(), gpus.len().max(1).to_string().into());
            if is_default {
                variables.insert("OMP_NUM_THREADS".into(), (cpus / share.tasks).max(1).to_string().into());
            }
            let variables = variables.into_iter().collect();
            let limits = tasks::limits().into();
            (
                share.node,
                Task { step, argv: argv.clone(), folder: folder.clone().into(), variables, gpus, umask, limits },
            )
        };
        Ok(places.iter().enumerate().map(task).collect())
    }
}
