//! Exact parsing of amounts. No floating point is involved, so `0.1` CPUs is 100 thousandths.

use allot_core::Refusal;
use allot_core::layout::WHOLE_QUEUE;
use allot_core::refusal::quoted;
use allot_core::scheduler::ArraySpec;
use allot_core::units::WHOLE;
use allot_core::{JobId, refuse};

use crate::limits;

enum Flaw {
    Malformed,
    Negative,
    TooLarge,
    TooFine,
}

/// Returns a decimal number times `unit`, rounded up, and whether the product was exact.
fn scaled(number: &str, unit: u64) -> Result<(u64, bool), Flaw> {
    if number.starts_with('-') {
        return Err(Flaw::Negative);
    }
    let (number, exponent) = match number.split_once(['e', 'E']) {
        Some((number, exponent)) => (number, exponent.parse::<i32>().map_err(|_| Flaw::Malformed)?),
        None => (number, 0),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        return Err(Flaw::Malformed);
    }
    let fraction = fraction.trim_end_matches('0');
    let fraction = &fraction[..fraction.len().min(18)];
    let digits: u128 = format!("0{whole}{fraction}").parse().map_err(|_| Flaw::TooLarge)?;
    let product = digits.checked_mul(unit.into()).ok_or(Flaw::TooLarge)?;
    let shift = exponent.saturating_sub(fraction.len() as i32);
    let power = 10u128.checked_pow(shift.unsigned_abs());
    let (value, exact) = if shift >= 0 {
        (power.and_then(|power| product.checked_mul(power)).ok_or(Flaw::TooLarge)?, true)
    } else {
        power.map(|power| (product.div_ceil(power), product % power == 0)).ok_or(Flaw::TooFine)?
    };
    Ok((value.try_into().map_err(|_| Flaw::TooLarge)?, exact))
}

/// Splits `64 Gi` into number and unit.
fn split_unit(text: &str) -> (&str, &str) {
    let number = text.trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    (number.trim_end(), &text[number.len()..])
}

fn with_unit(text: &str, units: &[(&str, u64)]) -> Result<(u64, bool), Flaw> {
    let (number, unit) = split_unit(text);
    let (_, size) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).ok_or(Flaw::Malformed)?;
    scaled(number, *size)
}

fn exact((value, is_exact): (u64, bool)) -> Result<u64, Flaw> {
    if is_exact { Ok(value) } else { Err(Flaw::TooFine) }
}

/// One kind of amount, with its limit and the words for its error messages.
struct Kind<'a> {
    noun: &'a str,
    examples: &'a str,
    most: u64,
    most_in_words: &'a dyn std::fmt::Display,
}

impl Kind<'_> {
    fn read(&self, text: &str, parse: impl Fn(&str) -> Result<u64, Flaw>) -> Result<u64, Refusal> {
        let Kind { noun, examples, most, most_in_words } = self;
        let parsed = if text.len() > 400 { Err(Flaw::TooLarge) } else { parse(text.trim()) };
        let text = || quoted(text);
        match parsed {
            Ok(value) if value <= *most => Ok(value),
            Ok(_) | Err(Flaw::TooLarge) => {
                refuse!(Invalid, "{} is too large for {noun}; the limit is {most_in_words}", text())
            }
            Err(Flaw::Negative) => refuse!(Invalid, "{} is negative, which {noun} cannot be; write {examples}", text()),
            Err(Flaw::TooFine) => refuse!(Invalid, "{} is too fine a fraction for {noun}; write {examples}", text()),
            Err(Flaw::Malformed) => refuse!(Invalid, "{} is not {noun}; write {examples}", text()),
        }
    }
}

pub fn whole(text: &str, noun: &str, least: u64, most: u64) -> Result<u64, Refusal> {
    let examples = &format!("a whole number from {least} to {most}");
    let at_least = |value| if value >= least { Ok(value) } else { Err(Flaw::Malformed) };
    Kind { noun, examples, most, most_in_words: &most }
        .read(text, |text| scaled(text, 1).and_then(exact).and_then(at_least))
}

