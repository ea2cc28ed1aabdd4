//! Cron schedules.

use std::fmt;
use std::str::FromStr;

use allot_core::refusal::quoted;
use allot_core::{Refusal, Time, refuse};
use croner::Cron;
use croner::parser::CronParser;
use jiff::civil::date;
use jiff::tz::TimeZone;

use crate::status::timestamp;

const LONGEST_TEXT: usize = 500;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    text: String,
    cron: Box<Cron>,
    /// The name of its time zone, unless that is UTC.
    zone: Option<String>,
}

impl FromStr for Schedule {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Schedule, Refusal> {
        let remedy = "write minute, hour, day, month and weekday as numbers, and any time zone, as in `0 19 * * 1-5 Europe/Berlin`";
        let malformed = || Refusal::invalid(format!("{} is not a schedule; {remedy}", quoted(text)));
        let words: Vec<&str> = text.split_whitespace().collect();
        let leading_zone = words.first().and_then(|word| word.strip_prefix("CRON_TZ=").or(word.strip_prefix("TZ=")));
        let (fields, zone) = match (leading_zone, &words[..]) {
            (Some(zone), [_, fields @ ..]) => (fields, Some(zone)),
            (None, [fields @ .., zone]) if fields.len() == 5 && zone.starts_with(char::is_alphabetic) => {
                (fields, Some(*zone))
            }
            _ => (&words[..], None),
        };
        if let Some(zone) = zone.filter(|zone| TimeZone::get(zone).is_err()) {
            refuse!(
                Invalid,
                "there is no time zone {}; name one such as Europe/Berlin or America/New_York",
                quoted(zone)
            );
        }
        let ([_, _, day, _, weekday], ..LONGEST_TEXT) = (fields, text.len()) else { return Err(malformed()) };
        // As in cron, a day of the month and a weekday are alternatives, unless either begins with a star.
        let needs_both_days = day.starts_with('*') || weekday.starts_with('*');
        let parser = CronParser::builder().dom_and_dow(needs_both_days).sloppy_ranges(true).build();
        let cron = parser.parse(&fields.join(" ")).map_err(|_| malformed())?;
        if cron.find_next_occurrence(&date(2000, 1, 1).at(0, 0, 0, 0), true).is_err() {
            refuse!(Invalid, "schedule {} never strikes; name a day that its month has", quoted(text));
        }
        Ok(Schedule { text: words.join(" "), cron: cron.into(), zone: zone.map(str::to_owned) })
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Schedule {
    /// Whether the schedule fires after `after` and no later than `until`.
    pub fn is_due(&self, after: Time, until: Time) -> bool {
        let zone = self.zone.as_ref().and_then(|name| TimeZone::get(name).ok()).unwrap_or(TimeZone::UTC);
        let next = self.cron.find_next_occurrence(&timestamp(after).to_zoned(zone), false);
        next.is_ok_and(|next| next.timestamp() <= timestamp(until))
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
            ("0 0 */2 * 1", "01T12:00", "08T00:00", false),
            ("0 19 * * *", "02T18:59:59.9", "02T19:00:00.9", true),
            ("0 19 * * *", "02T19:00:00.1", "02T19:00:01.1", false),
            ("0 19 * * * Europe/Berlin", "28T17:59", "28T18:00", true),
            ("CRON_TZ=Europe/Berlin 0 19 * * *", "29T16:59", "29T17:00", true),
            ("0 19 * * * Europe/Berlin", "29T17:00", "29T23:00", false),
            ("0 0 3,4 4 *", "01T00:00", "31T00:00", false),
        ] {
            let is_due = schedule.parse::<Schedule>().unwrap().is_due(at(after), at(until));
            assert_eq!(is_due, expected, "{schedule} after {after}");
        }
        for bad in [
            "",
            "19:00",
            "0 19 * * * Europe/Nowhere",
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
