//! How many nodes and tasks a job's options ask for, and what each node must have.

use allot_api::status::Amounts;
use anyhow::{Result, ensure};

use crate::slurm::options::{self, Options};
use crate::slurm::values;

/// The options that decide a job's size.
pub struct Wanted {
    pub nodes: Option<(u32, u32)>,
    tasks: Option<u32>,
    tasks_per_node: Option<u32>,
    tasks_per_gpu: Option<u32>,
    cpus_per_task: Option<u32>,
    cpus_per_gpu: Option<u32>,
    least_cpus: u32,
    overcommit: bool,
    gpus: Option<u32>,
    pub gpus_per_node: Option<u32>,
    gpus_per_task: Option<u32>,
    pub model: Option<String>,
    /// The MiB for each node, for each CPU and for each GPU.
    memory: [Option<u64>; 3],
}

/// A job's size. Its workers are alike, so each has what the busiest needs.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub nodes: u32,
    /// This is `None` if no option asks for tasks.
    pub tasks: Option<u32>,
    pub cpus: u64,
    pub gpus: u64,
}

impl Wanted {
    pub fn new(options: &Options) -> Result<Wanted> {
        let gpus = [
            options.parse("gpus", values::gpus)?,
            options.gpus_per_node()?,
            options.parse("gpus-per-task", values::gpus)?,
        ];
        let model = gpus.iter().flatten().find_map(|(model, _)| model.clone());
        let [gpus, gpus_per_node, gpus_per_task] = gpus.map(|given| given.map(|it| it.1).filter(|&count| count > 0));
        let wanted = Wanted {
            nodes: options.parse("nodes", options::node_range)?,
            tasks: options.count("ntasks"),
            tasks_per_node: options.count("ntasks-per-node"),
            tasks_per_gpu: options.count("ntasks-per-gpu"),
            cpus_per_task: options.count("cpus-per-task"),
            cpus_per_gpu: options.count("cpus-per-gpu"),
            least_cpus: options.count("mincpus").unwrap_or(1),
            overcommit: options.has("overcommit"),
            gpus,
            gpus_per_node,
            gpus_per_task,
            model,
            memory: options::MEMORY.map(|name| options.get(name).and_then(|text| values::memory(text).ok())),
        };
        for (one, other) in [("cpus-per-gpu", "cpus-per-task"), ("ntasks-per-gpu", "gpus-per-task")] {
            ensure!(!options.has(one) || !options.has(other), "--{one} cannot go with --{other}; give one of them");
        }
        Ok(wanted)
    }

    /// Returns the tasks that the options give without regard to the number of nodes.
    fn total_tasks(&self) -> Option<u32> {
        let of_gpus = |gpus: u32| {
            self.tasks_per_gpu.map(|each| gpus.saturating_mul(each)).or(self.gpus_per_task.map(|each| gpus / each))
        };
        self.tasks.or(self.gpus.and_then(of_gpus)).map(|tasks| tasks.max(1))
    }

    /// Returns the fewest nodes that the job can have, and the most.
    pub fn node_range(&self, named: u32) -> (u32, u32) {
        let tasks = self.total_tasks();
        let for_tasks = tasks.zip(self.tasks_per_node).map(|(all, each)| all.div_ceil(each));
        let for_gpus = self.gpus.or(tasks.zip(self.gpus_per_task).map(|(tasks, each)| tasks.saturating_mul(each)));
        let for_gpus = for_gpus.zip(self.gpus_per_node).map(|(all, each)| all.div_ceil(each));
        let (least, most) = self.nodes.unwrap_or((1, tasks.or(self.gpus).unwrap_or(1)));
        let least = least.max(named);
        let most = most.max(least).min(tasks.unwrap_or(u32::MAX));
        (least.max(for_tasks.max(for_gpus).unwrap_or(1)).min(most), most)
    }

    pub fn on(&self, nodes: u32) -> Size {
        let of_gpus = |gpus: u32| {
            self.tasks_per_gpu
                .map(|each| gpus.saturating_mul(each))
                .or(self.gpus_per_task.map(|each| (gpus / each).max(1)))
        };
        let on_each = self.tasks_per_node.or(self.gpus_per_node.and_then(of_gpus));
        let on_each = on_each.or(self.gpus_per_task.map(|_| 1));
        let tasks = self.total_tasks().or(on_each.map(|each| each.saturating_mul(nodes)));
        let busiest = tasks.map_or(1, |tasks| tasks.div_ceil(nodes));
        let for_tasks = self
            .tasks_per_gpu
            .map(|each| busiest.div_ceil(each))
            .or(self.gpus_per_task.map(|each| each.saturating_mul(busiest)));
        let gpus =
            u64::from(self.gpus_per_node.or(self.gpus.map(|all| all.div_ceil(nodes))).max(for_tasks).unwrap_or(0));
        let running = if self.overcommit { 1 } else { u64::from(busiest) };
        let cpus = (running * u64::from(self.cpus_per_task.unwrap_or(1)))
            .max(gpus * u64::from(self.cpus_per_gpu.unwrap_or(0)));
        Size { nodes, tasks, cpus: cpus.max(self.least_cpus.into()), gpus }
    }

    /// Refuses options that no size could meet together.
    pub fn check(&self, Size { nodes, tasks, gpus, .. }: Size) -> Result<()> {
        let tasks = tasks.unwrap_or(nodes);
        if let Some(each) = self.tasks_per_node {
            ensure!(
                tasks.div_ceil(nodes) <= each,
                "{tasks} tasks do not fit {nodes} nodes of {each}; ask for more nodes"
            );
        }
        if let Some(all) = self.gpus {
            ensure!(all >= nodes, "--gpus={all} leaves some of {nodes} nodes without one; ask for more");
            let agrees = self.gpus_per_task.is_none_or(|each| each.saturating_mul(tasks) == all);
            ensure!(agrees, "--gpus={all} is not --gpus-per-task for {tasks} tasks; give one of them");
        }
        let has_count = self.tasks_per_gpu.is_none() || self.tasks.or(self.gpus).or(self.gpus_per_node).is_some();
        ensure!(
            has_count && (self.memory[2].is_none() || gpus > 0),
            "an option is for each GPU, and no GPU is asked for; add --gpus"
        );
        Ok(())
    }

    /// Whether the job asks for all of each node's memory.
    pub fn takes_all_memory(&self) -> bool {
        self.memory.contains(&Some(0))
    }

    /// Returns the bytes for each node.
    pub fn memory(&self, size: Size) -> u64 {
        let amounts = self.memory.iter().zip([1, size.cpus, size.gpus]);
        amounts.filter_map(|(&each, times)| Some(each?.saturating_mul(times))).sum::<u64>().saturating_mul(1 << 20)
    }

    pub fn fits(&self, size: Size, node: &Amounts) -> bool {
        size.cpus as f64 <= node.cpus && size.gpus as f64 <= node.gpus && self.memory(size) <= node.memory
    }

    /// Returns the size on the fewest of these nodes that hold the job. If none do, the server's refusal will say why.
    pub fn on_fewest(&self, (least, most): (u32, u32), nodes: &[Amounts]) -> Size {
        let mut sizes = (least..=most.min(nodes.len() as u32)).map(|count| self.on(count));
        let is_held = |&size: &Size| nodes.iter().filter(|node| self.fits(size, node)).count() >= size.nodes as usize;
        sizes.find(is_held).unwrap_or(self.on(least))
    }
}
