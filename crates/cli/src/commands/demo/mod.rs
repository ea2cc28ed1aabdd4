//! `allot demo`: a real server and real processes on pretend GPUs, in a folder that is removed afterwards.

mod live;
mod story;

use std::io::IsTerminal;

use allot_api::admin::ServerInfo;
use allot_api::control::Cancelled;
use allot_api::job::JobFile;
use allot_api::parse;
use allot_api::status::JobStatus;
use allot_api::value::Duration;
use allot_server::Home;
use allot_server::Options;
use anyhow::{Context, Result, anyhow};
use reqwest::Method;
use tokio::sync::{Mutex, oneshot};

use self::story::Story;
use crate::client::Client;
use crate::connect::Source;
use crate::output;
use crate::signals::Interrupts;

#[derive(clap::Args)]
pub struct Args {
    /// Between steps [default: 3s on a terminal, else none]
    #[arg(long, value_name = "TIME")]
    pause: Option<Duration>,
    /// Tell no story, and keep a larger cluster busy for the dashboard until Ctrl-C
    #[arg(long, conflicts_with = "pause")]
    live: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let mut interrupts = Interrupts::catch()?;
    interrupts.catch_hangup_too()?;
    let folder = tempfile::Builder::new().prefix("allot-demo-").tempdir()?;
    let workdir = folder.path().to_str().context("the temporary folder's name is not UTF-8; set TMPDIR to another")?;
    let (cluster, worker) = if args.live { (live::CLUSTER, live::WORKER) } else { (story::CLUSTER, story::WORKER) };
    let config = folder.path().join("cluster.yaml");
    std::fs::write(&config, cluster)?;
    std::fs::write(folder.path().join("worker.sh"), worker)?;
    let home = Home::at(&folder.path().join("home"))?;
    let options = Options { config: Some(config), ..Options::local(home) };
    let default_pause = if std::io::stdout().is_terminal() { 3000 } else { 0 };
    let pause = std::time::Duration::from_millis(args.pause.map_or(default_pause, |pause| pause.0.0));

    let (ready, is_ready) = oneshot::channel::<ServerInfo>();
    let (quit, must_quit) = oneshot::channel::<()>();
    let server = allot_server::serve(options, |info| _ = ready.send(info.clone()), async { _ = must_quit.await });
    let show = async {
        // Dropping this stops the server, however the show ends.
        let _quit = quit;
        let ServerInfo { url, token, .. } = is_ready.await?;
        output::line(&format!("The dashboard is at {url}/#/enter/{token}"))?;
        let client = Client::new(Source::Fixed { urls: vec![url], token, ca_file: None, fingerprint: None })?;
        let stage = Stage { client, workdir, submitting: Mutex::new(()) };
        let story = Story { stage: &stage, pause };
        let interrupted = async {
            interrupts.next().await;
            stage.submitting.lock().await
        };
        let shown = tokio::select! {
            told = story.tell(), if !args.live => told,
            failed = live::keep_busy(&stage), if args.live => failed,
            _ = interrupted => if args.live { Ok(()) } else { Err(anyhow!("the demo was interrupted")) },
        };
        shown.and(clear(&stage.client).await)
    };
    let (served, shown) = tokio::join!(server, show);
    served.and(shown)?;
    folder.close()?;
    output::line("")?;
    if !args.live {
        output::line("To keep a busy cluster going for the dashboard: allot demo --live")?;
    }
    output::line(
        "Every process and file of the demo is gone. To run something of your own: allot run -- python train.py",
    )
}

struct Stage<'a> {
    client: Client,
    workdir: &'a str,
    /// An interrupt waits for this lock, since a job submitted after the cleanup would be left running.
    submitting: Mutex<()>,
}

impl Stage<'_> {
    async fn submit(&self, job: &str) -> Result<JobStatus> {
        let job = JobFile { workdir: Some(self.workdir.to_owned()), ..parse::yaml(job, "the demo's job")? };
        let _guard = self.submitting.lock().await;
        self.client.create_job(&["jobs"], &job).await
    }
}

async fn clear(client: &Client) -> Result<()> {
    let cancelled: Cancelled =
        client.call(Method::POST, &["jobs", "cancel"], |request| request.query(&[("live", true)])).await?;
    for id in cancelled.ids {
        client.wait_for_end(client.status(&id).await?).await?;
    }
    Ok(())
}
