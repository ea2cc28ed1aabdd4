//! `sacct`. The server knows nothing of steps, so a job has a row for itself and one for its script.

use allot_api::query::JobFilter;
use allot_api::value::Moment;
use allot_core::Time;
use allot_core::refusal::quoted;
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::job::{self, Job, Me};
use super::table::{Ruled, name_and_width, print_ruled};
use crate::slurm::getopt::Parsed;
use crate::slurm::site::CLUSTER;
use crate::slurm::values::{self, show_memory, show_moment, show_time};

pub const OPTIONS: &str = "accounts>account/A= allclusters/L allocations/X allusers/a brief/b delimiter= duplicates/D \
    endtime/E= fields>format= format/o= helpformat/e jobs/j= name= noconvert nodelist/N= noheader/n parsable/p \
    parsable2/P partition/r= starttime/S= state/s= uid>user/u= user= units=";
pub const UNSUPPORTED: &str = "batch-script/B constraints= env-vars gid/g= json long/l qos/q= truncate/T yaml";

struct Row<'a> {
    job: &'a Job,
    is_script: bool,
}

impl Row<'_> {
    fn suffix(&self) -> &'static str {
        if self.is_script { ".batch" } else { "" }
    }

    /// Returns a value that only the job's own row has.
    fn own(&self, value: impl ToString) -> String {
        if self.is_script { String::new() } else { value.to_string() }
    }

    fn nodes(&self) -> u32 {
        if self.is_script { 1 } else { self.job.status.facts.workers }
    }

    fn cpus(&self) -> u64 {
        self.job.cpus_per_node() * u64::from(self.nodes())
    }

    fn state(&self) -> String {
        let is_requeued = self.job.attempt().is_some_and(|it| matches!(it.stop_cause.as_deref(), Some("requeue")));
        match self.job.state() {
            "COMPLETING" if is_requeued => "REQUEUED",
            "COMPLETING" => "RUNNING",
            "TIMEOUT" | "PREEMPTED" if self.is_script => "CANCELLED",
            // Slurm adds who cancelled it, which Snakemake and TorchX then fail to recognise.
            state => state,
        }
        .to_owned()
    }

    fn exit_code(&self) -> String {
        let has_own = self.is_script || ["FAILED", "OUT_OF_MEMORY"].contains(&self.job.state());
        if has_own { self.job.exit_code() } else { "0:0".to_owned() }
    }

    fn node_list(&self) -> String {
        match self.job.nodes().first() {
            None => "None assigned".to_owned(),
            Some(&first) if self.is_script => first.to_owned(),
            Some(_) => self.job.node_list(),
        }
    }

    fn cpu_seconds(&self) -> u64 {
        self.job
            .status
            .measured_use
            .as_ref()
            .map_or(0, |it| (it.mean_cpus * it.watched) as u64 * u64::from(self.nodes()))
    }

    fn peak_memory(&self) -> String {
        let measured = self.job.status.measured_use.as_ref().filter(|_| self.is_script);
        measured.map(|it| format!("{}K", it.peak_memory >> 10)).unwrap_or_default()
    }
}

fn moment(at: Option<Timestamp>) -> String {
    at.map_or("Unknown".to_owned(), show_moment)
}

type Value = fn(&Row) -> String;

/// Each field has its title and its width.
const FIELDS: &[(&str, i32, Value)] = &[
    ("Account", 10, |row| row.job.status.facts.workspace.clone()),
    ("AllocCPUS", 10, |row| row.cpus().to_string()),
    ("AllocNodes", 10, |row| row.job.attempt().map_or(0, |_| row.nodes()).to_string()),
    ("AllocTRES", 10, |row| row.job.attempt().map(|_| row.job.tres(row.nodes())).unwrap_or_default()),
    ("Cluster", 10, |_| CLUSTER.to_owned()),
    ("Comment", 14, |row| row.own(row.job.status.description.as_deref().unwrap_or_default())),
    ("Constraints", 19, |row| row.own(row.job.options().constraint.unwrap_or_default())),
    ("CPUTime", 10, |row| show_time(row.job.elapsed() * row.cpus())),
    ("CPUTimeRAW", 10, |row| (row.job.elapsed() * row.cpus()).to_string()),
    ("Elapsed", 10, |row| show_time(row.job.elapsed())),
    ("ElapsedRaw", 10, |row| row.job.elapsed().to_string()),
    ("End", 19, |row| moment(row.job.status.ended_at)),
    ("ExitCode", 8, |row| row.exit_code()),
    ("JobID", -12, |row| row.job.id_text() + row.suffix()),
    ("JobIDRaw", -12, |row| row.job.number() + row.suffix()),
    ("JobName", 10, |row| if row.is_script { "batch".to_owned() } else { row.job.status.facts.name.clone() }),
    ("MaxRSS", 10, |row| row.peak_memory()),
    ("NCPUS", 10, |row| row.cpus().to_string()),
    ("NNodes", 8, |row| row.nodes().to_string()),
    ("NodeList", 15, |row| row.node_list()),
    ("NTasks", 8, |row| if row.is_script { "1" } else { "" }.to_owned()),
    ("Partition", 10, |row| row.own(row.job.partition())),
    ("Priority", 10, |row| row.own(row.job.priority())),
    ("QOS", 10, |row| row.own("normal")),
    ("Reason", 22, |row| row.own(if row.job.state() == "PENDING" { row.job.reason() } else { "None" })),
    ("ReqCPUS", 8, |row| row.cpus().to_string()),
    ("ReqMem", 10, |row| row.own(show_memory((row.job.status.facts.size.memory >> 20) * u64::from(row.nodes())))),
    ("ReqNodes", 8, |row| row.nodes().to_string()),
    ("ReqTRES", 10, |row| row.own(row.job.tres(row.nodes()))),
    ("Start", 19, |row| {
        if row.job.start().is_none() && row.job.status.facts.has_ended() {
            "None".to_owned()
        } else {
            moment(row.job.start())
        }
    }),
    ("State", 10, |row| row.state()),
    ("Submit", 19, |row| show_moment(row.job.status.submitted_at)),
    ("Timelimit", 10, |row| row.own(row.job.limit().map_or("UNLIMITED".to_owned(), show_time))),
    ("TimelimitRaw", 10, |row| row.own(row.job.limit().map_or("UNLIMITED".to_owned(), |it| (it / 60).to_string()))),
    ("TotalCPU", 10, |row| show_time(row.cpu_seconds())),
    ("UID", 6, |row| row.own(row.job.uid.map(|uid| uid.to_string()).unwrap_or_default())),
    ("User", 9, |row| row.own(&row.job.user)),
    ("WorkDir", 20, |row| row.own(row.job.status.workdir.as_deref().unwrap_or_default())),
];

