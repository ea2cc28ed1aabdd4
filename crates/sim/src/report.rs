//! What a simulation found. Times are in seconds from its start.

use allot_api::status::{AttemptFacts, JobFacts, Reason};
use allot_core::refusal::quoted;
use allot_core::units::count;
use allot_core::{JobId, Span, Time};
use serde::Serialize;

use crate::trace::TraceSummary;
use crate::{Simulation, Summary};

/// One attempt of a simulated job.
#[derive(Clone, Debug, Serialize)]
pub struct SimAttempt {
    #[serde(flatten)]
    pub facts: AttemptFacts,
    pub start: f64,
    pub end: Option<f64>,
}

/// What happened to one simulated job.
#[derive(Clone, Debug, Serialize)]
pub struct SimJob {
    #[serde(flatten)]
    pub facts: JobFacts,
    pub at: f64,
    /// The total time that the job spent pending.
    pub wait: f64,
    pub end: Option<f64>,
    /// The part of the job's run time that it spent computing.
    pub processing_delay: f64,
    /// The part of the job's run time that it spent fetching and syncing.
    pub network_delay: f64,
    pub attempts: Vec<SimAttempt>,
}

/// The result of one simulation.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub summary: Summary,
    /// Warnings about events and jobs that the scheduler refused.
    pub warnings: Vec<String>,
    /// How each budget stood at the end.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub budgets: Vec<allot_api::budget::BudgetStatus>,
    pub traces: Vec<TraceSummary>,
    /// Every job in file order, if the list was requested.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jobs: Option<Vec<SimJob>>,
}

fn seconds(time: Time) -> f64 {
    Span(time.0).as_secs_f64()
}

impl Simulation {
    pub fn report(&mut self, with_jobs: bool) -> Report {
        let mut warnings = self.warnings.clone();
        // Without the list of jobs, nothing else would say why they were refused.
        if !with_jobs && let Some((&number, why)) = self.refusals.first_key_value() {
            let jobs = count(self.refusals.len(), "job");
            let first = quoted(&self.workload.name(number));
            warnings.push(format!("the rules refused {jobs}, starting with {first}: {why}"));
        }
        let budgets = self.budgets.statuses.clone();
        Report { summary: self.summary(), warnings, budgets, traces: Vec::new(), jobs: with_jobs.then(|| self.jobs()) }
    }

    fn jobs(&mut self) -> Vec<SimJob> {
        let mut jobs = Vec::new();
        for number in 0..self.accepted.len() {
            if let Some(refusal) = self.refusals.get(&number) {
                let reason = Some(Reason::new(refusal.kind.code(), refusal.message.clone()));
                let facts = JobFacts {
                    name: self.workload.name(number),
                    state: "refused".to_owned(),
                    reason,
                    ..JobFacts::default()
                };
                jobs.push(SimJob {
                    facts,
                    at: seconds(self.workload.jobs[number].at),
                    wait: 0.0,
                    end: None,
                    processing_delay: 0.0,
                    network_delay: 0.0,
                    attempts: Vec::new(),
                });
            } else if let Some(id) = self.accepted[number] {
                let ended = self.finished.range(id.span()).map(|(&id, _)| id);
                let mut members: Vec<JobId> =
                    ended.chain(self.scheduler.cell().members(id).map(|job| job.id)).collect();
                members.sort_unstable();
                jobs.extend(members.into_iter().map(|member| self.job(member)));
            }
        }
        jobs
    }

    fn job(&mut self, id: JobId) -> SimJob {
        let waiting = self.scheduler.explain(id, self.now);
        let cell = self.scheduler.cell();
        let job = self.finished.get(&id).map_or_else(|| &cell[id], AsRef::as_ref);
        let attempts = job.attempts.iter().map(|attempt| SimAttempt {
            facts: AttemptFacts::new(attempt, cell.layout()),
            start: seconds(attempt.started),
            end: attempt.result.as_ref().map(|result| seconds(result.at)),
        });
        let [processing_delay, network_delay] = self.delays(job);
        SimJob {
            processing_delay,
            network_delay,
            facts: JobFacts::new(job, cell.layout(), waiting),
            at: seconds(job.spec.submitted),
            wait: job.wait(self.now).as_secs_f64(),
            end: job.ending.as_ref().map(|ending| seconds(ending.at)),
            attempts: attempts.collect(),
        }
    }
}
