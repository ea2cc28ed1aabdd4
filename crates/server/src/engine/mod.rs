//! The engine: the one task that owns the scheduler's state. Its loop is in `step.rs`.

mod admission;
mod adoption;
mod batch;
mod budgets;
mod bulk;
mod clock;
mod database;
mod dispatch;
mod edit;
mod failure;
#[cfg(test)]
mod faults;
mod gpus;
mod handle;
mod masters;
mod metrics;
mod observers;
mod planners;
mod roles;
mod scrub;
mod settings;
mod start;
mod state;
mod step;
mod waiters;

pub use self::admission::{NewJob, Source};
pub use self::budgets::{alerts_among, record_alerts};
pub use self::bulk::Targets;
pub use self::clock::stepped;
pub use self::database::Loaded;
pub use self::edit::{Config, EditOptions, outdated};
pub use self::failure::Failure;
pub use self::handle::{Handle, Version};
pub use self::masters::ServerAddress;
pub use self::masters::{BATCH_TOKEN, MASTER_TOKEN};
pub use self::observers::{Controller, Observer};
pub use self::roles::{SIGN_ON, store_user, with_roles};
pub use self::settings::ServerSettings;
pub use self::start::{Start, Started, start};
pub use self::state::EngineState;
pub use self::waiters::Until;
