//! Following a step of the clock, so that limits, graces and bills count only time that has passed.

use std::sync::Arc;

use super::Scheduler;
use crate::Time;
use crate::cell::{Change, JobChange};
use crate::job::JobSpec;
use crate::layout::Layout;

impl Scheduler {
    /// Moves every timestamp of the live state by `by` milliseconds, as the clock was moved. `now` is by the new clock.
    pub fn follow_clock(&mut self, now: Time, by: i64) {
        self.cell.shift_stats(by);
        let mut last_root = None;
        for id in self.cell.jobs().map(|job| job.id).collect::<Vec<_>>() {
            if last_root.replace(id.root()) != Some(id.root()) {
                let spec = &self.cell[id].spec;
                let spec = JobSpec { submitted: spec.submitted.shifted(by), ..JobSpec::clone(spec) };
                self.cell.apply(now, Change::Reshape(id.root(), Arc::new(spec)));
            }
            self.cell.change(now, id, JobChange::Shift(by));
        }
        for node in self.cell.layout().node_ids() {
            self.update_node(now, node, |status| {
                let quarantines =
                    status.quarantines.iter_mut().flat_map(|it| it.until.iter_mut().chain([&mut it.since]));
                let suspicions = status
                    .suspicions
                    .iter_mut()
                    .chain(&mut status.slight_suspicions)
                    .map(|suspicion| &mut suspicion.until);
                for moment in quarantines.chain(suspicions).chain(&mut status.down_since) {
                    *moment = moment.shifted(by);
                }
            });
        }
        self.evidence = Default::default();
        // A billing term that began by a clock that was ahead would otherwise not be billed until the new clock catches
        // up.
        let mut layout = Layout::clone(self.cell.layout());
        for term in layout.allocations.iter_mut().flat_map(|allocation| &mut allocation.terms) {
            term.from = term.from.min(now);
        }
        if layout != **self.cell.layout() {
            self.cell.apply(now, Change::Layout(Arc::new(layout)));
        }
        self.watch_down_nodes();
    }
}
