//! What a simulation found. Times are in seconds from its start.

use allot_api::status::{AttemptFacts, JobFacts, Reason};
use allot_core::job::Job;
use allot_core::refusal::quoted;
use allot_core::{JobId, Span, Time};
use serde::Serialize;

use crate::Simulation;
use crate::trace::TraceSummary;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    /// Refused ones are not counted, here or below.
    pub jobs: usize,
    pub refused: usize,
    /// Still waiting or running at the end.
    pub unfinished: usize,
    pub mean_wait: f64,
    pub max_wait: f64,
    /// From arrival to ending, over the jobs that ended.
    pub mean_completion: f64,
    pub preemptions: usize,
    /// The share of the allocations' GPU time that jobs held.
    pub gpu_allocation: f64,
    pub end: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct SimAttempt {
    #[serde(flatten)]
    pub facts: AttemptFacts,
    pub start: f64,
    pub end: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SimJob {
    #[serde(flatten)]
    pub facts: JobFacts,
    pub at: f64,
    /// All the time that it spent pending.
    pub wait: f64,
    pub end: Option<f64>,
    pub attempts: Vec<SimAttempt>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub summary: Summary,
    /// Events that the rules turned down.
    pub warnings: Vec<String>,
    pub traces: Vec<TraceSummary>,
    /// In file order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jobs: Option<Vec<SimJob>>,
}

fn seconds(time: Time) -> f64 {
    Span(time.0).as_secs_f64()
}

fn mean(spans: impl Iterator<Item = Span>) -> f64 {
    let (count, total) = spans.fold((0u32, 0u128), |(count, total), span| (count + 1, total + u128::from(span.0)));
    total as f64 / 1000.0 / f64::from(count.max(1))
}

impl Simulation {
    pub fn report(&mut self, with_jobs: bool) -> Report {
        let mut warnings = self.warnings.clone();
        // Without the list, nothing else would say why.
        let refused =
            self.arrivals.iter().find_map(|arrival| Some((&arrival.name, arrival.outcome.as_ref()?.as_ref().err()?)));
        warnings.extend(
            refused
                .filter(|_| !with_jobs)
                .map(|(name, why)| format!("the first job to be refused was {}: {why}", quoted(name))),
        );
        Report { summary: self.summary(), warnings, traces: Vec::new(), jobs: with_jobs.then(|| self.jobs()) }
    }

    fn summary(&self) -> Summary {
        let cell = self.scheduler.cell();
        let all = || self.finished.values().chain(cell.jobs());

        let completion = |job: &Job| Some(job.ending.as_ref()?.at - job.spec.submitted);
        Summary {
            jobs: all().count(),
            refused: self.arrivals.iter().filter(|arrival| matches!(arrival.outcome, Some(Err(_)))).count(),
            unfinished: cell.jobs().len(),
            mean_wait: mean(all().map(|job| job.wait(self.now))),
            max_wait: all().map(|job| job.wait(self.now)).max().unwrap_or_default().as_secs_f64(),
            mean_completion: mean(all().filter_map(completion)),
            preemptions: self.preemptions,
            gpu_allocation: self.gpu_time.0 as f64 / self.gpu_time.1.max(1) as f64,
            end: seconds(self.now),
        }
    }

    fn jobs(&mut self) -> Vec<SimJob> {
        let mut jobs = Vec::new();
        for number in 0..self.arrivals.len() {
            let arrival = &self.arrivals[number];
            match &arrival.outcome {
                None => {}
                Some(Err(refusal)) => {
                    let reason = Some(Reason::new(refusal.kind.code(), refusal.message.clone()));
                    let facts = JobFacts {
                        name: arrival.name.clone(),
                        state: "refused".to_owned(),
                        reason,
                        ..JobFacts::default()
                    };
                    jobs.push(SimJob { facts, at: seconds(arrival.at), wait: 0.0, end: None, attempts: Vec::new() });
                }
                &Some(Ok(id)) => {
                    let members =
                        self.finished.range(id.span()).map(|(_, job)| job).chain(self.scheduler.cell().members(id));
                    let mut members: Vec<JobId> = members.map(|job| job.id).collect();
                    members.sort_unstable();
                    jobs.extend(members.into_iter().map(|member| self.job(member)));
                }
            }
        }
        jobs
    }

    fn job(&mut self, id: JobId) -> SimJob {
        let waiting = self.scheduler.explain(id, self.now);
        let cell = self.scheduler.cell();
        let job = self.finished.get(&id).unwrap_or_else(|| &cell[id]);
        let attempts = job.attempts.iter().map(|attempt| SimAttempt {
            facts: AttemptFacts::new(attempt, cell.layout()),
            start: seconds(attempt.started),
            end: attempt.verdict.as_ref().map(|verdict| seconds(verdict.at)),
        });
        SimJob {
            facts: JobFacts::new(job, cell.layout(), waiting),
            at: seconds(job.spec.submitted),
            wait: job.wait(self.now).as_secs_f64(),
            end: job.ending.as_ref().map(|ending| seconds(ending.at)),
            attempts: attempts.collect(),
        }
    }
}
