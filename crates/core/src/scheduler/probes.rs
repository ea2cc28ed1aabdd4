//! A job that the cluster refused comes back in line only once a probe passes, so it evicts nobody in vain.

use super::Scheduler;
use super::judge::{REFUSALS, backoff, refused_for_good};
use crate::cell::JobChange;
use crate::job::{Rejection, State};
use crate::{JobId, Span, Time};

/// A probe that has had no answer by then, as after a restart, is sent again.
const PROBE_TIMEOUT: Span = Span::secs(30);

impl Scheduler {
    pub(super) fn end_backoff(&mut self, now: Time, id: JobId) {
        let job = &self.cell[id];
        let change = if job.was_refused() {
            JobChange::BackOff { until: now + PROBE_TIMEOUT, faults: job.retry_counters.faults, probe: true }
        } else {
            JobChange::EndBackoff
        };
        self.cell.change(now, id, change);
    }

    pub(super) fn take_probe(&mut self, now: Time, id: JobId, result: Result<(), Rejection>) {
        let Some(job) = self.cell.job(id).filter(|job| job.not_before.is_some() && job.was_refused()) else { return };
        let faults = job.retry_counters.faults.saturating_add(1);
        match result {
            Ok(()) => self.cell.change(now, id, JobChange::EndBackoff),
            Err(Rejection { cause, is_temporary: false }) if faults >= REFUSALS => {
                self.finish(now, id, None, State::Failed, Some(refused_for_good(faults, &cause)));
            }
            Err(_) => {
                let until = backoff(now, faults.min(REFUSALS));
                self.cell.change(now, id, JobChange::BackOff { until, faults: faults.min(REFUSALS), probe: false });
            }
        }
    }
}
