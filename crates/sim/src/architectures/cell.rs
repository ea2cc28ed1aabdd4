//! The real core with tasks that only take time, and the one way of placing them that all designs share.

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

/// Nodes, each with how many more tasks it takes.
pub type Vacancies = Vec<(NodeId, u32)>;

/// Each task on a machine drawn from those with room, as far as there is any.
pub fn scatter(tasks: &[JobId], vacancies: &mut Vacancies, dice: &mut ChaCha8Rng) -> Vec<(JobId, NodeId)> {
    vacancies.retain(|&(_, slots)| slots > 0);
    let place = |&task| {
        let at = (!vacancies.is_empty()).then(|| dice.random_range(0..vacancies.len()))?;
        let (node, slots) = vacancies[at];
        match slots {
            1 => _ = vacancies.swap_remove(at),
            _ => vacancies[at].1 -= 1,
        }
        Some((task, node))
    };
    tasks.iter().map_while(place).collect()
}

pub struct Cell {
    pub scheduler: Scheduler,
    pub now: Time,
    /// `default`, and then the partitions.
    pub queues: Vec<QueueId>,
    endings: BTreeSet<(Time, JobId)>,
    /// By array.
    durations: BTreeMap<JobId, Span>,
}

impl Cell {
    /// With so many partitions for batch jobs, each a queue. `default` has the rest.
    pub fn new(study: &Study, partitions: u32, filler: Resources, dice: &mut ChaCha8Rng) -> Result<Cell, Refusal> {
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
        let (spec, mut scheduler) = (parse::yaml::<ClusterFile>(&text, "the cell")?.spec()?, Scheduler::default());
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
            let places = scatter(&tasks, &mut cell.vacancies(queue, filler), dice);
            cell.transact(
                TransactionOptions { scheduler: "prefill", cap: NO_CAP, all_or_nothing: false, unchanged_since: None },
                &places,
            );
        }
        Ok(cell)
    }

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
        let (demand, rooms) = (Demand { size, ..Demand::default() }, self.scheduler.free_rooms(queue, self.now));
        let classes =
            rooms.classes().map(|(class, nodes)| (class.room.slots(&demand), nodes)).filter(|&(slots, _)| slots > 0);
        classes.flat_map(|(slots, nodes)| nodes.iter().map(move |&node| (node, slots))).collect()
    }

    /// Returns the tasks that it has started.
    pub fn transact(&mut self, terms: TransactionOptions, places: &[(JobId, NodeId)]) -> Vec<JobId> {
        let proposal = |&(job, node)| Proposal { job, workers: vec![(node, None)], evict: BTreeSet::new() };
        let results = self.scheduler.transact(self.now, terms, &Vec::from_iter(places.iter().map(proposal)));
        self.run(places.iter().zip(results).filter_map(|(&(task, _), result)| result.ok().map(|_| task)).collect())
    }

    /// For tasks that have just started, which it returns.
    pub fn run(&mut self, tasks: Vec<JobId>) -> Vec<JobId> {
        self.endings.extend(tasks.iter().map(|task| (self.now + self.durations[&task.root()], *task)));
        tasks
    }

    pub fn next_ending(&self) -> Option<Time> {
        self.endings.first().map(|&(at, _)| at)
    }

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
