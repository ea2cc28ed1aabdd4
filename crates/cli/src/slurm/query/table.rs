//! The formats of `squeue` and `sinfo`, which are `%.9P` or `partition:9`, and those of `sacct`, which are `Partition%9`.

use allot_core::refusal::quoted;
use anyhow::{Context, Result};

use crate::output;

/// Something that can be shown of a row.
pub struct Field<T> {
    /// Its letter, if it has one, and its long names.
    pub names: &'static str,
    pub title: &'static str,
    pub value: fn(&T) -> String,
}

pub const fn field<T>(names: &'static str, title: &'static str, value: fn(&T) -> String) -> Field<T> {
    Field { names, title, value }
}

pub struct Column<'a, T> {
    pub field: &'a Field<T>,
    /// With `None` it is as wide as its widest value, and with 0 each value is as wide as it is.
    width: Option<usize>,
    is_right: bool,
    suffix: String,
}

pub struct Format<'a, T> {
    prefix: String,
    pub columns: Vec<Column<'a, T>>,
}

const WIDEST: usize = 4096;

pub fn find<'a, T>(fields: &'a [Field<T>], name: &str) -> Result<&'a Field<T>> {
    let is_it = |own: &str| if name.len() == 1 { own == name } else { own.eq_ignore_ascii_case(name) };
    let known = || fields.iter().map(|field| field.names.replace(' ', "/")).collect::<Vec<_>>().join(" ");
    let found = fields.iter().find(|field| field.names.split(' ').any(is_it));
    found.with_context(|| format!("allot has no field {}; use one of these: {}", quoted(name), known()))
}

/// Splits `.18rest` into whether it is set right, its width and the rest.
fn size(text: &str) -> (bool, Option<usize>, &str) {
    let after = text.trim_start_matches(['.', '#']);
    let rest = after.trim_start_matches(|c: char| c.is_ascii_digit());
    let flags = &text[..text.len() - after.len()];
    let width = after[..after.len() - rest.len()].parse().unwrap_or(0usize).min(WIDEST);
    (flags.contains('.'), Some(width).filter(|_| !flags.contains('#')), rest)
}

fn fit(text: &str, width: usize, is_right: bool) -> String {
    if is_right { format!("{text:>width$.width$}") } else { format!("{text:<width$.width$}") }
}

impl<'a, T> Format<'a, T> {
    pub fn short(fields: &'a [Field<T>], format: &str) -> Result<Self> {
        let mut parts = format.split('%');
        let prefix = parts.next().unwrap_or_default().to_owned();
        let column = |part: &str| {
            let (is_right, width, rest) = size(part);
            let (letter, suffix) = rest.split_at(rest.ceil_char_boundary(1));
            Ok(Column { field: find(fields, letter)?, width, is_right, suffix: suffix.to_owned() })
        };
        Ok(Format { prefix, columns: parts.filter(|part| !part.is_empty()).map(column).collect::<Result<_>>()? })
    }

    pub fn long(fields: &'a [Field<T>], format: &str) -> Result<Self> {
        let column = |part: &str| {
            let (name, rest) = part.split_once(':').unwrap_or((part, "20"));
            let (is_right, width, suffix) = size(rest);
            Ok(Column { field: find(fields, name)?, width, is_right, suffix: suffix.to_owned() })
        };
        Ok(Format { prefix: String::new(), columns: format.split_terminator(',').map(column).collect::<Result<_>>()? })
    }

    pub fn print(&self, rows: &[T], has_header: bool) -> Result<()> {
        let header = has_header.then(|| self.columns.iter().map(|column| column.field.title.to_owned()).collect());
        let cells =
            |row| self.columns.iter().map(|column| output::sanitise(&(column.field.value)(row)).to_string()).collect();
        let lines: Vec<Vec<String>> = header.into_iter().chain(rows.iter().map(cells)).collect();
        let widest = |at: usize| {
            lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0).max(self.columns[at].field.title.len())
        };
        let widths: Vec<_> =
            self.columns.iter().enumerate().map(|(at, column)| column.width.unwrap_or_else(|| widest(at))).collect();
        let mut text = String::new();
        for (number, line) in lines.iter().enumerate() {
            text += &self.prefix;
            for ((cell, column), &width) in line.iter().zip(&self.columns).zip(&widths) {
                // A time that is cut short would be another time.
                let is_time = number >= usize::from(has_header)
                    && ["TIME", "TIME_LIMIT", "TIME_LEFT"].contains(&column.field.title);
                let length = cell.chars().count();
                text += &fit(cell, if width == 0 || is_time { width.max(length) } else { width }, column.is_right);
                text += &column.suffix;
            }
            text.push('\n');
        }
        output::bytes(text.as_bytes())
    }
}

/// A column of `sacct` or `sacctmgr`. A negative width sets it to the left.
pub struct Ruled {
    pub title: &'static str,
    pub width: i32,
}

/// Splits `State%20` into the name and the width.
pub fn name_and_width(item: &str) -> (&str, Option<i32>) {
    let (name, width) = item.split_once('%').unwrap_or((item, ""));
    (name, width.parse().ok().map(|width: i32| width.clamp(-(WIDEST as i32), WIDEST as i32)))
}

/// Prints rows as the options `parsable`, `parsable2`, `delimiter` and `noheader` say.
pub fn print_ruled(line: &crate::slurm::getopt::Parsed, columns: &[Ruled], rows: Vec<Vec<String>>) -> Result<()> {
    let is_parsable = line.has("parsable") || line.has("parsable2");
    let delimiter = if is_parsable { line.get("delimiter").unwrap_or("|") } else { " " };
    let mut lines = Vec::new();
    if !line.has("noheader") {
        lines.push(columns.iter().map(|column| column.title.to_owned()).collect());
        lines.extend(
            (!is_parsable).then(|| columns.iter().map(|it| "-".repeat(it.width.unsigned_abs() as usize)).collect()),
        );
    }
    let headers = lines.len();
    let mut text = String::new();
    for (number, cells) in lines.into_iter().chain(rows).enumerate() {
        let show = |(cell, column): (String, &Ruled)| match column.width.unsigned_abs() as usize {
            width if is_parsable || width == 0 => cell,
            width if cell.chars().count() > width && number >= headers => fit(&cell, width - 1, false) + "+",
            width => fit(&cell, width, column.width > 0),
        };
        text += &cells
            .iter()
            .map(|cell| output::sanitise(cell).to_string())
            .zip(columns)
            .map(show)
            .collect::<Vec<_>>()
            .join(delimiter);
        text += if line.has("parsable2") { "" } else { delimiter };
        text.push('\n');
    }
    output::bytes(text.as_bytes())
}