/// Returns the columns, whose names may be cut short.
fn columns(line: &Parsed) -> Result<(Vec<Ruled>, Vec<Value>)> {
    let default = match std::env::var("SACCT_FORMAT") {
        _ if line.has("brief") => "JobID,State,ExitCode".to_owned(),
        format => format.unwrap_or("JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode".to_owned()),
    };
    let items = if line.has("format") { line.list("format") } else { default.split(',').collect() };
    let column = |item: &&str| {
        let (name, width) = name_and_width(item);
        let found = FIELDS.iter().find(|(title, ..)| title.to_lowercase().starts_with(&name.to_lowercase()));
        let &(title, usual, value) =
            found.with_context(|| format!("allot has no field {}; --helpformat lists them", quoted(name)))?;
        Ok((Ruled { title, width: width.unwrap_or(usual) }, value))
    };
    items.iter().map(column).collect()
}

pub async fn run(line: Parsed) -> Result<()> {
    if line.has("helpformat") {
        return FIELDS.iter().try_for_each(|(title, ..)| crate::output::line(title));
    }
    ensure!(line.operands.is_empty(), "{} is no option; name jobs with -j", quoted(&line.operands.join(" ")));
    let (columns, values) = columns(&line)?;
    let states = job::parse_states(&line.list("state"))?;
    let named: Vec<_> = line.list("jobs").into_iter().map(|id| id.split_once('.').unwrap_or((id, ""))).collect();
    let ids: Vec<_> = named.iter().map(|(id, _)| *id).collect();
    let end = line.get("endtime").map(|text| values::moment(text, false)).transpose()?;
    let start = line
        .get("starttime")
        .or(ids.is_empty().then_some("today"))
        .map(|text| values::moment(text, false))
        .transpose()?;
    let client = crate::slurm::connect().await?;
    let me = Me::load(&client).await?;
    let filter = JobFilter {
        since: start.map(|at| Moment(Time(at.as_millisecond().max(0) as u64))),
        user: Some(me.name.clone()).filter(|_| !line.has("allusers") && !line.has("user")),
        ..JobFilter::default()
    };
    let mut jobs = job::select(&client, &me, &line, &ids, filter).await?;
    jobs.retain(|job| {
        (states.is_empty() || states.contains(&&*Row { job, is_script: false }.state()))
            && end.is_none_or(|end| job.status.submitted_at <= end)
            && start.zip(job.status.ended_at).is_none_or(|(start, ended)| start <= ended)
    });
    // A member that is asked for by its own id is shown by it.
    if !ids.iter().any(|id| id.contains('_')) {
        jobs = job::fold_arrays(jobs);
    }
    let mut rows = Vec::new();
    for job in &jobs {
        let is_its =
            |id: &str| [job.id.to_string(), job.number(), job.id.serial().to_string()].iter().any(|own| own == id);
        let steps: Vec<_> = named.iter().filter(|(id, _)| is_its(id)).map(|(_, step)| *step).collect();
        let shows = |step| steps.is_empty() || steps.contains(&"") || steps.contains(&step);
        let has_script = job.attempt().is_some() && job.options().default_output && !line.has("allocations");
        let wanted = [shows("").then_some(false), (has_script && shows("batch")).then_some(true)];
        rows.extend(
            wanted
                .into_iter()
                .flatten()
                .map(|is_script| values.iter().map(|value| value(&Row { job, is_script })).collect()),
        );
    }
    print_ruled(&line, &columns, rows)
}
