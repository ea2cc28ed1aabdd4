//! Runs the real scheduling core on a virtual clock.

mod events;
mod report;
mod simulation;
pub mod trace;
mod workers;

pub use report::{Report, SimAttempt, SimJob, Summary};
pub use simulation::{Observer, Simulation};
