//! Changing many jobs, some in each commit, so that no other request waits for them all.

use allot_api::selection::Selection;
use allot_core::cell::Cell;
use allot_core::job::Job;
use allot_core::scheduler::ENDINGS_IN_A_TURN;
use allot_core::{JobId, Refusal, Scheduler, Time};

use super::{Failure, Handle};

const JOBS_AT_ONCE: usize = ENDINGS_IN_A_TURN;

/// The jobs that a request changes, in order.
pub struct Targets {
    pub ids: Vec<JobId>,
    /// The words for the audit log.
    pub what: String,
}

impl Targets {
    /// Finds a job or an array as a whole, whatever the cell holds.
    pub fn one(id: JobId, what: String) -> impl FnOnce(&Cell) -> Targets {
        move |_| Targets { ids: vec![id], what }
    }

    /// Returns a job or an array as a whole if one commit will do, and otherwise each selected member that is `wanted`.
    pub fn within(cell: &Cell, selection: &Selection, wanted: impl Fn(&Job) -> bool, what: String) -> Targets {
        let named = selection.ids();
        let live = || named.iter().flat_map(|&id| cell.members(id));
        let mut ids = Vec::from_iter(live().filter(|job| wanted(job)).map(|job| job.id));
        if selection.indices.is_none() && ids.len() <= JOBS_AT_ONCE {
            ids = named;
        } else if ids.is_empty() {
            // One member stands for the range, so that a change which cannot be made is refused.
            ids.extend(live().min_by_key(|job| !job.is_pending()).map(|job| job.id).or(named.first().copied()));
        }
        Targets { ids, what }
    }

    pub fn reversed(mut self) -> Targets {
        self.ids.reverse();
        self
    }
}

impl Handle {
    /// Returns once every target's change is on disk. A refusal of the first is the answer, and changes nothing. A later
    /// target that is refused has started or ended meanwhile, and is passed over.
    pub async fn change_each(
        &self,
        user: String,
        find: impl FnOnce(&Cell) -> Targets + Send + 'static,
        change: impl Fn(&mut Scheduler, Time, JobId) -> Result<(), Refusal> + Clone + Send + 'static,
    ) -> Result<(), Failure> {
        let change_first = change.clone();
        let change_some = move |scheduler: &mut Scheduler, now, mut ids: std::vec::IntoIter<JobId>| {
            for id in ids.by_ref().take(JOBS_AT_ONCE) {
                _ = change(scheduler, now, id);
            }
            ids
        };
        let engine = self.clone();
        let work = async move {
            let change_next = change_some.clone();
            let first = engine.write(move |state| {
                let Targets { ids, what } = find(state.scheduler.cell());
                let mut ids = ids.into_iter();
                if let Some(id) = ids.next() {
                    change_first(&mut state.scheduler, state.now, id)?;
                    state.audit(&user, what);
                }
                Ok(change_next(&mut state.scheduler, state.now, ids))
            });
            let mut rest = first.await?;
            while rest.len() > 0 {
                let change_next = change_some.clone();
                rest = engine.write(move |state| Ok(change_next(&mut state.scheduler, state.now, rest))).await?;
            }
            Ok(())
        };
        // A client that leaves must not stop the work halfway.
        tokio::spawn(work).await.map_err(|_| Failure::Stopping)?
    }
}
