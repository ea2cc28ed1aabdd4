//! The routes for bills and use.

use allot_api::budget::{Budget, BudgetStatus};
use allot_api::status::timestamp;
use allot_api::usage::{UsageQuery, UsageRow, csv};
use allot_api::value::{Grouping, Moment};
use allot_core::layout::{Allocation, BillingTerm};
use allot_core::usage::{By, Usage};
use allot_core::{Refusal, Time, refuse};
use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::App;
use super::error::{ApiError, Reply};
use super::extract::Params;
use crate::access::{Caller, Right};

/// Returns the query's period. It ends no later than now, since future costs are not known.
fn period(query: &UsageQuery, now: Time) -> Result<(Time, Time), Refusal> {
    let to = query.to.as_deref().map(str::parse::<Moment>).transpose()?.map_or(now, |to| to.0.min(now));
    let month = timestamp(Time(to.0.saturating_sub(1))).strftime("%Y-%m-01").to_string();
    let from = query.from.as_deref().unwrap_or(&month).parse::<Moment>()?.0;
    if from >= to {
        refuse!(
            Invalid,
            "the period from {} to {} is empty; give a `from` that is past, and before `to`",
            timestamp(from),
            timestamp(to)
        );
    }
    Ok((from, to))
}

/// Sums up what was billed and used in a period, of all that the caller may see.
#[utoipa::path(get, path = "/usage", params(UsageQuery), responses((status = 200, body = Vec<UsageRow>)))]
pub async fn usage(State(app): App, caller: Caller, Params(query): Params<UsageQuery>) -> Reply<Vec<UsageRow>> {
    let layout = caller.layout();
    let now = allot_executor::now();
    let (from, to) = period(&query, now)?;
    let has_bill =
        |allocation: &Allocation| allocation.terms.iter().any(|term| caller.may(Right::SeeTerm(allocation, term)));
    let has_bills = layout.allocations.iter().any(has_bill) || caller.may(Right::Administer);
    let by = match query.by.as_deref().map(str::parse::<Grouping>).transpose()? {
        Some(by) if by.0.holds_capacity() && !has_bills => {
            refuse!(Forbidden, "user `{}` may see no bill; ask for use by `workspace` or by `user`", caller.name)
        }
        by => by.map_or(if has_bills { By::Allocation } else { By::Workspace }, |by| by.0),
    };
    let counts = |allocation: &Allocation, term: &BillingTerm, holder: Option<(&str, &str)>| {
        caller.may(Right::SeeTerm(allocation, term))
            || !by.holds_capacity()
                && holder.is_some_and(|(workspace, user)| caller.may(Right::SeeOwnUse { workspace, user }))
    };
    let billed = app.billing.accounts_for((from, to), to == now).await?;
    let mut usage = Usage::new(&billed.layout, by, &counts);
    for (account, used) in &billed.accounts {
        usage.see_use(account, used);
    }
    usage.see_capacity(&billed.ownership, (from, to));
    let row = |(heading, tally)| UsageRow::new(by, [from, to].map(timestamp), heading, &tally);
    Ok(Json(usage.tallies.into_iter().map(row).collect()))
}

/// Gives what was billed and used, as CSV.
#[utoipa::path(get, path = "/usage.csv", params(UsageQuery), responses((status = 200, body = String, content_type = "text/csv")))]
pub async fn usage_csv(app: App, caller: Caller, query: Params<UsageQuery>) -> Result<impl IntoResponse, ApiError> {
    let text = csv(&usage(app, caller, query).await?).map_err(std::io::Error::from)?;
    Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], text))
}

/// Lists the budgets of the caller and of the workspaces that they may see, with what has been used of each.
#[utoipa::path(get, path = "/budgets", responses((status = 200, body = Vec<BudgetStatus>)))]
pub async fn budgets(State(app): App, caller: Caller) -> Reply<Vec<BudgetStatus>> {
    let is_visible = |budget: &&Budget| match &budget.workspace {
        Some(name) => caller.may(Right::SeeWorkspace(name)),
        None => caller.may(Right::SpeakFor(budget.user.as_deref().unwrap_or_default())),
    };
    let visible = Vec::from_iter(caller.view.budgets.iter().flatten().filter(is_visible).cloned());
    Ok(Json(crate::services::budgets::measure(&app.billing, &visible).await?))
}
