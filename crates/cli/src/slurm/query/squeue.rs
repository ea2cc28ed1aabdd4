//! `squeue`.

use allot_api::query::JobFilter;
use allot_api::value::Moment;
use allot_core::{Span, Time};
use anyhow::{Result, bail};
use jiff::Timestamp;

use super::job::{self, Job, Me};
use super::table::{self, Field, Format, field};
use crate::output;
use crate::slurm::getopt::Parsed;
use crate::slurm::values::{show_memory, show_moment, show_short_time};

pub const OPTIONS: &str = "account/A= accounts>account= all/a array/r format/o= Format/O= jobs/j? long/l me name/n= noconvert \
    nodelist/w= nodes>nodelist= noheader/h only-job-state partition/p= partitions>partition= sort/S= start states/t= \
    user/u= users>user=";
pub const UNSUPPORTED: &str = "iterate/i= json licenses/L= qos/q= reservation/R= steps/s? yaml";
/// How long a job is still shown after its end.
pub const MIN_JOB_AGE: Span = Span::secs(300);

fn or_null(text: Option<String>) -> String {
    text.unwrap_or("(null)".to_owned())
}

fn moment(at: Option<Timestamp>) -> String {
    at.map_or("N/A".to_owned(), show_moment)
}

fn nodes_or_reason(job: &Job) -> String {
    if ["PENDING", "FAILED", "TIMEOUT"].contains(&job.state()) {
        format!("({})", job.reason())
    } else {
        job.node_list()
    }
}

const FIELDS: &[Field<Job>] =
    &[
        field("a account", "ACCOUNT", |job| job.status.facts.workspace.clone()),
        field("A jobid", "JOBID", Job::number),
        field("b tres-per-node gres", "TRES_PER_NODE", |job| job.gres().unwrap_or("N/A".to_owned())),
        field("B batchhost", "EXEC_HOST", |job| job.nodes().first().map_or("n/a", |node| node).to_owned()),
        field("c mincpus", "MIN_CPUS", |job| job.cpus_per_node().to_string()),
        field("C numcpus", "CPUS", |job| job.cpus().to_string()),
        field("D numnodes", "NODES", |job| job.status.facts.workers.to_string()),
        field("e endtime", "END_TIME", |job| moment(job.end())),
        field("E dependency", "DEPENDENCY", |job| {
            or_null(job.options().dependency.filter(|_| job.reason() == "Dependency"))
        }),
        field("f feature", "FEATURES", |job| or_null(job.options().constraint)),
        field("F arrayjobid", "ARRAY_JOB_ID", |job| job.id.serial().to_string()),
        field("i jobarrayid", "JOBID", Job::id_text),
        field("j name", "NAME", |job| job.status.facts.name.clone()),
        field("k comment", "COMMENT", |job| or_null(job.status.description.clone())),
        field("K arraytaskid", "ARRAY_TASK_ID", |job| {
            if job.indices.is_empty() { "N/A".to_owned() } else { job.index_text() }
        }),
        field("l timelimit", "TIME_LIMIT", |job| job.limit().map_or("UNLIMITED".to_owned(), show_short_time)),
        field("L timeleft", "TIME_LEFT", |job| {
            job.limit().map_or("UNLIMITED".to_owned(), |it| show_short_time(it.saturating_sub(job.elapsed())))
        }),
        field("m minmemory", "MIN_MEMORY", |job| {
            show_memory(job.options().mem_per_cpu.unwrap_or(job.status.facts.size.memory >> 20))
        }),
        field("M timeused", "TIME", |job| show_short_time(job.elapsed())),
        field("N nodelist", "NODELIST", Job::node_list),
        field("o command", "COMMAND", |job| job.status.command.join(" ")),
        field("P partition", "PARTITION", |job| job.partition().to_owned()),
        field("q qos", "QOS", |_| "normal".to_owned()),
        field("Q p prioritylong priority", "PRIORITY", |job| job.priority().to_string()),
        field("r reason", "REASON", |job| job.reason().to_owned()),
        field("R reasonlist", "NODELIST(REASON)", nodes_or_reason),
        field("S starttime", "START_TIME", |job| moment(job.start().or(job.status.start.estimated_start))),
        field("t statecompact", "ST", |job| job::short_state(job.state()).to_owned()),
        field("T state", "STATE", |job| job.state().to_owned()),
        field("u username", "USER", |job| job.user.clone()),
        field("U userid", "UID", |job| or_null(job.uid.map(|uid| uid.to_string()))),
        field("V submittime", "SUBMIT_TIME", |job| show_moment(job.status.submitted_at)),
        field("Y schednodes", "SCHEDNODES", |_| or_null(None)),
        field("Z workdir", "WORK_DIR", |job| or_null(job.status.workdir.clone())),
        field("numtasks", "TASKS", |job| job.options().tasks.unwrap_or(job.status.facts.workers).to_string()),
        field("restartcnt", "RESTART_COUNT", |job| job.restarts().to_string()),
        field("stdout", "STDOUT", |job| job.files()[1].clone()),
        field("stderr", "STDERR", |job| job.files()[2].clone()),
        field("tres-alloc tres", "TRES_ALLOC", |job| job.tres(job.status.facts.workers)),
    ];

