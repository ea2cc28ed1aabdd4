//! `allot events`.

use allot_api::events::{Event, EventPage, EventQuery};
use allot_api::limits;
use anyhow::Result;
use reqwest::Method;

use super::jobs::moment;
use crate::{connect, output};

const WAIT_SECONDS: u64 = 30;

#[derive(clap::Args)]
pub struct Args {
    /// Keep printing them as they come; with --job, until that job ends
    #[arg(short, long)]
    follow: bool,
    /// All the events of this job or array [default: the latest 100 of any job or node]
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Go on after the event with this id; 0 is the beginning
    #[arg(long, value_name = "EVENT")]
    after: Option<u64>,
}

fn line(Event { id, at, job, name, state, attempt, outcome, message, gpu, .. }: &Event) -> String {
    let message = output::text(message);
    let Some(job) = job else {
        let hardware = gpu.map_or(format!("node {name}"), |gpu| format!("GPU {gpu} of node {name}"));
        let link = if state == "ready" { "; the cause was that" } else { ", since" };
        return format!("{id}  {}  {hardware}: {state}{link} {message}", moment(*at));
    };
    let detail = match outcome {
        _ if !message.is_empty() => format!("; {message}"),
        Some(outcome) if state == "pending" => format!(", since attempt {attempt} ended as {outcome}"),
        Some(outcome) if state == "stopping" => format!(", to end as {outcome}"),
        _ if state == "starting" => format!(", as attempt {attempt}"),
        _ => String::new(),
    };
    format!("{id}  {}  job {job} ({name}): {state}{detail}", moment(*at))
}

pub async fn run(Args { follow, job, after }: Args, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let after = after.or(job.as_ref().map(|_| 0));
    let mut query = EventQuery { after, job, limit: after.map(|_| limits::PAGE), timeout: None };
    let mut is_following = follow;
    loop {
        let get = async || client.call(Method::GET, &["events"], |request| request.query(&query)).await;
        let page: EventPage = if follow { client.persist(get).await? } else { get().await? };
        for event in &page.events {
            output::line(&if json { serde_json::to_string(event)? } else { line(event) })?;
        }
        if !page.more && !is_following {
            return Ok(());
        }
        // Its last event may have come since this page, so one more is read.
        if let Some(job) = query.job.as_ref().filter(|_| is_following && !page.more) {
            is_following = !client.wait(job, None, Some(0)).await?.facts.has_ended();
        }
        query.after = Some(page.next);
        query.limit = Some(limits::PAGE);
        query.timeout = is_following.then_some(WAIT_SECONDS);
    }
}
