//! Finding the machine's GPUs and MIG instances, and numbering them.

use std::collections::BTreeMap;
use std::ffi::c_ulong;

use allot_core::gpu_model::short_name;
use allot_core::machine::Device;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::{NvmlError, nvml_try};
use rustix::thread::CpuSet;

use super::links;
use crate::cgroup::DeviceNumber;

/// A card with no more memory than this is for a screen, if another has `DISPLAY_RATIO` times as much.
const DISPLAY_MEMORY: u64 = 4 << 30;
const DISPLAY_RATIO: u64 = 4;

/// A GPU, or a MIG instance of one.
#[derive(Clone, Debug, Default)]
pub struct Card {
    /// NVML's index of the GPU, which follows the PCI bus.
    pub index: u32,
    /// NVML's index of the MIG instance within that GPU.
    pub instance: Option<u32>,
    pub model: String,
    pub uuid: Option<String>,
    /// The N of the GPU's `/dev/nvidiaN`, which need not be its index.
    pub(super) minor: Option<u32>,
    /// The files in `/dev/nvidia-caps` that lead to the instance.
    pub(super) capabilities: Vec<DeviceNumber>,
    pub(super) cpus: Vec<usize>,
    /// How well the GPU is linked to each, by index.
    links: Vec<u16>,
    memory: Option<u64>,
    pub is_for_display: bool,
    /// Whether this is a GPU whose MIG instances are handed out in its place.
    pub is_divided: bool,
}

impl Card {
    pub(super) fn handle<'a>(&self, nvml: &'a Nvml) -> Result<nvml_wrapper::Device<'a>, NvmlError> {
        let gpu = nvml.device_by_index(self.index)?;
        match self.instance {
            Some(instance) => gpu.mig_device_by_index(instance),
            None => Ok(gpu),
        }
    }

    /// Whether `other` is this card, or an instance of it.
    pub(super) fn covers(&self, other: &Card) -> bool {
        self.index == other.index && (self.instance.is_none() || self.instance == other.instance)
    }

    pub(super) fn link_to(&self, other: &Card) -> u16 {
        self.links.get(other.index as usize).copied().unwrap_or(0)
    }
}

/// Returns the GPUs in NVML's order, and then the MIG instances.
pub fn scan(nvml: &Nvml) -> Result<Vec<Card>, NvmlError> {
    // The count includes GPUs that are lost or closed to us, and those must not cost us the others.
    let handles: Vec<_> = (0..nvml.device_count()?).map(|index| nvml.device_by_index(index).ok()).collect();
    let capabilities = capabilities();
    let (mut gpus, mut instances) = (Vec::new(), Vec::new());
    for (index, handle) in (0..).zip(&handles) {
        let mut card = Card { index, ..Card::default() };
        if let Some(handle) = handle {
            let name = handle.name().unwrap_or_default();
            card = Card {
                model: short_name(&name),
                uuid: handle.uuid().ok(),
                minor: handle.minor_number().ok(),
                cpus: cpus_near(handle),
                links: links::of(index as usize, &handles),
                memory: handle.memory_info().ok().map(|memory| memory.total),
                is_for_display: name.to_lowercase().contains("display"),
                ..card
            };
            let own = instances_of(&card, handle, &capabilities);
            card.is_divided = !own.is_empty();
            instances.extend(own);
        }
        gpus.push(card);
    }
    let largest =
        gpus.iter().filter(|card| !card.model.is_empty()).max_by_key(|card| card.memory).cloned().unwrap_or_default();
    for card in &mut gpus {
        if card.memory.is_some_and(|memory| memory <= DISPLAY_MEMORY && Some(memory * DISPLAY_RATIO) <= largest.memory)
        {
            card.is_for_display = true;
        }
        if card.model.is_empty() {
            card.model = largest.model.clone();
        }
    }
    Ok([gpus, instances].concat())
}

fn cpus_near(gpu: &nvml_wrapper::Device) -> Vec<usize> {
    const BITS: usize = c_ulong::BITS as usize;
    let words = gpu.cpu_affinity(CpuSet::MAX_CPU / BITS).unwrap_or_default();
    (0..words.len() * BITS).filter(|cpu| words[cpu / BITS] >> (cpu % BITS) & 1 == 1).collect()
}

fn instances_of(gpu: &Card, handle: &nvml_wrapper::Device, capabilities: &BTreeMap<String, DeviceNumber>) -> Vec<Card> {
    let places =
        if handle.mig_mode().is_ok_and(|mode| mode.current == 1) { handle.mig_device_count().unwrap_or(0) } else { 0 };
    let instance = |place| {
        let handle = handle.mig_device_by_index(place).ok()?;
        let paths = gpu
            .minor
            .zip(instance_ids(&handle))
            .map(|(minor, [gi, ci])| [format!("gpu{minor}/gi{gi}/access"), format!("gpu{minor}/gi{gi}/ci{ci}/access")]);
        Some(Card {
            instance: Some(place),
            model: short_name(&handle.name().ok()?),
            uuid: Some(handle.uuid().ok()?),
            capabilities: paths.iter().flatten().filter_map(|path| capabilities.get(path)).copied().collect(),
            ..gpu.clone()
        })
    };
    (0..places).filter_map(instance).collect()
}

/// Returns the ids of a MIG device's GPU instance and compute instance.
#[allow(unsafe_code)]
fn instance_ids(device: &nvml_wrapper::Device) -> Option<[u32; 2]> {
    let library = device.nvml().lib();
    let ids = [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId].map(|function| {
        let mut id = 0;
        // SAFETY: the handle is NVML's own, and the function writes one number.
        nvml_try(unsafe { function.as_ref().ok()?(device.handle(), &mut id) }).ok().map(|()| id)
    });
    Some([ids[0]?, ids[1]?])
}

/// Returns the device of each of the driver's capabilities, by a path such as `gpu0/gi1/access`.
fn capabilities() -> BTreeMap<String, DeviceNumber> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let devices = read("/proc/devices");
    let major = devices.lines().find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok());
    let entry = |line: &str| {
        line.split_once(' ').and_then(|(path, minor)| Some((path.to_owned(), (major?, minor.parse().ok()?))))
    };
    read("/proc/driver/nvidia-caps/mig-minors").lines().filter_map(entry).collect()
}

/// Gives each card the number that it had among the `known` devices. The others fill the gaps, and then follow.
pub(super) fn number(found: Vec<Card>, known: &[Device]) -> Vec<Option<Card>> {
    let mut cards: Vec<Option<Card>> = vec![None; known.len()];
    let mut others = Vec::new();
    for card in found {
        match known.iter().position(|device| device.uuid.is_some() && device.uuid == card.uuid) {
            Some(gpu) if cards[gpu].is_none() => cards[gpu] = Some(card),
            _ => others.push(card),
        }
    }
    for mut card in others {
        let Some(gpu) = cards.iter().position(Option::is_none) else {
            cards.push(Some(card));
            continue;
        };
        // A lost GPU tells nothing of itself, and is most likely the one that was here.
        if card.uuid.is_none() && known[gpu].uuid.is_some() {
            (card.uuid, card.model) = (known[gpu].uuid.clone(), known[gpu].model.clone());
        }
        cards[gpu] = Some(card);
    }
    cards
}
