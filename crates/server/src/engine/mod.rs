//! The engine: the one task that owns the scheduler's state. Its loop is in `step.rs`.

mod admission;
mod adoption;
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
mod scrub;
mod settings;
mod start;
mod state;
mod step;
mod waiters;

pub use self::admission::{NewJob, Source};
pub use self::clock::stepped;
pub use self::database::Loaded;
pub use self::edit::{Config, EditOptions};
pub use self::failure::Failure;
pub use self::handle::Handle;
pub use self::masters::MASTER_TOKEN;
pub use self::masters::ServerAddress;
pub use self::observers::{Controller, Observer};
pub use self::settings::ServerSettings;
pub use self::start::{Start, Started, start};
pub use self::state::EngineState;
pub use self::waiters::Until;
