//! What one commit writes.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::JobId;
use allot_core::cell::{Cell, Change, Outbox, Submission};
use allot_core::executor::Environment;
use allot_core::job::Job;
use serde_json::to_string;

use crate::sql::{Connection, Value, sql};
use crate::{Paperwork, Result};

pub(crate) const LAYOUT: &str = "layout";

/// What the core does not keep of a submission.
pub struct Submitted {
    /// The job as it was asked for, less its environment's values.
    pub request: String,
    pub environment: Environment,
    pub idempotency_key: Option<String>,
}

pub struct Batch<'a> {
    /// As it is after the outbox's changes.
    pub cell: &'a Cell,
    pub outbox: &'a Outbox,
    pub submitted: &'a BTreeMap<JobId, Submitted>,
    pub settings: &'a BTreeMap<&'static str, String>,
    pub paperwork: &'a Paperwork,
}

impl Batch<'_> {
    /// Returns whether it erased any secret.
    pub(crate) async fn write(&self, connection: &mut Connection) -> Result<bool> {
        self.write_submissions(connection).await?;
        self.write_changes(connection).await?;
        self.write_jobs(connection).await?;
        self.paperwork.write(connection).await?;
        let put = ("INSERT INTO lore VALUES", "ON CONFLICT (topic) DO UPDATE SET lesson = excluded.lesson");
        let lesson = |topic| Ok([to_string(topic)?.into(), to_string(&self.cell.lesson(topic))?.into()]);
        connection.insert(put, self.outbox.learned.iter().map(lesson)).await?;
        self.erase_inherited(connection).await
    }

    async fn write_submissions(&self, connection: &mut Connection) -> Result<()> {
        let mut submissions: Vec<&Submission> = Vec::new();
        for (_, change) in &self.outbox.changes {
            submissions.extend(if let Change::Submit(submission) = change { Some(submission) } else { None });
        }
        let row = |at: usize| -> Result<[Value; 11]> {
            let (Submission { id, spec, .. }, layout) = (submissions[at], self.cell.layout());
            let submitted = &self.submitted[id];
            Ok([
                id.serial().into(),
                spec.name.as_str().into(),
                spec.user.as_str().into(),
                spec.workspace.as_str().into(),
                layout.allocation_of(spec.queue).name.as_str().into(),
                layout[spec.queue].name.as_str().into(),
                to_string(spec)?.into(),
                submitted.request.as_str().into(),
                submitted.idempotency_key.clone().into(),
                spec.parent.map(|parent| parent.0).into(),
                spec.copy_of.map(|original| original.serial()).into(),
            ])
        };
        connection.insert(("INSERT INTO submissions VALUES", ""), (0..submissions.len()).map(row)).await?;
        let secrets = |at: usize| {
            let id = submissions[at].id;
            let Environment { stated, inherited } = &self.submitted[&id].environment;
            Ok([id.serial().into(), to_string(stated)?.into(), inherited.as_ref().map(to_string).transpose()?.into()])
        };
        connection.insert(("INSERT INTO secrets VALUES", ""), (0..submissions.len()).map(secrets)).await
    }

    async fn write_changes(&self, connection: &mut Connection) -> Result<()> {
        let (mut settings, mut nodes) = (self.settings.clone(), BTreeSet::new());
        for (_, change) in &self.outbox.changes {
            match change {
                Change::Layout(layout) => _ = settings.insert(LAYOUT, to_string(layout)?),
                Change::Node(node, _) => _ = nodes.insert(*node),
                Change::Reshape(root, spec) => {
                    let update = sql("UPDATE submissions SET spec = $1 WHERE serial = $2");
                    connection.execute(update.bind(to_string(spec)?).bind(root.serial())).await?;
                }
                Change::Submit(_) | Change::Job(..) | Change::Survey(_) | Change::Offers(..) => {}
            }
        }
        let put = ("INSERT INTO settings VALUES", "ON CONFLICT (name) DO UPDATE SET value = excluded.value");
        let settings: Vec<_> = settings.into_iter().map(|(name, value)| Ok([name.into(), value.into()])).collect();
        connection.insert(put, settings.into_iter()).await?;
        let put = ("INSERT INTO nodes VALUES", "ON CONFLICT (id) DO UPDATE SET status = excluded.status");
        let statuses = nodes.into_iter().map(|node| Ok([node.0.into(), to_string(self.cell.status(node))?.into()]));
        connection.insert(put, statuses).await?;
        let changes: Vec<_> = self.outbox.changes.iter().filter(|(_, it)| it.is_stored()).collect();
        let history = (0..changes.len()).map(|at| Ok([changes[at].0.0.into(), to_string(&changes[at].1)?.into()]));
        connection.insert(("INSERT INTO history (at, change) VALUES", ""), history).await
    }

    async fn write_jobs(&self, connection: &mut Connection) -> Result<()> {
        let touched = self.outbox.changes.iter().filter_map(|(_, change)| change.job()).collect::<BTreeSet<_>>();
        let live = touched.into_iter().flat_map(|id| self.cell.members(id));
        let mut jobs: Vec<&Job> = live.chain(self.outbox.finished.iter().map(|job| &**job)).collect();
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        let row = |at: usize| {
            let (job, ended_at) = (jobs[at], jobs[at].ending.as_ref().map(|ending| ending.at.0));
            Ok([
                job.id.0.into(),
                job.id.serial().into(),
                job.state().name().into(),
                ended_at.into(),
                to_string(job)?.into(),
            ])
        };
        let update =
            "ON CONFLICT (id) DO UPDATE SET state = excluded.state, ended_at = excluded.ended_at, job = excluded.job";
        connection.insert(("INSERT INTO jobs VALUES", update), (0..jobs.len()).map(row)).await
    }

    /// For each submission whose last job has ended.
    async fn erase_inherited(&self, connection: &mut Connection) -> Result<bool> {
        let mut erased = 0;
        for root in self.outbox.finished.iter().map(|job| job.id.root()).collect::<BTreeSet<_>>() {
            if self.cell.members(root).next().is_none() {
                let erase = sql("UPDATE secrets SET inherited = NULL WHERE serial = $1 AND inherited IS NOT NULL");
                erased += connection.execute(erase.bind(root.serial())).await?;
            }
        }
        Ok(erased > 0)
    }
}
