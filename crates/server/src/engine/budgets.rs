//! Keeping the scheduler in step with the budgets that are spent.
//!
//! Each budget that is spent or nearly so has an alert in the registry, so that a restart lets no job through.

use std::collections::BTreeMap;

use allot_api::budget::{self, BudgetState, BudgetStatus};

use super::EngineState;
use crate::access::ADMIN;

pub fn alerts_among(statuses: impl IntoIterator<Item = BudgetStatus>) -> BTreeMap<String, BudgetStatus> {
    statuses.into_iter().filter(|it| it.state != BudgetState::Ok).map(|it| (it.budget.key(), it)).collect()
}

/// Puts changed budgets in force at once, by the use that was `measured` for them or else is on record.
pub(super) fn follow_settings(state: &mut EngineState, measured: &[BudgetStatus]) {
    let known = state.registry.budget_alerts.values().chain(measured);
    let used: BTreeMap<String, u128> = known.map(|status| (status.budget.key(), status.millionths_used())).collect();
    let budgets = state.settings.budgets.iter().flatten();
    let alerts = alerts_among(budgets.filter_map(|budget| Some(budget.status(*used.get(&budget.key())?, state.now))));
    record_alerts(state, alerts);
}

pub fn record_alerts(state: &mut EngineState, alerts: BTreeMap<String, BudgetStatus>) {
    let old = state.registry.clone();
    for key in old.budget_alerts.keys().filter(|key| !alerts.contains_key(*key)) {
        state.put::<BudgetStatus>(key, None);
    }
    for (key, alert) in alerts {
        if old.budget_alerts.get(&key).is_none_or(|old| old.state < alert.state) {
            state.audit(ADMIN, alert.summary());
        }
        state.put(&key, Some(alert));
    }
    state.scheduler.set_spent_budgets(state.now, budget::spent(state.registry.budget_alerts.values()));
}
