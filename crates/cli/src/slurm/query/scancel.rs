//! `scancel`.

use allot_api::control::ExecRequest;
use allot_api::query::JobFilter;
use allot_api::selection::Selection;
use allot_api::status::JobStatus;
use allot_core::job::State;
use allot_core::refusal::quoted;
use allot_executor::frames::converse;
use allot_executor::{agent, drain, no_chunks};
use anyhow::{Context, Result, ensure};
use reqwest::Method;

use super::job::{self, Job, Me};
use crate::client::Client;
use crate::slurm::getopt::Parsed;
use crate::slurm::wire::Scope;
use crate::slurm::{hostlist, values};

pub const OPTIONS: &str = "account/A= batch/b ctld full/f hurry/H jobname>name= me name/n= nodelist/w= partition/p= quiet/Q signal/s= state/t= user/u=";
pub const UNSUPPORTED: &str = "interactive/i qos/q= reservation/R= sibling= wckey=";
const KILL: u8 = 9;

/// The job's agent sends the signal, at the word of a command that runs beside it.
async fn send_signal(client: &Client, job: &Job, scope: Scope, number: u8) -> Result<()> {
    let id = job.id.to_string();
    ensure!(
        job.status.batch.is_some(),
        "job {id} was not made by sbatch, so it has no steps; use `allot exec {id} -- kill`"
    );
    if job.status.facts.is(State::Starting) {
        crate::commands::exec::await_start(client, &id).await?;
    }
    let command = agent::command(&["signal", &number.to_string(), &serde_json::to_string(&scope)?]);
    let body = ExecRequest { command, ..ExecRequest::default() };
    let connection = client.upgrade(Method::POST, &["jobs", &id, "exec"], |request| request.json(&body)).await?;
    drain(converse(Box::new(connection), no_chunks())).await.with_context(|| format!("job {id} could not be signalled"))
}

pub async fn run(line: Parsed) -> Result<()> {
    let has_filter =
        ["account", "me", "name", "nodelist", "partition", "state", "user"].iter().any(|name| line.has(name));
    ensure!(has_filter || !line.operands.is_empty(), "no job is named; give ids, or a filter such as --me");
    let signal = line.get("signal").map(values::signal).transpose()?;
    let states = job::parse_states(&line.list("state"))?;
    let client = crate::slurm::connect().await?;
    let me = Me::load(&client).await?;
    let mut named: Vec<_> = line.operands.iter().flat_map(|list| hostlist::split(list)).map(Some).collect();
    named.extend(named.is_empty().then_some(None));
    // One job that cannot be cancelled does not spare the rest.
    let mut outcome = Ok(());
    for word in named {
        let (id, step) = word.map_or((None, None), |word| {
            word.split_once('.').map_or((Some(word), None), |(id, step)| (Some(id), Some(step)))
        });
        let scope = match step {
            Some("batch") => Some(Scope::Script),
            Some(step) => Some(Scope::Step(
                step.parse().ok().with_context(|| format!("{} is not a step; write 12.0", quoted(step)))?,
            )),
            None if signal.is_none_or(|number| number == KILL) => None,
            None if line.has("full") => Some(Scope::All),
            None => Some(if line.has("batch") { Scope::Script } else { Scope::Steps }),
        };
        let mut jobs =
            job::select(&client, &me, &line, id.as_slice(), JobFilter { live: Some(true), ..JobFilter::default() })
                .await?;
        jobs.retain(|job| !job.status.facts.has_ended() && (states.is_empty() || states.contains(&job.state())));
        // Without a user or an id, a filter means one's own jobs.
        jobs.retain(|job| id.is_some() || line.has("user") || job.uid.is_some());
        if let Some(scope) = scope {
            jobs.retain(|job| job.attempt().is_some());
            ensure!(
                !jobs.is_empty() || id.is_none(),
                "Invalid job id specified: job {} is not running",
                id.unwrap_or_default()
            );
            for job in &jobs {
                outcome = send_signal(&client, job, scope, signal.unwrap_or(KILL)).await.and(outcome);
            }
            continue;
        }
        let whole = jobs.first().map(|job| job.id.root()).filter(|root| Some(&*root.to_string()) == id && !has_filter);
        let ids = whole.map_or_else(|| jobs.iter().map(|job| job.id).collect(), |root| vec![root]);
        // The newest go first, so that no job is released by the end of one that it waits for.
        for selection in Selection::covering(&ids).iter().rev() {
            outcome = client
                .call::<JobStatus>(Method::POST, &["jobs", &selection.to_string(), "cancel"], |request| request)
                .await
                .map(drop)
                .and(outcome);
        }
    }
    outcome
}
