//! The real binary, real servers and real processes.
//!
//! Tests that are `#[ignore]`d need more than a compiler; `scripts/test` provides it and runs them.

mod admin;
mod api;
mod backup;
mod bad_input;
mod cgroups;
mod clock;
mod compatibility;
mod conformance;
mod connections;
mod containers;
mod crashes;
mod damage;
mod delay;
mod disk;
mod doctor;
mod environment;
mod examples;
mod expiry;
mod failover;
mod forecasts;
mod fuzz;
mod gpus;
mod grants;
mod jobs;
mod kube;
mod layers;
mod monitoring;
mod postgres;
mod processes;
mod recovery;
mod resubmission;
mod run;
mod sbatch;
mod schedulers;
mod service;
mod simulation;
mod site;
mod stopping;
mod teams;
mod tls;
mod training;
