//! Adding up what is in use on one node, and the room that this leaves a queue.

use smallvec::{SmallVec, smallvec};

use super::{Assignment, AssignmentState, Cell, Offer};
use crate::layout::QueueKind;
use crate::machine::Machine;
use crate::resources::{Demand, Resources};
use crate::room::Room;
use crate::rules::Marks;
use crate::units::WHOLE;
use crate::{AllocationId, JobId, NodeId, QueueId};

/// Use of a node, as one row of numbers: CPU and memory within each of three bounds, each GPU, then each counter.
pub(super) type Load = SmallVec<[u64; 16]>;

/// A worker must fit within the node, its allocation's part of the node, and its queue's part.
const BOUNDS: usize = 3;
const GPUS_AT: usize = 2 * BOUNDS;

/// One node as one queue sees it.
pub(super) struct NodeView<'a> {
    cell: &'a Cell,
    node: NodeId,
    machine: &'a Machine,
    queue: QueueId,
    allocation: AllocationId,
    is_shared: bool,
    off_limits: &'a [QueueId],
}

impl<'a> NodeView<'a> {
    pub fn new(cell: &'a Cell, node: NodeId, queue: QueueId, off_limits: &'a [QueueId]) -> NodeView<'a> {
        let row = &cell.layout[queue];
        let is_shared = row.kind == QueueKind::Shared && !row.retired;
        let machine = &cell.layout[node].machine;
        NodeView { cell, node, machine, queue, allocation: row.allocation, is_shared, off_limits }
    }

    /// Returns how many of this view's bounds, from the outside in, a use by `queue` counts against.
    fn bounds(&self, queue: QueueId, allocation: AllocationId) -> usize {
        if allocation != self.allocation {
            1
        } else if (self.is_shared || queue == self.queue) && !self.off_limits.contains(&queue) {
            3
        } else {
            2
        }
    }

    fn width(&self) -> usize {
        GPUS_AT + usize::from(self.machine.gpus) + self.machine.counters.len()
    }

    /// Adds one worker's use to a row. `bounds` is how many of the three bounds it counts against.
    fn add(&self, load: &mut [u64], demand: &Demand, gpus: &[u16], bounds: usize) {
        let machine = self.machine;
        for bound in 0..bounds {
            load[2 * bound] += demand.size.cpu;
            load[2 * bound + 1] += demand.size.memory;
        }
        for &device in gpus.iter().filter(|&&device| device < machine.gpus) {
            load[GPUS_AT + usize::from(device)] += u64::from(demand.share());
        }
        for (used, name) in load[GPUS_AT + usize::from(machine.gpus)..].iter_mut().zip(machine.counters.keys()) {
            *used += demand.counters.get(name).copied().unwrap_or(0);
        }
    }

    fn add_assignment(&self, load: &mut [u64], assignment: &Assignment) {
        self.add(load, &assignment.demand, &assignment.gpus, self.bounds(assignment.queue, assignment.allocation));
    }

    /// Returns the plain sum of some assignments.
    pub fn sum<'b>(&self, assignments: impl IntoIterator<Item = &'b Assignment>) -> Load {
        let mut load = smallvec![0; self.width()];
        for assignment in assignments {
            self.add_assignment(&mut load, assignment);
        }
        load
    }

    /// Returns what the node's assignments take, once the `gone` jobs have left.
    pub fn load(&self, gone: impl Fn(&Assignment) -> bool) -> Load {
        let assignments = self.cell.assignments(self.node);
        if assignments.iter().any(Assignment::is_claim) {
            Ledger::new(self, gone).load()
        } else {
            self.sum(assignments.iter().filter(|assignment| !gone(assignment)))
        }
    }

    /// Adds all that takes room and is no assignment.
    pub fn add_other_use<'b>(&self, load: &mut [u64], offers: impl Iterator<Item = &'b Offer>) {
        let status = self.cell.status(self.node);
        for lost in &status.lost_workers {
            self.add(load, &lost.demand, &lost.gpus, 1);
        }
        // An offer locks only its own slices. An owner ignores an offer in `shared`, and other queues are not affected.
        for offer in offers.filter(|offer| self.bounds(offer.queue, self.cell.layout[offer.queue].allocation) == BOUNDS)
        {
            self.add(load, &Demand { size: offer.size, ..Demand::default() }, &offer.gpus, BOUNDS);
        }
        for process in status.blocking_processes().iter().filter(|process| process.gpu < self.machine.gpus) {
            load[GPUS_AT + usize::from(process.gpu)] += WHOLE;
        }
        if let Some(outside) = &status.outside {
            let demand = Demand { size: outside.size, counters: outside.counters.clone(), ..Demand::default() };
            self.add(load, &demand, &outside.gpus, 1);
        }
    }

    pub fn room(&self, load: &Load, marks: Marks) -> Option<Room> {
        let layout = self.cell.layout();
        let mut limits = [self.machine.size(), Resources::default(), Resources::default()];
        let mut gpus = smallvec![0; usize::from(self.machine.gpus)];
        let mut has_slice = false;
        for slice in &layout[self.node].slices {
            let bounds = self.bounds(slice.queue, layout[slice.queue].allocation);
            for limit in &mut limits[1..bounds] {
                *limit = *limit + slice.part.size();
            }
            if bounds == BOUNDS {
                has_slice = true;
                for device in slice.part.gpus.iter().map(|&device| usize::from(device)) {
                    gpus[device] = WHOLE.saturating_sub(load[GPUS_AT + device]) as u16;
                }
            }
        }
        let free =
            |bound: usize| limits[bound] - Resources { gpu: 0, cpu: load[2 * bound], memory: load[2 * bound + 1] };
        let [node, part, own] = [0, 1, 2].map(free);
        let counters = self.machine.counters.iter().zip(&load[GPUS_AT + gpus.len()..]);
        has_slice.then(|| Room {
            cpu: node.cpu.min(part.cpu).min(own.cpu),
            memory: node.memory.min(part.memory).min(own.memory),
            counters: counters.map(|((name, has), used)| (name.clone(), has.saturating_sub(*used))).collect(),
            gpus,
            mixed: self.machine.mixed_devices().cloned(),
            marks,
            has_sibling: false,
        })
    }
}

