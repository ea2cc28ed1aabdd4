//! The scheduling rules, one short story for each, with the invariants checked after every step.

mod backfill;
mod borrowing;
mod commit;
mod defrag;
mod delay;
mod endings;
mod explanations;
mod invariants;
mod lab;
mod limits;
mod network;
mod orders;
mod ownership;
mod plain;
mod preemption;
mod property;
mod queues;
mod simulation;
mod submitting;
mod traces;
mod within;
