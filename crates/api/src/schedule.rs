//! Cron schedules, in UTC.

use std::fmt;
use std::str::FromStr;

use allot_core::refusal::quoted;
use allot_core::{Refusal, Time};

use crate::status::timestamp;

/// Minute, hour, day, month and weekday, in which both 0 and 7 are Sunday.
const RANGES: [(u8, u8); 5] = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 7)];
const LONGEST_MONTHS: [u32; 12] = [31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
const MINUTE: u64 = 60_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    text: String,
    /// A bit for each value.
    fields: [u64; 5],
    /// As in cron, a day of the month and a weekday that are both stated are alternatives.
    either_day: bool,
}

fn field(text: &str, (least, most): (u8, u8)) -> Option<u64> {
    text.split(',').try_fold(0, |bits, item| {
        let (range, step) = item.split_once('/').unwrap_or((item, "1"));
        let (first, last) = match range.split_once('-') {
            _ if range == "*" => (least, most),
            Some((first, last)) => (first.parse().ok()?, last.parse().ok()?),
            None => (range.parse().ok()?, if item == range { range.parse().ok()? } else { most }),
        };
        let step = step.parse().ok().filter(|&step| step > 0 && least <= first && first <= last && last <= most)?;
        Some((first..=last).step_by(step).fold(bits, |bits, value| bits | 1 << value))
    })
}

impl FromStr for Schedule {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Schedule, Refusal> {
        let words: Vec<&str> = text.split_whitespace().collect();
        let fields: Option<Vec<u64>> = words.iter().zip(RANGES).map(|(word, range)| field(word, range)).collect();
        let fields = fields.filter(|_| words.len() == 5 && text.len() < 500).and_then(|fields| fields.try_into().ok());
        let remedy = "write minute, hour, day, month and weekday as numbers, as in `0 19 * * 1-5`";
        let fields: [u64; 5] =
            fields.ok_or_else(|| Refusal::invalid(format!("{} is not a schedule; {remedy}", quoted(text))))?;
        let either_day = !words[2].starts_with('*') && !words[4].starts_with('*');
        let has_day =
            |(month, length): (usize, u32)| fields[3] >> (month + 1) & 1 == 1 && fields[2].trailing_zeros() <= length;
        if !either_day && !LONGEST_MONTHS.into_iter().enumerate().any(has_day) {
            return Err(Refusal::invalid(format!(
                "schedule {} never strikes; name a day that its month has",
                quoted(text)
            )));
        }
        Ok(Schedule { either_day, text: words.join(" "), fields })
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Schedule {
    /// Whether it strikes after one moment, up to and at another.
    pub fn strikes(&self, after: Time, until: Time) -> bool {
        (after.0 / MINUTE + 1..=until.0 / MINUTE).any(|minute| {
            let at = jiff::tz::Offset::UTC.to_datetime(timestamp(Time(minute * MINUTE)));
            let has = |field: usize, value: i8| self.fields[field] >> value & 1 == 1;
            let weekday = has(4, at.weekday().to_sunday_zero_offset()) || has(4, at.weekday().to_monday_one_offset());
            let day = if self.either_day { has(2, at.day()) || weekday } else { has(2, at.day()) && weekday };
            day && has(0, at.minute()) && has(1, at.hour()) && has(3, at.month())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::Moment;

    #[test]
    fn a_schedule_strikes_on_the_minutes_that_cron_would() {
        let at = |text: &str| format!("2026-03-{text}").parse::<Moment>().unwrap().0;
        // The first is a Sunday.
        for (schedule, after, until, expected) in [
            ("0 19 * * 1-5", "01T00:00", "02T18:59", false),
            ("0 19 * * 1-5", "02T18:59:59", "02T19:00", true),
            ("0 19 * * 1-5", "02T19:00", "03T18:00", false),
            ("*/20 * * * 7", "01T10:21", "01T10:40", true),
            ("5/20 * * * 0", "01T10:26", "01T10:44", false),
            ("0 0 3 * 1", "01T12:00", "02T00:00", true),
            ("0 0 3,4 4 *", "01T00:00", "31T00:00", false),
        ] {
            let strikes = schedule.parse::<Schedule>().unwrap().strikes(at(after), at(until));
            assert_eq!(strikes, expected, "{schedule} after {after}");
        }
        for bad in [
            "",
            "19:00",
            "* * * *",
            "* * * * * *",
            "60 * * * *",
            "*/0 * * * *",
            "5-1 * * * *",
            "* * 0 * *",
            "0 0 31 2,4 *",
        ] {
            assert!(bad.parse::<Schedule>().is_err(), "{bad}");
        }
    }
}
