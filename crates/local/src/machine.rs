//! What this machine has.

use allot_core::machine::Machine;
use allot_core::units::WHOLE;

use crate::cgroup::OwnCgroup;
use crate::gpus::{Gpus, is_absence};

/// Finds this machine's CPUs, memory and GPUs. `known` is what an earlier server found here. The node keeps that name,
/// and with it its place in queues.
pub fn discover(known: Option<&Machine>, forget_gpus: bool) -> (Machine, Option<Gpus>) {
    let system = rustix::system::sysinfo();
    let installed = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    let machine = Machine {
        name: known.map_or_else(allot_executor::host::name, |known| known.name.clone()),
        // This heeds the affinity mask and the cgroup's quota.
        cpu: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64) * WHOLE,
        memory: OwnCgroup::find("memory")
            .and_then(|own| own.memory_limit())
            .map_or(installed, |limit| limit.min(installed)),
        speed: WHOLE,
        ..Machine::default()
    };
    let known = known.filter(|known| known.gpus > 0 && !forget_gpus);
    match (Gpus::open(known.map_or(&[], |known| &known.devices)), known) {
        (Ok(gpus), _) => (machine.with_devices(gpus.devices(None)), Some(gpus).filter(|gpus| gpus.count() > 0)),
        // A driver that is halfway through an upgrade must not strip the queues of their GPUs.
        (Err(error), Some(Machine { gpus, model, devices, .. })) => {
            tracing::warn!(
                "NVML failed ({error}), so the GPUs found before are assumed; check `nvidia-smi` and restart, or if \
                 they are gone for good, restart with --prune"
            );
            (Machine { gpus: *gpus, model: model.clone(), devices: devices.clone(), ..machine }, None)
        }
        (Err(error), None) => {
            if !is_absence(&error) {
                tracing::warn!("NVML failed ({error}), so no GPU is offered; check `nvidia-smi` and restart");
            }
            (machine, None)
        }
    }
}
