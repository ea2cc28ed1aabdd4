//! The layouts of published GPU cluster traces.

use allot_api::job::SimulatedJob;
use allot_api::value::{Amount, Cpus, Duration, Gpus, Memory, WholeGpus, Words, Workers};
use allot_core::units::WHOLE;
use allot_core::{Refusal, Span};

use super::table::{Columns, Row};
use super::{Context, Entry};

pub(super) const ALIBABA: Columns =
    Columns { name: "Alibaba", marks: &["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"], only: &[], read: alibaba };
pub(super) const HELIOS: Columns =
    Columns { name: "Helios", marks: &["vc", "gpu_num", "submit_time", "duration"], only: &[], read: helios };
pub(super) const HELIOS_BY_TENANT: Columns = Columns {
    name: "Helios",
    marks: &["tenant", "num_chips", "submit_time", "duration_s"],
    only: &[],
    read: helios_by_tenant,
};
pub(super) const HELIOS_BRIEF: Columns =
    Columns { name: "Helios", marks: &["arrival_s", "service_sec", "gpu_count"], only: &[], read: helios_brief };
pub(super) const ITP: Columns =
    Columns { name: "ITP", marks: &["submission_time", "duration", "num_gpu"], only: &[], read: itp };

pub(super) const EAGLE: Columns = Columns {
    name: "Eagle",
    marks: &["wallclock_req", "nodes_req", "submit_time", "run_time"],
    only: &[],
    read: eagle,
};

/// Its jobs had whole nodes, so each node becomes a worker of one CPU, as a processor does in SWF.
fn eagle(row: &Row, _: Context) -> Result<Entry, Refusal> {
    let Duration(seconds) = row.required("wallclock_req")?;
    Ok(Entry::DatedJob(Box::new(SimulatedJob {
        name: row.optional("name")?,
        user: row.optional("user")?,
        workspace: row.workspace("account")?,
        at: Some(row.date("submit_time")?),
        duration: Some(row.required("run_time")?),
        time_limit: (seconds > Span::ZERO).then_some(Duration(seconds)),
        workers: Some(row.required("nodes_req")?),
        ..SimulatedJob::default()
    })))
}

/// A job that states only its total of GPUs. Past one node it becomes a gang, rounded up to whole nodes.
fn sized(row: &Row, context: Context, at: Duration, duration: &str, gpus: &str) -> Result<Box<SimulatedJob>, Refusal> {
    let WholeGpus(total) = row.required(gpus)?;
    Ok(Box::new(SimulatedJob {
        name: row.optional("job_id")?,
        user: row.optional("user")?,
        at: Some(at),
        duration: Some(row.required(duration)?),
        workers: Some(Workers(total.div_ceil(context.node_gpus).max(1) as u32)),
        gpus: Some(Gpus(total.min(context.node_gpus) * WHOLE)),
        ..SimulatedJob::default()
    }))
}

fn itp(row: &Row, context: Context) -> Result<Entry, Refusal> {
    sized(row, context, row.required("submission_time")?, "duration", "num_gpu").map(Entry::Job)
}

fn helios_brief(row: &Row, context: Context) -> Result<Entry, Refusal> {
    sized(row, context, row.required("arrival_s")?, "service_sec", "gpu_count").map(Entry::Job)
}

/// Its `walltime_limit_s` is a copy of the true duration and nobody's estimate, so it is not taken for a time limit.
fn helios_by_tenant(row: &Row, context: Context) -> Result<Entry, Refusal> {
    let cell: String = row.required("submit_time")?;
    let micros = allot_api::quantity::whole(&cell, "a time in microseconds", 0, 1 << 62)
        .map_err(|cause| row.flaw("submit_time", cause))?;
    let mut job = sized(row, context, Duration(Span(micros / 1000)), "duration_s", "num_chips")?;
    job.workspace = row.workspace("tenant")?;
    Ok(Entry::Job(job))
}

fn helios(row: &Row, context: Context) -> Result<Entry, Refusal> {
    let mut job = sized(row, context, row.date("submit_time")?, "duration", "gpu_num")?;
    let workers = job.workers.as_ref().map_or(1, |workers| u64::from(workers.0));
    job.cpus =
        row.optional("cpu_num")?.filter(|Cpus(total)| *total > 0).map(|Cpus(total)| Cpus(total.div_ceil(workers)));
    job.workspace = row.workspace("vc")?;
    Ok(Entry::DatedJob(job))
}

fn alibaba(row: &Row, _: Context) -> Result<Entry, Refusal> {
    if !row.has("creation_time") {
        return Err(row.flaw("creation_time", "this pod list has no times, so it cannot be replayed; use one that has"));
    }
    let Some(Duration(scheduled)) = row.optional("scheduled_time")? else { return Ok(Entry::Skipped("never started")) };
    let Duration(deleted) = row.required("deletion_time")?;
    let (WholeGpus(devices), Amount(share)) = (row.required("num_gpu")?, row.required("gpu_milli")?);
    let (Amount(cpu), Amount(mebibytes)) = (row.required("cpu_milli")?, row.required("memory_mib")?);
    Ok(Entry::Job(Box::new(SimulatedJob {
        name: row.optional("name")?,
        at: Some(row.required("creation_time")?),
        duration: Some(Duration(Span(deleted.0.saturating_sub(scheduled.0)))),
        gpus: Some(Gpus(if devices == 1 { share.min(WHOLE) } else { devices * WHOLE })),
        gpu_model: row.text("gpu_spec").map(|models| Words::Many(models.split('|').map(str::to_owned).collect())),
        cpus: Some(Cpus(cpu)),
        memory: Some(Memory(mebibytes << 20)),
        ..SimulatedJob::default()
    })))
}
