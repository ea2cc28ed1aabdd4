//! Amounts, times and signals, as Slurm writes them.

use allot_api::limits;
use allot_core::refusal::quoted;
use anyhow::{Context, Result};
use jiff::civil::{Date, DateTime, Time};
use jiff::{SignedDuration, Timestamp, Zoned};

const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP \
    TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

pub fn count(text: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|&count: &u32| (1..=limits::TASKS).contains(&count.into()));
    count.with_context(|| format!("{} is not a count; write a whole number from 1 to {}", quoted(text), limits::TASKS))
}

/// Parses a time limit into seconds. A bare number is minutes, `1:30` is minutes and seconds, and `1-12` is days and hours.
pub fn time_limit(text: &str) -> Result<Option<u64>> {
    if ["infinite", "unlimited", "-1"].contains(&&*text.to_lowercase()) {
        return Ok(None);
    }
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts: Vec<_> = days.into_iter().chain(clock.split_terminator(':')).collect();
    let units: &[u64] = match (days, parts.len()) {
        (Some(_), 1..=4) => &[86_400, 3600, 60, 1],
        (None, 1 | 2) => &[60, 1],
        (None, 3) => &[3600, 60, 1],
        _ => &[],
    };
    let seconds = parts.iter().zip(units).map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit));
    let seconds = seconds.sum::<Option<u64>>().filter(|&seconds| !units.is_empty() && seconds <= limits::DAYS * 86_400);
    let seconds =
        seconds.with_context(|| format!("{} is not a time; write minutes, H:MM:SS or D-H:MM:SS", quoted(text)))?;
    Ok(Some(seconds).filter(|&seconds| seconds > 0))
}

/// Parses an amount of memory into MiB, which is also the unit of a bare number.
pub fn memory(text: &str) -> Result<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let kib = match text[digits.len()..].to_uppercase().as_bytes() {
        [] => Some(1 << 10),
        [unit] | [unit, b'B'] | [unit, b'I'] | [unit, b'I', b'B'] => {
            b"KMGT".iter().position(|it| it == unit).map(|at| 1 << (10 * at))
        }
        _ => None,
    };
    let amount =
        digits.parse::<u32>().ok().zip(kib).map(|(amount, kib): (u32, u64)| (u64::from(amount) * kib).div_ceil(1024));
    let amount = amount.filter(|&amount| amount <= limits::BYTES >> 20);
    amount.with_context(|| format!("{} is not an amount of memory; write 4000M or 64G", quoted(text)))
}

/// Writes MiB in the largest unit that keeps them whole.
pub fn show_memory(mib: u64) -> String {
    match mib {
        0 => "0".to_owned(),
        _ if mib.is_multiple_of(1 << 20) => format!("{}T", mib >> 20),
        _ if mib.is_multiple_of(1 << 10) => format!("{}G", mib >> 10),
        _ => format!("{mib}M"),
    }
}

/// Parses `2`, `a100:2` or `a100` into a model and a count.
pub fn gpus(text: &str) -> Result<(Option<String>, u32)> {
    let (model, number) = match text.rsplit_once(':') {
        Some((model, number)) => (Some(model), number),
        None if text.contains(char::is_alphabetic) => (Some(text), "1"),
        None => (None, text),
    };
    let number = number.parse().ok().filter(|&number| number <= 1 << 20 && !text.contains([',', '=']));
    let invalid = || format!("{} is not a number of GPUs of one kind; write 2 or a100:2", quoted(text));
    Ok((model.map(str::to_owned), number.with_context(invalid)?))
}

/// Parses a signal's name or number.
pub fn signal(text: &str) -> Result<u8> {
    let name = text.to_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let found =
        (1..).zip(SIGNALS.split_whitespace()).find(|&(number, known)| known == name || name.parse() == Ok(number));
    Ok(found.with_context(|| format!("{} is not a signal; write one such as USR1", quoted(text)))?.0)
}

fn offset(text: &str) -> Option<SignedDuration> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || "+-".contains(c));
    let amount: i32 = text[..text.len() - unit.len()].parse().ok()?;
    let units = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
    let (_, seconds) = units.into_iter().find(|(name, _)| name.starts_with(unit.trim()))?;
    Some(SignedDuration::from_secs(i64::from(amount) * seconds))
}

fn time_of_day(text: &str) -> Option<Time> {
    let named = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
    if let Some(&(_, hour)) = named.iter().find(|(name, _)| *name == text) {
        return Time::new(hour, 0, 0, 0).ok();
    }
    let text = text.replace(' ', "");
    ["%H:%M:%S", "%H:%M", "%I:%M%P", "%I:%M:%S%P"].into_iter().find_map(|form| Time::strptime(form, &text).ok())
}

/// Parses a moment in the local time zone. A bare time of day is the next such if `is_future`, and else today's.
pub fn moment(text: &str, is_future: bool) -> Result<Timestamp> {
    let now = Zoned::now();
    let word = text.to_lowercase();
    let local = |civil: DateTime| Some(civil.to_zoned(now.time_zone().clone()).ok()?.timestamp());
    let parse = || match &*word {
        "now" => Some(now.timestamp()),
        "today" => local(now.date().into()),
        "tomorrow" => local(now.date().tomorrow().ok()?.into()),
        _ if let Some(rest) = word.strip_prefix("now") => now.timestamp().checked_add(offset(rest)?).ok(),
        _ if let Some(time) = time_of_day(&word) => local(
            if is_future && time <= now.time() { now.date().tomorrow().ok()? } else { now.date() }.to_datetime(time),
        ),
        _ if let Ok(date) = Date::strptime("%m/%d/%y", text) => local(date.into()),
        _ => local(text.parse().ok().or_else(|| DateTime::strptime("%Y-%m-%d-%H:%M:%S", text).ok())?),
    };
    parse().with_context(|| format!("{} is not a moment; write now+1hour, 16:00 or 2027-03-01T09:00", quoted(text)))
}

pub fn show_moment(at: Timestamp) -> String {
    at.to_zoned(jiff::tz::TimeZone::system()).strftime("%Y-%m-%dT%H:%M:%S").to_string()
}

/// Writes seconds as `[D-]HH:MM:SS`.
pub fn show_time(seconds: u64) -> String {
    let days = if seconds >= 86_400 { format!("{}-", seconds / 86_400) } else { String::new() };
    format!("{days}{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// Writes seconds as `squeue` does, without leading zeros.
pub fn show_short_time(seconds: u64) -> String {
    match seconds {
        0..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => show_time(seconds),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_may_be_relative_or_a_time_of_day() {
        let from_now = |text| moment(text, true).unwrap().duration_since(Timestamp::now()).as_secs_f64().round();
        assert_eq!([from_now("now+90"), from_now("now+2hours"), from_now("now-1day")], [90.0, 7200.0, -86_400.0]);
        for text in ["midnight", "16:00", "4:30 pm", "tomorrow"] {
            assert!((0.0..=90_000.0).contains(&from_now(text)), "{text}");
        }
        assert_eq!(show_moment(moment("2031-03-01T09:00", true).unwrap()), "2031-03-01T09:00:00");
        for text in ["now+", "now+1year", "25:00", "", "nowé"] {
            assert!(moment(text, true).is_err(), "{text}");
        }
    }
}
