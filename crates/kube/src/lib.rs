//! Runs workers as pods, and schedules external pods under the same rules. An external pod is one that someone else
//! created, with allot as its `schedulerName`.
//!
//! Watches keep a `cache` of the cluster. In each step of the engine, `reconcile` brings the scheduler in line with it.
//! After the commit, the [`KubeExecutor`] gives each worker a task that follows its pod to the end.

mod admission;
mod autoscaler;
mod cache;
mod client;
mod consumption;
mod exec;
mod executor;
mod facts;
mod health;
mod identity;
mod lease;
mod notices;
mod outputs;
mod prometheus;
mod quota;
mod reader;
mod reconcile;
mod rights;
mod sampler;
mod settings;
mod setup;
mod stop;
mod template;
mod tenancy;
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
/// These labels name the database, the job and the worker that a pod belongs to.
const INSTANCE_LABEL: &str = "allot/instance";
const JOB_LABEL: &str = "allot/job";
const WORKER_LABEL: &str = "allot/worker";
/// Marks a pod that only shows an autoscaler a node that jobs need, and names the database that it is of.
const PLACEHOLDER: &str = "allot/placeholder";
/// The annotation that holds a pod's [`Identity::seal`].
const SEAL: &str = "allot/seal";
/// Marks a pod that we delete only because its other containers outlive the job's.
const DONE: &str = "allot/done";
/// Marks a pod that has been warned of its time limit. The value says whether any process received the signal.
const WARNED: &str = "allot/warned";
/// Keeps a worker's pod until its result is committed.
const FINALIZER: &str = "allot/result";
const MAIN_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
