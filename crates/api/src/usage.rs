//! Bills and use.

use allot_core::units::{WHOLE, decimal};
use allot_core::usage::{By, Heading, Tally};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    /// The start of the period: a date in UTC, or a time in RFC 3339. The default is the start of this month.
    pub from: Option<String>,
    /// The exclusive end of the period, in the same format as `from`. The default is now.
    pub to: Option<String>,
    /// What to group by: `project`, `allocation`, `queue`, `workspace` or `user`.
    pub by: Option<String>,
}

/// The bill and use of one project, allocation, queue, workspace or user. Money is a decimal string, exact to a
/// millionth. Workspaces and users own no capacity, so the fields about owned capacity are null for them.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    pub name: String,
    pub from: Timestamp,
    pub to: Timestamp,
    /// The row's currency. A name has one row for each currency that it was priced in, and one for any time without a
    /// price.
    pub currency: Option<String>,
    /// The charge for the owned capacity around the clock, whether or not it was used.
    pub bill: Option<String>,
    /// The value of the resources that its jobs held, at the same prices.
    pub worth_used: Option<String>,
    /// The GPU hours of owned capacity.
    pub gpu_hours: Option<f64>,
    /// The GPU hours that its jobs used, wherever they ran.
    pub gpu_hours_used: f64,
    pub gpu_hours_idle: Option<f64>,
    /// The GPU hours of owned capacity that shared and borrowing jobs held.
    pub gpu_hours_lent: Option<f64>,
    /// The part of `gpu_hours_used` that was in `shared` or borrowed.
    pub gpu_hours_borrowed: f64,
    /// The part of `gpu_hours_used` spent on attempts that were evicted, including any work that checkpoints saved.
    pub gpu_hours_lost: f64,
    pub cpu_hours: Option<f64>,
    pub cpu_hours_used: f64,
    /// The part of `gpu_hours_used` in which the GPUs were held, and were seen to do nothing.
    #[serde(default)]
    pub gpu_hours_wasted: f64,
}

impl UsageRow {
    pub fn new(by: By, [from, to]: [Timestamp; 2], (name, currency): Heading, tally: &Tally) -> UsageRow {
        let hours = |work: u128| (work as f64 / (WHOLE as f64 * 3.6)).round() / 1e6;
        let held = |work| by.holds_capacity().then(|| hours(work));
        let [bill, worth_used] =
            [tally.bill, tally.worth].map(|money| currency.as_ref().map(|_| decimal(money.millionths(), 6)));
        UsageRow {
            bill: bill.filter(|_| by.holds_capacity()),
            gpu_hours: held(tally.size.gpu),
            gpu_hours_used: hours(tally.used.gpu),
            gpu_hours_idle: held(tally.size.gpu.saturating_sub(tally.used.occupied)),
            gpu_hours_lent: held(tally.used.lent),
            gpu_hours_borrowed: hours(tally.used.borrowed),
            gpu_hours_lost: hours(tally.used.lost),
            cpu_hours: held(tally.size.cpu),
            cpu_hours_used: hours(tally.used.cpu),
            gpu_hours_wasted: hours(tally.used.wasted),
            name,
            from,
            to,
            currency,
            worth_used,
        }
    }
}

/// Whether a spreadsheet might read a name as a number, a date, a truth value or a formula.
fn looks_like_a_value(name: &str) -> bool {
    const WORDS: [&str; 14] =
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec", "true", "false"];
    let has_digit = name.contains(|c: char| c.is_ascii_digit());
    let name = name.to_lowercase();
    !name.starts_with(char::is_alphabetic)
        || WORDS.iter().any(|word| name.starts_with(word) && (has_digit || word.len() > 3))
}

pub fn csv(rows: &[UsageRow]) -> Result<Vec<u8>, csv::Error> {
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    let headings = "name from to currency bill worth_used gpu_hours gpu_hours_used gpu_hours_idle gpu_hours_lent \
        gpu_hours_borrowed gpu_hours_lost cpu_hours cpu_hours_used gpu_hours_wasted";
    writer.write_record(headings.split(' '))?;
    for row in rows {
        let name = if looks_like_a_value(&row.name) { format!("'{}", row.name) } else { row.name.clone() };
        writer.serialize(UsageRow { name, ..row.clone() })?;
    }
    writer.into_inner().map_err(|error| error.into_error().into())
}
