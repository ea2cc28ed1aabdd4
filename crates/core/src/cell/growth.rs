//! Capacity that is yet to come: the nodes that waiting jobs ask an autoscaler for, and what a queue lacks of its size.

use std::collections::{BTreeMap, BTreeSet};

use super::Cell;
use crate::job::Job;
use crate::layout::{Layout, NodePool, Part, QueueKind};
use crate::machine::Machine;
use crate::resources::{Demand, Devices, Resources, Shape, WORKER_SLOTS};
use crate::room::Room;
use crate::units::WHOLE;
use crate::{AllocationId, JobId, NodeId, QueueId, gpu_model};

/// Only so many of each queue's waiting jobs ask for nodes at a time.
const JOBS_CONSIDERED: usize = 500;
/// Every node has plenty of these, so a pool need not state them.
const AMPLE: [&str; 2] = [WORKER_SLOTS, "ephemeral-storage"];

/// One node that a queue's waiting jobs need.
#[derive(Clone, Debug, PartialEq)]
pub struct Ask {
    pub queue: QueueId,
    pub pool: NodePool,
    /// What the workers that would go there take together, with the constraints of the first.
    pub demand: Demand,
    /// Whether the queue has this node already, and keeps it idle for a gang. An autoscaler would take it for one of the others.
    pub is_met: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Growth {
    pub asks: Vec<Ask>,
    /// The jobs that wait for those nodes, or for others that are not ready yet.
    pub jobs: BTreeSet<JobId>,
}

impl Layout {
    fn nodes_of(&self, allocation: AllocationId) -> impl Iterator<Item = (NodeId, &Machine)> {
        let own =
            self.nodes().filter(move |(_, node)| node.slices.iter().any(|it| self[it.queue].allocation == allocation));
        own.map(|(id, node)| (id, &node.machine))
    }

    /// Returns the GPUs that an allocation has once its pools are full.
    pub(crate) fn most_gpus(&self, allocation: AllocationId) -> u64 {
        let pools = &self[allocation].node_pools;
        let others = self.nodes_of(allocation).filter(|(_, machine)| !pools.iter().any(|pool| pool.has(machine)));
        let of_pools = pools.iter().map(|pool| pool.machine.size().gpu * u64::from(pool.max_nodes));
        others.map(|(_, machine)| machine.size().gpu).chain(of_pools).sum()
    }

    /// Returns how large a queue may become.
    pub(super) fn ceiling(&self, queue: QueueId) -> Resources {
        let allocation = self[queue].allocation;
        if self[queue].kind != QueueKind::Default || self[allocation].node_pools.is_empty() {
            return self.stated_size(queue).map(|size| size.amounts()).unwrap_or_default();
        }
        let custom = self.queues_of(allocation).filter(|(_, row)| row.kind == QueueKind::Custom);
        let promised: u64 = custom.map(|(id, _)| self.queue_size(id).gpu.max(self.ceiling(id).gpu)).sum();
        Resources { gpu: self.most_gpus(allocation).saturating_sub(promised), cpu: u64::MAX, memory: 0 }
    }

    /// Returns the room that a queue would have on another such machine, if it may grow by `allowance`.
    fn room_on_new(&self, queue: QueueId, machine: &Machine, allowance: Resources) -> Option<Room> {
        let wanted = self[queue].size.as_ref().and_then(|size| size.model.clone());
        let is_of_model =
            wanted.is_none() || machine.models().iter().any(|it| gpu_model::accepts(wanted.as_slice(), it));
        let whole = machine.size();
        let (taken, of) = if whole.gpu > 0 {
            (whole.gpu.min(allowance.gpu), whole.gpu)
        } else {
            (whole.cpu.min(allowance.cpu), whole.cpu)
        };
        let part = (is_of_model && taken > 0).then(|| whole.part(taken, of))?;
        let size = self[queue].size.clone().unwrap_or_default();
        let [cpu, memory] =
            [(part.cpu, size.cpu), (part.memory, size.memory)].map(|(own, most)| own.min(most.unwrap_or(own)));
        let gpus = (0..if whole.gpu > 0 { taken / WHOLE } else { 0 }).map(|_| WHOLE as u16).collect();
        let ample = AMPLE.map(|name| (name.to_owned(), u64::MAX));
        let counters = ample.into_iter().chain(machine.counters.clone()).collect();
        Some(Room { cpu, memory, gpus, counters, ..Room::default() })
    }
}

/// Room that a waiting job could count on.
#[derive(Clone)]
struct Place<'a> {
    machine: &'a Machine,
    room: Room,
    /// Whether the node has yet to come, or to become ready.
    is_coming: bool,
    ask: Option<Ask>,
    /// The pool of a node that is idle.
    idle_in: Option<&'a NodePool>,
}

