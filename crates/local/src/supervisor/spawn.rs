//! Starting the worker's command.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use allot_core::job::WorkerEnd;
use allot_core::refusal::quoted;
use allot_executor::{ProcessLimits, TerminalSize, agent};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use crate::account::with_file_access_of;
use crate::protocol::LaunchSpec;
use crate::{affinity, cgroup, program, variables};

/// The exit codes that a shell gives for a command that it cannot find or cannot run.
const NOT_FOUND: i32 = 127;
const NOT_RUNNABLE: i32 = 126;

/// A command's main process, and our ends of its streams. None of them blocks.
pub struct Started {
    pub pid: i32,
    /// A pipe or the terminal. It carries standard error too, unless `errors` does.
    pub output: File,
    pub errors: Option<File>,
    /// The pipe of standard input, for a command that has one and no terminal.
    pub input: Option<File>,
}

pub fn start(spec: &LaunchSpec) -> Result<Started, WorkerEnd> {
    let name = &spec.argv[0];
    let account = spec.account.as_ref();
    let search_path = match spec.header.container {
        Some(_) => std::env::var("PATH").ok().filter(|_| account.is_none()),
        None => spec.variables.get("PATH").cloned(),
    };
    program::check_required(&spec.required_paths, account).map_err(WorkerEnd::Refused)?;
    // The binary's path may be closed to the account, or may have a later release by now.
    let is_ours = spec.argv.iter().take(agent::PROGRAM.len()).eq(agent::PROGRAM);
    let found = with_file_access_of(account, || {
        let folder = spec.workdir.clone().unwrap_or_else(|| variables::default_folder(account));
        program::check_folder(&folder)?;
        let path =
            if is_ours { "/proc/self/exe".into() } else { program::locate(name, search_path.as_deref(), &folder)? };
        Ok((path, folder))
    });
    let (path, folder) =
        found.map_err(|refusal| WorkerEnd::Unlaunchable { code: NOT_FOUND, cause: refusal.message })?;
    let mut command = Command::new(path);
    if is_ours {
        command.arg0("allot").args(&spec.argv[agent::PROGRAM.len()..]);
    } else {
        command.arg0(name).args(&spec.argv[1..]);
    }

    let streams = prepare(&mut command, spec, folder)
        .map_err(|error| WorkerEnd::LaunchFault(format!("it could not be set up: {error}")))?;
    if let Some(mask) = spec.umask {
        rustix::process::umask(Mode::from_raw_mode(mask));
    }
    let child = command.spawn().map_err(|error| {
        let cause = format!("program {} could not be started: {error}", quoted(name));
        match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::NOEXEC) => {
                let cause =
                    format!("{cause}; a script needs a `#!` line that names an interpreter, and Unix line endings");
                WorkerEnd::Unlaunchable { code: NOT_RUNNABLE, cause }
            }
            Some(Errno::ACCESS | Errno::TOOBIG | Errno::LOOP) => WorkerEnd::Unlaunchable { code: NOT_RUNNABLE, cause },
            _ => WorkerEnd::LaunchFault(cause),
        }
    })?;
    Ok(Started { pid: child.id() as i32, ..streams })
}

fn connect_streams(command: &mut Command, spec: &LaunchSpec) -> io::Result<Started> {
    let share = |ours: OwnedFd, theirs: OwnedFd| -> io::Result<(File, OwnedFd)> {
        rustix::io::ioctl_fionbio(&ours, true)?;
        // The account must own the stream, or the job could not open /dev/stdout.
        if let Some(account) = &spec.account {
            account.chown(&theirs)?;
        }
        Ok((ours.into(), theirs))
    };
    if let Some(size) = spec.terminal {
        let (output, theirs) = open_terminal(size).and_then(|(ours, theirs)| share(ours, theirs))?;
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        return Ok(Started { pid: 0, output, errors: None, input: None });
    }
    let from_command = || io::pipe().and_then(|(reader, writer)| share(reader.into(), writer.into()));
    let to_command = || io::pipe().and_then(|(reader, writer)| share(writer.into(), reader.into()));
    let (output, stdout) = from_command()?;
    let (errors, stderr) = spec.separate_stderr.then(from_command).transpose()?.unzip();
    let (input, stdin) = spec.reads_input.then(to_command).transpose()?.unzip();
    // As in a container it is writable too, which tells it from the one that a shell gives to a background command.
    let null = || File::options().read(true).write(true).open("/dev/null").map(OwnedFd::from);
    command.stdin(stdin.map_or_else(null, Ok)?);
    command.stderr(stderr.map_or_else(|| stdout.try_clone(), Ok)?).stdout(stdout);
    Ok(Started { pid: 0, output, errors, input })
}

