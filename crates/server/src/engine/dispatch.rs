//! Passing the core's directives to the executor.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use allot_api::job::sweep::{PARAMETER_PREFIX, Point, substitute};
use allot_api::job::{Environment, JobDetails};
use allot_core::directive::{Directive, Report};
use allot_core::job::{Job, Phase, State, StopCause, WorkerEnd};
use allot_core::{JobId, Span, Time, WorkerId};
use allot_executor::{Launch, LaunchWorker, Program, Reports, StopIntent, agent};
use allot_store::{PendingRecords, Reader, Submitted};

use super::EngineState;
use super::masters::ServerAddress;

/// How many commands are cached, for arrays and for jobs that start at once. The rest stay on disk, since the commands
/// and environments of a hundred thousand waiting jobs would not fit in memory.
const COMMANDS_KEPT: usize = 64;

pub struct Dispatcher {
    reports: Reports,
    address: ServerAddress,
    commands: BTreeMap<JobId, Command>,
}

/// What the launches of a job or an array have in common.
struct Command {
    /// The error says why the stored request cannot be read.
    details: Result<JobDetails, String>,
    environment: Environment,
}

impl Command {
    async fn load(reader: &Reader, root: JobId) -> allot_store::Result<Command> {
        let (request, mut environment) = reader.submission(root).await?;
        let details = request.details().map_err(|error| error.to_string());
        let mut endings = Vec::new();
        for parent in details.iter().flat_map(|details| &details.after_any).filter_map(|id| id.parse::<JobId>().ok()) {
            // An array has succeeded only if all its members have, and a job that has expired has no state.
            let states = reader.states(parent).await?;
            let state = states.keys().find(|&&state| state != State::Succeeded).or(states.keys().next());
            endings.push(format!("{parent}={}", state.map_or("unknown", |state| state.name())));
        }
        if !endings.is_empty() {
            environment.stated.insert("ALLOT_AFTER_ANY".to_owned(), endings.join(","));
        }
        Ok(Command { details, environment })
    }
}

/// Puts the parameters of a member of a sweep in its command and its environment.
fn apply_parameters(point: &Point, program: &mut Program, environment: &mut Environment) {
    for text in program.argv.iter_mut().chain(environment.stated.values_mut()).chain(&mut program.output) {
        *text = substitute(text, point);
    }
    environment
        .stated
        .extend(point.iter().map(|(name, value)| (format!("{PARAMETER_PREFIX}{name}"), (*value).to_owned())));
}

impl Dispatcher {
    pub fn new(reports: Reports, address: ServerAddress) -> Dispatcher {
        Dispatcher { reports, address, commands: BTreeMap::new() }
    }

    pub fn remember(&mut self, stored: PendingRecords) {
        for (id, Submitted { request, environment, .. }) in stored.submitted {
            // How its parents end is looked up when it starts.
            if let Some(details) = request.details().ok().filter(|details| details.after_any.is_empty()) {
                self.commands.insert(id, Command { details: Ok(details), environment });
            }
        }
        for id in stored.updated.keys() {
            self.commands.remove(id);
        }
    }

    /// Passes directives to the executor. After an error some jobs have not been launched, so the standing directives
    /// must be dispatched later.
    pub async fn dispatch(
        &mut self,
        state: &EngineState,
        reader: &Reader,
        directives: &[Directive],
    ) -> allot_store::Result<()> {
        let cell = state.scheduler.cell();
        let executor = &state.executor;
        let mut outcome = Ok(());
        for &directive in directives {
            let mut to_launch = None;
            match directive {
                Directive::Stop { worker, kill_at } => stop(state, worker, kill_at),
                Directive::Kill { worker } => executor.ensure_killed(worker),
                Directive::Warn { worker } => executor.ensure_warned(worker),
                Directive::Probe { job } => to_launch = cell.job(job).filter(|job| job.is_pending()),
                Directive::Start { job, attempt } => {
                    // An attempt that was evicted in the same batch is never launched. Its stop directive ends it.
                    let is_open =
                        |job: &Job| job.attempt().is_some_and(|open| open.number == attempt && open.stop.is_none());
                    let lacks_workers = |job: &Job| job.live_workers().any(|(worker, _)| !executor.knows(worker));
                    to_launch = cell.job(job).filter(|job| is_open(job) && lacks_workers(job));
                }
            }
            // One unreadable record must not block the rest, but if the database is down each launch would wait for it.
            let is_database_down = matches!(outcome, Err(allot_store::Error::Timeout));
            if let Some(job) = to_launch
                && !is_database_down
            {
                outcome = self.launch(state, reader, job).await.and(outcome);
            }
        }
        self.commands.retain(|&root, _| !cell.is_over(root));
        // The oldest are the nearest to the front of their queues.
        while self.commands.len() > COMMANDS_KEPT {
            self.commands.pop_last();
        }
        outcome
    }