/// One queue's jobs, placed in turn on its free room and on new nodes.
#[derive(Clone)]
struct Packing<'a> {
    layout: &'a Layout,
    queue: QueueId,
    places: Vec<Place<'a>>,
    allowance: Resources,
    /// How many more nodes each pool may have.
    nodes_left: Vec<u32>,
}

impl Packing<'_> {
    fn add_node(&mut self, shape: &Shape, demand: &Demand) -> Option<usize> {
        let pools = self.layout.allocation_of(self.queue).node_pools.iter().enumerate();
        let suitable = pools.filter(|&(at, pool)| self.nodes_left[at] > 0 && pool.machine.suits(shape, demand));
        let rooms = suitable.filter_map(|(at, pool)| {
            let room = self.layout.room_on_new(self.queue, &pool.machine, self.allowance)?;
            room.fits(demand).then_some((at, pool, room))
        });
        let (at, pool, room) = rooms.min_by_key(|(_, pool, _)| demand.size.gpu == 0 && pool.machine.gpus > 0)?;
        self.nodes_left[at] -= 1;
        self.allowance = self.allowance - room.size();
        let demand = Demand { rules: demand.rules.clone(), ..Demand::default() };
        let ask = Some(Ask { queue: self.queue, pool: pool.clone(), demand, is_met: false });
        self.places.push(Place { machine: &pool.machine, room, is_coming: true, ask, idle_in: None });
        Some(self.places.len() - 1)
    }

    /// Places all of a job's workers, and returns whether any waits for a node. After `None` the packing is spoiled.
    fn place(&mut self, shape: &Shape) -> Option<bool> {
        let mut used = BTreeSet::new();
        for group in &shape.groups {
            let demand = &group.demand;
            let mut at = 0;
            for _ in 0..group.workers {
                let takes_it = |(at, place): &(usize, &Place)| {
                    place.room.fits(demand)
                        && place.machine.suits(shape, demand)
                        && !(demand.is_spread && used.contains(at))
                };
                let found = self.places.iter().enumerate().skip(at).find(takes_it).map(|(at, _)| at);
                at = found.or_else(|| self.add_node(shape, demand))?;
                let place = &mut self.places[at];
                place.room.assign(demand)?;
                if let Some(Ask { demand: all, .. }) = &mut place.ask {
                    all.size = all.size + demand.size;
                }
                used.insert(at);
            }
        }
        let needs_new = used.iter().any(|&at| self.places[at].ask.as_ref().is_some_and(|ask| !ask.is_met));
        for &at in used.iter().filter(|_| needs_new) {
            if let Some(pool) = self.places[at].idle_in {
                let demand = shape.groups[0].demand.clone();
                self.places[at].ask = Some(Ask { queue: self.queue, pool: pool.clone(), demand, is_met: true });
            }
        }
        Some(used.into_iter().any(|at| self.places[at].is_coming))
    }
}

impl Cell {
    /// Whether nothing runs on a node, and no job of the queues that have it waits.
    pub fn is_spare(&self, node: NodeId) -> bool {
        let may_go =
            |queue: QueueId| self.layout.ceiling(queue) != Resources::default() && self.queue(queue).line.length() == 0;
        self.is_empty(node) && self.layout[node].slices.iter().all(|slice| may_go(slice.queue))
    }

