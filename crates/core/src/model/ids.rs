//! Typed identifiers.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Refusal;

macro_rules! table_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl $name {
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

table_id!(
    /// A node's index in the layout, which follows its order in the cluster file.
    NodeId
);
table_id!(
    /// An allocation's index in the layout.
    AllocationId
);
table_id!(
    /// A queue's index in the layout.
    QueueId
);

/// A job's id: the submission's serial number in the high bits, and the array index in the low bits. Ids therefore sort
/// by arrival, and an array is a range of ids.
///
/// `12` is a plain job or a whole array; `12_3` is member 3.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

const INDEX_BITS: u32 = 24;
const INDEX_MASK: u64 = (1 << INDEX_BITS) - 1;

impl JobId {
    pub const MAX_INDEX: u32 = INDEX_MASK as u32 - 1;
    /// This bound keeps every id within a database's signed integers.
    const MAX_SERIAL: u64 = i64::MAX as u64 >> INDEX_BITS;

    pub fn from_serial(serial: u64) -> JobId {
        JobId(serial << INDEX_BITS)
    }

    pub fn serial(self) -> u64 {
        self.0 >> INDEX_BITS
    }

    /// Returns the id that the submission was given: the array's id for a member, and otherwise this id.
    pub fn root(self) -> JobId {
        JobId(self.0 & !INDEX_MASK)
    }

    pub fn member(self, index: u32) -> JobId {
        JobId(self.root().0 | (u64::from(index) + 1))
    }

    pub fn array_index(self) -> Option<u32> {
        ((self.0 & INDEX_MASK) as u32).checked_sub(1)
    }

    /// Returns the range of jobs that this id stands for: one member, or a whole submission.
    pub fn span(self) -> RangeInclusive<JobId> {
        self..=if self.array_index().is_some() { self } else { JobId(self.0 | INDEX_MASK) }
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.array_index() {
            Some(index) => write!(f, "{}_{index}", self.serial()),
            None => write!(f, "{}", self.serial()),
        }
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {self}")
    }
}

impl FromStr for JobId {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<JobId, Refusal> {
        let root = |serial: &str| serial.parse().ok().filter(|&n| n <= JobId::MAX_SERIAL).map(JobId::from_serial);
        let id = match text.split_once('_') {
            None => root(text),
            Some((serial, index)) => {
                let index = index.parse().ok().filter(|&n| n <= JobId::MAX_INDEX);
                root(serial).zip(index).map(|(root, index)| root.member(index))
            }
        };
        id.ok_or_else(|| Refusal::no_such_job(text))
    }
}

/// Names one worker of one attempt, so that a late report cannot change a newer attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId {
    pub job: JobId,
    pub attempt: u32,
    pub worker: u32,
}

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.job, self.attempt, self.worker)
    }
}

impl WorkerId {
    /// Parses the form that `Display` writes: `job.attempt.worker`.
    pub fn parse(text: &str) -> Option<WorkerId> {
        let (job, rest) = text.split_once('.')?;
        let (attempt, worker) = rest.split_once('.')?;
        Some(WorkerId { job: job.parse().ok()?, attempt: attempt.parse().ok()?, worker: worker.parse().ok()? })
    }
}
