//! One file for each group of commands.

pub mod allocation;
pub mod apply;
mod backup;
pub mod control;
pub mod dashboard;
mod delays;
pub mod demo;
pub mod doctor;
pub mod estimates;
pub mod jobs;
pub mod node;
pub mod notebook;
pub mod probe;
pub mod queue;
pub mod run;
pub mod scheduler;
pub mod serve;
pub mod server;
pub mod session;
mod settings;
pub mod sim;
pub mod submit;
pub mod token;
pub mod usage;
pub mod user;
pub mod workspace;