/// Matches the jobs that have not ended, or have only just.
pub fn recent() -> JobFilter {
    JobFilter {
        since: Some(Moment(Time(allot_executor::now().0.saturating_sub(MIN_JOB_AGE.0)))),
        ..JobFilter::default()
    }
}

fn sort(jobs: &mut [Job], order: &[&str]) -> Result<()> {
    for key in order.iter().rev() {
        let field = table::find(FIELDS, key.trim_start_matches(['+', '-']))?;
        // A shorter number or time is a smaller one.
        let is_number = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        let value =
            |job: &Job| Some((field.value)(job)).map(|text| (if is_number(&text) { text.len() } else { 0 }, text));
        match key.starts_with('-') {
            true => jobs.sort_by_cached_key(|job| std::cmp::Reverse(value(job))),
            false => jobs.sort_by_cached_key(value),
        }
    }
    Ok(())
}

pub async fn run(line: Parsed) -> Result<()> {
    let default = match () {
        () if line.has("start") => "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R".to_owned(),
        () if line.has("long") => "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R".to_owned(),
        () => std::env::var("SQUEUE_FORMAT").unwrap_or("%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R".to_owned()),
    };
    let format = match line.get("Format") {
        Some(format) => Format::long(FIELDS, format)?,
        None => Format::short(FIELDS, line.get("format").unwrap_or(&default))?,
    };
    let mut states = job::parse_states(&line.list("states"))?;
    let filter = if states.is_empty() { JobFilter { live: Some(true), ..JobFilter::default() } } else { recent() };
    if states.is_empty() {
        states = if line.has("start") { vec!["PENDING"] } else { vec!["PENDING", "RUNNING", "COMPLETING"] };
    }
    let operands = line.operands.iter().flat_map(|list| crate::slurm::hostlist::split(list));
    let ids: Vec<_> = line.list("jobs").into_iter().chain(operands).collect();
    let client = crate::slurm::connect().await?;
    let me = Me::load(&client).await?;
    let mut jobs = job::select(&client, &me, &line, &ids, filter).await?;
    if let [id] = ids[..]
        && jobs.is_empty()
        && job::find(&client, &me, id).await?.is_empty()
    {
        bail!("Invalid job id specified");
    }
    jobs.retain(|job| states.contains(&job.state()));
    if !line.has("array") {
        jobs = job::fold_arrays(jobs);
    }
    jobs.sort_by_key(|job| {
        (job.partition().to_owned(), job::short_state(job.state()), std::cmp::Reverse(job.priority()))
    });
    sort(&mut jobs, &line.list("sort"))?;
    if line.has("long") && !line.has("noheader") {
        output::line(&jiff::Zoned::now().strftime("%a %b %d %H:%M:%S %Y").to_string())?;
    }
    format.print(&jobs, !line.has("noheader"))
}
