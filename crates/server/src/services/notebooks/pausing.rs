//! Pausing notebooks by their rules. A rule whose figure cannot be measured pauses nothing, and a restart of the server
//! resets every rule's timer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_api::notebook::{LowGpu, PauseRules};
use allot_core::job::State;
use allot_core::{JobId, Span, Time};
use allot_executor::now;
use jiff::Timestamp;
use serde::Deserialize;

use super::Notebooks;
use crate::access::ADMIN;
use crate::access::View;
use crate::access::registry::{Notebook, PauseCause};
use allot_executor::lock;

const POLL_EVERY: Duration = Duration::from_secs(1);

/// A kernel or a terminal, as Jupyter lists it.
#[derive(Deserialize)]
struct Activity {
    last_activity: Timestamp,
    execution_state: Option<String>,
}

/// The timers of the pause rules for one run.
#[derive(Clone, Copy)]
struct RuleTimers {
    /// The time up to which the schedule has been checked.
    checked_until: Time,
    /// When the run's GPUs were last not known to be below the load threshold.
    last_loaded: Time,
}

/// Returns the notebooks that are not paused and have a pause rule.
fn notebooks_with_rules(view: &View) -> impl Iterator<Item = (&String, &Notebook, PauseRules)> {
    let all = view.registry.notebooks.iter().map(|(id, notebook)| (id, notebook, view.registry.pause_rules(notebook)));
    all.filter(|(_, notebook, rules)| notebook.paused.is_none() && *rules != PauseRules::default())
}

impl Notebooks {
    /// Returns whether a notebook has been idle for `limit`, or `None` if Jupyter does not answer. Jupyter is asked
    /// only once the last known activity is that old.
    async fn is_idle(&self, notebook: &Notebook, limit: Span) -> Option<bool> {
        let known = lock(&self.active).get(&notebook.job).copied();
        if known.is_some_and(|at| now() - at < limit) {
            return Some(false);
        }
        let mut all: Vec<Activity> = self.ask(notebook, "/api/kernels").await?;
        all.extend(self.ask::<Vec<Activity>>(notebook, "/api/terminals").await.unwrap_or_default());
        let seen = all.iter().map(|activity| match activity.execution_state.as_deref() {
            Some("busy") => now(),
            _ => Time(activity.last_activity.as_millisecond().try_into().unwrap_or(0)).min(now()),
        });
        let mut active = lock(&self.active);
        let last = active.entry(notebook.job).or_insert_with(now);
        *last = seen.fold(*last, Time::max);
        Some(now() - *last >= limit)
    }

    /// Returns the highest load of these GPUs in percent, if all of them report one.
    async fn highest_load(&self, gpus: Vec<u16>) -> Option<u32> {
        let executor = self.engine.executor.clone();
        let loads = move || gpus.iter().map(|&gpu| executor.gpu_load(gpu)).collect::<Option<Vec<u32>>>();
        tokio::task::spawn_blocking(loads).await.ok()??.into_iter().max()
    }

    /// Returns the cause and the message if a rule says that the notebook must pause now.
    async fn due_pause(
        &self,
        notebook: &Notebook,
        rules: PauseRules,
        gpus: Vec<u16>,
        timers: &mut RuleTimers,
    ) -> Option<(PauseCause, String)> {
        let since = std::mem::replace(&mut timers.checked_until, now());
        let until = timers.checked_until;
        if let Some(schedule) = rules.schedule.filter(|schedule| schedule.0.is_due(since, until)) {
            return Some((PauseCause::Schedule, format!("it was paused by its schedule `{schedule}`")));
        }
        match rules.low_gpu {
            Some(LowGpu { below, period }) if self.highest_load(gpus).await.is_some_and(|load| load < below.0) => {
                if now() - timers.last_loaded >= period.0 {
                    return Some((
                        PauseCause::LowGpu,
                        format!("it was paused after {period} with its GPUs below {below}% load"),
                    ));
                }
            }
            _ => timers.last_loaded = now(),
        }
        let idle = rules.idle?;
        self.is_idle(notebook, idle.0).await?.then(|| (PauseCause::Idle, format!("it was paused after {idle} idle")))
    }

    /// Pauses a running notebook if a rule says so, and returns its updated timers.
    async fn enforce_rules(
        &self,
        id: &str,
        notebook: &Notebook,
        rules: PauseRules,
        known: Option<RuleTimers>,
    ) -> Option<(JobId, RuleTimers)> {
        let id = id.to_owned();
        let job = notebook.job;
        let running = self.engine.read(move |state| {
            let attempt = state
                .scheduler
                .cell()
                .job(job)
                .filter(|job| job.state() == State::Running)
                .and_then(|job| job.attempt());
            Ok(attempt.map(|attempt| attempt.workers[0].placement.gpus.to_vec()))
        });
        let gpus = running.await.ok()??;
        let mut timers = known.unwrap_or(RuleTimers { checked_until: now(), last_loaded: now() });
        if let Some((by, cause)) = self.due_pause(notebook, rules, gpus, &mut timers).await {
            let paused = self.engine.write(move |state| {
                let same = state.registry.notebooks.get(&id).filter(|current| current.job == job).cloned();
                if let Some(current) = same {
                    super::pause_notebook(state, &id, current, by, ADMIN, &cause);
                }
                Ok(())
            });
            _ = paused.await;
        }
        Some((job, timers))
    }

    pub async fn keep_pausing(self: Arc<Self>) {
        let mut views = self.engine.views.clone();
        let mut timers_by_job = BTreeMap::<JobId, RuleTimers>::new();
        while views.wait_for(|view| notebooks_with_rules(view).next().is_some()).await.is_ok() {
            let view = self.engine.view();
            let checks = notebooks_with_rules(&view).map(|(id, notebook, rules)| {
                self.enforce_rules(id, notebook, rules, timers_by_job.get(&notebook.job).copied())
            });
            timers_by_job = futures_util::future::join_all(checks).await.into_iter().flatten().collect();
            lock(&self.active).retain(|job, _| timers_by_job.contains_key(job));
            tokio::time::sleep(POLL_EVERY).await;
        }
    }
}
