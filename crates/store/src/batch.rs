//! What one commit writes.

use std::collections::BTreeSet;

use allot_api::job::Environment;
use allot_core::Time;
use allot_core::cell::{Cell, Change, Outbox, Submission};
use allot_core::job::Job;
use allot_core::layout::Layout;

use crate::events::write_events;
use crate::layout::{write_layout, write_ownership};
use crate::records::{encode, encode_name};
use crate::sql::{Connection, Value, sql};
use crate::unwritten::Unwritten;
use crate::{PendingRecords, Result};

pub struct Batch<'a> {
    pub at: Time,
    /// The cell as it is after the outbox's changes.
    pub cell: &'a Cell,
    pub outbox: &'a Outbox,
    pub pending: &'a PendingRecords,
}

pub(crate) fn job_row(job: &Job) -> [Value; 5] {
    let ended_at = job.ending.as_ref().map(|ending| ending.at.0);
    [job.id.0.into(), job.id.serial().into(), encode_name(&job.state()).into(), ended_at.into(), encode(job).into()]
}

impl Batch<'_> {
    /// Writes the batch in the connection's open transaction. Returns whether it erased any secret.
    pub(crate) async fn write(
        &self,
        connection: &mut Connection,
        stored_layout: &Layout,
        unwritten: &mut Unwritten,
    ) -> Result<bool> {
        self.write_submissions(connection).await?;
        self.write_changes(connection, stored_layout).await?;
        self.write_jobs(connection, unwritten).await?;
        write_events(connection, self.outbox).await?;
        self.pending.write(connection).await?;
        // The table `lore` holds the queues' statistics, each with its key in `topic`.
        let put = ("INSERT INTO lore VALUES", "ON CONFLICT (topic) DO UPDATE SET lesson = excluded.lesson");
        let row = |stat_key| [encode(stat_key).into(), encode(&self.cell.stat(stat_key)).into()];
        connection.insert(put, self.outbox.changed_stats.iter().map(row)).await?;
        self.erase_inherited(connection).await
    }

    async fn write_submissions(&self, connection: &mut Connection) -> Result<()> {
        let mut submissions: Vec<&Submission> = Vec::new();
        for (_, change) in &self.outbox.changes {
            if let Change::Submit(submission) = change {
                submissions.push(submission);
            }
        }
        let layout = self.cell.layout();
        let snapshot = |Submission { id, spec, .. }: &Submission| {
            Some(allot_executor::archives::snapshot_name(&spec.user, self.pending.submitted[id].snapshot.as_ref()?))
        };
        // From here on its job keeps the snapshot, which expires with it.
        for name in submissions.iter().filter_map(|submission| snapshot(submission)).collect::<BTreeSet<_>>() {
            connection.execute(sql("UPDATE archives SET touched = 0 WHERE name = $1").bind(name)).await?;
        }
        let row = |index: usize| -> [Value; 15] {
            let Submission { id, spec, .. } = submissions[index];
            let submitted = &self.pending.submitted[id];
            [
                id.serial().into(),
                spec.name.as_str().into(),
                spec.user.as_str().into(),
                spec.workspace.as_str().into(),
                layout.allocation_of(spec.queue).name.as_str().into(),
                layout[spec.queue].name.as_str().into(),
                encode(spec).into(),
                submitted.request.0.to_string().into(),
                submitted.idempotency_key.clone().into(),
                spec.parent.map(|parent| parent.0).into(),
                spec.copy_of.map(|original| original.serial()).into(),
                submitted.command.as_str().into(),
                submitted.notifies.then_some(1).into(),
                snapshot(submissions[index]).into(),
                submitted.detach_timeout.map(|timeout| timeout.0).into(),
            ]
        };
        connection.insert(("INSERT INTO submissions VALUES", ""), (0..submissions.len()).map(row)).await?;
        let secrets = |index: usize| {
            let id = submissions[index].id;
            let Environment { stated, inherited } = &self.pending.submitted[&id].environment;
            [id.serial().into(), encode(stated).into(), inherited.as_ref().map(encode).into()]
        };
        connection.insert(("INSERT INTO secrets VALUES", ""), (0..submissions.len()).map(secrets)).await
    }

    async fn write_changes(&self, connection: &mut Connection, stored_layout: &Layout) -> Result<()> {
        let mut latest_layout = None;
        let mut nodes = BTreeSet::new();
        for (at, change) in &self.outbox.changes {
            match change {
                Change::Layout(layout) => {
                    write_ownership(connection, latest_layout.unwrap_or(stored_layout), layout, *at).await?;
                    latest_layout = Some(layout);
                }
                Change::Node(node, _) => _ = nodes.insert(*node),
                Change::Reshape(root, spec) => {
                    let layout = self.cell.layout();
                    let update = sql("UPDATE submissions SET spec = $1, allocation = $2, queue = $3 WHERE serial = $4")
                        .bind(encode(spec))
                        .bind(&*layout.allocation_of(spec.queue).name)
                        .bind(&*layout[spec.queue].name);
                    connection.execute(update.bind(root.serial())).await?;
                }
                Change::Submit(_)
                | Change::Job(..)
                | Change::SpentBudgets(_)
                | Change::Survey(_)
                | Change::Offers(..) => {}
            }
        }
        if let Some(layout) = latest_layout {
            write_layout(connection, stored_layout, layout).await?;
        }
        let put = ("INSERT INTO nodes VALUES", "ON CONFLICT (id) DO UPDATE SET status = excluded.status");
        let statuses = nodes.into_iter().map(|node| [node.0.into(), encode(self.cell.status(node)).into()]);
        connection.insert(put, statuses).await
    }

    async fn write_jobs(&self, connection: &mut Connection, unwritten: &mut Unwritten) -> Result<()> {
        let cell = self.cell;
        let mut jobs: Vec<&Job> =
            unwritten.take_some(connection).await?.iter().filter_map(|&id| cell.job(id)).collect();
        let mut reshaped = BTreeSet::new();
        for (_, change) in &self.outbox.changes {
            match change {
                Change::Submit(Submission { id, .. }) => {
                    // The others have changes of their own.
                    let untouched =
                        cell.members(*id).filter(|job| job.revision == 0 && job.reservation.is_none()).collect();
                    jobs.extend(unwritten.put_off(connection, untouched).await?);
                }
                Change::Reshape(root, _) if reshaped.insert(root) => {
                    jobs.extend(cell.members(*root).filter(|job| job.is_revised_with_its_spec()));
                }
                Change::Job(id, _) => jobs.extend(cell.job(*id)),
                _ => {}
            }
        }
        jobs.extend(self.outbox.finished.iter().map(|job| &**job));
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        let update =
            "ON CONFLICT (id) DO UPDATE SET state = excluded.state, ended_at = excluded.ended_at, job = excluded.job";
        connection.insert(("INSERT INTO jobs VALUES", update), (0..jobs.len()).map(|index| job_row(jobs[index]))).await
    }

    /// Erases the inherited environment of each submission whose last job has ended.
    async fn erase_inherited(&self, connection: &mut Connection) -> Result<bool> {
        let mut erased = 0;
        for root in self.outbox.finished.iter().map(|job| job.id.root()).collect::<BTreeSet<_>>() {
            if self.cell.is_over(root) {
                let erase = sql("UPDATE secrets SET inherited = NULL WHERE serial = $1 AND inherited IS NOT NULL");
                erased += connection.execute(erase.bind(root.serial())).await?;
            }
        }
        Ok(erased > 0)
    }
}
