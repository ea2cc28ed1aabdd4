//! Sweeps: an array whose members each have their own values of some parameters.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};

use super::JobFile;
use crate::limits;
use crate::value::Words;

/// A parameter's value is also in the variable that has this before its name.
pub const PARAMETER_PREFIX: &str = "ALLOT_PARAM_";
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "ash", "ksh"];

/// One member's value of each parameter.
pub type Point<'a> = BTreeMap<&'a str, &'a str>;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Sweep {
    pub rows: Vec<BTreeMap<String, String>>,
    pub grid: BTreeMap<String, Vec<String>>,
}

impl Sweep {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.grid.is_empty()
    }

    /// The number of its members.
    pub fn size(&self) -> usize {
        self.grid.values().fold(self.rows.len().max(1), |size, values| size.saturating_mul(values.len()))
    }

    /// The rows change slowest, and the grid's last name in the alphabet fastest.
    pub fn point(&self, index: u32) -> Point<'_> {
        let mut point = Point::new();
        let mut rest = index as usize;
        for (name, values) in self.grid.iter().rev().filter(|(_, values)| !values.is_empty()) {
            point.insert(name, &values[rest % values.len()]);
            rest /= values.len();
        }
        point.extend(self.rows.get(rest).into_iter().flatten().map(|(name, value)| (&**name, &**value)));
        point
    }
}

/// Replaces each `{NAME}` of a parameter. Other braces stay, and so does `${NAME}`, and a value is not read again.
pub fn substitute(text: &str, point: &Point) -> String {
    let mut result = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('{') {
        result += before;
        let found = after.split_once('}').and_then(|(name, after)| Some((point.get(name)?, after)));
        let (replacement, after) = match found {
            Some((value, after)) if !before.ends_with('$') => (*value, after),
            _ => ("{", after),
        };
        result += replacement;
        rest = after;
    }
    result + rest
}

/// Returns a member's name, as in `train.py lr=0.1 seed=2`.
pub fn member_name(name: &str, point: &Point) -> String {
    let mut named = substitute(name, point);
    if named == name {
        named.extend(point.iter().map(|(name, value)| format!(" {name}={value}")));
    }
    named.chars().filter(|c| !c.is_control()).take(limits::NAME_CHARS).collect()
}

/// Returns the words of a command that a shell would read as a script.
fn scripts(argv: &[String]) -> impl Iterator<Item = &String> {
    let is_shell = |word: &String| word.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
    let after_shell = argv.iter().skip_while(move |word| !is_shell(word));
    let is_c = |word: &String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    after_shell.skip_while(move |word| !is_c(word)).filter(|word| !word.starts_with('-')).take(1)
}

impl JobFile {
    pub fn sweep(&self) -> Sweep {
        Sweep { rows: self.params.clone(), grid: self.grid.clone() }
    }

    /// Checks its sweep, and makes it an array of all the sweep's members unless it names some itself.
    pub fn expand_sweep(&mut self) -> Result<(), Refusal> {
        let sweep = self.sweep();
        if sweep.is_empty() {
            return Ok(());
        }
        check_parameters(&sweep)?;
        let size = sweep.size();
        if size > limits::ARRAY_LENGTH {
            refuse!(Invalid, "a sweep may have {} jobs, and this has more; give fewer values", limits::ARRAY_LENGTH);
        }
        // No value can have a NUL, so one shows where a placeholder was.
        let marked: Point = sweep.point(0).into_keys().map(|name| (name, "\0")).collect();
        let has_placeholder = |word: &String| substitute(word, &marked) != *word;
        let argv = self.command.clone().map(Words::into_argv).unwrap_or_default();
        if scripts(&argv).any(has_placeholder) {
            refuse!(
                Invalid,
                "a shell would run a parameter's value as code; give the command as separate words, or write \
                 \"${PARAMETER_PREFIX}NAME\" in the script"
            );
        }
        // Every member would otherwise run with the same text in place of its value.
        for word in argv.iter().chain(self.env.values()) {
            let left = substitute(word, &marked).to_lowercase();
            let is_meant = |name: &&&str| left.replace("${", "").contains(&format!("{{{}}}", name.to_lowercase()));
            if let Some(name) = marked.keys().find(is_meant) {
                refuse!(Invalid, "{} spells a parameter in another case; write {{{name}}}", quoted(word));
            }
        }
        if argv.first().is_some_and(has_placeholder) {
            refuse!(Invalid, "the program cannot be a parameter; put `env` or its interpreter before it");
        }
        let array = &mut self.array.get_or_insert_with(|| crate::value::Array(Default::default())).0;
        match array.indices.last() {
            None => array.indices = (0..size as u32).collect(),
            Some(&last) if last as usize >= size => {
                refuse!(Invalid, "the sweep has no member {last}; give an `array` within 0-{}", size - 1)
            }
            Some(_) => {}
        }
        Ok(())
    }
}