/// Parses whole GPUs, or a fraction of one, into thousandths.
pub fn gpus(text: &str) -> Result<u64, Refusal> {
    let examples = "a whole number such as 2, or a fraction of one GPU in thousandths such as 0.25";
    let kind = Kind { noun: "a number of GPUs", examples, most: limits::GPUS * WHOLE, most_in_words: &limits::GPUS };
    let one_or_whole =
        |value: u64| if value < WHOLE || value.is_multiple_of(WHOLE) { Ok(value) } else { Err(Flaw::Malformed) };
    kind.read(text, |text| with_unit(text, &[("", WHOLE), ("m", 1)]).and_then(exact).and_then(one_or_whole))
}

/// Parses a number of CPUs into thousandths.
pub fn cpus(text: &str) -> Result<u64, Refusal> {
    let kind = Kind {
        noun: "a number of CPUs",
        examples: "4, 0.5 or 500m",
        most: limits::CPUS * WHOLE,
        most_in_words: &limits::CPUS,
    };
    kind.read(text, |text| with_unit(text, &[("", WHOLE), ("m", 1)]).and_then(exact))
}

pub fn bytes(text: &str) -> Result<u64, Refusal> {
    let most_in_words = &allot_core::units::bytes(limits::BYTES);
    Kind { noun: "a size", examples: "512Mi, 64Gi, 64GiB or 64GB", most: limits::BYTES, most_in_words }.read(
        text,
        |text| {
            let (number, unit) = split_unit(text);
            // To Kubernetes a lone `m` is a thousandth of a byte, and to Docker a mebibyte.
            if unit == "m" {
                return Err(Flaw::Malformed);
            }
            let unit = unit.to_ascii_lowercase();
            let unit = unit.strip_suffix('b').unwrap_or(&unit);
            let (prefix, base) =
                unit.strip_suffix('i').filter(|p| !p.is_empty()).map_or((unit, 1000u64), |prefix| (prefix, 1024));
            let power =
                ["", "k", "m", "g", "t", "p", "e"].iter().position(|known| *known == prefix).ok_or(Flaw::Malformed)?;
            Ok(scaled(number, base.pow(power as u32))?.0)
        },
    )
}

/// Parses a Kubernetes quantity into units of 1/`parts`. It rounds up, as Kubernetes does.
pub fn kubernetes(text: &str, parts: u64) -> Option<u64> {
    let (number, unit) = split_unit(text.strip_prefix('+').unwrap_or(text));
    let amount = match ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|known| *known == unit) {
        Some(power) => scaled(number, parts.checked_mul(1024u64.pow(power as u32 + 1))?),
        None if unit.is_empty() => scaled(number, parts),
        None => {
            let step = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|known| *known == unit)?;
            scaled(&format!("{number}e{}", 3 * step as i32 - 9), parts)
        }
    };
    amount.ok().map(|(amount, _)| amount)
}

/// Parses a memory size, and refuses one so small that its unit must have been forgotten.
pub fn memory(text: &str) -> Result<u64, Refusal> {
    match bytes(text)? {
        amount @ 1..1_000_000 => {
            refuse!(Invalid, "{} is only {amount} bytes of memory; give a unit, as in 512Mi or 64Gi", quoted(text))
        }
        amount => Ok(amount),
    }
}

const SECOND: u64 = 1_000_000;
const DAY: u64 = 86_400 * SECOND;

/// Parses Slurm's `[D-]H:MM:SS`. `10:00` could be hours or minutes, so all three parts are required.
fn clock_time(text: &str) -> Result<u64, Flaw> {
    let (days, clock) = text.split_once('-').filter(|(days, _)| !days.is_empty()).unwrap_or(("0", text));
    let &[hours, minutes, seconds] = &clock.split(':').collect::<Vec<_>>()[..] else { return Err(Flaw::Malformed) };
    let parts = [(days, DAY), (hours, 3600 * SECOND), (minutes, 60 * SECOND), (seconds, SECOND)];
    parts
        .into_iter()
        .try_fold(0u64, |sum, (number, unit)| sum.checked_add(scaled(number, unit)?.0).ok_or(Flaw::TooLarge))
}

