//! Schedulers that take time to decide. Each works from what it saw when it began, and commits when it has done.

use std::collections::{BTreeMap, VecDeque};

use allot_api::limits;
use allot_core::offers::{Answer, Framework, Notice};
use allot_core::resources::{Demand, Resources};
use allot_core::room::Room;
use allot_core::scheduler::TransactionOptions;
use allot_core::{JobId, NodeId, QueueId, Refusal, Span, Time};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::cell::{Cell, NO_CAP, Vacancies, WORKSPACE, scatter};
use super::{Design, Figures, Setting, Study};

const BATCH: usize = 0;
const SERVICE: usize = 1;
/// A job is abandoned after so many tries, or after the second number with no task placed. These are Omega's.
const TRIES: (u32, u32) = (1000, 100);

struct Job {
    workload: usize,
    submitted: Time,
    size: usize,
    unplaced: Vec<JobId>,
    tries: u32,
    first_look: Option<Time>,
    settled: Option<Time>,
}

struct Decision {
    job: usize,
    places: Vec<(JobId, NodeId)>,
}

struct Agent {
    name: String,
    queue: QueueId,
    line: VecDeque<usize>,
    /// While it decides: until when, and what it will then commit.
    deciding: Option<(Time, Vec<Decision>)>,
    /// The cell's touch count when it began.
    version: u64,
    offers: BTreeMap<NodeId, (Vec<u64>, Resources)>,
    wants_offers: bool,
    busy: Span,
}

pub struct Model<'a> {
    setting: &'a Setting,
    until: Time,
    cell: Cell,
    /// The batch schedulers, and then that of services unless there is only one.
    agents: Vec<Agent>,
    jobs: Vec<Job>,
    /// By workload: its next arrival in seconds, and dice of its own, so that every design meets the same jobs.
    arrivals: [(f64, ChaCha8Rng); 2],
    dice: ChaCha8Rng,
    /// By workload: those that met no conflict, and those that met one.
    transactions: [[u32; 2]; 2],
}

fn exponential(mean: f64, dice: &mut ChaCha8Rng) -> f64 {
    -mean * (1.0 - dice.random::<f64>()).ln()
}

