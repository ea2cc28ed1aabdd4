//! The scheduling core: model, rules, planner and explanations.
//!
//! Nothing here does I/O, reads a clock or depends on hash order, so the server and the simulator make the same
//! decisions from the same events. Hash maps serve look-ups only.

pub mod cell;
pub mod delay;
pub mod executor;
pub mod explain;
pub mod gpu_model;
pub mod ids;
pub mod index;
pub mod job;
pub mod layout;
pub mod measured;
pub mod mix;
pub mod network;
pub mod offers;
pub mod order;
pub mod placement;
pub mod planner;
pub mod priority;
pub mod refusal;
pub mod resources;
pub mod room;
pub mod rules;
pub mod runs;
pub mod scheduler;
pub mod units;
pub mod usage;

pub use ids::{AllocationId, JobId, NodeId, QueueId, WorkerId};
pub use priority::Priority;
pub use refusal::{Refusal, RefusalKind};
pub use scheduler::Scheduler;
pub use units::{Span, Time};
