//! The layouts of published GPU cluster traces.

use allot_api::job::SimulatedJob;
use allot_api::value::{Amount, Cpus, Duration, Gpus, Memory, WholeGpus, Words, Workers};
use allot_core::units::WHOLE;
use allot_core::{Refusal, Span};

use super::table::{Columns, Row};
use super::{Context, Entry};

pub(super) const ALIBABA: Columns = Columns {
    name: "Alibaba",
    required: &["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"],
    allowed: &[],
    read: alibaba,
};
pub(super) const HELIOS: Columns =
    Columns { name: "Helios", required: &["vc", "gpu_num", "submit_time", "duration"], allowed: &[], read: helios };
pub(super) const HELIOS_BY_TENANT: Columns = Columns {
    name: "Helios",
    required: &["tenant", "num_chips", "submit_time", "duration_s"],
    allowed: &[],
    read: helios_by_tenant,
};
pub(super) const HELIOS_SHORT: Columns =
    Columns { name: "Helios", required: &["arrival_s", "service_sec", "gpu_count"], allowed: &[], read: helios_short };
pub(super) const ITP: Columns =
    Columns { name: "ITP", required: &["submission_time", "duration", "num_gpu"], allowed: &[], read: itp };

pub(super) const EAGLE: Columns = Columns {
    name: "Eagle",
    required: &["wallclock_req", "nodes_req", "submit_time", "run_time"],
    allowed: &[],
    read: eagle,
};

/// Reads a row of Eagle. Its jobs had whole nodes, so each node becomes a one-CPU worker, like a processor in SWF.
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

/// Reads a job that gives only its total GPUs. If it exceeds one node, it becomes a gang of whole nodes.
fn job_from_gpu_total(
    row: &Row,
    context: Context,
    at: Duration,
    duration: &str,
    gpus: &str,
) -> Result<Box<SimulatedJob>, Refusal> {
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
    job_from_gpu_total(row, context, row.required("submission_time")?, "duration", "num_gpu").map(Entry::Job)
}

fn helios_short(row: &Row, context: Context) -> Result<Entry, Refusal> {
    job_from_gpu_total(row, context, row.required("arrival_s")?, "service_sec", "gpu_count").map(Entry::Job)
}

/// This layout's `walltime_limit_s` is a copy of the true duration, not an estimate, so it is not used as a time limit.
fn helios_by_tenant(row: &Row, context: Context) -> Result<Entry, Refusal> {
    let cell: String = row.required("submit_time")?;
    let micros = allot_api::quantity::whole(&cell, "a time in microseconds", 0, 1 << 62)
        .map_err(|cause| row.flaw("submit_time", cause))?;
    let mut job = job_from_gpu_total(row, context, Duration(Span(micros / 1000)), "duration_s", "num_chips")?;
    job.workspace = row.workspace("tenant")?;
    Ok(Entry::Job(job))
}

fn helios(row: &Row, context: Context) -> Result<Entry, Refusal> {
    let mut job = job_from_gpu_total(row, context, row.date("submit_time")?, "duration", "gpu_num")?;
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
