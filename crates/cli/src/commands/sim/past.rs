//! The server's own past: `allot history`, and `--history`.

use allot_api::cluster::ClusterFile;
use allot_api::query::{ExportQuery, HistoryQuery};
use allot_api::value::Duration;
use allot_sim::trace::Source;
use anyhow::{Result, bail};
use reqwest::Method;

use crate::client::Client;
use crate::{connect, output};

#[derive(clap::Args)]
pub struct Args {
    /// How far back
    #[arg(long, value_name = "TIME", default_value = "30d")]
    last: Duration,
}

async fn trace(client: &Client, last: &Duration) -> Result<String> {
    let query = HistoryQuery { last: Some(last.to_string()) };
    Ok(client.send(Method::GET, &["history"], |request| request.query(&query)).await?.text().await?)
}

pub async fn print(Args { last }: Args, json: bool) -> Result<()> {
    if json {
        bail!("a trace is CSV; for JSON use `allot jobs --all --json`");
    }
    output::bytes(trace(&connect::existing().await?, &last).await?.as_bytes())
}

/// The server's configuration and job history, fetched for a simulation.
pub struct Past {
    /// The server's current configuration, with all its nodes.
    pub cluster: ClusterFile,
    trace: String,
}

impl Past {
    pub async fn fetch(last: &Duration) -> Result<Past> {
        let client = connect::existing().await?;
        let query = ExportQuery { for_simulation: Some(true) };
        let trace = trace(&client, last).await?;
        if trace.lines().nth(1).is_none() {
            bail!("no job has been submitted and run in the last {last}; go further back with --history");
        }
        Ok(Past { cluster: client.call(Method::GET, &["export"], |request| request.query(&query)).await?, trace })
    }

    pub fn source(&self) -> Source {
        Source { path: "the server's history".into(), workspace: None, text: Some(self.trace.clone()) }
    }

    /// Fills in the server's nodes and allocations if the file lists none.
    pub fn complete(&self, mut file: ClusterFile) -> ClusterFile {
        if file.nodes.is_empty() {
            file.nodes.clone_from(&self.cluster.nodes);
        }
        if file.allocations.is_empty() {
            file.allocations = self.cluster.allocations.clone();
            file.workspaces = self.cluster.workspaces.clone();
        }
        file
    }
}
