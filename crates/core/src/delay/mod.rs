//! What a place costs a job in time.

mod predict;
mod traffic;

pub use self::predict::{Choice, Delays, Predictor};
pub use self::traffic::{Demands, Leg, Traffic};
