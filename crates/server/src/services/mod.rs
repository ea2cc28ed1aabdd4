//! The features that work beside the engine, or through it. None of them knows which executor runs.

pub mod billing;
pub mod budgets;
pub mod clients;
pub mod config;
pub mod forecasts;
pub mod health;
pub mod jobs;
pub mod monitor;
pub mod notebooks;
pub mod notifications;
pub mod probes;
pub mod rate_limit;
pub mod retention;
pub mod schedulers;
pub mod silence;
pub mod snapshots;
pub mod sso;
pub mod tickets;
pub mod users;
