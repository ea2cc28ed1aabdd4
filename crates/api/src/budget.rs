//! Budgets: how much a workspace or a user may use in a day, a week, a month, a quarter or a year.

use allot_core::cell::{SpentBudget, SpentBudgets};
use allot_core::edit::check_name;
use allot_core::layout::{Charge, Layout, ResourceTime, WHOLE_QUEUE};
use allot_core::units::{WHOLE, decimal};
use allot_core::usage::{Account, DAY, Use};
use allot_core::{Refusal, Time, refuse};
use jiff::civil::date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::limits;
use crate::status::timestamp;
use crate::value::{GpuHours, Money, Percent};

const MILLION: u128 = 1_000_000;

/// A calendar period in UTC. A week starts on Monday.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Day,
    Week,
    #[default]
    Month,
    Quarter,
    Year,
}

/// What new jobs do once a budget is spent: wait, or run only in `shared`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenSpent {
    #[default]
    Wait,
    Shared,
}

/// A budget for a `workspace` or a `user`, in `gpu_hours` or in `money` of a `currency`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_hours: Option<GpuHours>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub money: Option<Money>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub currency: Option<String>,
    pub period: Period,
    pub when_spent: WhenSpent,
    /// The part from which it warns. The default is 80%.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warn_at: Option<Percent>,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BudgetState {
    Ok,
    NearlySpent,
    Spent,
}

/// How a budget stands in its present period.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BudgetStatus {
    pub budget: Budget,
    /// `GPU hours`, or the currency.
    pub unit: String,
    pub limit: f64,
    pub used: f64,
    pub renews_at: Timestamp,
    pub state: BudgetState,
}

impl Period {
    /// Returns the start and the end of the period that holds a moment.
    pub fn around(self, now: Time) -> (Time, Time) {
        let today = timestamp(now).to_zoned(TimeZone::UTC).date();
        let (first, length) = match self {
            Period::Day => (today, 1.day()),
            Period::Week => (today.saturating_sub(today.weekday().to_monday_zero_offset().days()), 1.week()),
            Period::Month => (today.first_of_month(), 1.month()),
            Period::Quarter => (date(today.year(), (today.month() - 1) / 3 * 3 + 1, 1), 3.months()),
            Period::Year => (today.first_of_year(), 1.year()),
        };
        let time = |day: jiff::civil::Date| Time((day - date(1970, 1, 1)).get_days().max(0) as u64 * DAY.0);
        // The calendar ends in the year 9999, which only a simulation reaches.
        (time(first), first.checked_add(length).map_or(Time::NEVER, time))
    }

    pub fn name(self) -> &'static str {
        ["day", "week", "month", "quarter", "year"][self as usize]
    }
}

impl Budget {
    pub fn holder(&self) -> String {
        match &self.workspace {
            Some(name) => format!("workspace `{name}`"),
            None => format!("user `{}`", self.user.as_deref().unwrap_or_default()),
        }
    }

    /// No two budgets have the same key.
    pub fn key(&self) -> String {
        format!("{} in {} a {}", self.holder(), self.unit(), self.period.name())
    }

    fn unit(&self) -> &str {
        self.currency.as_deref().unwrap_or("GPU hours")
    }

    /// In millionths of its unit, as is all use.
    fn limit(&self) -> u128 {
        self.gpu_hours.as_ref().map(|hours| hours.0).or(self.money.as_ref().map(|money| money.0)).unwrap_or(0).into()
    }

    pub fn covers(&self, workspace: &str, user: &str) -> bool {
        self.workspace.as_deref() == Some(workspace) || self.user.as_deref() == Some(user)
    }

    fn check(&self) -> Result<(), Refusal> {
        if self.workspace.is_some() == self.user.is_some() {
            refuse!(Invalid, "a budget is for one `workspace` or one `user`; give one of those keys");
        }
        check_name("workspace or user", self.workspace.as_ref().or(self.user.as_ref()).map_or("", |name| name))?;
        let holder = self.holder();
        if self.gpu_hours.is_some() == self.money.is_some() || self.money.is_some() != self.currency.is_some() {
            refuse!(Invalid, "the budget of {holder} has no one amount; give `gpu_hours`, or `money` and `currency`");
        } else if self.limit() == 0 {
            refuse!(Invalid, "the budget of {holder} is 0; give more, or set a limit of `running_gpus: 0` instead");
        }
        Ok(())
    }

    /// Refuses a list that is malformed, or that names a workspace or a currency that the layout lacks.
    pub fn check_all(budgets: &[Budget], layout: &Layout) -> Result<(), Refusal> {
        if budgets.len() > limits::ENTRIES {
            refuse!(Invalid, "there may be {} budgets; give fewer", limits::ENTRIES);
        }
        let mut keys = std::collections::BTreeSet::new();
        let terms = layout.allocations.iter().flat_map(|allocation| &allocation.terms);
        let currencies =
            std::collections::BTreeSet::from_iter(terms.filter_map(|it| Some(&*it.price.as_ref()?.currency)));
        for budget in budgets {
            budget.check()?;
            budget.workspace.as_ref().map(|name| layout.workspace_named(name)).transpose()?;
            if let Some(currency) = budget.currency.as_deref().filter(|currency| !currencies.contains(currency)) {
                let currency = allot_core::refusal::quoted(currency);
                refuse!(Invalid, "no allocation has a price in {currency}; give one a `price`, or budget `gpu_hours`");
            } else if !keys.insert(budget.key()) {
                refuse!(Invalid, "the budget of {} is given twice; remove one", budget.key());
            }
        }
        Ok(())
    }

