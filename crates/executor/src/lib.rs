//! The whole interface between the server and whatever runs its workers, and what all executors have in common.
//!
//! Start with the [`Executor`] trait. `allot-local` and `allot-kube` implement it, and so does the server's fault
//! simulation.

pub mod agent;
pub mod archives;
mod chunks;
mod clock;
pub mod frames;
pub mod host;
mod interface;
mod launch;
mod logs;
mod sample;
mod settings;
mod signals;
mod term;
mod variables;
pub mod xid;

use std::sync::{Mutex, MutexGuard};

pub use self::archives::ArchiveStore;
pub use self::chunks::*;
pub use self::clock::*;
pub use self::interface::*;
pub use self::launch::*;
pub use self::logs::*;
pub use self::sample::*;
pub use self::settings::ExecutorSettings;
pub use self::signals::*;
pub use self::term::Term;
pub use self::variables::*;

/// Locks a mutex, and panics if it is poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds this lock")
}
