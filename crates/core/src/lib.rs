//! The scheduling core: model, rules, planner and explanations.
//!
//! Nothing here does I/O, reads a clock or depends on hash order, so the server and the simulator make the same
//! decisions from the same events. Hash maps serve look-ups only.

pub mod cell;
pub mod delay;
pub mod directive;
pub mod edit;
pub mod explain;
pub mod index;
pub mod mix;
mod model;
pub mod network;
pub mod offers;
pub mod planner;
pub mod policy;
pub mod right_sizing;
pub mod room;
pub mod runs;
pub mod scheduler;
pub mod usage;

pub use self::model::ids::{AllocationId, JobId, NodeId, QueueId, WorkerId};
pub use self::model::priority::Priority;
pub use self::model::refusal::{Refusal, RefusalKind};
pub use self::model::units::{Span, Time};
pub use self::model::{gpu_model, ids, job, layout, level, machine, priority, refusal, resources, rules, units};
pub use self::scheduler::Scheduler;
