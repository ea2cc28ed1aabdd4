//! The values of `stop_signal` and `signal_to`.

use serde::{Deserialize, Serialize};

/// A signal that can ask a job to stop. Each ends a process that does not catch it. The numbers are Linux's.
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

    /// Whether programs take this signal as a request to exit. They take the others as a request to save and continue.
    pub fn means_exit(self) -> bool {
        matches!(self, StopSignal::Term | StopSignal::Int | StopSignal::Hup | StopSignal::Quit)
    }
}

/// Which of a worker's processes get its stop signal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignalTo {
    /// The topmost processes that catch the signal, below any shells and launchers.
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
