//! Bringing the scheduler in line with the mirror, inside the engine's turn.
//!
//! Every step compares what is with what should be, so after a restart or a failed commit it is enough to look at
//! everything again.

mod admission;
mod nodes;
mod outsiders;
mod reasons;
mod rules;

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_api::job::JobFile;
use allot_core::cell::{Cell, Change, JobChange, Outbox};
use allot_core::job::StopCause;
use allot_core::{JobId, Scheduler, Time, WorkerId};
use allot_executor::{Executor, ExecutorSettings, Reconciler};
use futures_util::future::BoxFuture;

use self::nodes::Nodes;
use self::outsiders::Outsiders;
use self::reasons::Reasons;
use self::rules::Templates;
use crate::notices::EventReason;
use crate::{KubeExecutor, Settings, lock};

pub struct KubeReconciler {
    executor: Arc<KubeExecutor>,
    /// The settings that were last taken in, as they were given and as they were resolved.
    settings: Option<(Arc<ExecutorSettings>, Arc<Settings>)>,
    nodes: Nodes,
    outsiders: Outsiders,
    reasons: Reasons,
    templates: Templates,
    /// Those whose pods have changed, and may be orphans.
    unchecked: BTreeSet<WorkerId>,
}

impl KubeReconciler {
    pub fn new(executor: Arc<KubeExecutor>) -> KubeReconciler {
        KubeReconciler {
            executor,
            settings: None,
            nodes: Nodes::default(),
            outsiders: Outsiders::default(),
            reasons: Reasons::default(),
            templates: Templates::default(),
            unchecked: BTreeSet::new(),
        }
    }
}

impl Reconciler for KubeReconciler {
    fn changed(&self) -> BoxFuture<'static, ()> {
        let shared = self.executor.0.clone();
        Box::pin(async move { shared.changed.notified().await })
    }

    fn start_over(&mut self, cell: &Cell) {
        let mut cache = lock(&self.executor.0.cache);
        lock(&self.executor.0.origins).clear();
        (self.settings, self.nodes, self.outsiders) = (None, Nodes::default(), Outsiders::default());
        self.templates.review_at_once();
        let outside = || cell.jobs().filter(|job| job.is_outside());
        outside().for_each(|job| self.outsiders.record(&self.executor.0, job));
        let admitted = outside().flat_map(|job| job.spec.origin.external_workers()).map(Into::into);
        let mut keys: Vec<_> =
            cache.pods.values().filter(|pod| pod.is_outsider).map(|pod| pod.key.clone()).chain(admitted).collect();
        keys.sort_unstable();
        cache.changes.outsiders = keys;
        self.unchecked.extend(cache.of_worker.keys());
    }

    fn next_deadline(&self) -> Option<Time> {
        [self.nodes.due(), self.outsiders.due(), self.templates.due(), self.reasons.due()].into_iter().flatten().min()
    }

    fn reconcile(
        &mut self,
        scheduler: &mut Scheduler,
        given: &Arc<ExecutorSettings>,
        now: Time,
    ) -> Vec<(JobId, JobFile)> {
        let shared = self.executor.0.clone();
        let is_reconfigured = self.settings.as_ref().is_none_or(|(known, _)| !Arc::ptr_eq(known, given));
        if is_reconfigured {
            self.settings = shared.resolve(given).ok().map(|resolved| (given.clone(), resolved));
        }
        let Some((_, settings)) = &self.settings else { return Vec::new() };
        let has_new_inventory = std::mem::take(&mut lock(&shared.cache).changes.inventory) || is_reconfigured;
        let has_new_layout = self.nodes.stock(&shared, scheduler, settings, has_new_inventory, now);

        let mut cache = lock(&shared.cache);
        if is_reconfigured {
            self.templates.register(&mut cache, settings);
        }
        let mut changes = std::mem::take(&mut cache.changes);
        cache.changes.inventory = changes.inventory;
        self.unchecked.append(&mut changes.workers);
        let has_new_rules = self.templates.is_time_to_review(changes.terms || is_reconfigured, changes.storage, now);
        if has_new_rules {
            cache.count_attachments();
            rules::review(&cache, scheduler, settings, now);
        }
        let names = (!has_new_layout && !has_new_rules).then_some(changes.nodes);
        self.nodes.update(&cache, scheduler, settings, &self.outsiders, names, now);
        let context = admission::Context { shared: &shared, cache: &cache, settings, now };
        self.outsiders.take_in(
            &context,
            scheduler,
            changes.outsiders,
            changes.gangs,
            has_new_layout || has_new_rules,
            &mut self.reasons,
        )
    }

    fn after_commit(&mut self, scheduler: &Scheduler, outbox: &Outbox, now: Time) {
        let (shared, cell) = (&self.executor.0, scheduler.cell());
        // Someone else's lost pod is deleted at once, so that its controller replaces it. Ours wait for their node, to be
        // killed without the signal that a deletion brings.
        for (_, change) in &outbox.changes {
            if let Change::Node(node, _) = change {
                let lost_workers = cell.status(*node).lost_workers.iter().map(|lost_worker| lost_worker.worker);
                let outside =
                    Vec::from_iter(lost_workers.filter(|worker| lock(&shared.origins).contains_key(&worker.job)));
                outside.into_iter().for_each(|worker| self.executor.ensure_killed(worker));
            }
        }
        let mut cache = lock(&shared.cache);
        for (_, change) in &outbox.changes {
            let Change::Job(id, change) = change else { continue };
            let pods = cell.job(*id).into_iter().flat_map(|job| job.spec.origin.external_workers());
            match change {
                JobChange::Requeue { .. } => cache.changes.outsiders.extend(pods.map(Into::into)),
                JobChange::Stop(stop) if let StopCause::Evict(by) = stop.cause => {
                    let message = by
                        .map_or("Preempted by a change of capacity".to_owned(), |by| format!("Preempted by job {by}"));
                    pods.filter_map(|pod| cache.pod(&pod.into(), &pod.uid))
                        .for_each(|pod| shared.tell(pod, EventReason::Preempted, &message));
                }
                _ => {}
            }
        }
        for job in outbox.finished.iter().filter(|job| job.is_outside()) {
            self.outsiders.release(shared, &mut cache, job, now);
        }
        let is_lost_worker = |worker| {
            cell.layout().node_ids().any(|node| cell.status(node).lost_workers.iter().any(|it| it.worker == worker))
        };
        for worker in std::mem::take(&mut self.unchecked) {
            let is_live = cell.job(worker.job).is_some_and(|job| job.live_workers().any(|(live, _)| live == worker));
            let pods =
                cache.of_worker.get(&worker).filter(|_| !is_live && !shared.knows(worker) && !is_lost_worker(worker));
            pods.into_iter().flatten().for_each(|pod| shared.remove(pod.clone()));
        }
        self.reasons.tell(shared, &cache, scheduler, &self.outsiders, now);
        // Changes are not taken in during a trouble, whose end wakes the engine.
        if cache.changes.any() && shared.unavailable().is_none() {
            shared.changed.notify_one();
        }
    }
}
