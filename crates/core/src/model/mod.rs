//! The data that scheduling is about. Nothing here imports the rest of the crate, and no two files import each other.

pub mod gpu_model;
pub mod ids;
pub mod job;
pub mod layout;
pub mod level;
pub mod machine;
pub mod priority;
pub mod refusal;
pub mod resources;
pub mod rules;
pub mod units;
