//! Bills and use.

use allot_core::units::{WHOLE, decimal};
use allot_core::usage::{By, Heading, Tally};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    /// A date in UTC, or a time in RFC 3339. The default is the start of this month.
    pub from: Option<String>,
    /// The same, and not included. The default is now.
    pub to: Option<String>,
    /// `project`, `allocation`, `queue`, `workspace` or `user`.
    pub by: Option<String>,
}

/// Money is decimal text, exact to a millionth. What only a holder of capacity has is null for workspaces and users.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    pub name: String,
    pub from: Timestamp,
    pub to: Timestamp,
    /// A name has a row for each currency that it was priced in, and one for the time that it had no price.
    pub currency: Option<String>,
    /// For its size around the clock, whatever was used.
    pub bill: Option<String>,
    /// What its jobs held, at the same prices.
    pub worth_used: Option<String>,
    pub gpu_hours: Option<f64>,
    /// By its jobs, wherever they ran.
    pub gpu_hours_used: f64,
    pub gpu_hours_idle: Option<f64>,
    /// What shared and borrowing jobs held of its GPUs.
    pub gpu_hours_lent: Option<f64>,
    /// The part of its use that was in `shared` or borrowed.
    pub gpu_hours_borrowed: f64,
    /// The part of its use whose attempts were evicted, whatever their checkpoints saved.
    pub gpu_hours_lost: f64,
    pub cpu_hours: Option<f64>,
    pub cpu_hours_used: f64,
}

impl UsageRow {
    pub fn new(by: By, [from, to]: [Timestamp; 2], (name, currency): Heading, tally: &Tally) -> UsageRow {
        let hours = |work: u128| (work as f64 / (WHOLE as f64 * 3.6)).round() / 1e6;
        let held = |work| by.holds_capacity().then(|| hours(work));
        let [bill, worth_used] =
            [tally.bill, tally.worth].map(|it| currency.as_ref().map(|_| decimal(it.millionths(), 6)));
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
    let (name, has_digit) = (name.to_lowercase(), name.contains(|c: char| c.is_ascii_digit()));
    !name.starts_with(char::is_alphabetic)
        || WORDS.iter().any(|word| name.starts_with(word) && (has_digit || word.len() > 3))
}

pub fn csv(rows: &[UsageRow]) -> Result<Vec<u8>, csv::Error> {
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    let headings = "name from to currency bill worth_used gpu_hours gpu_hours_used gpu_hours_idle gpu_hours_lent \
        gpu_hours_borrowed gpu_hours_lost cpu_hours cpu_hours_used";
    writer.write_record(headings.split(' '))?;
    for row in rows {
        let name = if looks_like_a_value(&row.name) { format!("'{}", row.name) } else { row.name.clone() };
        writer.serialize(UsageRow { name, ..row.clone() })?;
    }
    writer.into_inner().map_err(|error| error.into_error().into())
}