fn check_parameters(sweep: &Sweep) -> Result<(), Refusal> {
    let in_rows: BTreeSet<&String> = sweep.rows.iter().flat_map(BTreeMap::keys).collect();
    crate::value::check_entries("params", in_rows.len() + sweep.grid.len(), limits::ENTRIES)?;
    for name in in_rows.iter().copied().chain(sweep.grid.keys()) {
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            refuse!(Invalid, "{} cannot name a parameter; use letters, digits and `_`", quoted(name));
        }
    }
    for (number, row) in (1..).zip(&sweep.rows) {
        if let Some(name) = in_rows.iter().find(|name| !row.contains_key(**name)) {
            refuse!(Invalid, "entry {number} of `params` has no `{name}`; give every entry the same parameters");
        }
    }
    for (name, values) in &sweep.grid {
        if in_rows.contains(name) {
            refuse!(Invalid, "`{name}` is in both `params` and `grid`; leave it out of one");
        } else if values.is_empty() {
            refuse!(Invalid, "`{name}` has no values in `grid`; give one or more");
        }
    }
    let mut values = sweep.rows.iter().flat_map(BTreeMap::values).chain(sweep.grid.values().flatten());
    if let Some(value) = values.find(|value| value.contains('\0') || value.len() > limits::PARAMETER_BYTES) {
        refuse!(Invalid, "the value {} holds a NUL or is over 4Ki long; pass it in a file", quoted(value));
    }
    Ok(())
}

