//! Running the batch script, with its files of output.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use super::{Agent, tasks};
use crate::output;
use crate::slurm::allocation::{SCRIPT, open_output};
use crate::slurm::{Exit, environment};

/// How long the last output may take to reach a slow file system.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

/// A script's bash reads this once it has read any profile, which may have set the PATH afresh. So may the script.
const BASH_START: &str = r#"
if [ -n "${ALLOT_AGENT_BASH_ENV-}" ]; then BASH_ENV=$ALLOT_AGENT_BASH_ENV; . "$BASH_ENV"; else unset BASH_ENV; fi
case ${PATH-} in "$ALLOT_AGENT_FOLDER/bin:"*) ;; *) PATH=$ALLOT_AGENT_FOLDER/bin:${PATH-} ;; esac
command_not_found_handle() {
    [ ! -e "$ALLOT_AGENT_FOLDER/bin/$1" ] || exec "$ALLOT_AGENT_FOLDER/bin/$@"
    echo "${BASH_SOURCE[1]-$0}: line ${BASH_LINENO[0]}: $1: command not found" >&2
    return 127
}
"#;

pub struct Script {
    exit: oneshot::Receiver<u8>,
    copiers: Vec<oneshot::Receiver<()>>,
}

impl Script {
    pub async fn exit_code(&mut self) -> u8 {
        (&mut self.exit).await.unwrap_or(1)
    }

    pub async fn flush(self) {
        _ = tokio::time::timeout(FLUSH_TIMEOUT, futures_util::future::join_all(self.copiers)).await;
    }
}

/// Returns a pipe whose bytes go both to a file and to the job's log. A thread copies them, since a file may block.
fn tee(path: String, file: File, log: impl AsFd) -> io::Result<(io::PipeWriter, oneshot::Receiver<()>)> {
    let (mut reader, writer) = io::pipe()?;
    let mut log = File::from(log.as_fd().try_clone_to_owned()?);
    let (done, finished) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        let mut has_failed = false;
        while let Ok(length @ 1..) = reader.read(&mut buffer) {
            if let Err(error) = (&file).write_all(&buffer[..length])
                && !std::mem::replace(&mut has_failed, true)
            {
                output::note(&format!("some output is missing from {path} ({error}); this log has it all"));
            }
            _ = log.write_all(&buffer[..length]);
        }
        _ = done.send(());
    })?;
    Ok((writer, finished))
}

/// Returns the command that runs a copy of the script. The copy has the script's name, which errors then show.
fn run_copy(text: &[u8], name: &str, folder: &Path) -> io::Result<Command> {
    std::fs::create_dir(folder.join(SCRIPT))?;
    let copy = folder.join(SCRIPT).join(Path::new(name).file_name().unwrap_or("script".as_ref()));
    File::options().write(true).create_new(true).mode(0o700).open(&copy)?.write_all(text)?;
    // The folder may allow no programs, so the `#!` line is split here, as the kernel would.
    let first =
        text.split(|&byte| byte == b'\n').next().and_then(|line| line.strip_prefix(b"#!")).map(<[u8]>::trim_ascii);
    let first = first.filter(|line| !line.is_empty()).unwrap_or(b"/bin/sh");
    let mut words = first.splitn(2, u8::is_ascii_whitespace).map(|word| OsStr::from_bytes(word.trim_ascii()));
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).arg(copy);
    Ok(command)
}

impl Agent {
    fn connect_streams(&self, command: &mut Command) -> Result<Vec<oneshot::Receiver<()>>> {
        let options = &self.job.assignment.options;
        let names = self.job.names();
        let path = |pattern: &Option<String>| {
            pattern.as_deref().map(|it| if it == "none" { "/dev/null".to_owned() } else { names.expand(it) })
        };
        if let Some(input) = path(&options.input) {
            command.stdin(File::open(&input).with_context(|| format!("--input {input} cannot be read"))?);
        }
        let open = |path: String| open_output(&path, self.job.appends()).map(|file| (path, file));
        let output = match path(&options.output) {
            Some(path) => Some(open(path)?),
            // The log has it all, so a folder that cannot be written is no reason to fail.
            None if options.default_output => open(names.expand(names.default_pattern()))
                .inspect_err(|error| output::note(&format!("{error:#}")))
                .ok(),
            None => None,
        };
        let errors = path(&options.error).filter(|path| output.as_ref().is_none_or(|(other, _)| other != path));
        let mut copiers = Vec::new();
        if let Some((path, file)) = output {
            let (pipe, copier) = tee(path, file, io::stdout())?;
            command.stdout(pipe.try_clone()?).stderr(pipe);
            copiers.push(copier);
        }
        if let Some((path, file)) = errors.map(open).transpose()? {
            let (pipe, copier) = tee(path, file, io::stderr())?;
            command.stderr(pipe);
            copiers.push(copier);
        }
        Ok(copiers)
    }

    /// Starts the script, or the plain command of a job that has none.
    pub(super) fn start_script(&self, words: &[String], folder: &Path) -> Result<Script> {
        let (name, arguments) = words.split_first().context("the job has no command")?;
        let text = environment::script();
        let mut command = if text.is_empty() { Command::new(name) } else { run_copy(&text, name, folder)? };
        let mut variables = self.variables.clone();
        self.job.describe(&mut variables);
        let mut path = OsString::from(folder.join("bin"));
        path.push(":");
        path.push(variables.remove(OsStr::new("PATH")).unwrap_or("/usr/local/bin:/usr/bin:/bin".into()));
        variables.entry("TMPDIR".into()).or_insert("/tmp".into());
        command.env_clear().envs(&variables).env("PATH", path).env("ENVIRONMENT", "BATCH");
        if command
            .get_args()
            .chain([command.get_program()])
            .any(|word| word.as_bytes().ends_with(b"/bash") || word == "bash")
        {
            std::fs::write(folder.join("bash_env"), BASH_START)?;
            command.envs(variables.get(OsStr::new("BASH_ENV")).map(|own| ("ALLOT_AGENT_BASH_ENV", own)));
            command.env("BASH_ENV", folder.join("bash_env"));
        }
        command.args(arguments);
        if !self.job.assignment.has_terminal {
            // With a process group of its own, a script's `kill 0` does not reach its agent.
            command.process_group(0);
        }
        tasks::set_limits(&mut command, tasks::limits());
        let copiers = self.connect_streams(&mut command)?;
        let started = self.groups.borrow_mut().start(None, &mut command);
        let unrunnable = |error| Exit(127, format!("{} cannot be run: {error}", command.get_program().display()));
        Ok(Script { exit: started.map_err(unrunnable)?, copiers })
    }
}
