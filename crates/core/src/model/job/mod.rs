//! A job: what was submitted, its state, and its attempts.

mod attempt;
mod delay;
mod live;
mod spec;
mod state;

pub use self::attempt::*;
pub use self::delay::*;
pub use self::live::*;
pub use self::spec::*;
pub use self::state::*;
