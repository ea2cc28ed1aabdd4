//! Integer time, and how quantities read in a sentence.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// One whole GPU or CPU, in the thousandths that both are counted in.
pub const WHOLE: u64 = 1000;

/// Milliseconds since the Unix epoch, or since the start of a simulation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

/// A length of time in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span(pub u64);

impl Time {
    /// A time later than any real one. It is the deadline of a job with no time limit.
    pub const NEVER: Time = Time(u64::MAX);

    /// Moves this time by `by` milliseconds, in either direction. `NEVER` does not move.
    pub fn shifted(self, by: i64) -> Time {
        if self == Time::NEVER { self } else { Time(self.0.saturating_add_signed(by)) }
    }
}

impl Span {
    pub const ZERO: Span = Span(0);
    pub const FOREVER: Span = Span(u64::MAX);

    pub const fn secs(seconds: u64) -> Span {
        Span(seconds * 1000)
    }

    /// Converts seconds to a span, rounding up to the millisecond.
    pub fn of_secs_f64(seconds: f64) -> Span {
        Span((seconds * 1000.0).ceil() as u64)
    }

    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }
}

impl Add<Span> for Time {
    type Output = Time;
    fn add(self, span: Span) -> Time {
        Time(self.0.saturating_add(span.0))
    }
}

impl Add for Span {
    type Output = Span;
    fn add(self, other: Span) -> Span {
        Span(self.0.saturating_add(other.0))
    }
}

impl Sub for Time {
    type Output = Span;
    fn sub(self, earlier: Time) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return f.write_str("0s");
        }
        let mut rest = self.0;
        for (size, unit) in [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")] {
            if rest >= size {
                write!(f, "{}{unit}", rest / size)?;
                rest %= size;
            }
        }
        Ok(())
    }
}

/// Formats a duration to the second, or to the minute from an hour up.
pub fn duration(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    Span::secs(if seconds < 3600 { seconds } else { seconds / 60 * 60 }).to_string()
}

/// Formats a duration like [`duration`], but with three significant figures below 100 seconds.
pub fn fine_duration(seconds: f64) -> String {
    match seconds {
        ..1e-6 => "0s".to_owned(),
        ..1.0 => three_figures(seconds * 1e3) + "ms",
        ..100.0 => three_figures(seconds) + "s",
        _ => duration(seconds),
    }
}

/// Formats a number below 1,000 with three significant figures.
pub fn three_figures(value: f64) -> String {
    let places = [100.0, 10.0, 1.0].iter().take_while(|&&bound| value < bound).count() as u32;
    decimal((value * f64::from(10u32.pow(places))).round() as u128, places)
}

/// Formats `value / 10^places` with no trailing zeros.
pub fn decimal(value: u128, places: u32) -> String {
    let scale = 10u128.pow(places);
    let text = format!("{}.{:0width$}", value / scale, value % scale, width = places as usize);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Formats thousandths with their noun: `1 GPU`, `0.5 CPUs`.
pub fn milli(amount: u64, noun: &str) -> String {
    format!("{} {noun}{}", decimal(amount.into(), 3), if amount == WHOLE { "" } else { "s" })
}

/// Formats a count with its noun: `1 job`, `2 jobs`.
pub fn count(amount: usize, noun: &str) -> String {
    milli(amount as u64 * WHOLE, noun)
}

/// Formats bytes in the largest binary unit that they fill, to one decimal place.
pub fn bytes(amount: u64) -> String {
    let units = [(50, "Pi"), (40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")];
    match units.into_iter().find(|(shift, _)| amount >> shift > 0) {
        Some((shift, unit)) => format!("{}{unit}", decimal((u128::from(amount) * 10) >> shift, 1)),
        None => amount.to_string(),
    }
}

/// Formats items as `a, b and c`. A long list is cut short.
pub fn listing<T: fmt::Display>(items: impl IntoIterator<Item = T>, conjunction: &str) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let mut words: Vec<String> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => {}
        more => words.push(format!("{more} more")),
    }
    match words.split_last() {
        None => "none".to_owned(),
        Some((only, [])) => only.clone(),
        Some((last, rest)) => format!("{} {conjunction} {last}", rest.join(", ")),
    }
}

/// Formats ids as `job 1` or `jobs 1 and 2`.
pub fn jobs(ids: &[impl fmt::Display]) -> String {
    format!("{} {}", if ids.len() == 1 { "job" } else { "jobs" }, listing(ids, "and"))
}
