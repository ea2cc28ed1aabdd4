//! Slurm's `sacct --parsable2`. Each node of a job becomes a worker, and its account its workspace.

use allot_api::job::SimulatedJob;
use allot_api::quantity;
use allot_api::value::{Amount, Cpus, Duration, Gpus, Memory, Workers};
use allot_core::units::WHOLE;
use allot_core::{Refusal, Span};

use super::table::{Columns, Row};
use super::{Context, Entry};

pub(super) const SACCT: Columns = Columns { name: "sacct", required: &["jobid", "submit"], allowed: &[], read };

pub(super) fn warning(columns: &[String]) -> Option<&'static str> {
    let has_gpu_column = columns.iter().any(|name| ["alloctres", "reqtres", "allocgres", "reqgres"].contains(&&**name));
    (!has_gpu_column).then_some("it has no AllocTRES column, so its jobs have no GPUs")
}

/// Reads one item of a list such as `cpu=8,gres/gpu=2,mem=4G`, from what was allocated or else what was requested.
fn tres(row: &Row, name: &str, parse: impl Fn(&str) -> Result<u64, Refusal>) -> Result<Option<u64>, Refusal> {
    for column in ["alloctres", "reqtres"] {
        let items =
            row.text(column).into_iter().flat_map(|list| list.split(',')).filter_map(|item| item.split_once('='));
        // `gres/gpu:a100` stands alone where the site does not track GPUs without their model.
        let is_typed = |key: &str| key.strip_prefix(name).is_some_and(|rest| rest.starts_with(':'));
        if let Some((_, amount)) =
            items.clone().find(|(key, _)| *key == name).or_else(|| items.clone().find(|(key, _)| is_typed(key)))
        {
            return parse(amount).map(Some).map_err(|cause| row.flaw(column, cause));
        }
    }
    Ok(None)
}

/// Reads the GPU count from a list such as `gpu:a100:4`, which Slurm gave before 20.11.
fn gres(row: &Row) -> Result<Option<u64>, Refusal> {
    let Some(column) = ["allocgres", "reqgres"].into_iter().find(|column| row.text(column).is_some()) else {
        return Ok(None);
    };
    let gpus = row.text(column).into_iter().flat_map(|list| list.split(',')).find(|item| item.starts_with("gpu:"));
    gpus.and_then(|item| item.rsplit(':').next())
        .map(|amount| count(amount).map_err(|cause| row.flaw(column, cause)))
        .transpose()
}

fn count(text: &str) -> Result<u64, Refusal> {
    text.parse().map(|Amount(count)| count)
}

/// Slurm's M and G are powers of 1024, and a bare number is in M.
fn memory(text: &str) -> Result<u64, Refusal> {
    quantity::bytes(&if text.ends_with(char::is_alphabetic) { format!("{text}i") } else { format!("{text}Mi") })
}

/// Reads a duration written as `[D-]HH:MM:SS` or `MM:SS`.
fn length(row: &Row, column: &str) -> Result<Option<Duration>, Refusal> {
    match row.text(column) {
        Some(short) if short.matches(':').count() == 1 => {
            format!("0:{short}").parse().map(Some).map_err(|cause| row.flaw(column, cause))
        }
        _ => row.optional(column),
    }
}

fn run_time(row: &Row) -> Result<Duration, Refusal> {
    match row.optional("elapsedraw")?.or(length(row, "elapsed")?) {
        Some(elapsed) => Ok(elapsed),
        None if row.has("start") && row.has("end") => {
            Ok(Duration(Span(row.date("end")?.0.0.saturating_sub(row.date("start")?.0.0))))
        }
        None => Err(row.flaw("elapsed", "nothing says how long the job ran; give sacct Elapsed, or Start and End")),
    }
}

fn read(row: &Row, _: Context) -> Result<Entry, Refusal> {
    let id: String = row.required("jobid")?;
    let says = |column, words: &[&str]| {
        row.text(column).is_some_and(|cell| words.iter().any(|word| cell.eq_ignore_ascii_case(word)))
    };
    if id.contains('.') {
        return Ok(Entry::Skipped("job step"));
    }
    if says("start", &["None", "Unknown"]) || says("nodelist", &["None assigned"]) || says("state", &["PENDING"]) {
        return Ok(Entry::Skipped("never started"));
    }
    if says("end", &["Unknown"]) || says("state", &["RUNNING", "SUSPENDED"]) {
        return Ok(Entry::Skipped("still running"));
    }
    let counted = |name, columns: [&str; 2]| {
        let in_column = || columns.into_iter().find_map(|column| row.optional(column).transpose()).transpose();
        tres(row, name, count)?
            .map_or_else(|| Ok(in_column()?.map(|Amount(count)| count)), |count| Ok::<_, Refusal>(Some(count)))
    };
    let nodes = counted("node", ["nnodes", "allocnodes"])?.unwrap_or(1).clamp(1, u32::MAX.into());
    let cpus = counted("cpu", ["ncpus", "alloccpus"])?.filter(|&cpus| cpus > 0);
    let is_limited = !says("timelimit", &["UNLIMITED", "Partition_Limit", "INVALID"]);
    Ok(Entry::DatedJob(Box::new(SimulatedJob {
        name: Some(id),
        user: row.optional("user")?,
        workspace: row.workspace("account")?,
        at: Some(row.date("submit")?),
        duration: Some(run_time(row)?),
        time_limit: if is_limited { length(row, "timelimit")?.filter(|limit| limit.0 > Span::ZERO) } else { None },
        workers: Some(Workers(nodes as u32)),
        gpus: tres(row, "gres/gpu", count)?.or(gres(row)?).map(|gpus| Gpus(gpus.div_ceil(nodes) * WHOLE)),
        cpus: cpus.map(|cpus| Cpus(cpus.div_ceil(nodes) * WHOLE)),
        memory: tres(row, "mem", memory)?.map(|memory| Memory(memory / nodes)),
        ..SimulatedJob::default()
    })))
}
