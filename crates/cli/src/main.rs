//! The `allot` binary: client, server, simulator and supervisor.

mod browser;
mod client;
mod commands;
mod connect;
mod follow;
mod git;
mod input;
mod job_flags;
mod log_lines;
mod login;
mod output;
mod signals;
mod slurm;
mod snapshot;
mod terminal;

use std::process::ExitCode;

use allot_core::RefusalKind;
use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

use self::commands::*;

/// A GPU and CPU job scheduler for ML teams.
#[derive(Parser)]
#[command(name = "allot", version, max_term_width = 110)]
struct Cli {
    /// Print data as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

// Building every command's flags would take longer than the rest of a submission.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Submit a job, stream its output, and exit with its exit code
    Run(Box<run::Args>),
    /// Submit a job and print its id
    Submit(Box<submit::Args>),
    /// List jobs that have not ended
    #[command(aliases = ["list", "ls", "ps"])]
    Jobs(jobs::ListArgs),
    /// Show a job and its attempts
    Status { id: String },
    /// Say why a job waits, why it runs where it does, or why it ended
    Why { id: String },
    /// Print a job's output
    Logs(jobs::LogArgs),
    /// Print the states that jobs enter
    Events(events::Args),
    /// Run a command beside a running job, or open a shell there
    Exec(exec::Args),
    /// Return to the terminal of a job that has --pty
    Attach { id: String },
    /// Copy files from a job, or to one that runs
    Cp(cp::Args),
    /// Reach a port of a running job, such as TensorBoard's
    PortForward(port_forward::Args),
    /// Wait for jobs to end; exit 0 only if all succeeded
    Wait(control::WaitArgs),
    /// Cancel jobs, by id or by filter
    #[command(aliases = ["stop", "kill"])]
    Cancel(control::CancelArgs),
    /// Change a job's time limit, or the size, queue or dependencies of one that has not started
    Update(Box<control::UpdateArgs>),
    /// Take waiting jobs out of line
    Hold(control::Ids),
    /// Put held jobs back in their place in line
    Release(control::Ids),
    /// Change the priority of jobs
    #[command(visible_alias = "reprioritize")]
    Reprioritise(control::PriorityArgs),
    /// Stop running jobs, and put them back in line
    Requeue(control::Ids),
    /// Say that jobs on a silent node no longer run, so that they start again
    GiveUp(control::Ids),
    /// Submit a job again, or the members of an array that did not succeed
    #[command(alias = "retry")]
    Resubmit(Box<submit::ResubmitArgs>),
    /// Run JupyterLab on the cluster
    #[command(subcommand, alias = "notebooks")]
    Notebook(notebook::Verb),
    /// Open the dashboard, signed in
    Dashboard(dashboard::Args),
    /// Show what was billed and used
    Usage(usage::Args),
    /// Save a server's address and a token, which is read from standard input
    Login {
        url: String,
        /// Trust only the certificate with this SHA-256, which the server's administrator gives you
        #[arg(long, env = "ALLOT_FINGERPRINT")]
        fingerprint: Option<String>,
        /// Get the token by single sign-on, in a browser on any machine
        #[arg(long)]
        sso: bool,
    },
    /// Forget the saved login
    Logout,
    /// Show who you are to the server
    Whoami {
        /// Print the secret that signs your jobs' webhooks
        #[arg(long)]
        webhook_secret: bool,
    },
    /// Manage users and their roles
    #[command(subcommand, alias = "users")]
    User(user::Verb),
    /// Make and revoke tokens
    #[command(subcommand, alias = "tokens")]
    Token(token::Verb),
    /// Show who changed what
    Audit(user::AuditArgs),
    /// Apply a cluster file, whole or not at all
    Apply(apply::Args),
    /// Print the present configuration as a cluster file
    Export,
    /// Manage reserved capacity
    #[command(subcommand, alias = "allocations")]
    Allocation(allocation::Verb),
    /// Manage the queues of an allocation
    #[command(subcommand, alias = "queues")]
    Queue(queue::Verb),
    /// Manage teams and what they may use
    #[command(subcommand, alias = "workspaces")]
    Workspace(workspace::Verb),
    /// Show nodes and their links, and drain them
    #[command(subcommand, alias = "nodes")]
    Node(node::Verb),
    /// Manage outside schedulers, and list Mesos frameworks
    #[command(subcommand, alias = "schedulers")]
    Scheduler(scheduler::Verb),
    /// Start, stop, describe or back up the server
    #[command(subcommand)]
    Server(server::Verb),
    /// Run the server in the foreground
    Serve(serve::Args),
    /// Check GPUs, cgroups, the database, Kubernetes rights and the disk, and say how to mend them
    Doctor(doctor::Args),
    /// Measure a node's CPUs and its links to other probes, for placement by delay
    Probe(probe::Args),
    /// Simulate a cluster and its jobs
    #[command(subcommand)]
    Sim(Box<sim::Verb>),
    /// Print the server's past jobs as a trace for the simulator
    History(sim::past::Args),
    /// Try changes to queues and policies on the server's history, and print the best
    #[command(visible_alias = "advice")]
    Advise(sim::advise::Args),
    /// Watch two teams share a pretend GPU cluster, with real processes
    Demo(demo::Args),
    /// Set up Slurm's commands, such as sbatch and srun
    #[command(subcommand)]
    Slurm(slurm::Verb),
    /// Print a script that completes commands in your shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
    Manual { folder: std::path::PathBuf },
}