/// A job that has assignments on the node.
struct Holder {
    job: JobId,
    is_claim: bool,
    is_present: bool,
    /// For a claim, the stopping jobs that it waits for. For a stopping job, the claims that wait for it.
    overlaps: SmallVec<[u32; 4]>,
    /// How many claims that are present wait for this job.
    claims: u32,
}

/// A node's load, from which jobs can be taken, and put back, without adding the rest up again.
///
/// A claim overlaps the jobs that it waits for, so the two must not be counted twice. Yet what each claim needs beyond
/// those jobs must be free `meanwhile`, and all claims together must fit `afterwards`, once those jobs are gone.
struct Ledger {
    holders: Vec<Holder>,
    /// Each holder's own use, a row for each.
    own: Vec<u64>,
    /// For each claim, the use of the jobs that it waits for and that are present.
    awaited: Vec<u64>,
    meanwhile: Load,
    afterwards: Load,
}

fn shift(sum: &mut [u64], by: impl IntoIterator<Item = u64>, up: bool) {
    for (sum, by) in sum.iter_mut().zip(by) {
        *sum = if up { *sum + by } else { *sum - by };
    }
}

impl Ledger {
    fn new(view: &NodeView, gone: impl Fn(&Assignment) -> bool) -> Ledger {
        let jobs = Vec::from_iter(view.cell.assignments(view.node).chunk_by(|a, b| a.job == b.job));
        let width = view.width();
        let holder = |workers: &&[Assignment]| Holder {
            job: workers[0].job,
            is_claim: workers[0].is_claim(),
            is_present: false,
            overlaps: SmallVec::new(),
            claims: 0,
        };
        let mut ledger = Ledger {
            holders: jobs.iter().map(holder).collect(),
            own: vec![0; width * jobs.len()],
            awaited: vec![0; width * jobs.len()],
            meanwhile: smallvec![0; width],
            afterwards: smallvec![0; width],
        };
        for (number, workers) in jobs.iter().enumerate() {
            for assignment in *workers {
                view.add_assignment(&mut ledger.own[number * width..][..width], assignment);
            }
            let AssignmentState::Claim(awaited) = &workers[0].state else { continue };
            // A gang waits for jobs on many nodes, and a node may have many jobs, so go through the shorter list.
            let found: SmallVec<[usize; 4]> = if awaited.len() < jobs.len() {
                awaited.iter().filter_map(|&job| ledger.number_of(job)).collect()
            } else {
                (0..jobs.len()).filter(|&other| awaited.binary_search(&jobs[other][0].job).is_ok()).collect()
            };
            for other in found.into_iter().filter(|&other| jobs[other][0].state == AssignmentState::Stopping) {
                ledger.holders[number].overlaps.push(other as u32);
                ledger.holders[other].overlaps.push(number as u32);
            }
        }
        for (number, workers) in jobs.iter().enumerate() {
            ledger.set_present(number, !gone(&workers[0]));
        }
        ledger
    }

