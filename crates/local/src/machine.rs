//! What this machine has.

use allot_core::machine::Machine;
use allot_core::units::WHOLE;

use crate::cgroup::OwnCgroup;
use crate::gpus::Gpus;

/// Finds this machine's CPUs, memory and GPUs. `known` is what an earlier server found here. The node keeps that name,
/// and with it its place in queues.
pub fn discover(known: Option<&Machine>, forget_gpus: bool) -> (Machine, Option<Gpus>) {
    let system = rustix::system::sysinfo();
    let installed = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    let mut machine = Machine {
        name: known.map_or_else(allot_executor::host::name, |known| known.name.clone()),
        // This heeds the affinity mask and the cgroup's quota.
        cpu: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64) * WHOLE,
        memory: OwnCgroup::find().and_then(|own| own.memory_limit()).map_or(installed, |limit| limit.min(installed)),
        speed: WHOLE,
        ..Machine::default()
    };
    let gpus = Gpus::open();
    (machine.gpus, machine.model) = match (&gpus, known.filter(|known| known.gpus > 0 && !forget_gpus)) {
        (Ok(gpus), _) => (gpus.count, gpus.model.clone()),
        // A driver that is halfway through an upgrade must not strip the queues of their GPUs.
        (Err(error), Some(known)) => {
            tracing::warn!(
                "NVML failed ({error}), so the GPUs found before are assumed; check `nvidia-smi` and restart, or if \
                 they are gone for good, restart with --prune"
            );
            (known.gpus, known.model.clone())
        }
        (Err(error), None) if Gpus::is_absence(error) => (0, None),
        (Err(error), None) => {
            tracing::warn!("NVML failed ({error}), so no GPU is offered; check `nvidia-smi` and restart");
            (0, None)
        }
    };
    (machine, gpus.ok().filter(|gpus| gpus.count > 0))
}
