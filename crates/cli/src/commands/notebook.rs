//! `allot notebook`.

use allot_api::notebook::*;
use allot_api::value::*;
use anyhow::{Result, bail};
use reqwest::Method;

use super::jobs::moment;
use crate::client::{Client, RETRY_PAUSE};
use crate::job_flags::inherited_environment;
use crate::output::{self, text};
use crate::{browser, connect};

#[derive(clap::Args)]
#[command(next_help_heading = "Pausing by itself")]
pub struct PauseFlags {
    /// After so long with no busy kernel, no output in a terminal and nothing saved, such as 1h
    #[arg(long, value_name = "TIME")]
    pause_idle: Option<Duration>,
    /// On a cron schedule, such as '0 19 * * 1-5 Europe/Berlin'; with no time zone it is in UTC
    #[arg(long, value_name = "CRON")]
    pause_at: Option<Cron>,
    /// Once its GPUs have stayed below this load, in percent, for --pause-below-for
    #[arg(long, value_name = "PERCENT", requires = "pause_below_for")]
    pause_below: Option<Load>,
    #[arg(long, value_name = "TIME", requires = "pause_below")]
    pause_below_for: Option<Duration>,
}

impl From<PauseFlags> for PauseRules {
    fn from(flags: PauseFlags) -> PauseRules {
        let low_gpu = flags.pause_below.zip(flags.pause_below_for).map(|(below, period)| LowGpu { below, period });
        PauseRules { idle: flags.pause_idle, schedule: flags.pause_at, low_gpu }
    }
}

#[derive(clap::Args)]
pub struct StartArgs {
    /// [default: its id]
    name: Option<String>,
    /// The same
    #[arg(long = "name", hide = true, conflicts_with = "name")]
    name_flag: Option<String>,
    #[arg(long)]
    description: Option<String>,
    /// Needed when there are several
    #[arg(short, long, env = "ALLOT_WORKSPACE")]
    workspace: Option<String>,
    /// [default: the workspace's, for notebooks]
    #[arg(long)]
    allocation: Option<String>,
    /// [default: the workspace's for notebooks, or `default`]
    #[arg(short, long)]
    queue: Option<String>,
    /// Whole GPUs, or a fraction such as 0.25 [default: 0]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    gpus: Option<Gpus>,
    /// Acceptable models, such as a100,h100
    #[arg(long, value_name = "MODELS", value_delimiter = ',')]
    gpu_model: Option<Vec<String>>,
    /// [default: 1]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    cpus: Option<Cpus>,
    /// Such as 64Gi [default: none reserved]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<Memory>,
    /// A size named in the cluster file
    #[arg(long, value_name = "NAME")]
    instance_type: Option<String>,
    /// A container image that has JupyterLab
    #[arg(long)]
    image: Option<String>,
    #[command(flatten)]
    pause: PauseFlags,
}

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Make a notebook, put it in line and print its id
    #[command(alias = "create")]
    Start(Box<StartArgs>),
    /// List your workspaces' notebooks
    #[command(alias = "ls")]
    List,
    /// Show one notebook
    #[command(alias = "get", alias = "status")]
    Show { notebook: String },
    /// Wait until it runs, and print a link that lets one browser in within a minute
    Open {
        notebook: String,
        /// Only print the link, even on a desktop
        #[arg(long)]
        no_browser: bool,
    },
    /// Stop it and give its room back. Files stay
    Pause { notebook: String },
    /// Put a paused notebook back in line
    Resume {
        notebook: String,
        /// In place of the size that it had
        #[arg(long, value_name = "NAME")]
        instance_type: Option<String>,
    },
    /// Show the rules by which it pauses, or with flags replace them all
    Rules {
        #[arg(required_unless_present = "workspace")]
        notebook: Option<String>,
        /// Those for all of a workspace's notebooks instead
        #[arg(short, long, conflicts_with = "notebook")]
        workspace: Option<String>,
        /// Remove them
        #[arg(long)]
        clear: bool,
        #[command(flatten)]
        pause: PauseFlags,
    },
    /// Stop and delete it. No file is touched
    Delete { notebook: String },
}