    /// Returns GPUs that `default` has no use for, and that a queue with waiting jobs lacks: all that it lacks on one node, or
    /// a whole node. Scraps would fill its size with room that its jobs might not fit.
    pub fn idle_part_for(&self, queue: QueueId) -> Option<(NodeId, Part)> {
        let layout = &*self.layout;
        let source = layout.allocation_of(queue).default_queue;
        let size = layout[queue].size.as_ref()?;
        let is_wanted = self.queue(queue).line.length() > 0 && self.queue(source).line.length() == 0;
        let missing = is_wanted.then(|| size.beyond(layout.queue_size(queue)).gpu / WHOLE)? as usize;
        layout.parts(source).filter(|_| missing > 0).find_map(|(node, part)| {
            let machine = &layout[node].machine;
            let room = self.room(node, source, &[], |assignment| assignment.priority.is_shared())?;
            let is_free = |gpu: &u16| {
                u64::from(room.gpus[usize::from(*gpu)]) == WHOLE
                    && gpu_model::accepts(size.model.as_slice(), machine.model_of(*gpu))
            };
            let gpus: Devices = part.gpus.iter().copied().filter(is_free).take(missing).collect();
            let is_enough = !gpus.is_empty() && (gpus.len() == missing || gpus.len() == usize::from(machine.gpus));
            let share = is_enough.then(|| part.size().part(gpus.len() as u64, part.gpus.len() as u64))?;
            Some((node, Part { gpus, cpu: share.cpu.min(room.cpu), memory: share.memory.min(room.memory) }))
        })
    }

    /// Whether a node is idle, and takes work or soon will.
    fn is_empty(&self, node: NodeId) -> bool {
        let status = self.status(node);
        let is_leaving =
            status.is_gone || status.drained || matches!(status.closed.as_deref(), Some("cordoned" | "leaving"));
        !self.has_work(node)
            && !is_leaving
            && !status.is_quarantined()
            && status.outside.as_ref().is_none_or(|it| it.gpus.is_empty())
    }

