//! `allot port-forward`.

use std::net::Ipv4Addr;

use allot_api::query::WorkerQuery;
use allot_core::job::State;
use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use reqwest::Method;
use tokio::net::{TcpListener, TcpStream};

use super::jobs::state_line;
use crate::client::Client;
use crate::{connect, output};

#[derive(clap::Args)]
pub struct Args {
    id: String,
    /// The worker's port, after any port to listen on here; `:6006` picks a free one
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (Option<u16>, u16),
    /// Which worker, from 0 [default: 0]
    #[arg(long, value_name = "N")]
    worker: Option<u32>,
}

fn ports(text: &str) -> Result<(Option<u16>, u16), &'static str> {
    let remedy = "write a port from 1 to 65535, as in 6006 or 8000:6006";
    let (local, remote) = match text.split_once(':') {
        Some(("", remote)) => (Some(0), remote),
        Some((local, remote)) => (Some(local.parse().map_err(|_| remedy)?), remote),
        None => (None, text),
    };
    Ok((local, remote.parse().ok().filter(|&port| port > 0).ok_or(remedy)?))
}

async fn forward(client: &Client, path: &[&str], query: WorkerQuery, mut local: TcpStream) -> Result<()> {
    let mut remote = client.upgrade(Method::GET, path, |request| request.query(&query)).await?;
    local.set_nodelay(true)?;
    // Either side may hang up at any moment, which is no fault.
    _ = tokio::io::copy_bidirectional(&mut local, &mut remote).await;
    Ok(())
}

pub async fn run(Args { id, ports: (local, remote), worker }: Args, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let job = super::exec::await_start(&client, &id).await?;
    let id = job.facts.id.clone();
    let (remote_text, query) = (remote.to_string(), WorkerQuery { worker });
    let path = ["jobs", &id, "ports", &remote_text];
    client.send(Method::GET, &path, |request| request.query(&query)).await?;

    // On the server's own machine the job has the port itself, or is about to take it, and must not lose it to this.
    let server: allot_api::admin::ServerStatus = client.get(&["server"]).await?;
    let listener = match local {
        Some(port) => TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await,
        None if server.executor == "local" && client.is_on_this_machine() => {
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await
        }
        None => TcpListener::bind((Ipv4Addr::LOCALHOST, remote)).await,
    };
    let listener =
        listener.with_context(|| format!("cannot listen here; name another port, or write :{remote} for any"))?;
    let address = listener.local_addr()?;
    if json {
        output::json(&serde_json::json!({"job": id, "port": remote, "address": address}))?;
    } else {
        output::line(&format!("forwarding {address} to port {remote} of job {id}"))?;
    }

    let mut connections = FuturesUnordered::new();
    let mut ended = std::pin::pin!(client.wait_for_end(job));
    loop {
        tokio::select! {
            accepted = listener.accept() => connections.push(forward(&client, &path, query, accepted?.0)),
            Some(result) = connections.next() => if let Err(error) = result {
                output::note(&format!("{error:#}"));
            },
            job = &mut ended => {
                let job = job?;
                if !job.facts.is(State::Succeeded) {
                    bail!("{}", state_line(&job));
                }
                output::note(&state_line(&job));
                return Ok(());
            }
        }
    }
}
