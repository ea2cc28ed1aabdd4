//! Traces that are tables: finding the header, and reading cells with errors that say where.

use std::str::FromStr;

use allot_api::value::Duration;
use allot_core::edit::check_name;
use allot_core::refusal::quoted;
use allot_core::units::listing;
use allot_core::{Refusal, Span, refuse};
use csv::StringRecord;

use super::{Context, Entry, Trace, native, research, sacct};

/// The header must be within this many lines, which allows for titles and comments.
const HEADER_LINES: usize = 50;

/// One known layout of table: how to recognise its header and read its rows.
pub(super) struct Columns {
    pub name: &'static str,
    /// The columns, in lower case, that identify this layout. A header must have all of them.
    pub required: &'static [&'static str],
    /// Every column that the layout allows. If this is empty, unknown columns are ignored.
    pub allowed: &'static [&'static str],
    pub read: fn(&Row, Context) -> Result<Entry, Refusal>,
}

/// The known layouts. Ours comes last, since its one required column is in other layouts too.
const LAYOUTS: [&Columns; 8] = [
    &sacct::SACCT,
    &research::ALIBABA,
    &research::HELIOS,
    &research::HELIOS_BY_TENANT,
    &research::HELIOS_SHORT,
    &research::ITP,
    &research::EAGLE,
    &native::NATIVE,
];

struct Header {
    layout: &'static Columns,
    columns: Vec<String>,
    delimiter: u8,
}

pub(super) struct Row<'a> {
    file: &'a str,
    line: usize,
    is_last: bool,
    columns: &'a [String],
    cells: &'a StringRecord,
}

impl Row<'_> {
    /// Builds an error that names the file, line and column.
    pub fn flaw(&self, column: &str, cause: impl std::fmt::Display) -> Refusal {
        Refusal::invalid(format!("{}, line {}, column `{column}`: {cause}", self.file, self.line))
    }

    pub fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|name| name == column)
    }

    /// Returns a cell's trimmed text, or `None` if the cell is empty or the column is missing.
    pub fn text(&self, column: &str) -> Option<&str> {
        let at = self.columns.iter().position(|name| name == column)?;
        self.cells.get(at).map(str::trim).filter(|cell| !cell.is_empty())
    }

    pub fn optional<T: FromStr<Err: std::fmt::Display>>(&self, column: &str) -> Result<Option<T>, Refusal> {
        self.text(column).map(|cell| cell.parse().map_err(|cause| self.flaw(column, cause))).transpose()
    }

    pub fn required<T: FromStr<Err: std::fmt::Display>>(&self, column: &str) -> Result<T, Refusal> {
        self.optional(column)?.ok_or_else(|| self.flaw(column, "the cell is empty; fill it in, or remove the row"))
    }

    pub fn workspace(&self, column: &str) -> Result<Option<String>, Refusal> {
        let name = self.text(column);
        if let Some(name) = name {
            check_name("workspace", name).map_err(|cause| self.flaw(column, cause))?;
        }
        Ok(name.map(str::to_owned))
    }

    /// Reads a date and time as the time since 1970. One that names no zone is read as UTC.
    pub fn date(&self, column: &str) -> Result<Duration, Refusal> {
        let cell: String = self.required(column)?;
        let without_zone = || jiff::tz::TimeZone::UTC.to_timestamp(cell.parse().ok()?).ok();
        let moment = cell
            .parse()
            .ok()
            .or_else(without_zone)
            .and_then(|at: jiff::Timestamp| u64::try_from(at.as_millisecond()).ok());
        let malformed =
            || self.flaw(column, format!("{} is not a date; write it as 2024-01-31T09:30:00", quoted(&cell)));
        moment.map(|millis| Duration(Span(millis))).ok_or_else(malformed)
    }
}

fn records(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    // sacct never quotes, and a job's name may well hold a quotation mark.
    csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quoting(delimiter != b'|')
        .from_reader(text.as_bytes())
}

fn column_name(cell: &str) -> String {
    cell.trim().to_lowercase().replace([' ', '-'], "_")
}

fn layout_of(columns: &[String]) -> Option<&'static Columns> {
    LAYOUTS.into_iter().find(|layout| layout.required.iter().all(|column| columns.iter().any(|name| name == column)))
}

/// Splits a line into column names, once for each possible delimiter.
fn cells_of(line: &str) -> impl Iterator<Item = (u8, Vec<String>)> {
    b",;|\t".iter().filter_map(move |&delimiter| {
        Some((delimiter, records(line, delimiter).records().next()?.ok()?.iter().map(column_name).collect()))
    })
}

