//! Predicts the time that a placement costs a job.

mod predict;
mod traffic;

pub use self::predict::{Choice, Delays, Predictor};
pub use self::traffic::{Demands, Leg, Traffic};