/// Parses a length of time into microseconds. A bare number is seconds.
pub fn micros(text: &str) -> Result<u64, Refusal> {
    let minute = 60 * SECOND;
    let hour = 3600 * SECOND;
    let units = [
        ("us", 1),
        ("ms", 1000),
        ("s", SECOND),
        ("sec", SECOND),
        ("m", minute),
        ("min", minute),
        ("h", hour),
        ("d", DAY),
    ];
    let most_in_words = &format!("{} days", limits::DAYS);
    let examples = "90s, 15m, 2h, 1h30m, 7d or 1:30:00";
    Kind { noun: "a length of time", examples, most: limits::DAYS * DAY, most_in_words }.read(text, |text| {
        if text.contains(':') {
            return clock_time(text);
        }
        if !text.ends_with(char::is_alphabetic) {
            return Ok(scaled(text, SECOND)?.0);
        }
        let mut rest = text;
        let mut sum = 0u64;
        while let Some(unit_starts) = rest.find(char::is_alphabetic) {
            let length =
                rest[unit_starts..].find(|c: char| !c.is_alphabetic()).map_or(rest.len(), |end| unit_starts + end);
            sum = sum.checked_add(with_unit(rest[..length].trim(), &units)?.0).ok_or(Flaw::TooLarge)?;
            rest = &rest[length..];
        }
        Ok(sum)
    })
}

/// Parses a round-trip time into microseconds. A bare number is refused, since seconds are unlikely to be meant.
pub fn round_trip(text: &str) -> Result<u64, Refusal> {
    match (micros(text)?, text.trim().parse::<f64>()) {
        (1.., Ok(number)) => refuse!(Invalid, "a round-trip time needs a unit; write {number}ms if that is meant"),
        (micros, _) => Ok(micros),
    }
}

pub fn bits_per_second(text: &str) -> Result<u64, Refusal> {
    let kind =
        Kind { noun: "a bandwidth", examples: "100Mbit or 10Gbit", most: 10u64.pow(15), most_in_words: &"1000Tbit" };
    kind.read(text, |text| {
        let text = text.to_ascii_lowercase();
        let text = ["bit/s", "bit", "bps"].iter().find_map(|unit| text.strip_suffix(unit)).ok_or(Flaw::Malformed)?;
        Ok(with_unit(text, &[("", 1), ("k", 1000), ("m", 10u64.pow(6)), ("g", 10u64.pow(9)), ("t", 10u64.pow(12))])?.0)
    })
}

/// Parses a percentage or a fraction into millionths.
pub fn percent(text: &str) -> Result<u64, Refusal> {
    let examples = "a percentage such as 25%, or a fraction such as 0.25";
    let kind =
        Kind { noun: "a part of a queue", examples, most: WHOLE_QUEUE, most_in_words: &"100%, or 1 without the %" };
    kind.read(text, |text| {
        let (number, unit) = text.strip_suffix('%').map_or((text, WHOLE_QUEUE), |number| (number, WHOLE_QUEUE / 100));
        Ok(scaled(number.trim_end(), unit)?.0)
    })
}

/// Parses a positive factor into thousandths.
pub fn factor(text: &str, noun: &str) -> Result<u64, Refusal> {
    let kind = Kind { noun, examples: "a positive number such as 1.5", most: 1000 * WHOLE, most_in_words: &1000 };
    kind.read(text, |text| Some(scaled(text, WHOLE)?.0).filter(|&factor| factor > 0).ok_or(Flaw::Malformed))
}

/// Parses a slowdown into thousandths.
pub fn contention(text: &str) -> Result<u64, Refusal> {
    let kind = Kind { noun: "a slowdown", examples: "a number such as 0.3", most: 1000 * WHOLE, most_in_words: &1000 };
    kind.read(text, |text| Ok(scaled(text, WHOLE)?.0))
}

/// Parses a price into millionths.
pub fn money(text: &str) -> Result<u64, Refusal> {
    let kind =
        Kind { noun: "a price", examples: "a number such as 2.5", most: 10u64.pow(15), most_in_words: &"a billion" };
    kind.read(text, |text| scaled(text, 1_000_000).and_then(exact))
}

/// Parses GPU hours into millionths.
pub fn gpu_hours(text: &str) -> Result<u64, Refusal> {
    let kind =
        Kind { noun: "GPU hours", examples: "a number such as 500", most: 10u64.pow(15), most_in_words: &"a billion" };
    kind.read(text, |text| scaled(text, 1_000_000).and_then(exact))
}

