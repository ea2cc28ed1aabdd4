//! PodDisruptionBudgets, and which pods they protect.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_core::rules::Requirement;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;

use super::constraints::requirements;
use super::{Key, Pod};

#[derive(PartialEq)]
pub struct Budget {
    selector: Vec<Requirement>,
    disruptions_allowed: usize,
}

impl Budget {
    /// Returns `None` for a budget with no selector, which covers no pod.
    pub fn of(budget: PodDisruptionBudget) -> Option<Budget> {
        let allowed = budget.status.map_or(0, |status| status.disruptions_allowed);
        Some(Budget { selector: requirements(&budget.spec?.selector?), disruptions_allowed: allowed.max(0) as usize })
    }

    pub fn covers(&self, key: &Key, pod: &Pod) -> bool {
        key.namespace == pod.key.namespace && self.selector.iter().all(|wanted| wanted.holds_for(&pod.labels))
    }
}

/// Returns those of a node's pods that are beyond what their budgets allow to go. The youngest may go first.
pub fn protected<'a>(budgets: &BTreeMap<Key, Budget>, pods: &'a [Arc<Pod>]) -> Vec<&'a Pod> {
    let mut live: Vec<&Pod> =
        pods.iter().filter(|pod| !budgets.is_empty() && pod.deletion.is_none()).map(|pod| &**pod).collect();
    live.sort_by_key(|pod| std::cmp::Reverse((pod.created, &pod.key)));
    let mut spent: BTreeMap<&Key, usize> = BTreeMap::new();
    live.retain(|pod| {
        let namespace = &pod.key.namespace;
        let own = budgets.range(Key::new(namespace, "")..).take_while(|(key, _)| key.namespace == *namespace);
        let mut is_protected = false;
        for (key, budget) in own.filter(|(key, budget)| budget.covers(key, pod)) {
            let spent = spent.entry(key).or_default();
            *spent += 1;
            is_protected |= *spent > budget.disruptions_allowed;
        }
        is_protected
    });
    live
}
