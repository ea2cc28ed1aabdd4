//! Models schedulers that take time to decide. Each works from the state it saw at the start, and commits at the end.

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
/// A job is abandoned after this many tries. Both limits are Omega's.
const MAX_TRIES: u32 = 1000;
/// A job with no task placed is abandoned after this many tries.
const MAX_TRIES_WITH_NONE_PLACED: u32 = 100;

struct Job {
    workload: usize,
    submitted: Time,
    size: usize,
    unplaced: Vec<JobId>,
    tries: u32,
    first_look: Option<Time>,
    /// When the job's last task was placed, or the job was abandoned.
    settled: Option<Time>,
}

struct Decision {
    job: usize,
    places: Vec<(JobId, NodeId)>,
}

/// One modelled scheduler.
struct Agent {
    name: String,
    queue: QueueId,
    backlog: VecDeque<usize>,
    /// The decision in progress: when it ends, and what will be committed then.
    deciding: Option<(Time, Vec<Decision>)>,
    /// The cell's dirty count when the decision began.
    version: u64,
    offers: BTreeMap<NodeId, (Vec<u64>, Resources)>,
    wants_offers: bool,
    busy: Span,
}

/// One run of one design.
pub struct Model<'a> {
    setting: &'a Setting,
    until: Time,
    cell: Cell,
    /// The batch schedulers followed by the service scheduler, or a single scheduler for both.
    agents: Vec<Agent>,
    jobs: Vec<Job>,
    /// Each workload's next arrival in seconds, and its own random stream, so that every design gets the same jobs.
    arrivals: [(f64, ChaCha8Rng); 2],
    rng: ChaCha8Rng,
    /// For each workload, the number of transactions without a conflict and the number with one.
    transactions: [[u32; 2]; 2],
}

fn exponential(mean: f64, rng: &mut ChaCha8Rng) -> f64 {
    -mean * (1.0 - rng.random::<f64>()).ln()
}

impl<'a> Model<'a> {
    pub fn new(study: &Study, setting: &'a Setting) -> Result<Model<'a>, Refusal> {
        let rng_of = |stream: usize| {
            let mut rng = ChaCha8Rng::seed_from_u64(study.seed);
            rng.set_stream(stream as u64);
            rng
        };
        let mut rng = rng_of(2);
        let design = setting.design;
        let partitions = if design == Design::Partitioned { setting.schedulers } else { 0 };
        let mut cell = Cell::new(study, partitions, setting.workloads[SERVICE].size, &mut rng)?;
        let count = if matches!(design, Design::SinglePath | Design::Monolithic) { 1 } else { setting.schedulers + 1 };
        let agent = |number: u32| Agent {
            name: number.to_string(),
            queue: *cell.queues.get(number as usize + 1).unwrap_or(&cell.queues[0]),
            backlog: VecDeque::new(),
            deciding: None,
            version: 0,
            offers: BTreeMap::new(),
            wants_offers: false,
            busy: Span::ZERO,
        };
        let agents: Vec<_> = (0..count).map(agent).collect();
        let market = cell.scheduler.market_mut();
        market.timeout = Span::FOREVER;
        for Agent { name, queue, .. } in agents.iter().filter(|_| design == Design::Offers) {
            market.join(
                name.as_str().into(),
                Framework { workspace: WORKSPACE.to_owned(), queue: *queue, ..Framework::default() },
            );
            market.suppress(name);
        }
        let arrivals = [BATCH, SERVICE].map(|workload| {
            let mut rng = rng_of(workload);
            (exponential(setting.workloads[workload].every, &mut rng), rng)
        });
        let until = Time(study.until.0.0);
        Ok(Model { setting, until, cell, agents, jobs: Vec::new(), arrivals, rng, transactions: [[0; 2]; 2] })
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
            for agent in 0..self.agents.len() {
                self.commit_if_due(agent);
            }
            if self.setting.design == Design::Offers {
                self.hand_out_offers();
            }
            for agent in 0..self.agents.len() {
                self.begin_if_able(agent);
            }
        }
    }

    fn agents_of(&self, workload: usize) -> std::ops::Range<usize> {
        if workload == BATCH { 0..self.setting.schedulers as usize } else { self.agents.len() - 1..self.agents.len() }
    }

