//! Printing. Data goes to standard output and remarks to standard error; colour appears only on a terminal.

use std::io::{self, IsTerminal, Write};

use allot_api::status::Amounts;
use allot_core::units::bytes as size;
pub use allot_core::units::duration;
use anyhow::Result;
use comfy_table::{Attribute, Cell, Color, Table, presets};
use serde::Serialize;

pub fn bytes(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes)?;
    Ok(out.flush()?)
}

pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Replaces control characters with spaces, so that users' text cannot control the terminal.
pub fn sanitise(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub fn line(text: &str) -> Result<()> {
    bytes(format!("{}\n", sanitise(text)).as_bytes())
}

/// The name that notes begin with, if the binary was called as another command.
pub static PROGRAM: std::sync::OnceLock<&str> = std::sync::OnceLock::new();

pub fn note(text: &str) {
    // A terminal may be in raw mode, where a newline does not return the cursor.
    let end = if crate::terminal::is_raw() { "\r\n" } else { "\n" };
    _ = io::stderr().write_all(format!("{}: {}{end}", PROGRAM.get().unwrap_or(&"allot"), sanitise(text)).as_bytes());
}

pub fn json(value: &impl Serialize) -> Result<()> {
    bytes((serde_json::to_string_pretty(value)? + "\n").as_bytes())
}

pub fn has_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

fn colour_of(state: &str) -> Option<Color> {
    match state {
        "running" | "succeeded" | "ready" | "ok" => Some(Color::DarkGreen),
        "pending" | "starting" | "stopping" | "draining" | "drained" | "preempted" | "pausing" | "warning" => {
            Some(Color::DarkYellow)
        }
        "failed" | "timed_out" | "expired" | "lost" | "refused" | "down" => Some(Color::DarkRed),
        _ => None,
    }
}

fn print(rows: impl IntoIterator<Item = Vec<Cell>>) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    if !has_colour() {
        table.force_no_tty();
    }
    bytes((table.trim_fmt() + "\n").as_bytes())
}

fn cell(heading: &str, text: &str) -> Cell {
    let cell = Cell::new(if text.is_empty() { "-".to_owned() } else { sanitise(text) });
    match colour_of(text).filter(|_| ["STATE", "OUTCOME", "state"].contains(&heading)) {
        Some(colour) => cell.fg(colour),
        None => cell,
    }
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let top = headings.iter().map(|heading| Cell::new(heading).add_attribute(Attribute::Bold)).collect();
    let rows =
        rows.into_iter().map(|row| headings.iter().zip(&row).map(|(heading, text)| cell(heading, text)).collect());
    print(std::iter::once(top).chain(rows))
}

/// Prints labelled values, leaving out the empty ones.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> Result<()> {
    let filled = fields.into_iter().filter(|(_, value)| !value.is_empty());
    print(filled.map(|(label, value)| vec![Cell::new(label).add_attribute(Attribute::Bold), cell(label, &value)]))
}

pub fn text(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

/// Joins names into a list that is short enough for a table cell.
pub fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 4;
    match names.len().checked_sub(SHOWN) {
        Some(more @ 2..) => format!("{},+{more}", names[..SHOWN].join(",")),
        _ => names.join(","),
    }
}

/// Formats GPUs, CPUs and memory, each as `used/size`.
pub fn shares(used: Amounts, of: Amounts) -> [String; 3] {
    [
        format!("{}/{}", used.gpus, of.gpus),
        format!("{}/{}", used.cpus, of.cpus),
        format!("{}/{}", size(used.memory), size(of.memory)),
    ]
}

pub fn share_fields(used: Amounts, of: Amounts) -> impl Iterator<Item = (&'static str, String)> {
    ["GPUs used", "CPUs used", "memory used"].into_iter().zip(shares(used, of))
}

pub fn size_of(amounts: Amounts) -> String {
    let memory = if amounts.memory > 0 { size(amounts.memory) } else { "none reserved".to_owned() };
    format!("GPUs {}, CPUs {}, memory {memory}", amounts.gpus, amounts.cpus)
}