    fn number_of(&self, job: JobId) -> Option<usize> {
        self.holders.binary_search_by_key(&job, |holder| holder.job).ok()
    }

    fn set_present(&mut self, number: usize, present: bool) {
        let Ledger { holders, own, awaited, meanwhile, afterwards } = self;
        if std::mem::replace(&mut holders[number].is_present, present) == present {
            return;
        }
        let width = meanwhile.len();
        let row = |number: usize| number * width..(number + 1) * width;
        let use_of = |number: usize| own[row(number)].iter().copied();
        let mut shift_excess = |claim: usize, awaited: &[u64], up: bool| {
            let excess = use_of(claim).zip(&awaited[row(claim)]).map(|(own, &awaited)| own.saturating_sub(awaited));
            shift(meanwhile, excess, up);
        };
        // Nothing is awaited in the row of a job that is no claim, so all of its use counts.
        shift_excess(number, awaited, present);
        if holders[number].claims == 0 {
            shift(afterwards, use_of(number), present);
        }
        for at in 0..holders[number].overlaps.len() {
            let other = holders[number].overlaps[at] as usize;
            if holders[number].is_claim {
                let victim = &mut holders[other];
                let was_awaited = victim.claims > 0;
                super::indexes::tally(&mut victim.claims, present);
                if victim.is_present && was_awaited != (victim.claims > 0) {
                    shift(afterwards, use_of(other), !present);
                }
            } else if holders[other].is_present {
                shift_excess(other, awaited, false);
                shift(&mut awaited[row(other)], use_of(number), present);
                shift_excess(other, awaited, true);
            } else {
                shift(&mut awaited[row(other)], use_of(number), present);
            }
        }
    }

    fn load(&self) -> Load {
        self.meanwhile.iter().zip(&self.afterwards).map(|(&meanwhile, &afterwards)| meanwhile.max(afterwards)).collect()
    }
}

/// Answers as [`Cell::room`] does, for a search that tries many sets of jobs as gone from one node.
pub struct RoomTrial<'a> {
    view: NodeView<'a>,
    ledger: Ledger,
    /// The node's marks, if they stay the same whichever jobs are gone.
    fixed_marks: Option<Marks>,
}

impl<'a> RoomTrial<'a> {
    pub fn new(cell: &'a Cell, node: NodeId, queue: QueueId) -> RoomTrial<'a> {
        let view = NodeView::new(cell, node, queue, &[]);
        let are_fixed = cell.assignments(node).iter().all(|assignment| assignment.demand.marks().is_empty());
        let fixed_marks = are_fixed.then(|| cell.marks_on(node, |_| false));
        RoomTrial { ledger: Ledger::new(&view, |_| false), view, fixed_marks }
    }

    pub fn set_gone(&mut self, job: JobId, gone: bool) {
        if let Some(number) = self.ledger.number_of(job) {
            self.ledger.set_present(number, !gone);
        }
    }

    pub fn room(&self) -> Option<Room> {
        let NodeView { cell, node, .. } = self.view;
        let status = Some(cell.status(node)).filter(|status| status.takes_work())?;
        let mut load = self.ledger.load();
        self.view.add_other_use(&mut load, cell.offers(node).iter());
        let is_gone = |assignment: &Assignment| {
            self.ledger.number_of(assignment.job).is_some_and(|number| !self.ledger.holders[number].is_present)
        };
        let marks = self.fixed_marks.clone().unwrap_or_else(|| cell.marks_on(node, is_gone));
        let mut room = self.view.room(&load, marks)?;
        room.close(status.quarantined_gpus());
        Some(room)
    }
}
