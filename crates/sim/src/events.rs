//! The timed events of a scenario: node failures, bad hardware, drains, cancels, holds and changes to the cluster.

use allot_api::cluster::EventEntry;
use allot_core::cell::{Fault, Hardware};
use allot_core::directive::Report;
use allot_core::edit::Edit;
use allot_core::refusal::quoted;
use allot_core::{JobId, Refusal, Scheduler, Span, Time, refuse};

use crate::workers::Workers;

/// The user who makes the events, and who owns the jobs that name no user.
pub const USER: &str = "admin";

/// An event that names a node or a job. A `false` flag undoes the action: node up, undrain or release.
pub enum Event {
    Down(String, bool),
    Drain(String, bool),
    /// Something happens to a node, or to one of its GPUs.
    Health(String, Option<u16>, Health),
    Cancel(String),
    Hold(String, bool),
    Apply {
        edit: Edit,
        force: bool,
    },
}

#[derive(Clone, Copy)]
pub enum Health {
    /// Jobs fail there after this long.
    Bad(Span),
    Fault,
    Repair,
}

const FAILS_AFTER: Span = Span::secs(10);

impl Event {
    pub fn new(entry: &EventEntry) -> Result<Event, Refusal> {
        let apply = entry.apply.as_ref().map(|file| {
            file.refuse_simulation_keys()?;
            if file.budgets.is_some() {
                refuse!(Invalid, "an event cannot change `budgets`; give them at the top of the simulation");
            }
            Ok::<_, Refusal>(Event::Apply {
                edit: Edit::Apply { spec: file.spec()?, prune: entry.prune },
                force: entry.force,
            })
        });
        let fails_after = entry.fails_after.as_ref().map_or(FAILS_AFTER, |time| time.0);
        let given = [
            entry.node_bad.clone().map(|node| Event::Health(node, entry.gpu, Health::Bad(fails_after))),
            entry.fault.clone().map(|node| Event::Health(node, entry.gpu, Health::Fault)),
            entry.repair.clone().map(|node| Event::Health(node, entry.gpu, Health::Repair)),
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
            (Some(event), None) if entry.gpu.is_some() && !matches!(event, Event::Health(..)) => {
                refuse!(Invalid, "`gpu` goes only with node_bad, fault or repair; leave it out")
            }
            (Some(_), None) if entry.fails_after.is_some() && entry.node_bad.is_none() => {
                refuse!(Invalid, "`fails_after` goes only with node_bad; leave it out")
            }
            (Some(event), None) => Ok(event),
            _ => refuse!(
                Invalid,
                "give exactly one of node_down, node_up, node_bad, fault, repair, drain, undrain, cancel, hold, release and apply"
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
    pub fn happen(
        &self,
        scheduler: &mut Scheduler,
        workers: &mut Workers,
        now: Time,
        job: Option<JobId>,
    ) -> Result<(), Refusal> {
        let layout = scheduler.cell().layout().clone();
        match (self, job) {
            (Event::Down(node, down), _) => scheduler.set_node_down(now, layout.node_named(node)?, *down),
            (Event::Drain(node, drained), _) => {
                scheduler.update_node(now, layout.node_named(node)?, |status| status.drained = *drained);
            }
            (Event::Health(name, gpu, health), _) => {
                let hardware = scheduler.hardware(layout.node_named(name)?, *gpu)?;
                health.befall(hardware, scheduler, workers, now);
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

impl Health {
    fn befall(self, hardware: Hardware, scheduler: &mut Scheduler, workers: &mut Workers, now: Time) {
        let cell = scheduler.cell();
        let name = cell.layout()[hardware.node].machine.name.clone();
        let running = cell.jobs_on(hardware.node).into_iter().flat_map(|job| cell[job].live_workers());
        let running: Vec<_> =
            running.filter(|(_, worker)| hardware.is_under(&worker.placement)).map(|(id, _)| id).collect();
        let mut faults = cell.status(hardware.node).faults.clone();
        match self {
            Health::Bad(fails_after) => workers.spoil(hardware, fails_after, &running, now),
            Health::Fault => {
                let cause = format!("{} had a fault", hardware.name(cell.layout()));
                faults.retain(|fault| fault.gpu != hardware.gpu);
                faults.push(Fault { gpu: hardware.gpu, cause: "it has a fault".to_owned() });
                for worker in running {
                    scheduler.report(now, Report::Harmed(worker, cause.clone()));
                }
            }
            Health::Repair => {
                workers.repair(hardware);
                faults.retain(|fault| hardware.gpu.is_some() && fault.gpu != hardware.gpu);
            }
        }
        scheduler.set_faults(now, &name, faults);
    }
}
