//! Reading a command line by the rules of `getopt_long`, as Slurm's commands do.

use allot_core::refusal::quoted;
use allot_core::units::listing;
use anyhow::{Result, bail};

/// The options of a command, separated by spaces. Each is its long name, then `/` and its letter if it has one, and then
/// `=` if it needs a value or `?` if it may have one. An entry may begin with `ALIAS>`.
pub type Table<'a> = &'a [&'static str];

struct Entry {
    spelling: &'static str,
    name: &'static str,
    letter: Option<char>,
    needs_value: bool,
    takes_value: bool,
}

fn entries(table: Table) -> impl Iterator<Item = Entry> {
    table.iter().flat_map(|part| part.split_whitespace()).map(|entry| {
        let bare = entry.trim_end_matches(['=', '?']);
        let (names, letter) =
            bare.split_once('/').map_or((bare, None), |(names, letter)| (names, letter.chars().next()));
        let (spelling, name) = names.split_once('>').unwrap_or((names, names));
        Entry { spelling, name, letter, needs_value: entry.ends_with('='), takes_value: bare != entry }
    })
}

pub fn has(table: Table, name: &str) -> bool {
    entries(table).any(|entry| entry.name == name)
}

/// An option that was given.
#[derive(Clone, Debug)]
pub struct Given {
    pub name: &'static str,
    pub value: String,
    /// The position of its first word.
    pub at: usize,
}

/// A command line that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Misuse {
    pub message: String,
    pub at: usize,
}

#[derive(Default)]
pub struct Parsed {
    pub options: Vec<Given>,
    pub operands: Vec<String>,
}

impl Parsed {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.options.iter().rfind(|given| given.name == name).map(|given| &*given.value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Returns the items of an option that takes a list, however often it was given.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.options.iter().filter(|given| given.name == name);
        values.flat_map(|given| super::hostlist::split(&given.value)).collect()
    }

    /// Refuses the options that a command of Slurm's has, and ours lacks.
    pub fn refuse(&self, unsupported: &'static str) -> Result<()> {
        match self.options.iter().find(|given| has(&[unsupported], given.name)) {
            Some(given) => bail!("allot does not support --{}; leave it out", given.name),
            None => Ok(()),
        }
    }
}

fn long(table: Table, spelling: &str) -> Result<Entry, String> {
    let mut matches: Vec<Entry> = entries(table).filter(|entry| entry.spelling.starts_with(spelling)).collect();
    matches.sort_by_key(|entry| entry.spelling.len());
    let flag = quoted(&format!("--{spelling}"));
    match &matches[..] {
        [] => Err(format!("there is no option {flag}; --help lists them")),
        [first, ..] if first.spelling == spelling || matches.iter().all(|other| other.name == first.name) => {
            Ok(matches.swap_remove(0))
        }
        _ => {
            let names = listing(matches.iter().map(|entry| format!("--{}", entry.spelling)), "or");
            Err(format!("option {flag} is ambiguous; write {names}"))
        }
    }
}

/// With `stops_at_operand`, the first operand and all that follows it are a command of their own.
pub fn parse(table: Table, words: &[String], stops_at_operand: bool) -> Result<Parsed, Misuse> {
    let mut parsed = Parsed::default();
    let mut words = words.iter().enumerate();
    while let Some((at, word)) = words.next() {
        let misuse = |message| Misuse { message, at };
        let mut take = |entry: Entry, joined: Option<&str>| {
            let name = entry.name;
            let value = match joined {
                Some(_) if !entry.takes_value => return Err(format!("--{name} takes no value; leave that out")),
                None if entry.needs_value => words.next().ok_or(format!("--{name} has no value; give it one"))?.1,
                joined => joined.unwrap_or_default(),
            };
            parsed.options.push(Given { name, value: value.to_owned(), at });
            Ok(())
        };
        if word == "--" {
            break;
        } else if let Some(flag) = word.strip_prefix("--") {
            let (spelling, joined) = flag.split_once('=').map_or((flag, None), |(flag, value)| (flag, Some(value)));
            long(table, spelling).and_then(|entry| take(entry, joined)).map_err(misuse)?;
        } else if let Some(letters) = word.strip_prefix('-').filter(|letters| !letters.is_empty()) {
            for (offset, letter) in letters.char_indices() {
                let Some(entry) = entries(table).find(|entry| entry.letter == Some(letter)) else {
                    return Err(misuse(format!(
                        "there is no option {}; --help lists them",
                        quoted(&format!("-{letter}"))
                    )));
                };
                let rest = Some(&letters[offset + 1..]).filter(|rest| entry.takes_value && !rest.is_empty());
                take(entry, rest).map_err(misuse)?;
                if rest.is_some() {
                    break;
                }
            }
        } else {
            parsed.operands.push(word.clone());
            if stops_at_operand {
                break;
            }
        }
    }
    parsed.operands.extend(words.map(|(_, word)| word.clone()));
    Ok(parsed)
}

/// Lists a table's options, one on each line.
pub fn help(table: Table) -> String {
    let line = |entry: Entry| {
        let letter = entry.letter.map_or("   ".to_owned(), |letter| format!("-{letter},"));
        let value = if entry.needs_value {
            "=VALUE"
        } else if entry.takes_value {
            "[=VALUE]"
        } else {
            ""
        };
        format!("  {letter} --{}{value}\n", entry.spelling)
    };
    entries(table).map(line).collect()
}
