//! Runs workers as processes on this machine, each under a small supervisor that outlives the server.

mod account;
mod census;
mod cgroup;
mod container;
mod executor;
mod gauges;
mod gpus;
mod launcher;
mod listener;
mod logind;
mod machine;
mod processes;
mod program;
mod protocol;
mod supervisor;
mod variables;
mod watch;

pub use account::{Account, account_name, is_root};
pub use cgroup::{CGROUP_REMEDY, divide_own_cgroup};
pub use executor::{LocalExecutor, Reading, Settings, last_serial};
pub use gauges::{Gauges, MachineUse, disk_room};
pub use gpus::Gpus;
pub use launcher::{APART, Launcher, SUPERVISE, run_launcher};
pub use listener::connect;
pub use logind::removes_ipc;
pub use machine::discover;
