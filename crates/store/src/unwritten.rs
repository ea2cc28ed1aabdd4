//! The rows of a large array are written over several commits, so that no other request waits for them all.
//!
//! The commit that accepts the array stores one record for a run of members that are alike. Each later commit writes some
//! of their rows, and the last removes the record. Whoever loads the database first writes what is left.

use std::collections::BTreeMap;

use allot_core::JobId;
use allot_core::job::Job;
use serde::{Deserialize, Serialize};

use crate::batch::job_row;
use crate::sql::{Connection, Statement, sql};
use crate::{Result, Store};

/// The kind of record, whose name is the id of the first member that it stands for.
const KIND: &str = "unwritten_members";
pub(crate) const ROWS_AT_ONCE: usize = 1000;

#[derive(Serialize, Deserialize)]
struct Record {
    /// One of the members, as it was submitted.
    #[serde(with = "crate::records")]
    like: Job,
    indices: Vec<u32>,
}

/// The members that may have no row yet, last first, by the name of their record.
#[derive(Default)]
pub(crate) struct Unwritten(BTreeMap<JobId, Vec<JobId>>);

fn removal(name: &str) -> Statement {
    sql("DELETE FROM records WHERE kind = $1 AND name = $2").bind(KIND).bind(name)
}

impl Unwritten {
    /// Takes the members of a new array that are as they were submitted. Returns those whose rows are to be written now.
    pub async fn put_off<'a>(&mut self, connection: &mut Connection, members: Vec<&'a Job>) -> Result<Vec<&'a Job>> {
        let mut due = Vec::new();
        for run in Vec::from_iter(members.chunk_by(|a, b| a.parked == b.parked)) {
            let (now, later) = run.split_at(run.len().min(ROWS_AT_ONCE));
            due.extend(now);
            let Some(&first) = later.first() else { continue };
            let indices = later.iter().filter_map(|job| job.id.array_index()).collect();
            let record = serde_json::to_string(&Record { like: first.clone(), indices })?;
            let insert = sql("INSERT INTO records VALUES ($1, $2, $3)");
            connection.execute(insert.bind(KIND).bind(first.id.to_string()).bind(record)).await?;
            self.0.insert(first.id, later.iter().rev().map(|job| job.id).collect());
        }
        Ok(due)
    }

    /// Returns the members whose rows this commit must write. The array that is nearest to whole goes first.
    pub async fn take_some(&mut self, connection: &mut Connection) -> Result<Vec<JobId>> {
        let Some((&name, left)) = self.0.iter_mut().min_by_key(|(_, left)| left.len()) else { return Ok(Vec::new()) };
        let due = left.split_off(left.len().saturating_sub(ROWS_AT_ONCE));
        if left.is_empty() {
            self.0.remove(&name);
            connection.execute(removal(&name.to_string())).await?;
        }
        Ok(due)
    }
}

impl Store {
    /// Whether a commit is due even if nothing has changed.
    pub fn has_unwritten_rows(&self) -> bool {
        !self.unwritten.0.is_empty()
    }

    /// Whether readers may not yet see all of an array's members.
    pub fn lacks_rows_of(&self, array: JobId) -> bool {
        self.unwritten.0.range(array.span()).next().is_some()
    }

    /// Writes the rows that earlier commits have put off. A member that has changed since has its row already.
    pub(crate) async fn write_unwritten(&mut self) -> Result<()> {
        self.unwritten = Unwritten::default();
        for (name, text) in self.records(KIND).await? {
            let record = self.readable(serde_json::from_str(&text), || format!("the rest of an array from job {name}"));
            let Some(Record { like, indices }) = record else { continue };
            let mut connection = self.begin().await?;
            self.pass_fence(&mut connection, sql("UPDATE leader SET epoch = epoch")).await?;
            let rows = indices.into_iter().map(|index| job_row(&Job { id: like.id.member(index), ..like.clone() }));
            connection.insert(("INSERT INTO jobs VALUES", "ON CONFLICT (id) DO NOTHING"), rows).await?;
            connection.execute(removal(&name)).await?;
            self.finish(connection).await?;
        }
        Ok(())
    }
}