/// Parses array indices such as `0-99`, `1,3,5-7` or `0-98:2`. A suffix of `%8` runs at most 8 at once.
pub fn array(text: &str) -> Result<ArraySpec, Refusal> {
    let malformed =
        || Refusal::invalid(format!("{} is not an array; write 0-99, 1,3,5-7, 0-98:2 or 0-99%8", quoted(text)));
    let number = |digits: &str| digits.trim().parse::<u64>().map_err(|_| malformed());
    let positive =
        |digits: &str| number(digits).and_then(|n| if n > 0 { Ok(n.min(u32::MAX.into())) } else { Err(malformed()) });
    let (ranges, limit) = text.split_once('%').map_or((text, None), |(ranges, limit)| (ranges, Some(limit)));
    let mut indices = Vec::new();
    for range in ranges.split(',') {
        let (range, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last, step) = (number(first)?, number(last)?, positive(step)?);
        let span = last.checked_sub(first).ok_or_else(malformed)?;
        if (span / step).saturating_add(indices.len() as u64) >= limits::ARRAY_LENGTH as u64 {
            refuse!(
                Invalid,
                "array {} has more than the limit of {} members; split it",
                quoted(text),
                limits::ARRAY_LENGTH
            );
        }
        if last > JobId::MAX_INDEX.into() {
            refuse!(Invalid, "array {} goes past the highest index, {}; count from 0", quoted(text), JobId::MAX_INDEX);
        }
        indices.extend((first as u32..=last as u32).step_by(step as usize));
    }
    indices.sort_unstable();
    indices.dedup();
    Ok(ArraySpec { indices, limit: limit.map(positive).transpose()?.map(|limit| limit as u32) })
}

#[cfg(test)]
mod tests {
    use super::*;

    type Parser = fn(&str) -> Result<u64, Refusal>;

    #[test]
    fn amounts_are_exact() {
        let table: &[(Parser, &str, u64)] = &[
            (gpus, "4", 4000),
            (gpus, "0.25", 250),
            (gpus, "2.0", 2000),
            (cpus, "500m", 500),
            (cpus, ".1", 100),
            (cpus, " 1e2 ", 100_000),
            (memory, "64Gi", 64 << 30),
            (memory, "64GiB", 64 << 30),
            (memory, "64 GB", 64_000_000_000),
            (memory, "1.5gi", 3 << 29),
            (memory, "129e6", 129_000_000),
            (memory, "0", 0),
            (micros, "90", 90 * SECOND),
            (micros, "1h 30m", 5400 * SECOND),
            (micros, "1.5h", 5400 * SECOND),
            (micros, "2ms", 2000),
            (micros, "1-01:00:05", 90_005 * SECOND),
            (bits_per_second, "10Gbit", 10_000_000_000),
            (money, "2.5", 2_500_000),
        ];
        for (parse, text, expected) in table {
            assert_eq!(parse(text), Ok(*expected), "{text}");
        }
    }

    #[test]
    fn refusals_name_the_value_and_the_flaw() {
        let table: &[(Parser, &str, &str)] = &[
            (gpus, "-1", "negative"),
            (gpus, "NaN", "not a number of GPUs"),
            (gpus, "1.5", "fraction of one GPU"),
            (gpus, "0.0001", "too fine"),
            (gpus, "", "not a number"),
            (cpus, "1e400", "too large"),
            (cpus, "1e-400", "too fine"),
            (cpus, "0,5", "not a number of CPUs"),
            (memory, "99999999999999999999999999999999999999999Gi", "too large"),
            (memory, "16Ei", "too large"),
            (memory, "512m", "512Mi"),
            (memory, "64", "only 64 bytes"),
            (memory, "Gi", "not a size"),
            (micros, "10:00", "1:30:00"),
            (micros, "-5m", "negative"),
            (micros, "1h30", "not a length of time"),
            (micros, "é", "not a length of time"),
            (micros, "99999999999999d", "too large"),
        ];
        for (parse, text, flaw) in table {
            let message = parse(text).expect_err(text).message;
            assert!(message.contains(&format!("`{text}`")) && message.contains(flaw), "{message}");
        }
    }

    #[test]
    fn arrays_are_bounded_before_they_are_built() {
        assert_eq!(array("5-9:2,0%8"), Ok(ArraySpec { indices: vec![0, 5, 7, 9], limit: Some(8) }));
        assert_eq!(array("1-100000").map(|array| array.indices.len()), Ok(100_000));
        for text in ["0-100000", "0-18446744073709551615", "9-1", "0-9%0", "0-9:0", "-1", "", "16777215"] {
            assert!(array(text).is_err(), "{text}");
        }
    }
}
