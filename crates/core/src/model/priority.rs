//! The five priorities.

use std::fmt;
use std::str::FromStr;

use crate::refusal::{Refusal, keyword};

/// A job's priority, listed lowest first. Every base priority outranks both shared ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    SharedLow,
    SharedMedium,
    Low,
    #[default]
    Medium,
    High,
}

impl Priority {
    pub const ALL: [Priority; 5] =
        [Priority::SharedLow, Priority::SharedMedium, Priority::Low, Priority::Medium, Priority::High];

    pub fn is_shared(self) -> bool {
        self < Priority::Low
    }

    pub fn name(self) -> &'static str {
        ["shared-low", "shared-medium", "low", "medium", "high"][self as usize]
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Priority {
    type Err = Refusal;

    fn from_str(word: &str) -> Result<Priority, Refusal> {
        let mut known = Priority::ALL.map(|priority| (priority.name(), priority));
        known.reverse();
        keyword("priority", word, &known)
    }
}
