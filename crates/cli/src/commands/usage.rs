//! `allot usage`.

use allot_api::budget::{BudgetState, BudgetStatus, WhenSpent};
use allot_api::usage::{UsageQuery, UsageRow, csv};
use allot_api::value::{Grouping, Moment};
use anyhow::Result;
use reqwest::Method;

use super::jobs::moment;
use crate::client::Client;
use crate::connect;
use crate::output::{self, text};

#[derive(clap::Args)]
pub struct Args {
    /// A date in UTC such as 2026-03-01, or a time in RFC 3339 [default: the start of the month]
    #[arg(long, value_name = "MOMENT")]
    from: Option<Moment>,
    /// The same, and not included [default: now]
    #[arg(long, value_name = "MOMENT")]
    to: Option<Moment>,
    /// project, allocation, queue, workspace or user [default: allocation, or workspace if you may see no bill]
    #[arg(long, value_name = "WHAT")]
    by: Option<Grouping>,
    /// Show only budgets
    #[arg(long, conflicts_with_all = ["from", "to", "by", "csv"])]
    budgets: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

fn print_budgets(budgets: &[BudgetStatus]) -> Result<()> {
    let row = |status: &BudgetStatus| {
        let BudgetStatus { budget, unit, limit, used, renews_at, state } = status;
        let state = match (state, budget.when_spent) {
            (BudgetState::Ok, _) => "ok",
            (BudgetState::NearlySpent, _) => "nearly spent",
            (BudgetState::Spent, WhenSpent::Wait) => "spent: new jobs wait",
            (BudgetState::Spent, WhenSpent::Shared) => "spent: only `shared`",
        };
        let limit = format!("{limit} {unit} a {}", budget.period.name());
        let used = format!("{used:.2} ({}%)", (100.0 * used / status.limit).floor());
        [budget.holder().replace('`', ""), limit, used, moment(*renews_at), state.to_owned()]
    };
    output::table(["BUDGET OF", "LIMIT", "USED", "RENEWS", "STATE"], budgets.iter().map(row))
}

pub async fn run(args: Args, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let with_budgets = args.budgets || !json && !args.csv && args.from.is_none() && args.to.is_none();
    let budgets: Vec<BudgetStatus> = if with_budgets { client.get(&["budgets"]).await? } else { Vec::new() };
    if args.budgets {
        return if json { output::json(&budgets) } else { print_budgets(&budgets) };
    }
    print_use(&client, args, json).await?;
    if budgets.is_empty() { Ok(()) } else { output::line("").and_then(|()| print_budgets(&budgets)) }
}

async fn print_use(client: &Client, args: Args, json: bool) -> Result<()> {
    let [from, to] = [args.from, args.to].map(|moment| moment.map(|moment| moment.to_string()));
    let query = UsageQuery { from, to, by: args.by.map(|by| by.to_string()) };
    let rows: Vec<UsageRow> = client.call(Method::GET, &["usage"], |request| request.query(&query)).await?;
    match rows.first() {
        _ if args.csv => return output::bytes(&csv(&rows)?),
        _ if json => return output::json(&rows),
        Some(first) => output::note(&format!(
            "from {} to {}; the amounts after the money are GPU hours",
            moment(first.from),
            moment(first.to)
        )),
        None => {
            output::note("nothing was billed or used in that period");
            return Ok(());
        }
    }
    let row = |row: &UsageRow| {
        let money =
            |amount: &Option<String>| text(&amount.as_ref().map(|amount| format!("{amount} {}", text(&row.currency))));
        let hours = |hours: Option<f64>| text(&hours.map(|hours| format!("{hours:.2}")));
        [
            row.name.clone(),
            money(&row.bill),
            money(&row.worth_used),
            hours(row.gpu_hours),
            hours(Some(row.gpu_hours_used)),
            hours(row.gpu_hours_idle),
            hours(row.gpu_hours_lent),
            hours(Some(row.gpu_hours_borrowed)),
            hours(Some(row.gpu_hours_lost)),
            hours(Some(row.gpu_hours_wasted)),
            hours(Some(row.cpu_hours_used)),
        ]
    };
    output::table(
        ["NAME", "BILL", "WORTH USED", "HELD", "USED", "IDLE", "LENT", "BORROWED", "LOST", "WASTED", "CPU HOURS USED"],
        rows.iter().map(row),
    )
}