    /// Returns what these accounts add to it.
    pub fn use_in<'a>(&self, layout: &Layout, accounts: impl Iterator<Item = (&'a Account, &'a Use)>) -> u128 {
        let (mut gpu, mut charge) = (0, Charge::default());
        for (account, used) in accounts.filter(|(account, _)| self.covers(&account.workspace, &account.user)) {
            gpu += used.gpu;
            let price = layout.allocation_of(account.queue).terms[account.term].price.as_ref();
            if let Some(price) = price.filter(|price| Some(&price.currency) == self.currency.as_ref()) {
                charge.add_work(price, ResourceTime { gpu: used.gpu, cpu: used.cpu });
            }
        }
        if self.currency.is_some() { charge.millionths() } else { gpu * MILLION / (u128::from(WHOLE) * 3_600_000) }
    }

    pub fn status(&self, used: u128, now: Time) -> BudgetStatus {
        let warns_from = self.warn_at.as_ref().map_or(WHOLE_QUEUE * 4 / 5, |part| part.0);
        let state = match self.limit() {
            limit if used >= limit => BudgetState::Spent,
            limit if used * u128::from(WHOLE_QUEUE) >= limit * u128::from(warns_from) => BudgetState::NearlySpent,
            _ => BudgetState::Ok,
        };
        let [limit, used] = [self.limit(), used].map(|amount| amount as f64 / MILLION as f64);
        let renews_at = timestamp(self.period.around(now).1);
        BudgetStatus { budget: self.clone(), unit: self.unit().to_owned(), limit, used, renews_at, state }
    }
}

impl std::fmt::Display for Budget {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let then = if self.when_spent == WhenSpent::Shared { ", and then only `shared`" } else { "" };
        let warning = self.warn_at.as_ref().map(|part| format!(" with a warning at {part}")).unwrap_or_default();
        write!(
            f,
            "{} {} a {} for {}{warning}{then}",
            decimal(self.limit(), 6),
            self.unit(),
            self.period.name(),
            self.holder()
        )
    }
}

impl BudgetStatus {
    /// Says how much of it is gone, such as "user `a` has spent its 10 GPU hours for this week".
    pub fn summary(&self) -> String {
        let Budget { period, .. } = self.budget;
        let amount = format!("budget of {} {} for this {}", decimal(self.budget.limit(), 6), self.unit, period.name());
        match self.state {
            BudgetState::Spent => format!("{} has spent the {amount}", self.budget.holder()),
            _ => format!(
                "{} has used {}% of the {amount}",
                self.budget.holder(),
                (100.0 * self.used / self.limit).floor()
            ),
        }
    }

    pub fn millionths_used(&self) -> u128 {
        (self.used * MILLION as f64).round() as u128
    }

    fn consequence(&self) -> String {
        let outcome = match self.budget.when_spent {
            WhenSpent::Wait => "wait",
            WhenSpent::Shared => "run only in queue `shared`",
        };
        let when = if self.state == BudgetState::Spent { "" } else { "once it is spent, " };
        let jobs = if self.budget.currency.is_some() { "new jobs" } else { "new jobs with GPUs" };
        format!("{when}{jobs} {outcome} until {} in UTC, or until it is raised", self.renews_at.strftime("%Y-%m-%d"))
    }

    pub fn warning(&self) -> String {
        format!("{}; {}", self.summary(), self.consequence())
    }

    /// A job's reason is seen by its user's teammates, so it has no amount of a user's own budget.
    fn reason(&self) -> String {
        match self.budget.workspace {
            Some(_) => self.warning(),
            None => format!("{} has spent their budget; {}", self.budget.holder(), self.consequence()),
        }
    }
}

pub fn spent<'a>(statuses: impl IntoIterator<Item = &'a BudgetStatus>) -> SpentBudgets {
    let mut spent = SpentBudgets::default();
    for status in statuses.into_iter().filter(|status| status.state == BudgetState::Spent) {
        let Budget { workspace, user, currency, when_spent, .. } = status.budget.clone();
        let table = if workspace.is_some() { &mut spent.workspaces } else { &mut spent.users };
        let budget = SpentBudget { currency, allows_shared: when_spent == WhenSpent::Shared, message: status.reason() };
        table.entry(workspace.or(user).unwrap_or_default()).or_default().push(budget);
    }
    spent
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_follow_the_calendar() {
        let now = "2028-02-29T23:59:59Z".parse::<crate::value::Moment>().unwrap().0;
        for (period, days) in [
            (Period::Day, ["2028-02-29", "2028-03-01"]),
            (Period::Week, ["2028-02-28", "2028-03-06"]),
            (Period::Month, ["2028-02-01", "2028-03-01"]),
            (Period::Quarter, ["2028-01-01", "2028-04-01"]),
            (Period::Year, ["2028-01-01", "2029-01-01"]),
        ] {
            let ends = <[Time; 2]>::from(period.around(now)).map(|at| timestamp(at).to_string());
            assert_eq!(ends, days.map(|day| format!("{day}T00:00:00Z")));
        }
    }
}
