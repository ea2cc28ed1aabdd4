//! How a job is asked to stop, and the names by which both executors tell its program from what wraps it.

use allot_api::job::{JobDetails, SignalTo, StopSignal};
use serde::{Deserialize, Serialize};

/// A job's stop signal, and which of its processes get it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signalling {
    pub signal: StopSignal,
    pub to: SignalTo,
    /// Whether a program that exits after a warning has timed out, so that its script must not go on.
    pub ends_at_warning: bool,
}

impl Signalling {
    pub fn of(details: &JobDetails) -> Signalling {
        let ends_at_warning = details.stop_signal.means_exit() || details.requeues_at_limit;
        Signalling { signal: details.stop_signal, to: details.signal_to, ends_at_warning }
    }
}

pub const SHELLS: &str = "sh ash dash bash zsh ksh mksh csh tcsh fish";

/// Launchers run one program and then exit. They catch a signal only to pass it on, and most of them then cut a save
/// short. Launchers that are not listed are recognised by the program that their arguments name.
pub const LAUNCHERS: &str = "torchrun torch.distributed.run torch.distributed.launch accelerate accelerate-launch \
    accelerate.commands.launch deepspeed deepspeed.launcher.launch horovodrun mpirun mpiexec mpiexec.hydra \
    hydra_pmi_proxy orterun orted prterun prted conda mamba micromamba uv uvx poetry pipenv timeout sudo su runuser \
    script tini dumb-init catatonit";

/// Task runners are launchers that would go on to another step.
pub const TASK_RUNNERS: &str = "make just tox nox pixi pdm hatch parallel";

/// The threads of a process that has joined a `torch.distributed` group. A parent with none of them only launches it.
pub const RANK_THREADS: &str = "pt_gloo_runloop gloo_tcp_loop pt_nccl_watchdg";

/// Helpers serve a training program, and catch a signal only to die of it. They are matched by the kernel's name for a
/// process, which has at most 15 bytes.
pub const HELPERS: &str = "pt_data_worker wandb-core";

/// Whether a space-separated list contains a name.
pub fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}
