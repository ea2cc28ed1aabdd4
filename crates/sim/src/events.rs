//! The timed events of a scenario: node failures, drains, cancels, holds and changes to the cluster.

use allot_api::cluster::EventEntry;
use allot_core::edit::Edit;
use allot_core::refusal::quoted;
use allot_core::{JobId, Refusal, Scheduler, Time, refuse};

/// The user who makes the events, and who owns the jobs that name no user.
pub const USER: &str = "admin";

/// An event that names a node or a job. A `false` flag undoes the action: node up, undrain or release.
pub enum Event {
    Down(String, bool),
    Drain(String, bool),
    Cancel(String),
    Hold(String, bool),
    Apply { edit: Edit, force: bool },
}

impl Event {
    pub fn new(entry: &EventEntry) -> Result<Event, Refusal> {
        let apply = entry.apply.as_ref().map(|file| {
            file.refuse_simulation_keys()?;
            Ok::<_, Refusal>(Event::Apply {
                edit: Edit::Apply { spec: file.spec()?, prune: entry.prune },
                force: entry.force,
            })
        });
        let given = [
            entry.node_down.clone().map(|node| Event::Down(node, true)),
            entry.node_up.clone().map(|node| Event::Down(node, false)),
            entry.drain.clone().map(|node| Event::Drain(node, true)),
            entry.undrain.clone().map(|node| Event::Drain(node, false)),
            entry.cancel.clone().map(Event::Cancel),
            entry.hold.clone().map(|job| Event::Hold(job, true)),
            entry.release.clone().map(|job| Event::Hold(job, false)),
            apply.transpose()?,
        ];
        let mut given = given.into_iter().flatten();
        match (given.next(), given.next()) {
            (Some(event), None) => Ok(event),
            _ => refuse!(
                Invalid,
                "give exactly one of node_down, node_up, drain, undrain, cancel, hold, release and apply"
            ),
        }
    }

    /// Returns the name of the job that this event acts on, if any.
    pub fn job(&self) -> Option<&str> {
        match self {
            Event::Cancel(name) | Event::Hold(name, _) => Some(name),
            _ => None,
        }
    }

    /// Applies the event. `job` is the id of the job that it names, if that job has been submitted and accepted.
    pub fn happen(&self, scheduler: &mut Scheduler, now: Time, job: Option<JobId>) -> Result<(), Refusal> {
        let layout = scheduler.cell().layout().clone();
        match (self, job) {
            (Event::Down(node, down), _) => scheduler.set_node_down(now, layout.node_named(node)?, *down),
            (Event::Drain(node, drained), _) => {
                scheduler.update_node(now, layout.node_named(node)?, |status| status.drained = *drained);
            }
            (Event::Cancel(_), Some(job)) => scheduler.cancel(now, job, "an event cancelled it"),
            (Event::Hold(_, held), Some(job)) => scheduler.hold(now, job, *held)?,
            (Event::Cancel(name) | Event::Hold(name, _), None) => {
                refuse!(
                    NotFound,
                    "job {} has not arrived, or was refused; events come before arrivals at one instant",
                    quoted(name)
                )
            }
            (Event::Apply { edit, force }, _) => {
                let layout = scheduler.layout_after(edit, &[], USER, now, *force)?;
                scheduler.reconfigure(now, layout, *force)?;
            }
        }
        Ok(())
    }
}
