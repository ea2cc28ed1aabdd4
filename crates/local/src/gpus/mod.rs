//! NVIDIA GPUs, through NVML loaded at run time.

pub mod health;
mod inventory;
mod links;

use std::collections::BTreeSet;

use allot_api::map::DeviceLoad;
use allot_core::machine::Device;
use allot_core::refusal::quoted;
use allot_core::{Refusal, refuse};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

pub use self::inventory::{Card, scan};
use crate::cgroup::DeviceNumber;

/// The major number of `/dev/nvidiaN`.
const NVIDIA_MAJOR: u32 = 195;

pub struct Gpus {
    /// Sets of events borrow this for as long as the server runs.
    nvml: &'static Nvml,
    /// Each device, by allot's number for it. One that an earlier server found, and that has gone, leaves a gap.
    cards: Vec<Option<Card>>,
}

/// Whether an error means only that the machine has no NVML.
pub fn is_absence(error: &NvmlError) -> bool {
    matches!(error, NvmlError::LibloadingError(_))
}

impl Gpus {
    /// `known` is what an earlier server found. Those devices keep their numbers, and with them their queues and
    /// quarantines.
    pub fn open(known: &[Device]) -> Result<Gpus, NvmlError> {
        let nvml = Nvml::init()?;
        let cards = inventory::number(scan(&nvml)?, known);
        Ok(Gpus { nvml: Box::leak(Box::new(nvml)), cards })
    }

    pub fn cards(&self) -> impl Iterator<Item = (u16, &Card)> + Clone {
        (0..).zip(&self.cards).filter_map(|(gpu, card)| Some((gpu, card.as_ref()?)))
    }

    pub fn count(&self) -> u16 {
        self.cards.len() as u16
    }

    pub fn card(&self, gpu: u16) -> Option<&Card> {
        self.cards.get(usize::from(gpu))?.as_ref()
    }

    fn handle(&self, gpu: u16) -> Result<nvml_wrapper::Device<'static>, NvmlError> {
        self.card(gpu).ok_or(NvmlError::NotFound)?.handle(self.nvml)
    }

    fn named(&self, word: &str) -> impl Iterator<Item = (u16, &Card)> {
        let word = word.trim();
        self.cards().filter(move |(gpu, card)| word.parse() == Ok(*gpu) || card.uuid.as_deref() == Some(word))
    }

    pub fn check_names(&self, names: &[String]) -> Result<(), Refusal> {
        if let Some(name) = names.iter().find(|name| self.named(name).next().is_none()) {
            refuse!(
                Invalid,
                "`hide_gpus` names {}, which is no GPU here; give a number or a UUID from `allot node show`",
                quoted(name)
            );
        }
        Ok(())
    }

    /// Describes the devices to the scheduler. `hidden` names those not to hand out, in place of the display cards.
    pub fn devices(&self, hidden: Option<&[String]>) -> Vec<Device> {
        let hidden: Vec<&Card> = match hidden {
            Some(names) => names.iter().flat_map(|name| self.named(name)).map(|(_, card)| card).collect(),
            None => self.cards().map(|(_, card)| card).filter(|card| card.is_for_display).collect(),
        };
        let device = |card: &Card| Device {
            model: card.model.clone(),
            uuid: card.uuid.clone(),
            is_hidden: card.is_divided || hidden.iter().any(|other| other.covers(card)),
            links: self.cards.iter().map(|other| other.as_ref().map_or(0, |other| card.link_to(other))).collect(),
        };
        let gap = || Device { is_hidden: true, ..Device::default() };
        self.cards.iter().map(|card| card.as_ref().map_or_else(gap, device)).collect()
    }

    /// Returns a GPU's load in percent, over the driver's last sample. NVML has none for a MIG instance.
    pub fn load(&self, gpu: u16) -> Option<u32> {
        Some(self.handle(gpu).ok()?.utilization_rates().ok()?.gpu)
    }

    pub fn device_load(&self, gpu: u16) -> DeviceLoad {
        let memory = self.handle(gpu).and_then(|device| device.memory_info()).ok();
        let (memory_used, memory_size) = memory.map(|memory| (memory.used, memory.total)).unzip();
        DeviceLoad { load: self.load(gpu), memory_used, memory_size }
    }

    /// Returns each process that computes on a GPU, with the memory that it has there.
    pub fn processes(&self, gpu: u16) -> Vec<(u32, u64)> {
        use nvml_wrapper::enums::device::UsedGpuMemory::{Unavailable, Used};
        let running = self.handle(gpu).and_then(|device| device.running_compute_processes()).unwrap_or_default();
        let memory = |used| match used {
            Used(bytes) => bytes,
            Unavailable => 0,
        };
        running.into_iter().map(|info| (info.pid, memory(info.used_gpu_memory))).collect()
    }

    /// Returns the device files that a worker with these GPUs must not open, or `None` if its own are not known.
    pub fn files_of_others(&self, own: &[u16]) -> Option<Vec<DeviceNumber>> {
        let files = |card: &Card| Some([&[(NVIDIA_MAJOR, card.minor?)], &card.capabilities[..]].concat());
        let own = own.iter().map(|&gpu| files(self.card(gpu)?)).collect::<Option<Vec<_>>>()?.concat();
        // A GPU that is lost tells no minor number, and may yet come back.
        let unknown = (0..self.cards.len() as u32).map(|minor| (NVIDIA_MAJOR, minor));
        let all: BTreeSet<DeviceNumber> =
            self.cards().filter_map(|(_, card)| files(card)).flatten().chain(unknown).collect();
        Some(all.into_iter().filter(|file| !own.contains(file)).collect())
    }

    /// Returns the names of a worker's GPUs for CUDA, given whether it sees no others. vLLM and DeepSpeed have failed on
    /// UUIDs, so those are given only once CUDA may count otherwise than NVML: when a GPU is faulty or in MIG mode.
    pub fn names(&self, own: &[u16], is_fenced: bool, has_faults: bool) -> Vec<String> {
        let cards: Vec<_> = own.iter().map(|&gpu| (gpu, self.card(gpu))).collect();
        let has_instance = cards.iter().any(|(_, card)| card.is_some_and(|card| card.instance.is_some()));
        let may_shift = has_faults || self.cards().any(|(_, card)| card.is_divided);
        let name = |(place, (gpu, card)): (usize, (u16, Option<&Card>))| match card {
            Some(Card { uuid: Some(uuid), .. }) if has_instance || may_shift && !is_fenced => uuid.clone(),
            _ if is_fenced => place.to_string(),
            _ => card.map_or(gpu.into(), |card| card.index).to_string(),
        };
        cards.into_iter().enumerate().map(name).collect()
    }

    /// Returns the CPUs that are nearest to any of these GPUs.
    pub fn cpus_near(&self, own: &[u16]) -> BTreeSet<usize> {
        own.iter().filter_map(|&gpu| self.card(gpu)).flat_map(|card| card.cpus.iter().copied()).collect()
    }
}
