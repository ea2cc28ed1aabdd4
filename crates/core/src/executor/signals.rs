//! How a job is asked to stop, and the names by which both executors tell its program from what wraps it.

use serde::{Deserialize, Serialize};

/// Each of these ends a process that does not catch it. The values are Linux's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum StopSignal {
    Hup = 1,
    Int = 2,
    Quit = 3,
    Usr1 = 10,
    Usr2 = 12,
    Alrm = 14,
    #[default]
    Term = 15,
    Xcpu = 24,
}

impl StopSignal {
    pub const NAMED: [(&str, StopSignal); 8] = [
        ("TERM", StopSignal::Term),
        ("INT", StopSignal::Int),
        ("HUP", StopSignal::Hup),
        ("QUIT", StopSignal::Quit),
        ("USR1", StopSignal::Usr1),
        ("USR2", StopSignal::Usr2),
        ("ALRM", StopSignal::Alrm),
        ("XCPU", StopSignal::Xcpu),
    ];

    pub fn name(self) -> &'static str {
        StopSignal::NAMED.iter().find(|(_, signal)| *signal == self).expect("every signal is named").0
    }

    /// Whether programs take it as an order to exit. They take the others as an order to save and go on.
    pub fn means_exit(self) -> bool {
        matches!(self, StopSignal::Term | StopSignal::Int | StopSignal::Hup | StopSignal::Quit)
    }
}

/// Which of a worker's processes get its stop signal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignalTo {
    /// The topmost that catch it, below any shells and launchers.
    #[default]
    Auto,
    Main,
    All,
}

impl SignalTo {
    pub const NAMED: [(&str, SignalTo); 3] =
        [("auto", SignalTo::Auto), ("main", SignalTo::Main), ("all", SignalTo::All)];

    pub fn name(self) -> &'static str {
        SignalTo::NAMED[self as usize].0
    }
}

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
