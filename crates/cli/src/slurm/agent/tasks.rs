//! Running one task of a step.

use std::ffi::OsStr;
use std::future::pending;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use allot_executor::frames::{Frame, read_into_frames};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::Agent;
use crate::slurm::allocation::Allocation;
use crate::slurm::environment::Variables;
use crate::slurm::wire::{Connection, Task};

/// The limits that a task takes from its `srun`.
const LIMITS: [Resource; 4] = [Resource::Nofile, Resource::Stack, Resource::Memlock, Resource::Core];
/// How long a task's output is waited for, when a process that it left behind holds that open.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(60);
pub const DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// Returns the soft limits that this process began with.
pub fn limits() -> &'static [Option<u64>] {
    static FIRST: OnceLock<[Option<u64>; 4]> = OnceLock::new();
    FIRST.get_or_init(|| LIMITS.map(|resource| getrlimit(resource).current))
}

/// Each task takes several descriptors, both in its `srun` and in its agent.
pub fn raise_file_limit() {
    limits();
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Has a command start with these soft limits, as far as the hard ones allow.
pub fn set_limits(command: &mut Command, wanted: &[Option<u64>]) {
    let all = LIMITS
        .into_iter()
        .zip(wanted)
        .map(|(resource, &current)| (resource, Rlimit { current, ..getrlimit(resource) }));
    let changed: Vec<_> = all.filter(|&(resource, limit)| limit != getrlimit(resource)).collect();
    if !changed.is_empty() {
        let hook = move || {
            for &(resource, limit) in &changed {
                _ = setrlimit(resource, limit);
            }
            Ok(())
        };
        // SAFETY: the hook makes only system calls.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(hook)
        };
    }
}

/// Returns a task's command. `own` has the variables of the worker that it runs in.
pub fn command(job: &Allocation, task: &Task, own: &Variables) -> Command {
    let mut command = Command::new(&task.argv[0]);
    command.args(&task.argv[1..]).current_dir(&task.folder).env_clear().envs(task.variables.iter().cloned());
    let is_of_worker = |name: &OsStr| {
        name.as_encoded_bytes().starts_with(b"ALLOT_")
            || ["HOSTNAME", "NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"].iter().any(|it| name == *it)
    };
    command.envs(own.iter().filter(|(name, _)| is_of_worker(name)));
    // A pod sees only its own GPUs, numbered from 0.
    let devices = job.devices.as_deref();
    let device = |&place: &u32| {
        devices.and_then(|list| list.split(',').nth(place as usize)).map_or(place.to_string(), str::to_owned)
    };
    let visible = task.gpus.iter().map(device).collect::<Vec<_>>().join(",");
    if !visible.is_empty() {
        command.env("SLURM_STEP_GPUS", &visible);
    }
    command.env(DEVICES, visible);
    set_limits(&mut command, &task.limits);
    command
}

/// Returns the message and the exit code for a task that could not be started. As in Slurm, the code is the error's number.
pub fn failure(task: &Task, error: &io::Error) -> (String, u8) {
    let (program, folder) = (task.argv[0].display(), task.folder.display());
    let cause = if std::path::Path::new(&task.folder).is_dir() {
        format!("{program} cannot be run: {error}")
    } else {
        format!("this node has no folder {folder}; give --chdir one that it has")
    };
    (format!("srun: error: {cause}\n"), error.raw_os_error().unwrap_or(1) as u8)
}

impl Agent {
    pub(super) async fn run_task(&self, task: Task, Connection { mut from, mut to }: Connection) -> io::Result<()> {
        raise_file_limit();
        let (mut stdin, theirs) = pipe::pipe()?;
        let mut command = command(&self.job, &task, &self.variables);
        command.stdin(theirs.into_blocking_fd()?).process_group(0);
        let (theirs, stdout) = pipe::pipe()?;
        command.stdout(theirs.into_blocking_fd()?);
        let (theirs, stderr) = pipe::pipe()?;
        command.stderr(theirs.into_blocking_fd()?);
        let own_mask = umask(Mode::from_raw_mode(task.umask));
        let started = self.groups.borrow_mut().start(Some(task.step), &mut command);
        umask(own_mask);
        drop(command);

        let (frames, mut outgoing) = mpsc::channel(4);
        let (exited, exit) = tokio::sync::watch::channel(false);
        let read = async {
            let frames = frames;
            let overdue = async || {
                _ = exit.clone().wait_for(|&has_exited| has_exited).await;
                tokio::time::sleep(OUTPUT_TIMEOUT).await;
                // What waits for a slow reader may be the task's own.
                while frames.capacity() < frames.max_capacity() {
                    tokio::time::sleep(OUTPUT_TIMEOUT).await;
                }
            };
            let ends = async {
                let code = match started {
                    Ok(code) => code.await.unwrap_or(1),
                    Err(error) => {
                        let (message, code) = failure(&task, &error);
                        _ = frames.send(Frame::Stderr(message.into())).await;
                        code
                    }
                };
                _ = frames.send(Frame::Exit(code)).await;
                exited.send_replace(true);
            };
            let stdout = read_into_frames(stdout, Frame::Stdout, &frames, overdue());
            tokio::join!(stdout, read_into_frames(stderr, Frame::Stderr, &frames, overdue()), ends);
        };
        let write = async {
            // A task whose `srun` has gone may still be saving, and must not die of a closed pipe.
            while let Some(frame) = outgoing.recv().await {
                _ = frame.send(&mut to).await;
            }
        };
        let feed = async {
            while let Ok(Some(Frame::Input(data))) = from.next().await
                && !data.is_empty()
                && stdin.write_all(&data).await.is_ok()
            {}
            drop(stdin);
            pending().await
        };
        tokio::select!(_ = async { tokio::join!(read, write) } => {}, () = feed => {});
        // Closing on input that is still unread would cut the last output off.
        to.shutdown().await?;
        Connection { from, to }.closed().await;
        Ok(())
    }
}
