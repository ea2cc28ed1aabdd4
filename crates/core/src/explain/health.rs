//! The reasons that have to do with hardware that is in doubt.

use std::collections::BTreeSet;

use super::{Explainer, Reason, reason};
use crate::NodeId;
use crate::cell::Hardware;
use crate::units::listing;

impl Explainer<'_> {
    /// Names what is quarantined on these nodes and would be of use to the job, each with its cause.
    pub(super) fn quarantines(&self, nodes: impl Iterator<Item = NodeId>) -> impl Iterator<Item = String> {
        let cell = self.cell;
        let needs_gpus = self.job.spec.shape.total().gpu > 0;
        nodes.flat_map(move |node| {
            let closures = cell.status(node).closures().filter(move |closure| needs_gpus || closure.gpu.is_none());
            closures.map(move |closure| {
                format!("{} (quarantined: {})", Hardware { node, gpu: closure.gpu }.name(cell.layout()), closure.cause)
            })
        })
    }

    /// Returns the reason if the job passes up room that is in doubt.
    pub(super) fn avoiding(&self) -> Option<Reason> {
        let cell = self.cell;
        let job = self.job;
        let avoided: BTreeSet<Hardware> = cell.avoidance(job).strictly.into_iter().collect();
        if avoided.is_empty() {
            return None;
        }
        let is_whole = |it: &&Hardware| it.gpu.is_none() || !avoided.contains(&Hardware { gpu: None, ..**it });
        let names = listing(avoided.iter().filter(is_whole).map(|hardware| hardware.name(cell.layout())), "and");
        let message = match job.avoids_until {
            Some(until) => {
                let left = self.whole_seconds_until(until);
                format!("it has failed, and waits for other hardware than {names}; it looks again in {left}")
            }
            None => format!("jobs like it keep failing on {names}, so it waits a little for other hardware"),
        };
        Some(reason("avoiding_hardware", message, Vec::new()))
    }
}
