//! Measures use against budgets, and tells the scheduler which are spent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_api::budget::{Budget, BudgetStatus};
use allot_core::Time;
use allot_executor::now;

use super::billing::Billing;
use crate::access::registry::Registry;
use crate::engine::{Failure, Handle, alerts_among, record_alerts};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A pause is this many times as long as the round before it.
const PAUSE_FACTOR: u32 = 50;

pub async fn measure(billing: &Billing, budgets: &[Budget]) -> Result<Vec<BudgetStatus>, Failure> {
    let (now, mut periods, mut statuses) = (now(), BTreeMap::new(), Vec::new());
    for budget in budgets {
        let billed = match periods.entry(budget.period) {
            std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::btree_map::Entry::Vacant(new) => {
                let start = budget.period.around(now).0;
                new.insert(billing.accounts_for((start, now.max(Time(start.0 + 1))), true).await?)
            }
        };
        let accounts = billed.accounts.iter().map(|(account, used)| (account, used));
        statuses.push(budget.status(budget.use_in(&billed.layout, accounts), now));
    }
    Ok(statuses)
}

/// Returns what someone who submits a job should hear of their budgets.
pub fn warnings<'a>(registry: &'a Registry, workspace: &'a str, user: &'a str) -> impl Iterator<Item = String> {
    registry.budget_alerts.values().filter(|alert| alert.budget.covers(workspace, user)).map(BudgetStatus::warning)
}

async fn review(engine: &Handle, billing: &Billing) -> Result<(), Failure> {
    let view = engine.view();
    let alerts = alerts_among(measure(billing, view.budgets.as_deref().unwrap_or_default()).await?);
    if alerts.values().map(BudgetStatus::warning).eq(view.registry.budget_alerts.values().map(BudgetStatus::warning)) {
        return Ok(());
    }
    let recorded = engine.write(move |state| {
        if state.settings.budgets == view.budgets {
            record_alerts(state, alerts);
        }
        Ok(())
    });
    recorded.await
}

pub async fn keep_reviewing(mut engine: Handle, billing: Arc<Billing>) {
    loop {
        let (began, budgets) = (Instant::now(), engine.view().budgets.clone());
        // The engine reports a database that fails.
        let is_done = review(&engine, &billing).await.is_ok() && budgets.is_none();
        let pause = (began.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        tokio::select! {
            () = tokio::time::sleep(pause), if !is_done => {}
            is_closed = async { engine.views.wait_for(|view| view.budgets != budgets).await.is_err() } => if is_closed { return },
        }
    }
}
