//! The least predicted GPU time first. Age counts too, so that no job is passed for ever.

use crate::Span;
use crate::job::JobSpec;
use crate::units::WHOLE;

pub const SHORTEST: &str = "shortest";
/// A job with twice the GPU time stands as if it had arrived this much later.
const FOR_EACH_DOUBLING: Span = Span::secs(2 * 3600);
/// A reservation holds against shorter jobs too, so one that was made at once would undo the order.
pub const RESERVES_AFTER: Span = Span::secs(3600);
const CPUS_TO_A_GPU: u64 = 8;
const USUAL_WORK: Span = Span::secs(3600);

/// Lowest goes first. It is fixed at submission, so the line needs no sorting as time passes.
pub fn due(spec: &JobSpec) -> u64 {
    let size = spec.shape.total();
    let gpus = if size.gpu > 0 { size.gpu as f64 } else { size.cpu as f64 / CPUS_TO_A_GPU as f64 } / WHOLE as f64;
    let milliseconds = gpus * spec.expected_work().unwrap_or(USUAL_WORK).0 as f64;
    spec.submitted.0 + (milliseconds.max(1.0).log2() * FOR_EACH_DOUBLING.0 as f64) as u64
}
