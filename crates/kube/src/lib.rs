//! Runs workers as pods, and schedules other people's pods under the same rules.
//!
//! Watches keep a [`mirror`] of the cluster. In each turn of the engine the [`intake`] brings the scheduler in line with
//! it, and after the commit the [`KubeExecutor`] gives each worker a task that sees its pod through.

mod admission;
mod cache;
mod client;
mod consumption;
mod executor;
mod facts;
mod identity;
mod lease;
mod notices;
mod prometheus;
mod quota;
mod reconcile;
mod rights;
mod sampler;
mod settings;
mod stop;
mod template;
mod watch;
mod worker;

use allot_executor::lock;

pub use self::client::Connection;
pub use self::executor::{KubeExecutor, KubeOptions};
pub use self::identity::Identity;
pub use self::prometheus::Prometheus;
pub use self::settings::Settings;

/// The `schedulerName` of the pods that we place.
const SCHEDULER: &str = "allot";
/// Labels of a worker's pod: which database it belongs to, and its job.
const INSTANCE_LABEL: &str = "allot/instance";
const JOB_LABEL: &str = "allot/job";
const WORKER_LABEL: &str = "allot/worker";
const SEAL: &str = "allot/seal";
/// Marks a pod that we delete only because its other containers outlive the job's.
const DONE: &str = "allot/done";
/// Set on a pod when it is warned of its time limit: whether any process took the signal.
const WARNED: &str = "allot/warned";
/// Keeps a worker's pod until its result is committed.
const FINALIZER: &str = "allot/result";
const MAIN_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