/// Reads a table in CSV or with tabs, whose first line names the parameters.
pub fn read_params(text: &str, file: &str) -> Result<Vec<BTreeMap<String, String>>, Refusal> {
    // Excel reads such a first line, so some programs write one. Its newline stays, and so do the lines' numbers.
    let text = text.strip_prefix("sep=").and_then(|rest| rest.get(1..)).unwrap_or(text);
    let heading = text.lines().find(|line| !line.trim().is_empty() && !line.starts_with('#')).unwrap_or_default();
    // No parameter's name has any of these, so the first line shows which divides the columns.
    let delimiter = heading.bytes().find(|byte| b",\t;".contains(byte)).unwrap_or(b'\0');
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).comment(Some(b'#')).trim(csv::Trim::All).flexible(true).has_headers(false);
    let mut names: Option<Vec<String>> = None;
    let mut rows = Vec::new();
    for record in builder.from_reader(text.as_bytes()).into_records() {
        let mut record = record.map_err(|error| Refusal::invalid(format!("{file} cannot be read as CSV: {error}")))?;
        let line = record.position().map_or(0, csv::Position::line);
        // A separator at the end of a line begins no column.
        let columns = names.as_ref().map_or(0, Vec::len);
        while record.len() > columns && record.iter().next_back() == Some("") {
            record.truncate(record.len() - 1);
        }
        match &names {
            _ if record.iter().all(str::is_empty) => {}
            None => names = Some(record.iter().map(str::to_owned).collect()),
            Some(names) if record.len() != names.len() => refuse!(
                Invalid,
                "line {line} of {file} has {} values, and its first line names {}; put a value that holds the \
                 separator in double quotes",
                record.len(),
                names.len()
            ),
            Some(names) => rows.push(names.iter().cloned().zip(record.iter().map(str::to_owned)).collect()),
        }
    }
    let names = names.unwrap_or_default();
    if BTreeSet::from_iter(&names).len() < names.len() {
        refuse!(Invalid, "the first line of {file} names a parameter twice; give each column its own name");
    }
    let is_name = |name: &String| name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    if rows.is_empty() || !names.iter().all(is_name) {
        refuse!(
            Invalid,
            "{file} must name the parameters on its first line, as in `lr,seed`, and then have a line for each job"
        );
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<JobFile, Refusal> {
        let mut file: JobFile = crate::parse::yaml(text, "a job").unwrap();
        file.expand_sweep().map(|()| file)
    }

    #[test]
    fn each_row_meets_each_point_of_the_grid_once() {
        let file =
            expanded("{command: [a], params: [{m: x}, {m: y}], grid: {lr: [0.1, 1e-3], seed: [1, 2, 3]}}").unwrap();
        let (sweep, indices) = (file.sweep(), file.array.unwrap().0.indices);
        let names: Vec<String> = indices.iter().map(|&index| member_name("a", &sweep.point(index))).collect();
        assert_eq!((names.len(), BTreeSet::from_iter(&names).len()), (12, 12));
        assert_eq!([&names[1], &names[11]], ["a lr=0.1 m=x seed=2", "a lr=1e-3 m=y seed=3"]);
    }

    #[test]
    fn only_a_parameters_own_placeholder_is_replaced() {
        let point = Point::from([("a", "{b}"), ("b", "2")]);
        assert_eq!(substitute(r#"--a={a} {{b}} ${b} {"k": {c}} {"#, &point), r#"--a={b} {2} ${b} {"k": {c}} {"#);
    }

    #[test]
    fn a_value_never_reaches_a_shell_as_code() {
        for command in ["'echo {a}'", "[bash, -ec, 'echo {a}']", "[conda, run, /bin/sh, -c, --, 'x {a}']", "['{a}']"] {
            assert!(expanded(&format!("{{command: {command}, grid: {{a: [1]}}}}")).is_err(), "{command}");
        }
        for command in ["'echo ${a}'", "[sh, -c, 'echo $1', sh, '{a}']", "[bash, run.sh, '{a}']"] {
            assert!(expanded(&format!("{{command: {command}, grid: {{a: [1]}}}}")).is_ok(), "{command}");
        }
    }

    #[test]
    fn a_table_is_read_as_people_save_it() {
        let read = |text| read_params(text, "f");
        let clean = read("a,b\n1,x y\n2,z\n").unwrap();
        for text in ["a, b\r\n1, x y\r\n\r\n2, z", "# note\na\tb\n1\tx y\n2\tz\n\t\n", "a;b\n\"1\";x y\n2;z\n;\n"] {
            assert_eq!(read(text).unwrap(), clean, "{text:?}");
        }
        for text in ["a,b,\n1,x y,\n2,z\n", "sep=;\r\na;b\r\n1;x y\r\n2;z"] {
            assert_eq!(read(text).unwrap(), clean, "{text:?}");
        }
        assert!(expanded("{command: [x, '--lr={lr}'], params: [{LR: 1}]}").is_err());
        assert!(expanded("{command: [x, '{lr}', '{LR}', '${Lr}'], params: [{LR: 1, lr: 2}]}").is_ok());
        assert_eq!(read("a\n1,5\n").unwrap()[0]["a"], "1,5");
        for text in ["", "a,b\n", "1,2\n3,4\n", "a,a\n1,2\n", "a,b\n1\n"] {
            assert!(read(text).is_err(), "{text:?}");
        }
    }
}