    /// Returns the room that a queue has. An idle node of a pool counts as what the pool promises, so that one which is
    /// not ready, or is not as stated, is never asked for a second time.
    fn places_of(&self, queue: QueueId) -> Vec<Place<'_>> {
        let layout = &*self.layout;
        let places = layout.parts(queue).filter_map(|(node, part)| {
            let machine = &layout[node].machine;
            let mut pools = layout.allocation_of(queue).node_pools.iter();
            let idle_in = pools.find(|pool| pool.has(machine)).filter(|_| self.is_empty(node));
            let room = match idle_in {
                Some(pool) if layout[node].slices.len() == 1 => {
                    layout.room_on_new(queue, &pool.machine, pool.machine.size())
                }
                Some(pool) => layout.room_on_new(queue, &pool.machine, part.size()),
                None => self.room(node, queue, &[], |_| false),
            };
            let machine = idle_in.map_or(machine, |pool| &pool.machine);
            Some(Place { machine, room: room?, is_coming: !self.status(node).takes_work(), ask: None, idle_in })
        });
        places.collect()
    }

    /// Works out which nodes the waiting jobs need. A job asks for all of its nodes or for none, and one that a limit would
    /// hold back asks for none.
    pub fn growth(&self) -> Growth {
        let layout = &*self.layout;
        let mut growth = Growth::default();
        for (id, allocation) in layout.allocations().filter(|(_, allocation)| !allocation.node_pools.is_empty()) {
            // A spare node is as good as one that has yet to come.
            let left = |pool: &NodePool| {
                let own = layout
                    .nodes_of(id)
                    .filter(|&(node, machine)| pool.has(machine) && !self.status(node).is_gone && !self.is_spare(node));
                pool.max_nodes.saturating_sub(own.count() as u32)
            };
            let mut nodes_left: Vec<u32> = allocation.node_pools.iter().map(left).collect();
            let queues = layout.queues_of(id).filter(|(_, queue)| queue.kind != QueueKind::Shared);
            let mut lines: Vec<_> =
                queues.map(|(queue, _)| (self.first_in_line(queue, JOBS_CONSIDERED), queue)).collect();
            lines.retain(|(line, _)| !line.is_empty());
            lines.sort();
            let mut promised = BTreeMap::new();
            for (line, queue) in lines {
                let allowance = layout.ceiling(queue) - layout.queue_size(queue);
                let mut packing = Packing { layout, queue, places: self.places_of(queue), allowance, nodes_left };
                let mut too_large: Vec<&Shape> = Vec::new();
                for job in line.into_iter().map(|id| &self[id]).filter(|job| job.claim.is_none()) {
                    let shape = &*job.spec.shape;
                    if too_large.contains(&shape) || !self.is_within_limits_beside(job, &promised) {
                        continue;
                    }
                    let before = (shape.workers() > 1).then(|| packing.clone());
                    match packing.place(shape) {
                        Some(waits_for_nodes) => {
                            self.count_against_limits(job, &mut promised);
                            growth.jobs.extend(waits_for_nodes.then_some(job.id));
                        }
                        None => {
                            too_large.push(shape);
                            packing = before.unwrap_or(packing);
                        }
                    }
                }
                nodes_left = packing.nodes_left;
                growth.asks.extend(packing.places.into_iter().filter_map(|place| place.ask));
            }
        }
        growth
    }

    /// Whether a shape would fit a queue that had all the nodes it may have or has been promised, and all their GPUs.
    pub fn would_fit_later(&self, queue: QueueId, shape: &Shape) -> bool {
        let layout = &*self.layout;
        let pools = &layout.allocation_of(queue).node_pools;
        let mut kinds: Vec<(&Machine, u32)> = pools.iter().map(|pool| (&pool.machine, pool.max_nodes)).collect();
        if pools.is_empty() && layout.shortfall(queue).is_some() {
            kinds.extend(layout.nodes.iter().map(|node| (&node.machine, u32::MAX)));
        }
        let slots_on_new = |demand: &Demand, &(machine, most): &(&Machine, u32)| {
            let mut allowance = layout.ceiling(queue);
            let rooms = std::iter::from_fn(|| {
                layout.room_on_new(queue, machine, allowance).inspect(|room| allowance = allowance - room.size())
            });
            let rooms = rooms.take(most.min(shape.workers()) as usize);
            if machine.suits(shape, demand) { rooms.map(|room| slots(&room, demand)).sum() } else { 0 }
        };
        let slots_on_own = |demand: &Demand| -> u64 {
            let own = layout.nodes().filter(|(_, node)| node.machine.suits(shape, demand)).filter_map(|(id, node)| {
                let mut room = self.empty_room(id, queue)?;
                let awaited = node
                    .missing_gpus
                    .iter()
                    .filter(|(_, owner)| node.machine.gpus == 0 && layout.reaches(queue, *owner));
                room.gpus.extend(awaited.map(|_| WHOLE as u16));
                Some(slots(&room, demand))
            });
            own.sum()
        };
        let is_awaited = layout.nodes().any(|(_, node)| node.machine.gpus == 0 && !node.missing_gpus.is_empty());
        shape.groups.iter().all(|group| {
            let on_new = kinds.iter().map(|kind| slots_on_new(&group.demand, kind)).max().unwrap_or(0);
            let on_own = if is_awaited { slots_on_own(&group.demand) } else { 0 };
            on_new.max(on_own) >= u64::from(group.workers)
        })
    }

    /// Whether a job's queue is in an allocation that can grow.
    pub fn may_grow_for(&self, job: &Job) -> bool {
        !self.layout.allocation_of(job.spec.queue).node_pools.is_empty()
    }
}

fn slots(room: &Room, demand: &Demand) -> u64 {
    room.slots(demand).min(if demand.is_spread { 1 } else { u32::MAX }).into()
}
