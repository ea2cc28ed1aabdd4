//! What is remembered of jobs after they end: the mix of their shapes, who has used how much, and how long they ran.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::accounts::{PerWorkspace, amend};
use super::{Cell, Dirty};
use crate::job::{Job, JobSpec};
use crate::layout::Layout;
use crate::mix::Mix;
use crate::resources::Resources;
use crate::runs::{LimitUse, Prediction, Run};
use crate::{QueueId, Span, Time};

/// A mean of GPU, CPU and memory held, in which a moment's weight halves with each half-life.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PastUse {
    pub mean: [f64; 3],
    pub at: Time,
}

impl PastUse {
    /// Returns the mean as of `now`, given that `held` was held throughout since `at`.
    fn until(self, now: Time, held: Resources, half_life: Span) -> PastUse {
        let kept = (-((now - self.at).0 as f64) / half_life.0 as f64).exp2();
        let held = held.amounts();
        PastUse { mean: std::array::from_fn(|n| held[n] + (self.mean[n] - held[n]) * kept), at: now.max(self.at) }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct QueueStats {
    mix: Mix,
    past: FxHashMap<String, PerWorkspace<PastUse>>,
    /// When any of the queue's jobs last changed. Ranks are as of then, so that the order moves only with an event.
    as_of: Time,
}

/// The key of one stored [`Stat`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StatKey {
    /// The shapes that have been submitted to a queue.
    Mix(QueueId),
    /// The past use of a queue by a workspace, or by one user in it.
    Use(QueueId, String, Option<String>),
    /// A user's finished runs, in all queues.
    Runs(String),
}

#[derive(Clone, Debug)]
pub enum Stat {
    Mix(Mix),
    Use(PastUse),
    Runs(Arc<Vec<Run>>),
}

fn remembers_use(layout: &Layout, queue: QueueId) -> bool {
    layout.owner_order(queue).is_some_and(|order| order.remembers())
}

impl Cell {
    pub fn mix(&self, queue: QueueId) -> &Mix {
        &self.stats[queue.index()].mix
    }

    /// The moment that a queue's ranks are worked out for.
    pub fn ranked_as_of(&self, queue: QueueId) -> Time {
        self.stats[queue.index()].as_of
    }

    fn recorded_use(&self, queue: QueueId, workspace: &str, user: Option<&str>) -> Option<PastUse> {
        self.stats[queue.index()].past.get(workspace)?.of(user).copied()
    }

    /// The decayed mean of what a workspace, or one user in it, has held.
    pub fn past_use(&self, queue: QueueId, workspace: &str, user: Option<&str>) -> [f64; 3] {
        let Some(past) = self.recorded_use(queue, workspace, user) else { return [0.0; 3] };
        let held = self.queue(queue).accounts.held(workspace, user);
        past.until(self.ranked_as_of(queue), held, self.layout.half_life(queue)).mean
    }

    pub fn stat(&self, stat_key: &StatKey) -> Stat {
        match stat_key {
            StatKey::Runs(user) => Stat::Runs(self.runs.get(user).cloned().unwrap_or_default()),
            StatKey::Mix(queue) => Stat::Mix(self.mix(*queue).clone()),
            StatKey::Use(queue, workspace, user) => {
                Stat::Use(self.recorded_use(*queue, workspace, user.as_deref()).unwrap_or_default())
            }
        }
    }

    /// Returns the key of every statistic that exists.
    pub(super) fn stat_keys(&self) -> impl Iterator<Item = StatKey> {
        let of_queues = (0..).map(QueueId).zip(&self.stats).flat_map(|(queue, stats)| {
            let uses = stats.past.iter().flat_map(move |(workspace, entry)| stat_keys_of(queue, workspace, entry));
            uses.chain([StatKey::Mix(queue)])
        });
        of_queues.chain(self.runs.keys().cloned().map(StatKey::Runs))
    }

    pub(super) fn set_stat(&mut self, stat_key: &StatKey, stat: Stat) {
        match (stat_key, stat) {
            (StatKey::Runs(user), Stat::Runs(runs)) => _ = self.runs.insert(user.clone(), runs),
            (StatKey::Mix(queue), Stat::Mix(mix)) => self.stats[queue.index()].mix = mix,
            (StatKey::Use(queue, workspace, user), Stat::Use(past)) => {
                let stats = &mut self.stats[queue.index()];
                stats.as_of = stats.as_of.max(past.at);
                amend(&mut stats.past, workspace, |entry| match user {
                    None => entry.whole = past,
                    Some(user) => _ = entry.members.insert(user.clone(), past),
                });
            }
            _ => {}
        }
    }