impl Command {
    async fn run(self, json: bool) -> Result<ExitCode> {
        match self {
            Command::Run(args) => return run::run(*args, json).await,
            Command::Exec(args) => return exec::exec(args).await,
            Command::Attach { id } => return exec::attach(&id).await,
            Command::Wait(args) => return control::wait(args, json).await,
            Command::Doctor(args) => return doctor::run(args, json).await,
            Command::Slurm(verb) => return slurm::run_verb(verb).await,
            Command::Submit(args) => submit::submit(*args, json).await,
            Command::Resubmit(args) => submit::resubmit(*args, json).await,
            Command::Jobs(args) => jobs::list(args, json).await,
            Command::Status { id } => jobs::status(&id, json).await,
            Command::Why { id } => jobs::why(&id, json).await,
            Command::Logs(args) => jobs::logs(args, json).await,
            Command::Cancel(args) => control::cancel(args, json).await,
            Command::Update(args) => control::update(*args, json).await,
            Command::Events(args) => events::run(args, json).await,
            Command::Cp(args) => cp::run(args).await,
            Command::PortForward(args) => port_forward::run(args, json).await,
            Command::Hold(ids) => control::hold(ids, true, json).await,
            Command::Release(ids) => control::hold(ids, false, json).await,
            Command::Reprioritise(args) => control::reprioritise(args, json).await,
            Command::Requeue(ids) => control::requeue(ids, json).await,
            Command::GiveUp(ids) => control::give_up(ids, json).await,
            Command::Apply(args) => apply::run(args, json).await,
            Command::Notebook(verb) => notebook::run(verb, json).await,
            Command::Dashboard(args) => dashboard::run(args, json).await,
            Command::Usage(args) => usage::run(args, json).await,
            Command::Login { url, fingerprint, sso } => session::log_in(url, fingerprint, sso, json).await,
            Command::Logout => session::log_out(),
            Command::Whoami { webhook_secret: false } => session::who(json).await,
            Command::Whoami { webhook_secret: true } => session::webhook_secret(json).await,
            Command::User(verb) => user::run(verb, json).await,
            Command::Token(verb) => token::run(verb, json).await,
            Command::Audit(args) => user::audit(args, json).await,
            Command::Export => apply::export(json).await,
            Command::Allocation(verb) => allocation::run(verb, json).await,
            Command::Queue(verb) => queue::run(verb, json).await,
            Command::Workspace(verb) => workspace::run(verb, json).await,
            Command::Node(verb) => node::run(verb, json).await,
            Command::Scheduler(verb) => scheduler::run(verb, json).await,
            Command::Server(verb) => server::run(verb, json).await,
            Command::Serve(args) => serve::run(args).await,
            Command::Probe(args) => probe::run(args).await,
            Command::Sim(verb) => sim::run(*verb, json).await,
            Command::History(args) => sim::past::print(args, json).await,
            Command::Advise(args) => sim::advise::run(args, json).await,
            Command::Demo(args) => demo::run(args).await,
            Command::Manual { folder } => std::fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
                .with_context(|| format!("cannot write into {}; name a folder that is yours", folder.display())),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "allot", &mut script);
                output::bytes(&script)
            }
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

/// Limits glibc to one heap. The engine's task moves between threads, and glibc would keep freed memory in a heap for
/// each.
#[allow(unsafe_code)]
fn use_one_heap() {
    // SAFETY: it sets a number, before there is a second thread.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

fn start() -> Result<ExitCode> {
    // The launcher forks, so it must run before any thread starts.
    if std::env::args_os().nth(1).is_some_and(|first| first == allot_local::SUPERVISE) {
        if std::env::args_os().nth(2).is_some_and(|second| second == allot_local::SESSION) {
            return Ok(allot_local::run_session().map(|()| ExitCode::SUCCESS)?);
        }
        let is_apart = std::env::args_os().nth(2).is_some_and(|second| second == allot_local::APART);
        return Ok(allot_local::run_launcher(is_apart).map(|()| ExitCode::SUCCESS)?);
    }
    // A lock or pipe that our caller left open must not live on in a server and its jobs.
    close_fds::set_fds_cloexec(3, &[]);
    allot_server::set_up_tls();
    if let Some((name, arguments)) = slurm::invoked(&std::env::args_os().collect::<Vec<_>>()) {
        output::PROGRAM.get_or_init(|| name);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(slurm::run(name, arguments));
        runtime.shutdown_background();
        return result;
    }
    let cli = Cli::parse();
    let mut builder = match cli.command {
        Command::Serve(_) | Command::Demo(_) => {
            use_one_heap();
            tokio::runtime::Builder::new_multi_thread()
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    // Scheduling is one task, so more threads than this would only cost memory.
    let runtime = builder.worker_threads(4).enable_all().build()?;
    let result = runtime.block_on(cli.command.run(cli.json));
    runtime.shutdown_background();
    result
}

fn main() -> ExitCode {
    start().unwrap_or_else(|error| {
        if output::is_broken_pipe(&error) {
            return ExitCode::from(128 + 13);
        }
        let is_slurm = output::PROGRAM.get().is_some();
        output::note(&format!("{}{error:#}", if is_slurm { "error: " } else { "" }));
        if let Some(&slurm::Exit(code, _)) = error.downcast_ref() {
            // allot's own commands keep their own code for a bad script.
            return ExitCode::from(if is_slurm || code == 127 { code } else { 1 });
        }
        let is_missing_program = client::has_code(&error, RefusalKind::MissingProgram);
        ExitCode::from(if is_missing_program { 127 } else { 1 })
    })
}
