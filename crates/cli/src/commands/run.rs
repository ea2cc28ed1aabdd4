//! `allot run`.

use std::io::{IsTerminal, stdin};
use std::os::fd::BorrowedFd;
use std::process::ExitCode;
use std::time::Duration;

use allot_api::job::JobFile;
use allot_api::status::JobStatus;
use allot_core::job::State;
use allot_local::processes::Process;
use anyhow::{Context, Result, bail};
use reqwest::Method;

use crate::client::Client;
use crate::follow::Follower;
use crate::job_flags::NewJobFlags;
use crate::signals::Interrupts;
use crate::{connect, input, output, snapshot, terminal};

const INTERRUPTED: u8 = 128 + 2;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// Give the job this terminal, as in `allot run --pty -- bash`
    #[arg(long)]
    pty: bool,
    /// Pass this standard input on to the job
    #[arg(long, conflicts_with = "pty")]
    stdin: bool,
    /// How long a job with --pty runs on after its connection is lost, for `allot attach` [default: 15m]
    #[arg(long, value_name = "TIME")]
    detach_timeout: Option<allot_api::value::Duration>,
    #[command(flatten)]
    job: NewJobFlags,
}

/// Whether standard output and standard error lead to different places. If not, one stream keeps their exact order.
fn has_separate_streams() -> bool {
    let place = |stream: BorrowedFd| rustix::fs::fstat(stream).ok().map(|file| (file.st_dev, file.st_ino));
    place(rustix::stdio::stdout()) != place(rustix::stdio::stderr())
}

pub async fn run(args: Args, json: bool) -> Result<ExitCode> {
    let file = args.job.into_job().await?;
    let pty = args.pty || file.pty;
    let mut file = JobFile {
        pty,
        stdin: !pty && (args.stdin || file.stdin),
        detach_timeout: args.detach_timeout.or(file.detach_timeout),
        ..file
    };
    let client = connect::existing_or_new().await?;
    snapshot::add_to(&client, &mut file).await?;
    submit_and_follow(&client, file, json).await
}

/// Submits a job, connects it to this process's streams, and returns its exit code.
pub async fn submit_and_follow(client: &Client, file: JobFile, json: bool) -> Result<ExitCode> {
    let pty = file.pty;
    let file = JobFile {
        terminal_size: pty.then(terminal::size).flatten(),
        separate_stderr: file.separate_stderr || !pty && !json && has_separate_streams(),
        ..file
    };
    // Caught before submitting, so that there is no moment at which Ctrl-C would leave the job behind.
    let mut interrupts = Interrupts::catch()?;
    // `srun` ends its job when its terminal closes. A job with a terminal of its own waits to be attached.
    let own = Process::of(std::process::id() as i32).and_then(Process::stat);
    let is_under_nohup = own.is_some_and(|stat| stat.ignored >> (libc::SIGHUP - 1) & 1 == 1);
    if file.batch.as_ref().is_some_and(|batch| batch.is_srun) && !pty && !is_under_nohup {
        interrupts.catch_hangup_too()?;
    }
    let mut was_interrupted = false;
    let interrupted_twice = async {
        interrupts.next().await;
        was_interrupted = true;
        interrupts.next().await;
    };
    let job = tokio::select! {
        job = client.create_job(&["jobs"], &file) => job?,
        () = interrupted_twice => bail!("the server has not answered; `allot jobs` will show whether it took the job"),
    };
    let id = job.facts.id.clone();
    if !pty
        && !file.stdin
        && !stdin().is_terminal()
        && rustix::io::ioctl_fionread(stdin()).is_ok_and(|waiting| waiting > 0)
    {
        output::note("the job does not read this standard input; give --stdin to pass it on");
    }

    let follower =
        Follower { follow: true, json, separates_stderr: file.separate_stderr && !json, ..Follower::new(client) };
    let mut has_lost_input = false;
    let typing = async {
        if pty {
            terminal::attach(client, job.clone()).await
        } else if file.stdin {
            input::pass_on(client, job.clone()).await.inspect_err(|_| has_lost_input = true)
        } else {
            Ok(())
        }
    };
    let cancelling = async {
        if !was_interrupted {
            interrupts.next().await;
            was_interrupted = true;
        }
        output::note(&format!("cancelling job {id}; press Ctrl-C again to leave without waiting for it to stop"));
        cancel(client, &id, &mut interrupts).await?;
        interrupts.next().await;
        anyhow::Ok(())
    };
    let ended = tokio::select! {
        ended = async { tokio::try_join!(follower.print(job.clone()), typing) } => ended,
        left = cancelling => return left.map(|()| ExitCode::from(INTERRUPTED)),
    };
    if has_lost_input {
        cancel(client, &id, &mut interrupts).await?;
        return ended.map(|_| ExitCode::FAILURE).with_context(|| format!("job {id} was cancelled"));
    }
    // Like any command, the job ends when its output has nowhere to go. A terminal that has hung up is no such case.
    let is_output_closed = |error: &std::io::Error| error.raw_os_error() != Some(libc::EIO);
    if ended.as_ref().is_err_and(|error| error.downcast_ref().is_some_and(is_output_closed)) {
        output::note(&format!("cancelling job {id}, since its output has nowhere to go"));
        cancel(client, &id, &mut interrupts).await?;
    }
    let code = conclude(&ended.with_context(|| format!("job {id} can no longer be followed"))?.0);
    // The notice went to standard error, so nothing in a file would show that it is not whole.
    if code == 0 && file.separate_stderr && follower.has_gap.get() && !std::io::stdout().is_terminal() {
        bail!("job {id} succeeded, but its output here lacks a part; have it write a file, or give --output");
    }
    Ok(ExitCode::from(if was_interrupted { INTERRUPTED } else { code }))
}

async fn cancel(client: &Client, id: &str, interrupts: &mut Interrupts) -> Result<()> {
    let request = client.persist(async || client.send(Method::POST, &["jobs", id, "cancel"], |request| request).await);
    tokio::select! {
        answer = request => return answer.map(drop),
        _ = tokio::time::timeout(CANCEL_TIMEOUT, interrupts.next()) => {}
    }
    bail!("the server has not answered, so job {id} may go on; `allot cancel {id}` ends it")
}

/// Reports a failure and returns the exit code. A job that did not succeed never gives 0, even if it exited 0 when
/// stopped.
pub fn conclude(job: &JobStatus) -> u8 {
    if job.facts.is(State::Succeeded) {
        return 0;
    }
    output::note(&super::jobs::state_line(job));
    job.facts.exit_code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).max(1)
}
