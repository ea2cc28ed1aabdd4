//! Slurm's lists of names, such as `n[01-03,7],x`.

use allot_core::refusal::quoted;
use anyhow::{Context, Result, ensure};

const MOST_NAMES: usize = allot_api::limits::NODES as usize;

/// Splits a list at the commas and spaces that are outside brackets.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_separator = move |c: char| {
        is_inside = c == '[' || is_inside && c != ']';
        !is_inside && (c == ',' || c.is_whitespace())
    };
    list.split(is_separator).filter(|item| !item.is_empty())
}

fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [low, high] = [first.parse::<u64>().ok()?, last.parse().ok()?];
        if high.checked_sub(low)? >= (MOST_NAMES - numbers.len()) as u64 {
            return None;
        }
        numbers.extend((low..=high).map(|number| format!("{number:0width$}", width = first.len().min(64))));
    }
    Some(numbers)
}

pub fn expand(list: &str) -> Result<Vec<String>> {
    let invalid = || format!("{} is not a list of up to {MOST_NAMES} names; write one such as n[1-4],x", quoted(list));
    let mut all = Vec::new();
    for mut rest in split(list) {
        let mut names = vec![String::new()];
        while let Some((prefix, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']').with_context(invalid)?;
            let numbers =
                numbers(ranges).filter(|more| more.len() * names.len() <= MOST_NAMES).with_context(invalid)?;
            names = names.iter().flat_map(|name| numbers.iter().map(move |it| format!("{name}{prefix}{it}"))).collect();
            rest = after;
        }
        all.extend(names.into_iter().map(|name| name + rest));
        ensure!(all.len() <= MOST_NAMES && !rest.contains(']'), invalid());
    }
    Ok(all)
}

/// Splits off the digits that end a name. Clients read neither brackets in an address nor text after them.
fn numbered(name: &str) -> Option<(&str, &str, u64)> {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = &name[prefix.len()..];
    Some((prefix, digits, digits.parse().ok().filter(|_| name.parse::<std::net::IpAddr>().is_err())?))
}

/// Writes names in their order, with brackets for those that rise.
pub fn compress(names: &[impl AsRef<str>]) -> String {
    let parts: Vec<_> = names.iter().map(|name| (name.as_ref(), numbered(name.as_ref()))).collect();
    let groups = parts.chunk_by(|a, b| a.1.zip(b.1).is_some_and(|(a, b)| a.0 == b.0 && a.2 < b.2)).map(|group| {
        let numbers: Vec<_> = group.iter().filter_map(|(_, numbered)| *numbered).collect();
        let [(prefix, ..), _, ..] = numbers[..] else { return group[0].0.to_owned() };
        let runs =
            numbers.chunk_by(|a, b| format!("{:0width$}", a.2 + 1, width = a.1.len()) == b.1).map(|run| match run {
                [first, .., last] => format!("{}-{}", first.1, last.1),
                _ => run[0].1.to_owned(),
            });
        format!("{prefix}[{}]", runs.collect::<Vec<_>>().join(","))
    });
    groups.collect::<Vec<_>>().join(",")
}

/// Writes a count for each node, as in `2(x3),1`.
pub fn counts(counts: &[u32]) -> String {
    let runs = counts.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => run[0].to_string(),
        times => format!("{}(x{times})", run[0]),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_come_back_in_their_order_and_huge_ones_are_refused() {
        for list in ["n[01-03,7],x", "n2,n1", "a[8-11],b", "10.0.0.1,10.0.0.2", "n[1,02]", "gpu-a1.lab,gpu-a2.lab"] {
            assert_eq!(compress(&expand(list).unwrap()), list);
        }
        assert_eq!(expand("r[1-2]n[1-2]x").unwrap(), ["r1n1x", "r1n2x", "r2n1x", "r2n2x"]);
        for list in ["n[1-", "n[2-1]", "n[0-18446744073709551615]", "n[1-9999][1-9999]", "n]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