async fn start(args: StartArgs, json: bool) -> Result<()> {
    let StartArgs { description, workspace, allocation, queue, gpus, cpus, memory, instance_type, image, .. } = args;
    let notebook = NotebookRequest {
        name: args.name.or(args.name_flag),
        gpu_model: args.gpu_model.map(Words::Many),
        pause: args.pause.into(),
        inherited_env: image.is_none().then(inherited_environment),
        description,
        workspace,
        allocation,
        queue,
        gpus,
        cpus,
        memory,
        instance_type,
        image,
    };
    let client = connect::existing_or_new().await?;
    let made: NotebookStatus = client.call(Method::POST, &["notebooks"], |request| request.json(&notebook)).await?;
    if json {
        return output::json(&made);
    }
    output::note(&format!("{}; `allot notebook open {}` gives its link", state_line(&made), made.name));
    output::line(&made.id)
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    if let Verb::Start(args) = verb {
        return start(*args, json).await;
    }
    let client = connect::existing().await?;
    let changed: NotebookStatus = match verb {
        Verb::Start(_) | Verb::List => return list(client.get(&["notebooks"]).await?, json),
        Verb::Show { notebook } => return show(client.get(&["notebooks", &notebook]).await?, json),
        Verb::Open { notebook, no_browser } => return open(&client, &notebook, no_browser, json).await,
        Verb::Pause { notebook } => {
            client.call(Method::POST, &["notebooks", &notebook, "pause"], |request| request).await?
        }
        Verb::Resume { notebook, instance_type } => {
            let changes = Resumption { instance_type, inherited_env: Some(inherited_environment()) };
            client.call(Method::POST, &["notebooks", &notebook, "resume"], |request| request.json(&changes)).await?
        }
        Verb::Rules { notebook, workspace, clear, pause } => {
            let given = Some(PauseRules::from(pause)).filter(|rules| clear || *rules != PauseRules::default());
            return rules(&client, text(&notebook), workspace, given, json).await;
        }
        Verb::Delete { notebook } => {
            let was: NotebookStatus = client.call(Method::DELETE, &["notebooks", &notebook], |request| request).await?;
            return if json { output::json(&was) } else { output::line(&format!("deleted notebook {}", was.name)) };
        }
    };
    if json { output::json(&changed) } else { output::line(&state_line(&changed)) }
}

async fn rules(
    client: &Client,
    notebook: String,
    workspace: Option<String>,
    given: Option<PauseRules>,
    json: bool,
) -> Result<()> {
    let rules: PauseRules = match (workspace, given) {
        (Some(name), None) => client.get(&["workspaces", &name, "pause-rules"]).await?,
        (Some(name), Some(rules)) => {
            client.call(Method::PUT, &["workspaces", &name, "pause-rules"], |request| request.json(&rules)).await?
        }
        (None, None) => client.get::<NotebookStatus>(&["notebooks", &notebook]).await?.pause,
        (None, pause) => {
            let patch = NotebookPatch { description: None, pause };
            client
                .call::<NotebookStatus>(Method::PATCH, &["notebooks", &notebook], |request| request.json(&patch))
                .await?
                .pause
        }
    };
    if json { output::json(&rules) } else { output::line(&format!("pauses {rules}")) }
}

fn state_line(notebook: &NotebookStatus) -> String {
    format!(
        "notebook {} is {}{}",
        notebook.name,
        notebook.state,
        text(&notebook.reason.as_ref().map(|reason| format!(": {}", reason.message)))
    )
}

async fn open(client: &Client, name: &str, no_browser: bool, json: bool) -> Result<()> {
    let ticket = async || client.call::<Ticket>(Method::POST, &["notebooks", name, "ticket"], |request| request).await;
    // Check access first, so that a user without it does not wait for the notebook only to be refused.
    ticket().await?;
    let mut said = String::new();
    loop {
        let notebook: NotebookStatus = client.get(&["notebooks", name]).await?;
        match &*notebook.state {
            "running" => break,
            "failed" => bail!("{}; `allot logs {}` has its output", state_line(&notebook), notebook.job),
            "paused" | "pausing" => {
                bail!("{}; `allot notebook resume {}` starts it again", state_line(&notebook), notebook.name)
            }
            _ if said != notebook.state => output::note(&state_line(&notebook)),
            _ => {}
        }
        said = notebook.state;
        tokio::time::sleep(3 * RETRY_PAUSE).await;
    }
    let ticket = ticket().await?;
    if json {
        return output::json(&ticket);
    }
    browser::offer(&ticket.url, no_browser)
}

fn list(notebooks: Vec<NotebookStatus>, json: bool) -> Result<()> {
    if json {
        return output::json(&notebooks);
    }
    let row = |notebook: NotebookStatus| {
        let detail = text(&notebook.reason.map(|reason| reason.message));
        [
            notebook.id,
            notebook.name,
            notebook.state,
            notebook.owner,
            notebook.workspace,
            text(&notebook.queue),
            notebook.size.gpus.to_string(),
            notebook.job,
            detail,
        ]
    };
    output::table(
        ["ID", "NAME", "STATE", "OWNER", "WORKSPACE", "QUEUE", "GPUS", "JOB", "DETAIL"],
        notebooks.into_iter().map(row),
    )
}

fn show(notebook: NotebookStatus, json: bool) -> Result<()> {
    if json {
        return output::json(&notebook);
    }
    output::fields([
        ("id", notebook.id),
        ("name", notebook.name),
        ("description", text(&notebook.description)),
        ("state", notebook.state),
        ("reason", text(&notebook.reason.map(|reason| reason.message))),
        ("owner", notebook.owner),
        ("workspace", notebook.workspace),
        ("allocation", notebook.allocation),
        ("queue", text(&notebook.queue)),
        ("size", output::size_of(notebook.size)),
        ("image", text(&notebook.image)),
        ("pauses", notebook.pause.to_string()),
        ("job", notebook.job),
        ("created", moment(notebook.created_at)),
    ])
}
