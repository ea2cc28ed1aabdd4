//! Our own format: a header of job keys. An empty cell means the default, and `|` separates a list's items.

use allot_api::job::SimulatedJob;
use allot_api::value::Words;
use allot_core::Refusal;
use allot_core::refusal::keyword;

use super::table::{Columns, Row};
use super::{Context, Entry};

fn yes_or_no(cell: &str) -> Result<bool, Refusal> {
    keyword("value", cell, &[("true", true), ("false", false), ("yes", true), ("no", false)])
}

macro_rules! keys {
    (single: $($single:ident)*; lists: $($list:ident)*) => {
        const KEYS: &[&str] = &["duration", "borrow", "workspace", "inputs", $(stringify!($single),)* $(stringify!($list),)*];

        fn read(row: &Row, _: Context) -> Result<Entry, Refusal> {
            let list = |cell: &str| Words::Many(cell.split('|').map(|item| item.trim().to_owned()).collect());
            let inputs = row.text("inputs").into_iter().flat_map(|cell| cell.split('|'));
            Ok(Entry::Job(Box::new(SimulatedJob {
                duration: Some(row.required("duration")?),
                workspace: row.workspace("workspace")?,
                borrow: row.text("borrow").map(|cell| yes_or_no(cell).map_err(|cause| row.flaw("borrow", cause))).transpose()?,
                inputs: inputs.map(str::parse).collect::<Result<_, _>>().map_err(|cause| row.flaw("inputs", cause))?,
                $($single: row.optional(stringify!($single))?,)*
                $($list: row.text(stringify!($list)).map(list),)*
                ..SimulatedJob::default()
            })))
        }
    };
}

keys! {
    single: name at user allocation queue priority kind workers gpus cpus memory instance_type time_limit
        max_wait grace on_preempt retries restart array stops_in checkpoint_every exit_code expected_duration image
        image_size sync_size sync_every within patience;
    lists: gpu_model after after_any
}

pub(super) const NATIVE: Columns = Columns { name: "allot", required: &["duration"], allowed: KEYS, read };
