//! Slurm's commands. The binary is one of them when it is called by that name. They translate onto the API.

mod agent;
mod allocation;
mod caller;
mod environment;
mod getopt;
mod hostlist;
mod layout;
mod options;
mod pattern;
mod query;
mod site;
mod step;
mod submit;
mod tunnel;
mod values;
mod wire;

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use allot_executor::agent::PROGRAM;
use anyhow::{Context, Result, bail, ensure};

use self::allocation::Allocation;
pub use self::environment::leave_job;
pub use self::submit::fill_from_script;
use self::wire::{Notice, Scope};
use crate::client::Client;
use crate::connect::Source;
use crate::{connect, output};

const COMMANDS: [&str; 9] = ["sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"];
/// The release of Slurm whose answers ours are compared with. Clients choose their options by it.
const VERSION: &str = "22.05.8";

/// An error with an exit code of its own.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct Exit(pub u8, pub String);

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Make sbatch, srun, squeue and the rest in a folder, which you then put on your PATH
    Link { folder: PathBuf },
    /// Be the command of a batch job's worker
    #[command(hide = true)]
    Agent { command: Vec<String> },
    /// Carry one of a batch job's connections to the server
    #[command(hide = true)]
    Relay,
    /// Keep the folder and the variables of an `srun --jobid`, which come on standard input
    #[command(hide = true)]
    Keep { name: String },
    /// Be that `srun`, beside the batch job
    #[command(hide = true)]
    Join { name: String, words: Vec<OsString> },
    /// Signal the batch job that this runs beside
    #[command(hide = true)]
    Signal { number: u8, scope: String },
}

/// Returns the Slurm command that a command line is, and its arguments. `allot slurm sbatch` is `sbatch` too.
pub fn invoked(mut words: &[OsString]) -> Option<(&'static str, &[OsString])> {
    match words {
        // In a container each command is a script, whose interpreter is this binary.
        [first, script, ..] if first == PROGRAM[1] && script != "slurm" => words = &words[1..],
        [_, slurm, ..] if slurm == "slurm" && named(&words[0]).is_none() => words = &words[2..],
        _ => {}
    }
    let (name, arguments) = words.split_first()?;
    Some((named(name)?, arguments))
}

fn named(path: &OsString) -> Option<&'static str> {
    COMMANDS.into_iter().find(|command| Path::new(path).file_name().is_some_and(|name| name == *command))
}

/// Makes the commands in a folder. It replaces links to any allot, and nothing else.
fn link(folder: &Path, binary: &str) -> Result<()> {
    let is_ours = |path: &PathBuf| path.read_link().is_ok_and(|to| to == Path::new(binary) || to.ends_with("allot"));
    let paths = COMMANDS.map(|name| folder.join(name));
    if let Some(other) = paths.iter().find(|path| path.symlink_metadata().is_ok() && !is_ours(path)) {
        bail!("{} is another program; name another folder", other.display());
    }
    let make = |path: &PathBuf| {
        _ = std::fs::remove_file(path);
        if std::env::args_os().next().is_none_or(|first| first != PROGRAM[1]) {
            return std::os::unix::fs::symlink(binary, path);
        }
        std::fs::write(path, format!("#!{}\n", PROGRAM.join(" ")))?;
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755))
    };
    let made = std::fs::create_dir_all(folder).and_then(|()| paths.iter().try_for_each(make));
    made.with_context(|| format!("cannot write into {}; name a folder that is yours", folder.display()))
}

