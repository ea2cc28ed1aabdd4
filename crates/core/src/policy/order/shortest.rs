//! The least predicted GPU time goes first. Age counts too, so that no job is passed for ever.

use super::QueueOrder;
use crate::cell::Cell;
use crate::job::JobSpec;
use crate::units::WHOLE;
use crate::{QueueId, Span};

/// A job with twice the GPU time sorts as if it had arrived this much later.
const FOR_EACH_DOUBLING: Span = Span::secs(2 * 3600);
/// A reservation holds against shorter jobs too, so one that was made at once would undo the order.
const RESERVES_AFTER: Span = Span::secs(3600);
const CPUS_TO_A_GPU: u64 = 8;
const DEFAULT_WORK: Span = Span::secs(3600);

pub struct Shortest;

impl QueueOrder for Shortest {
    fn describe(&self, _: &Cell, _: QueueId, _: &JobSpec) -> Option<String> {
        Some("by predicted GPU time and age".to_owned())
    }

    fn job_key(&self, job: &JobSpec) -> u64 {
        let size = job.shape.total();
        let thousandths = if size.gpu > 0 { size.gpu as f64 } else { size.cpu as f64 / CPUS_TO_A_GPU as f64 };
        let gpu_milliseconds = thousandths / WHOLE as f64 * job.expected_work().unwrap_or(DEFAULT_WORK).0 as f64;
        job.submitted.0 + (gpu_milliseconds.max(1.0).log2() * FOR_EACH_DOUBLING.0 as f64) as u64
    }

    fn reserves_after(&self) -> Option<Span> {
        Some(RESERVES_AFTER)
    }
}
