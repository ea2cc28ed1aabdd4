//! Keeping jobs' rules true as volumes are bound, templates change and new anti-affinity appears.

use std::sync::Arc;

use allot_core::job::Job;
use allot_core::resources::Demand;
use allot_core::rules::{Rules, add_marks};
use allot_core::{JobId, Scheduler, Span, Time};

use crate::cache::Cache;
use crate::facts::{Constraints, Pod};
use crate::{Identity, Settings};

/// A review looks at every job, so changes to storage, which come in bursts, wait this long for the next.
const BETWEEN_REVIEWS: Span = Span(500);

/// Registers the pod templates' constraints, and times the reviews of jobs' rules.
#[derive(Default)]
pub struct Templates {
    /// The constraints of the workspaces' templates, whose anti-affinity counts before any pod has it.
    registered: Vec<Constraints>,
    is_stale: bool,
    not_before: Time,
}

impl Templates {
    pub fn due(&self) -> Option<Time> {
        self.is_stale.then_some(self.not_before)
    }

    pub fn review_at_once(&mut self) {
        self.not_before = Time(0);
    }

    pub fn register(&mut self, cache: &mut Cache, settings: &Settings) {
        for constraints in self.registered.drain(..) {
            cache.peers.remove(&constraints);
        }
        for site in settings.sites.values() {
            let constraints = Pod::of(site.outline(JobId(0), &Demand::default(), ""), &Identity::default()).constraints;
            cache.peers.add(&constraints);
            self.registered.push(constraints);
        }
    }

    pub fn is_time_to_review(&mut self, is_urgent: bool, has_changed: bool, now: Time) -> bool {
        if has_changed {
            self.is_stale = true;
        }
        let is_time = is_urgent || self.is_stale && self.not_before <= now;
        if is_time {
            self.is_stale = false;
            self.not_before = now + BETWEEN_REVIEWS;
        }
        is_time
    }
}

/// Returns the combined rules of a group's pods. Pods that were alike when they were admitted stay one group.
fn of_group<'a>(cache: &Cache, pods: impl Iterator<Item = &'a Arc<Pod>>) -> Option<Rules> {
    pods.map(|pod| cache.rules(pod)).reduce(|mut all, one| {
        add_marks(&mut all.bears, &one.bears);
        add_marks(&mut all.shuns, &one.shuns);
        all.tolerations.retain(|toleration| one.tolerations.contains(toleration));
        let more: Vec<_> = one.affinities.into_iter().filter(|affinity| !all.affinities.contains(affinity)).collect();
        all.affinities.extend(more);
        Rules { blocked: all.blocked.or(one.blocked), ..all }
    })
}

fn of_job(cache: &Cache, settings: &Settings, job: &Job) -> Vec<Arc<Rules>> {
    let spec = &job.spec;
    let mut pods = spec.origin.external_workers();
    let rules = spec.shape.groups.iter().map(|group| {
        let rules = match pods.split_off(..group.workers as usize) {
            Some(members) => of_group(cache, members.iter().filter_map(|pod| cache.pod(&pod.into(), &pod.uid))),
            None => {
                Some(match settings.outline(&spec.workspace, job.id, spec.asked.as_deref().unwrap_or(&group.demand)) {
                    Ok(pod) => cache.rules(&pod),
                    Err(refusal) => Rules { blocked: Some(refusal.message), ..Rules::default() },
                })
            }
        };
        rules.map(Arc::new).or(group.demand.rules.clone()).unwrap_or_default()
    });
    rules.collect()
}

/// Recomputes the rules of every job.
pub fn review(cache: &Cache, scheduler: &mut Scheduler, settings: &Settings, now: Time) {
    let mut jobs: Vec<&Job> = scheduler.cell().jobs().collect();
    jobs.dedup_by_key(|job| job.id.root());
    let fresh: Vec<_> = jobs.into_iter().map(|job| (job.id.root(), of_job(cache, settings, job))).collect();
    for (root, rules) in fresh {
        scheduler.set_rules(now, root, rules);
    }
}
