//! Each owner launches only a few workers at a time. A burst then takes no longer, since the CPUs are its limit, and
//! another owner's launch does not wait behind it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use allot_core::job::JobSpec;
use tokio::sync::Semaphore;

const LAUNCHES_PER_CPU: usize = 2;
/// A launch that takes longer is waiting for something else, such as a file system, and makes way.
pub const LONGEST_TURN: Duration = Duration::from_millis(50);

pub struct Pacing {
    at_once: usize,
    /// The turns of each workspace and user that has workers to launch.
    owners: BTreeMap<[String; 2], Weak<Semaphore>>,
}

impl Pacing {
    pub fn new() -> Pacing {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Pacing { at_once: LAUNCHES_PER_CPU * cpus, owners: BTreeMap::new() }
    }

    pub fn turns_of(&mut self, job: &JobSpec) -> Arc<Semaphore> {
        self.owners.retain(|_, turns| turns.strong_count() > 0);
        let known = self.owners.entry([job.workspace.clone(), job.user.clone()]).or_default();
        let turns = known.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(self.at_once)));
        *known = Arc::downgrade(&turns);
        turns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_who_has_no_turn_left_keeps_no_other_waiting() {
        let of = |user: &str| JobSpec { user: user.to_owned(), ..JobSpec::default() };
        let mut pacing = Pacing::new();
        let taken =
            Vec::from_iter(std::iter::from_fn(|| pacing.turns_of(&of("a")).try_acquire_owned().ok()).take(100_000));
        assert_eq!(taken.len(), pacing.at_once);
        assert!(pacing.turns_of(&of("b")).try_acquire().is_ok());

        drop(taken);
        assert!(pacing.turns_of(&of("a")).try_acquire().is_ok());
        assert_eq!(pacing.owners.len(), 1);
    }
}
