//! The one fit function, which planner, commit, explanation and simulator share.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::machine::Device;
use crate::resources::{Counters, Demand, Devices, Resources, Shape};
use crate::rules::{Marks, add_marks};
use crate::units::WHOLE;

/// What a queue may still use on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Room {
    pub cpu: u64,
    pub memory: u64,
    /// Free thousandths of each device, by device index.
    pub gpus: SmallVec<[u16; 8]>,
    /// The node's devices, if they are of several models.
    pub mixed: Option<Arc<[Device]>>,
    pub counters: Counters,
    /// The marks that are on the node already.
    pub marks: Marks,
    /// Whether a spread worker of the job that is being placed has been put here.
    pub has_sibling: bool,
}

impl Room {
    pub fn size(&self) -> Resources {
        Resources { gpu: self.gpus.iter().map(|&free| u64::from(free)).sum(), cpu: self.cpu, memory: self.memory }
    }

    /// Returns the devices of a model that the worker accepts, each with its free thousandths. A node with only one model
    /// is accepted or not as a whole, before its room is looked at.
    pub fn devices_for(&self, demand: &Demand) -> impl Iterator<Item = (u16, u16)> {
        (0..).zip(self.gpus.iter().copied()).filter(|&(device, _)| self.has_accepted_model(demand, device))
    }

    fn has_accepted_model(&self, demand: &Demand, device: u16) -> bool {
        let is_accepted = |device: &Device| demand.accepts_model(&device.model);
        self.mixed.as_ref().is_none_or(|all| all.get(usize::from(device)).is_some_and(is_accepted))
    }

    /// Returns the size without the GPUs that a worker does not accept.
    pub fn size_for(&self, demand: &Demand) -> Resources {
        Resources { gpu: self.devices_for(demand).map(|(_, free)| u64::from(free)).sum(), ..self.size() }
    }

    /// Takes devices out of the room. A number that it lacks is passed over.
    pub fn close(&mut self, devices: impl IntoIterator<Item = u16>) {
        for device in devices {
            if let Some(free) = self.gpus.get_mut(usize::from(device)) {
                *free = 0;
            }
        }
    }

    /// Returns how many workers with this demand fit at once. Leftovers of different GPUs never add up.
    pub fn slots(&self, demand: &Demand) -> u32 {
        let times = |free: u64, need: u64| free.checked_div(need).unwrap_or(u64::MAX);
        let mut slots = times(self.cpu, demand.size.cpu).min(times(self.memory, demand.size.memory));
        if demand.size.gpu > 0 {
            // Division is slow, and most workers take whole GPUs.
            let shares_in =
                |free: u16| if demand.size.gpu < WHOLE { free / demand.share() } else { free / WHOLE as u16 };
            let shares: u64 = self.devices_for(demand).map(|(_, free)| u64::from(shares_in(free))).sum();
            slots = slots.min(times(shares, demand.device_count() as u64));
        }
        for (name, &need) in &demand.counters {
            slots = slots.min(times(self.counters.get(name).copied().unwrap_or(0), need));
        }
        if demand.is_spread {
            slots = slots.min(u64::from(!self.has_sibling));
        }
        match demand.rules.as_ref().filter(|rules| !rules.shuns.is_empty()) {
            Some(rules) if rules.clash(&self.marks).is_some() => 0,
            Some(rules) if rules.clash(&rules.bears).is_some() => slots.min(1) as u32,
            _ => slots.try_into().unwrap_or(u32::MAX),
        }
    }

    pub fn fits(&self, demand: &Demand) -> bool {
        self.cpu >= demand.size.cpu && self.memory >= demand.size.memory && self.slots(demand) > 0
    }

    /// Returns the fullest devices that can take the worker, lowest index first. The worker must fit.
    pub fn fullest_devices(&self, demand: &Demand) -> Devices {
        let fitting = self.devices_for(demand).filter(|&(_, free)| free >= demand.share());
        match demand.device_count() {
            1 => fitting.min_by_key(|&(_, free)| free).map(|(device, _)| device).into_iter().collect(),
            whole => fitting.take(whole).map(|(device, _)| device).collect(),
        }
    }

    /// Puts a worker on exactly these devices. If it returns `false`, the room may be half updated and must be
    /// discarded.
    #[must_use]
    pub fn take(&mut self, demand: &Demand, devices: &[u16]) -> bool {
        let are_accepted = devices.iter().all(|&device| self.has_accepted_model(demand, device));
        if !self.fits(demand) || devices.len() != demand.device_count() || !are_accepted {
            return false;
        }
        self.cpu -= demand.size.cpu;
        self.memory -= demand.size.memory;
        add_marks(&mut self.marks, demand.marks());
        if demand.is_spread {
            self.has_sibling = true;
        }
        for (name, free) in &mut self.counters {
            *free -= demand.counters.get(name).copied().unwrap_or(0);
        }
        devices.iter().all(|&device| match self.gpus.get_mut(usize::from(device)) {
            Some(free) if *free >= demand.share() => {
                *free -= demand.share();
                true
            }
            _ => false,
        })
    }

    /// Puts a worker on the fullest devices, if it fits.
    pub fn assign(&mut self, demand: &Demand) -> Option<Devices> {
        let devices = self.fullest_devices(demand);
        self.take(demand, &devices).then_some(devices)
    }

    /// Returns the room left after placing `workers[i]` workers of each group `i`, or `None` if they do not fit.
    pub fn after(&self, shape: &Shape, workers: &[u32]) -> Option<Room> {
        let mut room = self.clone();
        for (group, &count) in shape.groups.iter().zip(workers) {
            for _ in 0..count {
                room.assign(&group.demand)?;
            }
        }
        Some(room)
    }

    /// Whether `workers[i]` workers of each group `i` all fit together.
    pub fn holds(&self, shape: &Shape, workers: &[u32]) -> bool {
        match (&shape.groups[..], workers) {
            ([group], &[count]) => self.slots(&group.demand) >= count,
            _ => self.after(shape, workers).is_some(),
        }
    }
}
