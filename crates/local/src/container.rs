//! Running a job's image through Podman or Docker.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use allot_api::job::Environment;
use allot_core::job::Kind;
use allot_core::refusal::quoted;
use allot_core::resources::Resources;
use allot_core::{Refusal, refuse};
use allot_executor::{Launch, Program, STORAGE_IN_CONTAINER, agent, host};
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::cgroup::cpu_shares;

/// Both runtimes exit with this when they, and not the command, have failed.
pub const RUNTIME_FAILED: i32 = 125;
/// A user can make their own Podman hang, and that must not keep their job from being killed.
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(20);

/// A worker's container, and the runtime that runs it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Container {
    pub runtime: String,
    pub name: String,
    #[serde(default)]
    pub rootless: Option<Box<Rootless>>,
}

/// The settings of a runtime that runs as a user's account.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rootless {
    pub account: Account,
    /// The container's environment file. It is outside the state folder, which the account cannot enter.
    pub env_file: PathBuf,
}

/// Refuses what the runtime's arguments and environment file could not carry as plain text.
pub fn check(
    runtime: Option<&str>,
    image: &str,
    program: &Program,
    environment: &Environment,
    is_rootless: bool,
) -> Result<(), Refusal> {
    let Some(runtime) = runtime else {
        refuse!(
            Invalid,
            "image {} needs a container runtime and none is configured; leave `image` out, or put \
             `local: {{container_runtime: podman}}` (or docker) in the cluster file",
            quoted(image)
        );
    };
    if is_rootless && runtime == "docker" {
        refuse!(Invalid, "Docker would run a user's image as root; an administrator sets `container_runtime: podman`");
    }
    if crate::program::locate(runtime, std::env::var("PATH").ok().as_deref(), "/").is_err() {
        refuse!(
            Invalid,
            "the container runtime `{runtime}` is not on the server's PATH; install it, or configure another"
        );
    }
    if !image.starts_with(|c: char| c.is_ascii_alphanumeric()) || image.contains(char::is_whitespace) {
        refuse!(Invalid, "{} is not an image; write a name such as python:3.12", quoted(image));
    }
    if let Some(folder) = program.workdir.as_ref().filter(|folder| folder.contains(':') || *folder == "/") {
        refuse!(Invalid, "folder {} cannot be mounted in a container; name another `workdir`", quoted(folder));
    }
    let is_plain = |name: &str, value: &str| {
        !name.contains(|c: char| c.is_whitespace() || c == '#') && !value.contains(['\n', '\r'])
    };
    if let Some((name, _)) = environment.stated.iter().find(|(name, value)| !is_plain(name, value)) {
        refuse!(
            Invalid,
            "variable {} cannot be passed to a container; use a plain name and a one-line value",
            quoted(name)
        );
    }
    Ok(())
}

impl Container {
    /// Returns the command that runs the container. The job's variables are passed in a file, so that they neither show
    /// in `ps` nor affect the runtime itself.
    pub fn argv(
        &self,
        image: &str,
        launch: &Launch,
        env_file: &Path,
        gpus: &[String],
        Resources { cpu, memory, .. }: Resources,
        storage: Option<&str>,
    ) -> Vec<String> {
        let program = launch.program;
        // Gang workers find each other on the host's loopback, and NCCL needs its shared memory.
        let fixed = [&self.runtime, "run", "--rm", "--init", "--network=host", "--ipc=host"];
        let mut argv: Vec<String> = fixed.map(str::to_owned).into();
        argv.extend([format!("--name={}", self.name), format!("--env-file={}", env_file.display())]);
        if let Some(folder) = &program.workdir {
            argv.extend([format!("--volume={folder}:{folder}"), format!("--workdir={folder}")]);
        }
        let storage = storage.filter(|_| program.workdir.as_deref() != Some(STORAGE_IN_CONTAINER));
        argv.extend(storage.map(|folder| format!("--volume={folder}:{STORAGE_IN_CONTAINER}")));
        if program.is_agent {
            let files = agent::files().unwrap_or_default().into_iter();
            argv.extend(
                files.map(|(name, file)| format!("--volume={}:{}/{name}:ro", file.path.display(), agent::FOLDER)),
            );
        }
        match self.rootless {
            // The container stays in the job's cgroup, and keeps the groups by which a team shares its storage.
            Some(_) => argv.extend(["--cgroups=disabled", "--group-add=keep-groups"].map(str::to_owned)),
            None => {
                argv.extend((memory > 0).then(|| format!("--memory={memory}")));
                argv.extend(host::is_root().then(|| format!("--cpu-shares={}", cpu_shares(cpu))));
            }
        }
        if program.terminal.is_some() {
            argv.push("-it".to_owned());
        } else if program.reads_input {
            argv.push("-i".to_owned());
        }
        // CUDA images ask for every GPU unless told otherwise.
        if gpus.is_empty() {
            argv.push("--env=NVIDIA_VISIBLE_DEVICES=void".to_owned());
        }
        if self.runtime == "docker" {
            // Rootless Podman maps users itself; Docker would leave root's files in the job's folder.
            argv.push(format!("--user={}:{}", rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw()));
            let devices = gpus.join(",");
            if !gpus.is_empty() {
                argv.push(format!("--gpus=\"device={devices}\""));
            }
        } else {
            // Podman maps root to the account that runs it. That account must own a user's files and a notebook's port,
            // whatever user the image names.
            if self.rootless.is_some() || launch.job.spec.kind == Kind::Notebook {
                argv.push("--user=0".to_owned());
            }
            argv.push("--http-proxy=false".to_owned());
            argv.extend(gpus.iter().map(|gpu| format!("--device=nvidia.com/gpu={gpu}")));
        }
        argv.extend([format!("--entrypoint={}", program.argv[0]), image.to_owned()]);
        argv.extend_from_slice(&program.argv[1..]);
        argv
    }

    /// Kills and removes the container, if it exists. Docker's containers are not our descendants.
    pub fn remove(&self) {
        for verb in [&["kill"][..], &["rm", "--force"]] {
            let mut command = Command::new(&self.runtime);
            if let Some(Rootless { account, .. }) = self.rootless.as_deref() {
                // SAFETY: the hook makes only system calls.
                #[allow(unsafe_code)]
                unsafe {
                    command.env_clear().envs(account.variables()).current_dir("/").pre_exec(account.switcher(true))
                };
            }
            let started = command
                .args(verb)
                .arg(&self.name)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn();
            let Ok(mut runtime) = started else { continue };
            let deadline = Instant::now() + RUNTIME_TIMEOUT;
            while matches!(runtime.try_wait(), Ok(None)) {
                if Instant::now() > deadline {
                    _ = runtime.kill();
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}