fn prepare(command: &mut Command, spec: &LaunchSpec, folder: String) -> io::Result<Started> {
    let account = spec.account.as_ref();
    if let Some(container) = &spec.header.container {
        if !spec.is_exec {
            let lines: String = spec.variables.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(spec.files.env_file(container))?;
            file.write_all(lines.as_bytes())?;
            account.map_or(Ok(()), |account| account.chown(file))?;
        }
        if let Some(account) = account {
            command.env_clear().envs(account.variables());
        }
    } else {
        command.env_clear().envs(&spec.variables);
    }
    if let Some(folder) = spec.scratch.as_ref().filter(|_| !spec.is_exec) {
        std::fs::DirBuilder::new().mode(0o700).create(folder)?;
        account.map_or(Ok(()), |account| account.chown(File::open(folder)?))?;
    }
    let ours = connect_streams(command, spec)?;
    let has_terminal = spec.terminal.is_some();
    if !has_terminal {
        // With a process group of its own, a job's `kill 0` does not reach its supervisor.
        command.process_group(0);
    }
    for (group, rule) in spec.rules.iter().filter(|_| !spec.is_exec) {
        cgroup::create(group, rule)?;
    }
    let groups = spec.header.cgroups().map(cgroup::entrance).collect::<io::Result<Vec<File>>>()?;
    let cpus = (!spec.header.cpus.is_empty() && !spec.is_exec).then(|| affinity::set_of(&spec.header.cpus));
    if account.is_none() {
        command.current_dir(&folder);
    }
    let limits = changed_limits(spec.limits);
    let may_raise = account.is_none();
    // With a hook the program is started by execvp, which runs a script that has no `#!` line as a shell does.
    let switch = account.map(|account| account.switcher(true));
    let folder = CString::new(folder)?;
    let hook = move || {
        for members in &groups {
            rustix::io::write(members, b"0")?;
        }
        if let Some(cpus) = &cpus {
            _ = rustix::thread::sched_setaffinity(None, cpus);
        }
        if has_terminal {
            rustix::process::setsid()?;
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        for &(resource, wanted) in &limits {
            set_limit(resource, wanted, may_raise);
        }
        if let Some(switch) = &switch {
            switch()?;
            rustix::process::chdir(&*folder)?;
        }
        Ok(())
    };
    // SAFETY: the hook makes only system calls, and this process has one thread.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(hook)
    };
    Ok(ours)
}

/// Returns the soft limits that differ from this process's own.
fn changed_limits(ProcessLimits { open_files, stack, locked_memory }: ProcessLimits) -> Vec<(Resource, u64)> {
    let all = [(Resource::Nofile, open_files), (Resource::Stack, stack), (Resource::Memlock, locked_memory)];
    let given = all.into_iter().filter_map(|(resource, wanted)| Some((resource, wanted?)));
    given.filter(|&(resource, wanted)| getrlimit(resource).current.unwrap_or(u64::MAX) != wanted).collect()
}

/// Sets a soft limit as near to `wanted` as the hard limit allows. Root's right to raise the hard limit is not used for
/// another account.
fn set_limit(resource: Resource, wanted: u64, may_raise: bool) {
    let hard = getrlimit(resource).maximum.unwrap_or(u64::MAX);
    let finite = |limit: u64| Some(limit).filter(|&limit| limit != u64::MAX);
    let set = |soft, hard| setrlimit(resource, Rlimit { current: finite(soft), maximum: finite(hard) });
    if !may_raise || set(wanted, wanted.max(hard)).is_err() {
        _ = set(wanted.min(hard), hard);
    }
}

fn open_terminal(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    rustix::pty::unlockpt(&ours)?;
    resize(&ours, size)?;
    let name = rustix::pty::ptsname(&ours, Vec::new())?;
    Ok((ours, rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?))
}

pub fn resize(terminal: impl std::os::fd::AsFd, size: TerminalSize) -> io::Result<()> {
    Ok(rustix::termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}
