//! First come, first served.

use super::QueueOrder;
use crate::QueueId;
use crate::cell::Cell;
use crate::job::JobSpec;

pub struct Fifo;

impl QueueOrder for Fifo {
    fn describe(&self, _: &Cell, _: QueueId, _: &JobSpec) -> Option<String> {
        None
    }
}