/// Returns the header and the number of lines before the first row. `named` stands in for a missing header.
fn find_header(text: &str, named: &[String]) -> Option<(Header, usize)> {
    let mut lines = text.lines().take(HEADER_LINES).enumerate();
    let found = lines.clone().find_map(|(number, line)| {
        cells_of(line).find_map(|(delimiter, columns)| {
            Some((Header { layout: layout_of(&columns)?, columns, delimiter }, number + 1))
        })
    });
    found.or_else(|| {
        let columns: Vec<String> = named.iter().map(|name| column_name(name)).collect();
        let (_, first) = lines.find(|(_, line)| !line.trim().is_empty())?;
        let (delimiter, _) = cells_of(first).min_by_key(|(_, cells)| cells.len().abs_diff(columns.len()))?;
        Some((Header { layout: layout_of(&columns)?, columns, delimiter }, 0))
    })
}

/// Returns an error message if some line lacks just one column to be another system's header.
fn near_miss(text: &str) -> Option<String> {
    let headers = (1..)
        .zip(text.lines().take(HEADER_LINES))
        .flat_map(|(line, text)| cells_of(text).map(move |(_, columns)| (line, columns)));
    headers.into_iter().find_map(|(line, columns)| {
        LAYOUTS.into_iter().filter(|layout| layout.allowed.is_empty()).find_map(|layout| {
            let missing: Vec<_> =
                layout.required.iter().filter(|column| !columns.iter().any(|name| name == *column)).collect();
            let names = listing(missing.iter().map(|column| format!("`{column}`")), "and");
            (missing.len() == 1).then(|| {
                format!("line {line}: the header is like that of {}, but lacks {names}; add that column", layout.name)
            })
        })
    })
}

fn is_label(column: &str) -> bool {
    ["name", "job_id", "jobid", "jobname", "user"].contains(&column)
}

/// Whether a cell is like `0,5` or `1,5Gi`. `1,500` is not, since it could be either a fraction or thousands.
fn has_decimal_comma(cell: &str) -> bool {
    let is_a_number = |(whole, rest): (&str, &str)| {
        whole.parse::<u64>().is_ok()
            && rest.trim_end_matches(|c: char| c.is_alphabetic() || c == ' ').parse::<u64>().is_ok()
    };
    cell.split_once(',').is_some_and(is_a_number) && !may_be_thousands(&cell.replace(',', "."))
}

pub(super) fn has_header(text: &str) -> bool {
    find_header(text, &[]).is_some()
}

/// Whether the text is sacct's default output, whose columns are cut to fit and underlined with dashes.
fn is_aligned_sacct(text: &str) -> bool {
    let lines: Vec<_> = text.lines().take(HEADER_LINES).collect();
    lines
        .windows(2)
        .any(|pair| pair[0].to_lowercase().contains("jobid") && pair[1].starts_with("---") && pair[1].contains("- -"))
}

fn may_be_thousands(cell: &str) -> bool {
    let in_range = |(whole, rest): (&str, &str)| {
        matches!(whole.parse(), Ok(1..=999u32)) && rest.len() == 3 && rest.parse::<u32>().is_ok()
    };
    cell.split_once('.').is_some_and(in_range)
}