impl<'a> Model<'a> {
    pub fn new(study: &Study, setting: &'a Setting) -> Result<Model<'a>, Refusal> {
        let dice_of = |stream: usize| {
            let mut dice = ChaCha8Rng::seed_from_u64(study.seed);
            dice.set_stream(stream as u64);
            dice
        };
        let (mut dice, design) = (dice_of(2), setting.design);
        let partitions = if design == Design::Partitioned { setting.schedulers } else { 0 };
        let mut cell = Cell::new(study, partitions, setting.workloads[SERVICE].size, &mut dice)?;
        let count = if matches!(design, Design::SinglePath | Design::Monolithic) { 1 } else { setting.schedulers + 1 };
        let agent = |number: u32| Agent {
            name: number.to_string(),
            queue: *cell.queues.get(number as usize + 1).unwrap_or(&cell.queues[0]),
            line: VecDeque::new(),
            deciding: None,
            version: 0,
            offers: BTreeMap::new(),
            wants_offers: false,
            busy: Span::ZERO,
        };
        let (agents, market) = (Vec::from_iter((0..count).map(agent)), cell.scheduler.market_mut());
        market.timeout = Span::FOREVER;
        for Agent { name, queue, .. } in agents.iter().filter(|_| design == Design::Offers) {
            market.join(
                name.as_str().into(),
                Framework { workspace: WORKSPACE.to_owned(), queue: *queue, ..Framework::default() },
            );
            market.suppress(name);
        }
        let arrivals = [BATCH, SERVICE].map(|workload| {
            let mut dice = dice_of(workload);
            (exponential(setting.workloads[workload].every, &mut dice), dice)
        });
        let until = Time(study.until.0.0);
        Ok(Model { setting, until, cell, agents, jobs: Vec::new(), arrivals, dice, transactions: [[0; 2]; 2] })
    }

    fn next_arrival(&self, workload: usize) -> Time {
        Time(Span::of_secs_f64(self.arrivals[workload].0).0)
    }

    pub fn run(mut self) -> Result<[Figures; 2], Refusal> {
        loop {
            let decisions = self.agents.iter().filter_map(|agent| Some(agent.deciding.as_ref()?.0));
            let others = [self.cell.next_ending(), self.cell.scheduler.next_deadline()].into_iter().flatten();
            let now = decisions.chain(others).fold(self.next_arrival(BATCH).min(self.next_arrival(SERVICE)), Time::min);
            if now > self.until {
                return Ok([BATCH, SERVICE].map(|workload| self.figures(workload)));
            }
            self.cell.advance(now);
            for workload in [BATCH, SERVICE] {
                while self.next_arrival(workload) <= now {
                    self.arrive(workload)?;
                }
            }
            (0..self.agents.len()).for_each(|agent| self.commit_if_due(agent));
            if self.setting.design == Design::Offers {
                self.hand_out_offers();
            }
            (0..self.agents.len()).for_each(|agent| self.begin_if_able(agent));
        }
    }

    fn agents_of(&self, workload: usize) -> std::ops::Range<usize> {
        if workload == BATCH { 0..self.setting.schedulers as usize } else { self.agents.len() - 1..self.agents.len() }
    }

    fn arrive(&mut self, workload: usize) -> Result<(), Refusal> {
        let (usual, agents) = (self.setting.workloads[workload], self.agents_of(workload));
        let (next, dice) = &mut self.arrivals[workload];
        let size = (exponential(usual.tasks, dice).round() as usize).clamp(1, limits::ARRAY_LENGTH);
        let duration = Span::of_secs_f64(exponential(usual.duration, dice));
        let agent = &mut self.agents[agents.start + (dice.random::<f64>() * agents.len() as f64) as usize];
        *next += exponential(usual.every, dice);
        let unplaced = self.cell.submit(&agent.name, agent.queue, usual.size, size as u32, duration)?;
        agent.line.push_back(self.jobs.len());
        self.jobs.push(Job {
            workload,
            submitted: self.cell.now,
            size,
            unplaced,
            tries: 0,
            first_look: None,
            settled: None,
        });
        Ok(())
    }

    /// A framework asks for offers only while it is idle and has work.
    fn hand_out_offers(&mut self) {
        let scheduler = &mut self.cell.scheduler;
        for agent in
            self.agents.iter_mut().filter(|it| it.deciding.is_none() && !it.line.is_empty() && !it.wants_offers)
        {
            scheduler.market_mut().revive(&agent.name);
            agent.wants_offers = true;
        }
        scheduler.make_offers(self.cell.now);
        for notice in scheduler.market_mut().take_notices() {
            let Notice::Offered(node, offer) = notice else { continue };
            let Some(agent) = self.agents.iter_mut().find(|agent| agent.name == *offer.framework) else { continue };
            let (ids, size) = agent.offers.entry(node).or_default();
            ids.push(offer.id);
            *size = *size + offer.size;
            scheduler.market_mut().suppress(&agent.name);
            agent.wants_offers = false;
        }
    }

    /// A framework goes on through its line for as long as its offers last. The others take one job at a time.
    fn begin_if_able(&mut self, number: usize) {
        let (agent, takes_offers) = (&mut self.agents[number], self.setting.design == Design::Offers);
        let is_able = agent.deciding.is_none() && !(takes_offers && agent.offers.is_empty());
        let Some(&first) = agent.line.front().filter(|_| is_able) else { return };
        let usual = self.setting.workloads[self.jobs[first].workload];
        let slots = |Resources { cpu, memory, .. }| {
            Room { cpu, memory, ..Room::default() }.slots(&Demand { size: usual.size, ..Demand::default() })
        };
        let mut vacancies: Vacancies = match takes_offers {
            true => agent.offers.iter().map(|(&node, &(_, size))| (node, slots(size))).collect(),
            false => self.cell.vacancies(agent.queue, usual.size),
        };
        let (mut done, mut decisions) = (self.cell.now, Vec::new());
        while let Some(job) = agent.line.pop_front_if(|_| decisions.is_empty() || takes_offers && !vacancies.is_empty())
        {
            let Job { unplaced, first_look, .. } = &mut self.jobs[job];
            first_look.get_or_insert(done);
            done = done + (usual.t_job + Span(usual.t_task.0.saturating_mul(unplaced.len() as u64))).max(Span(1));
            decisions.push(Decision { job, places: scatter(unplaced, &mut vacancies, &mut self.dice) });
        }
        agent.busy = agent.busy + (done.min(self.until) - self.cell.now);
        (agent.deciding, agent.version) = (Some((done, decisions)), self.cell.scheduler.cell().dirty_count());
    }

    fn commit_if_due(&mut self, number: usize) {
        let (agent, now, design) = (&mut self.agents[number], self.cell.now, self.setting.design);
        let Some((_, decisions)) = agent.deciding.take_if(|(done, _)| *done <= now) else { return };
        let mut started = match design {
            Design::Offers => answer_offers(&mut self.cell, agent, &decisions),
            _ => {
                let all_or_nothing = design == Design::SharedAllOrNothing;
                let unchanged_since = (design == Design::SharedCoarse).then_some(agent.version);
                self.cell.transact(
                    TransactionOptions { scheduler: &agent.name, cap: NO_CAP, all_or_nothing, unchanged_since },
                    &decisions[0].places,
                )
            }
        };
        started.sort_unstable();
        for Decision { job: number, places } in decisions {
            let (job, has_started) = (&mut self.jobs[number], |task: &JobId| started.binary_search(task).is_ok());
            if !places.is_empty() {
                self.transactions[job.workload][usize::from(!places.iter().all(|(task, _)| has_started(task)))] += 1;
            }
            job.unplaced.retain(|task| !has_started(task));
            job.tries += 1;
            if job.unplaced.is_empty() || job.tries >= if job.unplaced.len() == job.size { TRIES.1 } else { TRIES.0 } {
                job.unplaced.iter().for_each(|&task| self.cell.scheduler.cancel(now, task, "it was abandoned"));
                job.settled = Some(now);
            } else {
                agent.line.push_back(number);
            }
        }
    }

    fn figures(&self, workload: usize) -> Figures {
        let (jobs, agents) =
            (self.jobs.iter().filter(|job| job.workload == workload), &self.agents[self.agents_of(workload)]);
        let (count, [clean, conflicted]) = (jobs.clone().count(), self.transactions[workload]);
        let mean = |moment: fn(&Job) -> Option<Time>| {
            let times = jobs
                .clone()
                .map(|job| (moment(job).unwrap_or(Time::NEVER).min(self.until) - job.submitted).as_secs_f64());
            times.fold(0.0, |sum, time| sum + time) / count.max(1) as f64
        };
        let busy: f64 = agents.iter().map(|agent| agent.busy.0 as f64).sum();
        Figures {
            jobs: count,
            wait: mean(|job| job.first_look),
            placed_in: mean(|job| job.settled.filter(|_| job.unplaced.is_empty())),
            busyness: busy / agents.len() as f64 / self.until.0.max(1) as f64,
            conflict_fraction: f64::from(conflicted) / f64::from(clean.max(1)),
            abandoned: jobs.clone().filter(|job| job.settled.is_some() && !job.unplaced.is_empty()).count(),
            unplaced: jobs.clone().filter(|job| job.settled.is_none()).count(),
        }
    }
}

/// Returns the tasks that have started.
fn answer_offers(cell: &mut Cell, agent: &mut Agent, decisions: &[Decision]) -> Vec<JobId> {
    let (mut by_node, mut started) = (BTreeMap::<NodeId, Vec<JobId>>::new(), Vec::new());
    decisions.iter().flat_map(|it| &it.places).for_each(|&(task, node)| by_node.entry(node).or_default().push(task));
    for (node, (offers, _)) in std::mem::take(&mut agent.offers) {
        let answer = Answer { framework: &agent.name, node, offers: &offers, refuse_for: Span::ZERO };
        let tasks = by_node.remove(&node).unwrap_or_default();
        let results = cell.scheduler.answer_offers(cell.now, answer, &tasks);
        started.extend(tasks.into_iter().zip(results).filter_map(|(task, result)| result.ok().map(|()| task)));
    }
    cell.run(started)
}
