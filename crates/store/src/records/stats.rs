//! The rows of `lore`, which has what queues remember of past jobs.

use std::sync::Arc;

use allot_core::cell::{PastUse, Stat, StatKey};
use allot_core::mix::{Counts, Mix};
use allot_core::runs::Run;
use allot_core::{QueueId, Span, Time};
use serde::{Deserialize, Serialize};

use super::{Stored, record, variants};

variants! {
    StatKey as StatKeyRecord {
        "mix" => Mix(queue: QueueId),
        "use" => Use(queue: QueueId, workspace: String, user: Option<String>),
        "runs" => Runs(user: String),
    }
}

variants! {
    Stat as StatRecord {
        "mix" => Mix(mix: Mix),
        "use" => Use(past: PastUse),
        "runs" => Runs(runs: Arc<Vec<Run>>),
    }
}

record! {
    PastUse as PastUseRecord {
        "mean" => mean: [f64; 3],
        "at" => at: Time,
    }
}

record! {
    Run as RunRecord {
        "traits" => traits: [u32; 3],
    }
    optional {
        "limit" => limit: Option<Span>,
        "work" => work: Option<Span>,
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct MixRecord {
    recent: <Counts as Stored>::Record,
    edition: <Counts as Stored>::Record,
}

impl Stored for Mix {
    type Record = MixRecord;

    fn to_record(&self) -> MixRecord {
        MixRecord { recent: self.sorted().to_record(), edition: self.edition().to_record() }
    }

    fn from_record(MixRecord { recent, edition }: MixRecord) -> Mix {
        Mix::restore(Stored::from_record(recent), Stored::from_record(edition))
    }
}