impl Header {
    fn check(&self) -> Result<(), Refusal> {
        for (at, name) in self.columns.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            if self.columns[..at].contains(name) {
                refuse!(Invalid, "column {} is there twice; remove one", quoted(name));
            }
            if !self.layout.allowed.is_empty() && !self.layout.allowed.contains(&&**name) {
                return Err(Refusal::unknown("column", name, self.layout.allowed.iter().copied()));
            }
        }
        Ok(())
    }

    /// Rejoins a free-text cell that contained the delimiter, and turns decimal commas into points.
    fn repair(&self, cells: &mut StringRecord) {
        let surplus = cells.len().saturating_sub(self.columns.len());
        let free_text = ["jobname", "comment", "workdir", "submitline", "constraints"];
        let overflowing = free_text.iter().find_map(|name| self.columns.iter().position(|column| column == name));
        if let Some(at) = overflowing.filter(|_| surplus > 0) {
            let mut all: Vec<_> = cells.iter().map(str::to_owned).collect();
            let whole = all.drain(at..=at + surplus).collect::<Vec<_>>().join(&char::from(self.delimiter).to_string());
            all.insert(at, whole);
            *cells = all.into();
        }
        if b";\t".contains(&self.delimiter) {
            let is_number = |at: usize, cell: &str| {
                self.columns.get(at).is_some_and(|column| !is_label(column)) && has_decimal_comma(cell.trim())
            };
            let repaired = cells
                .iter()
                .enumerate()
                .map(|(at, cell)| if is_number(at, cell) { cell.replace(',', ".") } else { cell.to_owned() });
            *cells = repaired.collect();
        }
    }

    fn entry(&self, row: &Row, context: Context) -> Result<Entry, Refusal> {
        let cells = row.cells;
        let columns = &self.columns;
        if cells.iter().zip(columns).all(|(cell, name)| cell.trim().eq_ignore_ascii_case(name)) {
            return Ok(Entry::Skipped("repeated header"));
        }
        let is_total = |cell: &str| {
            ["total", "totals", "grand total", "sum"].contains(&&*cell.trim().trim_end_matches(':').to_lowercase())
        };
        if row.is_last && cells.get(0).is_some_and(is_total) {
            return Ok(Entry::Skipped("totals"));
        }
        let is_extra_cell = |(at, cell): (usize, &str)| {
            !cell.trim().is_empty()
                && columns.get(at).is_none_or(|name| name.is_empty() && !self.layout.allowed.is_empty())
        };
        let named = columns.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if cells.len() < named || cells.iter().enumerate().any(is_extra_cell) {
            let Row { file, line, .. } = row;
            let found = cells.len();
            let delimiter = char::from(self.delimiter);
            refuse!(
                Invalid,
                "{file}, line {line}: the row has {found} cells under {named} headings; look for a missing or stray `{delimiter}`"
            );
        }
        // Where cells end in semicolons, a point often separates thousands.
        let ambiguous = cells
            .iter()
            .zip(columns)
            .find(|(cell, name)| self.delimiter == b';' && !is_label(name) && may_be_thousands(cell.trim()));
        if let Some((cell, name)) = ambiguous {
            return Err(row.flaw(
                name,
                format!("{} could be thousands or a fraction; drop the point, or add a 0 at the end", quoted(cell)),
            ));
        }
        (self.layout.read)(row, context)
    }
}

pub(super) fn read(text: &str, named: &[String], context: Context, trace: &mut Trace) -> Result<(), Refusal> {
    let file = trace.summary.file.clone();
    if is_aligned_sacct(text) {
        refuse!(Invalid, "{file} has sacct's aligned columns, which cut values short; run sacct with --parsable2");
    }
    let found = find_header(text, named);
    let lacks_valid_header =
        found.as_ref().is_none_or(|(header, _)| header.check().is_err() && !header.layout.allowed.is_empty());
    if lacks_valid_header && let Some(flaw) = near_miss(text) {
        refuse!(Invalid, "{file}, {flaw}");
    }
    let Some((header, skipped)) = found else {
        refuse!(
            Invalid,
            "{file} has no header that is known; ours needs a `duration` column, and sacct's needs JobID and Submit. \
             For a file with no header, name its columns with --trace-columns"
        );
    };
    header.check().map_err(|refusal| Refusal::invalid(format!("{file}, line {skipped}: {refusal}")))?;
    trace.summary.layout = header.layout.name;
    trace.summary.warning =
        if header.layout.name == sacct::SACCT.name { sacct::warning(&header.columns) } else { None };
    let body = &text[text.split_inclusive('\n').take(skipped).map(str::len).sum()..];
    let mut reader = records(body, header.delimiter);
    let mut cells = StringRecord::new();
    let mut line = skipped + 1;
    let mut counted = 0;
    while reader.read_record(&mut cells).map_err(|error| Refusal::invalid(format!("{file}: {error}")))? {
        // A record's position lies before any blank lines that precede it.
        let from = cells.position().map_or(counted, |position| position.byte() as usize);
        let start = body.len() - body[from..].trim_start_matches(['\r', '\n']).len();
        line += body[counted..start].matches('\n').count();
        counted = start;
        if cells.iter().any(|cell| !cell.trim().is_empty()) {
            let is_last = body[reader.position().byte() as usize..]
                .trim_start_matches([',', ';', '|', '\t', ' ', '\r', '\n'])
                .is_empty();
            header.repair(&mut cells);
            trace.push(
                header.entry(&Row { file: &file, line, is_last, columns: &header.columns, cells: &cells }, context),
            )?;
        }
    }
    Ok(())
}
