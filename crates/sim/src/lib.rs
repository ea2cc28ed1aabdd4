//! Runs the real scheduling core on a virtual clock.

pub mod advice;
pub mod architectures;
mod budgets;
mod events;
pub mod forecast;
mod pace;
pub mod page;
mod report;
mod scenario;
mod sharing;
mod simulation;
pub mod summary;
pub mod table;
pub mod trace;
mod workers;

pub use report::{Report, SimAttempt, SimJob};
pub use scenario::Scenario;
pub use simulation::{Observer, Simulation};
pub use summary::Summary;
