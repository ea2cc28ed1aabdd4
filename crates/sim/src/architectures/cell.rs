//! Wraps the real scheduling core with tasks that only take time, and the random placement that all designs share.

use std::collections::{BTreeMap, BTreeSet};

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_core::directive::Report;
use allot_core::edit::Edit;
use allot_core::job::WorkerEnd;
use allot_core::layout::{Defaults, InstanceType};
use allot_core::resources::{Demand, Resources};
use allot_core::scheduler::{ArraySpec, Proposal, Request, TransactionOptions};
use allot_core::{AllocationId, JobId, NodeId, QueueId, Refusal, Scheduler, Span, Time, WorkerId};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::Study;
use crate::events::USER;

pub const WORKSPACE: &str = "default";
pub const NO_CAP: Resources = Resources { gpu: u64::MAX, cpu: u64::MAX, memory: u64::MAX };

/// A list of nodes, each with the number of further tasks that fit on it.
pub type Vacancies = Vec<(NodeId, u32)>;

/// Places each task on a random machine that has room, until the room runs out.
pub fn scatter(tasks: &[JobId], vacancies: &mut Vacancies, rng: &mut ChaCha8Rng) -> Vec<(JobId, NodeId)> {
    vacancies.retain(|&(_, slots)| slots > 0);
    let place = |&task| {
        if vacancies.is_empty() {
            return None;
        }
        let at = rng.random_range(0..vacancies.len());
        let (node, slots) = vacancies[at];
        if slots == 1 {
            vacancies.swap_remove(at);
        } else {
            vacancies[at].1 -= 1;
        }
        Some((task, node))
    };
    tasks.iter().map_while(place).collect()
}

/// The cluster that the modelled schedulers compete for.
pub struct Cell {
    pub scheduler: Scheduler,
    pub now: Time,
    /// The queue `default`, followed by one queue for each partition.
    pub queues: Vec<QueueId>,
    endings: BTreeSet<(Time, JobId)>,
    /// The task duration of each array.
    durations: BTreeMap<JobId, Span>,
}

impl Cell {
    /// Builds a prefilled cell with `partitions` queues for batch jobs. The queue `default` has the other machines.
    pub fn new(study: &Study, partitions: u32, filler: Resources, rng: &mut ChaCha8Rng) -> Result<Cell, Refusal> {
        let Study { machines, cpus, memory, .. } = study;
        let partition = |number: u32| {
            let own = (1..=study.batch_machines()).filter(|node| node % partitions == number);
            format!(
                "{{name: batch{number}, nodes: [{}], workspaces: [{WORKSPACE}]}}, ",
                String::from_iter(own.map(|node| format!("m-{node}, ")))
            )
        };
        let text = format!(
            "{{nodes: [{{name: m, count: {machines}, cpus: {cpus}, memory: {memory}}}], \
             allocations: [{{name: main, workspaces: [{WORKSPACE}], queues: [{}]}}]}}",
            String::from_iter((0..partitions).map(partition))
        );
        let spec = parse::yaml::<ClusterFile>(&text, "the cell")?.spec()?;
        let mut scheduler = Scheduler::default();
        let layout = Edit::Apply { spec, prune: false }.perform(scheduler.cell(), &[], USER, Time(0))?;
        let names = ["default".to_owned()].into_iter().chain((0..partitions).map(|number| format!("batch{number}")));
        let queues = names.map(|name| layout.queue_named(AllocationId(0), &name)).collect::<Result<Vec<_>, _>>()?;
        scheduler.reconfigure(Time(0), layout, false)?;
        let mut cell = Cell {
            scheduler,
            now: Time(0),
            queues: queues.clone(),
            endings: BTreeSet::new(),
            durations: BTreeMap::new(),
        };
        for queue in queues {
            let count = cell.scheduler.cell().queue(queue).size.part(study.prefill.0, 1_000_000).cpu / filler.cpu;
            let tasks = cell.submit("prefill", queue, filler, count as u32, Span::FOREVER)?;
            let places = scatter(&tasks, &mut cell.vacancies(queue, filler), rng);
            cell.transact(
                TransactionOptions { scheduler: "prefill", cap: NO_CAP, all_or_nothing: false, unchanged_since: None },
                &places,
            );
        }
        Ok(cell)
    }

    /// Submits an array of `tasks` tasks for the named scheduler to place, and returns their ids.
    pub fn submit(
        &mut self,
        scheduler: &str,
        queue: QueueId,
        size: Resources,
        tasks: u32,
        duration: Span,
    ) -> Result<Vec<JobId>, Refusal> {
        if tasks == 0 {
            return Ok(Vec::new());
        }
        let request = Request {
            scheduler: Some(scheduler.into()),
            workspace: Some(WORKSPACE.to_owned()),
            destination: Defaults { allocation: None, queue: Some(self.scheduler.cell().layout()[queue].name.clone()) },
            size: InstanceType { cpu: Some(size.cpu), memory: Some(size.memory), ..InstanceType::default() },
            array: Some(ArraySpec { indices: (0..tasks).collect(), limit: None }),
            ..Request::default()
        };
        let array = self.scheduler.submit(self.now, request, |_| Vec::new())?;
        self.durations.insert(array, duration);
        Ok((0..tasks).map(|index| array.member(index)).collect())
    }

    pub fn vacancies(&mut self, queue: QueueId, size: Resources) -> Vacancies {
        let demand = Demand { size, ..Demand::default() };
        let rooms = self.scheduler.free_rooms(queue, self.now);
        let classes =
            rooms.classes().map(|(class, nodes)| (class.room.slots(&demand), nodes)).filter(|&(slots, _)| slots > 0);
        classes.flat_map(|(slots, nodes)| nodes.iter().map(move |&node| (node, slots))).collect()
    }

    /// Commits the placements as one transaction, and returns the tasks that started.
    pub fn transact(&mut self, options: TransactionOptions, places: &[(JobId, NodeId)]) -> Vec<JobId> {
        let proposal = |&(job, node)| Proposal { job, workers: vec![(node, None)], evict: BTreeSet::new() };
        let proposals: Vec<_> = places.iter().map(proposal).collect();
        let results = self.scheduler.transact(self.now, options, &proposals);
        self.run(places.iter().zip(results).filter_map(|(&(task, _), result)| result.ok().map(|_| task)).collect())
    }

    /// Schedules the endings of tasks that have just started, and returns the same tasks.
    pub fn run(&mut self, tasks: Vec<JobId>) -> Vec<JobId> {
        self.endings.extend(tasks.iter().map(|task| (self.now + self.durations[&task.root()], *task)));
        tasks
    }

    pub fn next_ending(&self) -> Option<Time> {
        self.endings.first().map(|&(at, _)| at)
    }

    /// Moves the clock to `to`, and ends the tasks that are due.
    pub fn advance(&mut self, to: Time) {
        self.now = to;
        self.scheduler.take_outbox();
        while let Some((at, job)) = self.endings.first().copied().filter(|&(at, _)| at <= to) {
            self.endings.pop_first();
            let end = WorkerEnd::Exited { code: 0, signalled: false, note: None };
            self.scheduler.report(to, Report::Ended { worker: WorkerId { job, attempt: 1, worker: 0 }, at, end });
        }
    }
}