    fn arrive(&mut self, workload: usize) -> Result<(), Refusal> {
        let params = self.setting.workloads[workload];
        let agents = self.agents_of(workload);
        let (next, rng) = &mut self.arrivals[workload];
        let size = (exponential(params.tasks, rng).round() as usize).clamp(1, limits::ARRAY_LENGTH);
        let duration = Span::of_secs_f64(exponential(params.duration, rng));
        let agent = &mut self.agents[agents.start + (rng.random::<f64>() * agents.len() as f64) as usize];
        *next += exponential(params.every, rng);
        let unplaced = self.cell.submit(&agent.name, agent.queue, params.size, size as u32, duration)?;
        agent.backlog.push_back(self.jobs.len());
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
        for agent in self
            .agents
            .iter_mut()
            .filter(|agent| agent.deciding.is_none() && !agent.backlog.is_empty() && !agent.wants_offers)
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

    /// Begins a decision if the agent can. A framework works through its backlog for as long as its offers last; other
    /// schedulers take one job at a time.
    fn begin_if_able(&mut self, number: usize) {
        let agent = &mut self.agents[number];
        let takes_offers = self.setting.design == Design::Offers;
        let is_able = agent.deciding.is_none() && !(takes_offers && agent.offers.is_empty());
        let Some(&first) = agent.backlog.front().filter(|_| is_able) else { return };
        let params = self.setting.workloads[self.jobs[first].workload];
        let slots = |Resources { cpu, memory, .. }| {
            Room { cpu, memory, ..Room::default() }.slots(&Demand { size: params.size, ..Demand::default() })
        };
        let mut vacancies: Vacancies = if takes_offers {
            agent.offers.iter().map(|(&node, &(_, size))| (node, slots(size))).collect()
        } else {
            self.cell.vacancies(agent.queue, params.size)
        };
        let mut done = self.cell.now;
        let mut decisions = Vec::new();
        while let Some(job) =
            agent.backlog.pop_front_if(|_| decisions.is_empty() || takes_offers && !vacancies.is_empty())
        {
            let Job { unplaced, first_look, .. } = &mut self.jobs[job];
            first_look.get_or_insert(done);
            done = done + (params.t_job + Span(params.t_task.0.saturating_mul(unplaced.len() as u64))).max(Span(1));
            decisions.push(Decision { job, places: scatter(unplaced, &mut vacancies, &mut self.rng) });
        }
        agent.busy = agent.busy + (done.min(self.until) - self.cell.now);
        agent.deciding = Some((done, decisions));
        agent.version = self.cell.scheduler.cell().dirty_count();
    }

    fn commit_if_due(&mut self, number: usize) {
        let agent = &mut self.agents[number];
        let now = self.cell.now;
        let design = self.setting.design;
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
            let job = &mut self.jobs[number];
            let has_started = |task: &JobId| started.binary_search(task).is_ok();
            if !places.is_empty() {
                self.transactions[job.workload][usize::from(!places.iter().all(|(task, _)| has_started(task)))] += 1;
            }
            job.unplaced.retain(|task| !has_started(task));
            job.tries += 1;
            let max_tries = if job.unplaced.len() == job.size { MAX_TRIES_WITH_NONE_PLACED } else { MAX_TRIES };
            if job.unplaced.is_empty() || job.tries >= max_tries {
                for &task in &job.unplaced {
                    self.cell.scheduler.cancel(now, task, "it was abandoned");
                }
                job.settled = Some(now);
            } else {
                agent.backlog.push_back(number);
            }
        }
    }

    fn figures(&self, workload: usize) -> Figures {
        let jobs = self.jobs.iter().filter(|job| job.workload == workload);
        let agents = &self.agents[self.agents_of(workload)];
        let count = jobs.clone().count();
        let [clean, conflicted] = self.transactions[workload];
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

/// Answers all of an agent's offers with its decisions, and returns the tasks that started.
fn answer_offers(cell: &mut Cell, agent: &mut Agent, decisions: &[Decision]) -> Vec<JobId> {
    let mut by_node = BTreeMap::<NodeId, Vec<JobId>>::new();
    for &(task, node) in decisions.iter().flat_map(|decision| &decision.places) {
        by_node.entry(node).or_default().push(task);
    }
    let mut started = Vec::new();
    for (node, (offers, _)) in std::mem::take(&mut agent.offers) {
        let answer = Answer { framework: &agent.name, node, offers: &offers, refuse_for: Span::ZERO };
        let tasks = by_node.remove(&node).unwrap_or_default();
        let results = cell.scheduler.answer_offers(cell.now, answer, &tasks);
        started.extend(tasks.into_iter().zip(results).filter_map(|(task, result)| result.ok().map(|()| task)));
    }
    cell.run(started)
}