pub async fn run_verb(verb: Verb) -> Result<ExitCode> {
    match verb {
        Verb::Agent { command } => return agent::run(command).await,
        Verb::Keep { name } => caller::keep(&name)?,
        Verb::Join { name, words } => {
            caller::NAME.get_or_init(|| name);
            return run("srun", &words).await;
        }
        Verb::Relay => tunnel::relay().await?,
        Verb::Link { folder } => {
            link(&folder, std::env::current_exe()?.to_str().context("this program's path is not UTF-8; move it")?)?;
            let folder = std::path::absolute(folder)?;
            output::note(&format!("made {} in {}; put that on your PATH", COMMANDS.join(", "), folder.display()));
        }
        Verb::Signal { number, scope } => {
            let scope: Scope = serde_json::from_str(&scope)?;
            let job = Allocation::current()?.context("this runs only beside a batch job")?;
            job.tell(0, Notice::Signal(scope, number)).await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Inside a batch job the commands reach that job's server, with its token, unless they are told of another.
/// They wait for it if it is away, since a script that fails here may break a chain of jobs.
async fn own_server() -> Result<Option<Client>> {
    let is_told = connect::variable("ALLOT_HOME").is_some();
    let Some(job) = (if is_told { None } else { Allocation::current()? }) else { return Ok(None) };
    let client = job.client()?;
    client.persist(async || client.send(reqwest::Method::GET, &["me"], |request| request).await).await?;
    Ok(Some(client))
}

/// Tools ask about the cluster before they submit, so a first server is started. One that was stopped stays so.
async fn connect() -> Result<Client> {
    let has_had_none = matches!(Source::from_environment(), Ok(Source::Home(home)) if !home.log_path().exists());
    match own_server().await? {
        Some(client) => Ok(client),
        None if has_had_none => connect::existing_or_new().await,
        None => connect::existing().await,
    }
}

async fn connect_or_start() -> Result<Client> {
    match own_server().await? {
        Some(client) => Ok(client),
        None => connect::existing_or_new().await,
    }
}

/// Reads a command line, and returns `None` if it asked only for help or for the version.
fn read(
    name: &str,
    table: getopt::Table,
    words: &[String],
    help: &str,
) -> Result<Option<getopt::Parsed>, getopt::Misuse> {
    let line = getopt::parse(table, words, ["sbatch", "srun", "salloc"].contains(&name))?;
    if line.has("help") || line.has("usage") {
        print!("Usage: {name} [OPTIONS...]\n\nThis is allot's {name}, which reads these as Slurm's does:\n\n{help}");
    } else if line.has("version") {
        println!("slurm {VERSION}");
    } else {
        return Ok(Some(line));
    }
    Ok(None)
}

async fn srun(line: getopt::Parsed, words: &[String], raw: &[OsString]) -> Result<ExitCode> {
    ensure!(!line.operands.is_empty(), "there is no command to run; give one");
    ensure!(
        !line.operands.iter().any(|word| word == ":"),
        "allot has no heterogeneous steps; give each part an srun of its own"
    );
    let is_named = |job: &Allocation| {
        line.get("jobid").is_none_or(|id| id == job.id.to_string() || id == job.assignment.number.to_string())
    };
    // An allocation from `salloc --no-shell` is named by this variable too.
    let other = line.get("jobid").map(str::to_owned).or(connect::variable("SLURM_JOB_ID"));
    match (Allocation::current()?.filter(is_named), other) {
        (Some(job), _) => {
            let command = raw[raw.len() - line.operands.len()..].into();
            step::run(job, line, command).await
        }
        (None, Some(id)) => submit::srun_in(&id, words, line.has("pty")).await,
        (None, None) => submit::srun(line, words).await,
    }
}

pub async fn run(name: &'static str, raw: &[OsString]) -> Result<ExitCode> {
    let words: Vec<String> = raw.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let table = match name {
        "sbatch" => options::SBATCH,
        "srun" => options::SRUN,
        "salloc" => options::SALLOC,
        _ => return query::run(name, &words).await.map(|()| ExitCode::SUCCESS),
    };
    let Some(line) = read(name, table, &words, &options::help(table)).map_err(options::misuse)? else {
        return Ok(ExitCode::SUCCESS);
    };
    match name {
        "sbatch" => submit::sbatch(line).await,
        "salloc" => submit::salloc(line).await,
        _ => srun(line, &words, raw).await,
    }
}
