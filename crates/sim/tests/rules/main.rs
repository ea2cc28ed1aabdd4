//! The scheduling rules, one short story for each, with the invariants checked after every step.

mod backfill;
mod commit;
mod endings;
mod explanations;
mod invariants;
mod lab;
mod ownership;
mod preemption;
mod property;
mod queues;
mod simulation;
mod submitting;
mod traces;
