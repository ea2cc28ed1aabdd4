//! File and wire types: the job file, the cluster file and the API's replies.

pub mod admin;
pub mod cell;
pub mod cluster;
pub mod error;
pub mod export;
pub mod forecast;
pub mod history;
pub mod job;
pub mod kubernetes;
pub mod limits;
pub mod map;
pub mod network;
pub mod notebook;
pub mod overview;
pub mod parse;
pub mod people;
mod placement;
pub mod quantity;
pub mod query;
pub mod sbatch;
pub mod schedule;
pub mod schedulers;
pub mod settings;
pub mod status;
pub mod usage;
pub mod value;
