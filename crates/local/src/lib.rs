//! Runs workers as processes on this machine, each under a small supervisor that outlives the server.

mod account;
mod affinity;
mod cgroup;
mod container;
mod discovery;
mod doctor;
mod executor;
mod gauges;
mod gpus;
mod handover;
mod launcher;
mod listener;
mod log_files;
mod logind;
mod machine;
mod output_file;
mod pacing;
pub mod processes;
mod program;
mod protocol;
mod sampler;
mod supervisor;
mod variables;
mod watch;

pub use self::doctor::diagnose_alone;
pub use self::executor::{LocalExecutor, LocalOptions, last_serial};
pub use self::launcher::{APART, LauncherSource, SUPERVISE, run_launcher};
pub use self::supervisor::session::{SESSION, run_session};
pub use self::supervisor::stop::{Stop, signal_programs};
