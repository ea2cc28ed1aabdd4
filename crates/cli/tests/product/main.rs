//! The real binary, real servers and real processes.
//!
//! Tests that are `#[ignore]`d need more than a compiler; `scripts/test` provides it and runs them.

mod admin;
mod api;
mod bad_input;
mod containers;
mod delay;
mod examples;
mod failover;
mod forecasts;
mod gpus;
mod jobs;
mod kube;
mod monitoring;
mod processes;
mod recovery;
mod run;
mod schedulers;
mod simulation;
mod site;
mod teams;
mod tls;
