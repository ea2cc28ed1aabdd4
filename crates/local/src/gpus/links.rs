//! How well GPUs are linked to each other.

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::TopologyLevel;

const MOST_NVLINKS: u32 = 18;
/// One NVLink counts for more than the shortest path over PCIe.
const PER_NVLINK: u16 = 8;

/// Returns a score for the link from one GPU to each. GPUs that reach each other through an NVSwitch are all as near,
/// so only direct NVLinks count.
pub fn of(index: usize, gpus: &[Option<Device>]) -> Vec<u16> {
    let Some(own) = &gpus[index] else { return Vec::new() };
    let links =
        (0..MOST_NVLINKS).map(|link| own.link_wrapper_for(link)).filter(|link| link.is_active().unwrap_or(false));
    let peers: Vec<_> =
        links.filter_map(|link| link.remote_pci_info().ok()).map(|it| (it.domain, it.bus, it.device)).collect();
    let score = |(other_index, other): (usize, &Option<Device>)| {
        let other = other.as_ref().filter(|_| other_index != index)?;
        let address = other.pci_info().ok().map(|it| (it.domain, it.bus, it.device));
        let nvlinks = peers.iter().filter(|&&peer| Some(peer) == address).count() as u16;
        let over_pcie = match own.nvml().topology_common_ancestor(own, other) {
            Ok(TopologyLevel::Internal) => 6,
            Ok(TopologyLevel::Single) => 5,
            Ok(TopologyLevel::Multiple) => 4,
            Ok(TopologyLevel::HostBridge) => 3,
            Ok(TopologyLevel::Node) => 2,
            Ok(TopologyLevel::System) | Err(_) => 0,
        };
        Some(nvlinks * PER_NVLINK + over_pcie)
    };
    gpus.iter().enumerate().map(|other| score(other).unwrap_or(0)).collect()
}