    /// Moves the timestamps by `by` milliseconds, after the clock was stepped.
    pub(crate) fn shift_stats(&mut self, by: i64) {
        for stats in &mut self.stats {
            stats.as_of = stats.as_of.shifted(by);
            let uses = stats.past.values_mut().flat_map(|entry| entry.members.values_mut().chain([&mut entry.whole]));
            for past in uses {
                past.at = past.at.shifted(by);
            }
        }
        let stat_keys: Vec<_> = self.stat_keys().filter(|stat_key| matches!(stat_key, StatKey::Use(..))).collect();
        self.outbox.changed_stats.extend(stat_keys);
    }

    pub(super) fn record_shape(&mut self, job: &Job, members: usize) {
        for queue in [Some(job.spec.queue), self.as_guest(job).map(|queued| queued.queue)].into_iter().flatten() {
            if self.stats[queue.index()].mix.see(&job.spec.shape, members) {
                self.outbox.changed_stats.insert(StatKey::Mix(queue));
                self.mark_dirty(Dirty::Line(queue));
            }
        }
    }

    pub fn runs_of(&self, user: &str) -> &[Run] {
        self.runs.get(user).map_or(&[], |runs| runs)
    }

    /// Predicts from the history of the job's user alone, so that nobody's jobs change how another's are scheduled.
    pub fn predict(&self, spec: &JobSpec) -> Prediction {
        Prediction::new(spec, self.runs_of(&spec.user), &LimitUse::default())
    }

    pub fn limit_use(&self) -> LimitUse {
        LimitUse::of(self.runs.values().map(|runs| &runs[..]))
    }

    pub(super) fn record_run(&mut self, job: &Job) {
        if let Some(run) = Run::of(job, &self.layout) {
            run.add_to(Arc::make_mut(self.runs.entry(job.spec.user.clone()).or_default()));
            self.outbox.changed_stats.insert(StatKey::Runs(job.spec.user.clone()));
        }
    }

    /// Brings past use up to date before what a job holds can change.
    pub(super) fn settle_use(&mut self, now: Time, job: &Job) {
        let own = job.spec.queue;
        let standing = job.standing().queue;
        let other = (standing != own).then_some(standing).or_else(|| self.as_guest(job).map(|queued| queued.queue));
        for queue in [Some(own), other].into_iter().flatten() {
            if self.layout.owner_order(queue).is_some() {
                for user in [None, Some(job.spec.user.clone())] {
                    self.settle(
                        now,
                        StatKey::Use(queue, job.spec.workspace.clone(), user),
                        remembers_use(&self.layout, queue),
                    );
                }
                self.mark_dirty(Dirty::Line(queue));
            }
        }
    }

    /// Starts counting use from now in each queue that did not count it under the layout `before`.
    pub(super) fn settle_all_use(&mut self, now: Time, before: &Layout) {
        let is_new = |queue: QueueId| queue.index() >= before.queues.len() || !remembers_use(before, queue);
        let layout = self.layout.clone();
        for (queue, _) in layout.queues().filter(|&(queue, _)| remembers_use(&layout, queue) && is_new(queue)) {
            let workspaces = self.queue(queue).accounts.workspaces.iter();
            let stat_keys: Vec<StatKey> =
                workspaces.flat_map(|(workspace, entry)| stat_keys_of(queue, workspace, entry)).collect();
            for stat_key in stat_keys {
                self.settle(now, stat_key, false);
            }
        }
    }

    fn settle(&mut self, now: Time, stat_key: StatKey, was_counted: bool) {
        let StatKey::Use(queue, workspace, user) = &stat_key else { return };
        let queue = *queue;
        let user = user.as_deref();
        let held = if was_counted { self.queue(queue).accounts.held(workspace, user) } else { Resources::default() };
        let past = self.recorded_use(queue, workspace, user).unwrap_or_default();
        self.set_stat(&stat_key, Stat::Use(past.until(now, held, self.layout.half_life(queue))));
        self.outbox.changed_stats.insert(stat_key);
    }
}

fn stat_keys_of<T>(queue: QueueId, workspace: &str, entry: &PerWorkspace<T>) -> impl Iterator<Item = StatKey> {
    let users = entry.members.keys().cloned().map(Some).chain([None]);
    users.map(move |user| StatKey::Use(queue, workspace.to_owned(), user))
}
