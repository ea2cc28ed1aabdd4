//! Bringing the scheduler in line with the cache, inside the engine's step.
//!
//! Every step compares what is with what should be, so after a restart or a failed commit it is enough to look at
//! everything again.

mod admission;
mod external;
mod growth;
mod nodes;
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

use self::external::ExternalPods;
use self::growth::Growth;
use self::nodes::Nodes;
use self::reasons::Reasons;
use self::rules::Templates;
use crate::notices::EventReason;
use crate::{KubeExecutor, Settings, lock};

/// Applies changes of the cluster's nodes, pods and storage to the scheduler.
pub struct KubeReconciler {
    executor: Arc<KubeExecutor>,
    /// The settings that were last applied, as they were given and as they were resolved.
    settings: Option<(Arc<ExecutorSettings>, Arc<Settings>)>,
    nodes: Nodes,
    external_pods: ExternalPods,
    reasons: Reasons,
    growth: Growth,
    templates: Templates,
    /// The workers whose pods have changed, and may be orphans.
    unchecked: BTreeSet<WorkerId>,
}

impl KubeReconciler {
    pub fn new(executor: Arc<KubeExecutor>) -> KubeReconciler {
        KubeReconciler {
            executor,
            settings: None,
            nodes: Nodes::default(),
            external_pods: ExternalPods::default(),
            reasons: Reasons::default(),
            growth: Growth::default(),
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
        self.settings = None;
        self.growth = Growth::default();
        self.nodes = Nodes::default();
        self.external_pods = ExternalPods::default();
        self.templates.review_at_once();
        let external_jobs = || cell.jobs().filter(|job| job.is_external());
        for job in external_jobs() {
            self.external_pods.record(&self.executor.0, job);
        }
        let admitted = external_jobs().flat_map(|job| job.spec.origin.external_workers()).map(Into::into);
        let mut keys: Vec<_> =
            cache.pods.values().filter(|pod| pod.is_external).map(|pod| pod.key.clone()).chain(admitted).collect();
        keys.sort_unstable();
        cache.changes.external_pods = keys;
        self.unchecked.extend(cache.of_worker.keys());
    }

    fn next_deadline(&self) -> Option<Time> {
        [self.nodes.due(), self.external_pods.due(), self.templates.due(), self.reasons.due(), self.growth.due()]
            .into_iter()
            .flatten()
            .min()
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
        let has_new_layout = self.nodes.refresh_layout(&shared, scheduler, settings, has_new_inventory, now);

        let mut cache = lock(&shared.cache);
        if is_reconfigured {
            self.templates.register(&mut cache, settings);
            cache.gpu_resource.clone_from(&settings.gpu_resource);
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
        self.nodes.update(&cache, scheduler, settings, &self.external_pods, names, now);
        if self.growth.update(&shared, scheduler, now) {
            self.nodes.mark_stale();
        }
        let context = admission::Context { shared: &shared, cache: &cache, settings, now };
        self.external_pods.admit_changed(
            &context,
            scheduler,
            changes.external_pods,
            changes.gangs,
            has_new_layout || has_new_rules,
            &mut self.reasons,
        )
    }

    fn after_commit(&mut self, scheduler: &Scheduler, outbox: &Outbox, now: Time) {
        let shared = &self.executor.0;
        let cell = scheduler.cell();
        self.growth.note(shared, outbox);
        // A lost external pod is deleted at once, so that its controller replaces it. Our own pods wait for their node
        // to return, so that they can be killed without the signal that a deletion brings.
        for (_, change) in &outbox.changes {
            if let Change::Node(node, _) = change {
                let lost_workers = cell.status(*node).lost_workers.iter().map(|lost_worker| lost_worker.worker);
                let external: Vec<_> =
                    lost_workers.filter(|worker| lock(&shared.origins).contains_key(&worker.job)).collect();
                for worker in external {
                    self.executor.ensure_killed(worker);
                }
            }
        }
        let mut cache = lock(&shared.cache);
        for (_, change) in &outbox.changes {
            let Change::Job(id, change) = change else { continue };
            let pods = cell.job(*id).into_iter().flat_map(|job| job.spec.origin.external_workers());
            match change {
                JobChange::Requeue { .. } => cache.changes.external_pods.extend(pods.map(Into::into)),
                JobChange::Stop(stop) if let StopCause::Evict(by) = stop.cause => {
                    let message = by
                        .map_or("Preempted by a change of capacity".to_owned(), |by| format!("Preempted by job {by}"));
                    for pod in pods.filter_map(|pod| cache.pod(&pod.into(), &pod.uid)) {
                        shared.post_event(pod, EventReason::Preempted, &message);
                    }
                }
                _ => {}
            }
        }
        for job in outbox.finished.iter().filter(|job| job.is_external()) {
            self.external_pods.release(shared, &mut cache, job, now);
        }
        let is_lost_worker = |worker| {
            cell.layout().node_ids().any(|node| cell.status(node).lost_workers.iter().any(|lost| lost.worker == worker))
        };
        for worker in std::mem::take(&mut self.unchecked) {
            let is_live = cell.job(worker.job).is_some_and(|job| job.live_workers().any(|(live, _)| live == worker));
            let pods =
                cache.of_worker.get(&worker).filter(|_| !is_live && !shared.knows(worker) && !is_lost_worker(worker));
            for pod in pods.into_iter().flatten() {
                shared.remove(pod.clone());
            }
        }
        self.reasons.publish(shared, &cache, scheduler, &self.external_pods, now);
        // Changes are not applied during an outage. The end of the outage wakes the engine.
        if cache.changes.any() && shared.unavailable().is_none() {
            shared.changed.notify_one();
        }
    }
}
