//! Pausing notebooks by their rules. What cannot be measured pauses nothing, and a restart starts every rule afresh.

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

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// A kernel or a terminal, as Jupyter lists it.
#[derive(Deserialize)]
struct Activity {
    last_activity: Timestamp,
    execution_state: Option<String>,
}

/// What is known of one run.
#[derive(Clone, Copy)]
struct Watch {
    /// Up to when its schedule has been looked through.
    checked: Time,
    loaded: Time,
}

fn ruled(view: &View) -> impl Iterator<Item = (&String, &Notebook, PauseRules)> {
    let all = view.registry.notebooks.iter().map(|(id, it)| (id, it, view.registry.pause_rules(it)));
    all.filter(|(_, it, rules)| it.paused.is_none() && *rules != PauseRules::default())
}

impl Notebooks {
    /// Jupyter is asked only once the time is up by what we knew.
    async fn is_idle(&self, notebook: &Notebook, limit: Span) -> Option<bool> {
        let known = lock(&self.active).get(&notebook.job).copied();
        if known.is_some_and(|at| now() - at < limit) {
            return Some(false);
        }
        let mut all: Vec<Activity> = self.ask(notebook, "/api/kernels").await?;
        all.extend(self.ask::<Vec<Activity>>(notebook, "/api/terminals").await.unwrap_or_default());
        let seen = all.iter().map(|it| match it.execution_state.as_deref() {
            Some("busy") => now(),
            _ => Time(it.last_activity.as_millisecond().try_into().unwrap_or(0)).min(now()),
        });
        let mut active = lock(&self.active);
        let last = active.entry(notebook.job).or_insert_with(now);
        *last = seen.fold(*last, Time::max);
        Some(now() - *last >= limit)
    }

    /// Returns it in percent, if all these GPUs give theirs.
    async fn highest_load(&self, gpus: Vec<u16>) -> Option<u32> {
        let executor = self.engine.executor.clone();
        let loads = move || gpus.iter().map(|&gpu| executor.gpu_load(gpu)).collect::<Option<Vec<u32>>>();
        tokio::task::spawn_blocking(loads).await.ok()??.into_iter().max()
    }

    async fn result(
        &self,
        notebook: &Notebook,
        rules: PauseRules,
        gpus: Vec<u16>,
        watch: &mut Watch,
    ) -> Option<(PauseCause, String)> {
        let (since, until) = (std::mem::replace(&mut watch.checked, now()), watch.checked);
        if let Some(schedule) = rules.schedule.filter(|schedule| schedule.0.is_due(since, until)) {
            return Some((PauseCause::Schedule, format!("it was paused by its schedule `{schedule}`")));
        }
        match rules.low_gpu {
            Some(LowGpu { below, period }) if self.highest_load(gpus).await.is_some_and(|load| load < below.0) => {
                if now() - watch.loaded >= period.0 {
                    return Some((
                        PauseCause::LowGpu,
                        format!("it was paused after {period} with its GPUs below {below}% load"),
                    ));
                }
            }
            _ => watch.loaded = now(),
        }
        let idle = rules.idle?;
        self.is_idle(notebook, idle.0).await?.then(|| (PauseCause::Idle, format!("it was paused after {idle} idle")))
    }

    async fn look_at(
        &self,
        id: &str,
        notebook: &Notebook,
        rules: PauseRules,
        known: Option<Watch>,
    ) -> Option<(JobId, Watch)> {
        let (id, job) = (id.to_owned(), notebook.job);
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
        let mut watch = known.unwrap_or(Watch { checked: now(), loaded: now() });
        if let Some((by, cause)) = self.result(notebook, rules, gpus, &mut watch).await {
            let paused = self.engine.write(move |state| {
                let same = state.registry.notebooks.get(&id).filter(|it| it.job == job).cloned();
                same.into_iter().for_each(|it| super::pause_notebook(state, &id, it, by, ADMIN, &cause));
                Ok(())
            });
            _ = paused.await;
        }
        Some((job, watch))
    }

    pub async fn keep_pausing(self: Arc<Self>) {
        let (mut views, mut watches) = (self.engine.views.clone(), BTreeMap::<JobId, Watch>::new());
        while views.wait_for(|view| ruled(view).next().is_some()).await.is_ok() {
            let view = self.engine.view();
            let looks = ruled(&view).map(|(id, it, rules)| self.look_at(id, it, rules, watches.get(&it.job).copied()));
            watches = futures_util::future::join_all(looks).await.into_iter().flatten().collect();
            lock(&self.active).retain(|job, _| watches.contains_key(job));
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
