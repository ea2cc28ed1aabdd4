//! `allot workspace`.

use allot_api::admin::WorkspaceStatus;
use allot_api::cluster::{ClusterFile, WorkspaceEntry};
use allot_api::query::AccessQuery;
use anyhow::{Result, bail};
use reqwest::Method;

use super::apply::{self, EditFlags, choose_allocation, named};
use crate::client::Client;
use crate::connect;
use crate::output::{self, some_of, text};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List workspaces and what each may use
    #[command(alias = "ls")]
    List,
    /// Show one workspace
    #[command(alias = "get")]
    Show { name: String },
    /// Make a workspace that is not yet bound to anything
    Create { name: String },
    /// Let a workspace use an allocation, and with --queue a custom queue too
    Bind(Access),
    /// Take back an allocation, or with --queue only that queue. Running work finishes; waiting work is held
    Unbind(Access),
    /// Set where a workspace's work goes when it names no allocation or queue; '' clears a default
    Set {
        name: String,
        /// For jobs
        #[arg(long, value_name = "ALLOCATION")]
        default_allocation: Option<String>,
        /// For jobs
        #[arg(long, value_name = "QUEUE")]
        default_queue: Option<String>,
        /// For notebooks
        #[arg(long, value_name = "ALLOCATION")]
        notebook_allocation: Option<String>,
        /// For notebooks
        #[arg(long, value_name = "QUEUE")]
        notebook_queue: Option<String>,
    },
    /// Delete a workspace. No file is touched
    Delete {
        name: String,
        #[command(flatten)]
        edit: EditFlags,
    },
}

#[derive(clap::Args)]
pub struct Access {
    name: String,
    /// Needed when there are several
    #[arg(long)]
    allocation: Option<String>,
    /// A custom queue
    #[arg(long)]
    queue: Option<String>,
}

impl Access {
    async fn send(self, client: &Client, method: Method, json: bool) -> Result<()> {
        let allocation = choose_allocation(client, self.allocation.as_deref()).await?.name;
        let path = ["allocations", &allocation, "workspaces", &self.name];
        let query = AccessQuery { queue: self.queue };
        apply::print(&client.call(method, &path, |request| request.query(&query)).await?, json)
    }
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let all: Vec<WorkspaceStatus> = client.get(&["workspaces"]).await?;
    let entry = match verb {
        Verb::List => return list(all, json),
        Verb::Show { name } => {
            let workspace = named("workspace", &name, all, |workspace| &workspace.name)?;
            return if json { output::json(&workspace) } else { list(vec![workspace], false) };
        }
        Verb::Bind(access) => return access.send(&client, Method::PUT, json).await,
        Verb::Unbind(access) => return access.send(&client, Method::DELETE, json).await,
        Verb::Delete { name, edit } => {
            return apply::print(
                &client.call(Method::DELETE, &["workspaces", &name], |request| request.query(&edit.query())).await?,
                json,
            );
        }
        Verb::Create { name } if all.iter().any(|workspace| workspace.name == name) => {
            bail!("workspace `{name}` exists already; bind it with `allot workspace bind {name}`")
        }
        Verb::Create { name } => WorkspaceEntry { name, ..WorkspaceEntry::default() },
        Verb::Set { name, default_allocation, default_queue, notebook_allocation, notebook_queue } => {
            named("workspace", &name, all, |workspace| &workspace.name)?;
            WorkspaceEntry { name, default_allocation, default_queue, notebook_allocation, notebook_queue }
        }
    };
    apply::apply(
        &client,
        &ClusterFile { workspaces: vec![entry], ..ClusterFile::default() },
        EditFlags::default(),
        false,
        json,
    )
    .await
}

fn list(workspaces: Vec<WorkspaceStatus>, json: bool) -> Result<()> {
    if json {
        return output::json(&workspaces);
    }
    let goes_to = |allocation: &Option<String>, queue: &Option<String>| match (allocation, queue) {
        (Some(allocation), Some(queue)) => format!("{allocation}/{queue}"),
        _ => text(allocation) + &text(queue),
    };
    let row = |workspace: &WorkspaceStatus| {
        let jobs = goes_to(&workspace.default_allocation, &workspace.default_queue);
        let notebooks = goes_to(&workspace.notebook_allocation, &workspace.notebook_queue);
        let in_full = workspace.grants.iter().map(|grant| format!("{}/{}", grant.allocation, grant.queue));
        let grants = if workspace.allocations.len() > 1 { in_full.collect() } else { workspace.queues.clone() };
        [workspace.name.clone(), some_of(&workspace.allocations), some_of(&grants), jobs, notebooks]
    };
    output::table(["NAME", "ALLOCATIONS", "GRANTED", "JOBS GO TO", "NOTEBOOKS GO TO"], workspaces.iter().map(row))
}