    /// Starts the open attempt. For a job that is pending, it probes with the last attempt.
    async fn launch(&mut self, state: &EngineState, reader: &Reader, job: &Job) -> allot_store::Result<()> {
        let cell = state.scheduler.cell();
        let Some(attempt) = job.attempts.last() else { return Ok(()) };
        let mut program = Program::default();
        let mut environment = Cow::Owned(Environment::default());
        if !job.is_external() {
            let command = match self.commands.entry(job.id.root()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(entry) => entry.insert(Command::load(reader, job.id.root()).await?),
            };
            environment = Cow::Borrowed(&command.environment);
            match &command.details {
                Ok(details) => {
                    program = Program::of_job(job.id, details, state.registry.run_as(&job.spec.user));
                    if let Some(index) = job.id.array_index().filter(|_| !details.sweep.is_empty()) {
                        apply_parameters(&details.sweep.point(index), &mut program, environment.to_mut());
                    }
                    if let Some(assignment) = super::batch::assignment(state, &self.address, job, details) {
                        environment.to_mut().stated.insert(agent::ASSIGNMENT.to_owned(), assignment);
                    }
                }
                Err(error) => {
                    let end = WorkerEnd::Unlaunchable { code: 125, cause: format!("{error}; submit it afresh") };
                    for (worker, _) in job.live_workers() {
                        _ = self.reports.send(Report::Ended { worker, at: state.now, end: end.clone() });
                    }
                    return Ok(());
                }
            }
        }
        let with_token = self.address.with_token(&state.key, job, &environment);
        let workers = (0..).zip(&attempt.workers).filter(|(_, worker)| job.is_pending() || worker.end().is_none());
        let workers = workers.map(|(number, worker)| LaunchWorker {
            number,
            machine: &cell.layout()[worker.placement.node].machine,
            demand: &job.spec.shape.groups[usize::from(worker.placement.group)].demand,
            gpus: &worker.placement.gpus,
            has_started: worker.phase != Phase::Starting,
        });
        let launch = Launch {
            job,
            attempt: attempt.number,
            program: &program,
            environment: with_token.as_ref().unwrap_or(&environment),
            grace: cell.grace(job),
            workers: workers.collect(),
        };
        if job.is_pending() {
            state.executor.probe(launch);
        } else {
            state.executor.ensure_running(launch);
        }
        Ok(())
    }
}

fn stop(state: &EngineState, worker: WorkerId, kill_at: Time) {
    let stop = state.scheduler.cell().job(worker.job).and_then(|job| job.attempt()?.stop.as_ref());
    let intent = match stop.map(|stop| &stop.cause) {
        Some(StopCause::Cancel(_) | StopCause::TimeLimit | StopCause::Idle(_)) => StopIntent::Final,
        _ => StopIntent::Disruption,
    };
    state.executor.ensure_stopped(worker, kill_at - state.clock.now(), intent);
}

/// Stops a worker that belongs to no open attempt. A database that was restored from a backup may not know of the
/// worker, and would give its resources away.
pub fn stop_if_unwanted(state: &EngineState, worker: WorkerId) {
    let open = state.scheduler.cell().job(worker.job).and_then(Job::attempt);
    if open.is_none_or(|attempt| attempt.number != worker.attempt) && state.executor.knows(worker) {
        state.executor.ensure_stopped(worker, Span::ZERO, StopIntent::Disruption);
    }
}
