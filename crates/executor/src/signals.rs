//! How a job is asked to stop, and the names by which both executors tell its program from what wraps it.

use allot_api::job::{SignalTo, StopSignal};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signalling {
    pub signal: StopSignal,
    pub to: SignalTo,
    /// Whether a program that exits after a warning has timed out, so that its script must not go on.
    pub ends_at_warning: bool,
}

pub const SHELLS: &str = "sh ash dash bash zsh ksh mksh csh tcsh fish";

/// These run one program and then exit. They catch a signal only to pass it on, and most of them then cut a save short.
/// Other launchers are known by the program that their arguments name.
pub const LAUNCHERS: &str = "torchrun torch.distributed.run torch.distributed.launch accelerate accelerate-launch \
    accelerate.commands.launch deepspeed deepspeed.launcher.launch horovodrun mpirun mpiexec mpiexec.hydra \
    hydra_pmi_proxy orterun orted prterun prted conda mamba micromamba uv uvx poetry pipenv timeout sudo su runuser \
    script tini dumb-init catatonit";

/// These are launchers that would go on to another step.
pub const TASK_RUNNERS: &str = "make just tox nox pixi pdm hatch parallel";

/// The threads of a process that has joined a `torch.distributed` group. A parent with none of them only launches it.
pub const RANK_THREADS: &str = "pt_gloo_runloop gloo_tcp_loop pt_nccl_watchdg";

/// These serve a training program, and catch a signal only to die of it. They are known by the kernel's name for a
/// process, which has 15 bytes.
pub const HELPERS: &str = "pt_data_worker wandb-core";

pub fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}
