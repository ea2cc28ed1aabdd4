//! What this machine has.

use allot_core::layout::Machine;
use allot_core::units::WHOLE;

use crate::Gpus;
use crate::cgroup::OwnCgroup;

/// `known` is what an earlier server found here. The node keeps that name, and with it its place in queues.
pub fn discover(known: Option<&Machine>) -> (Machine, Option<Gpus>) {
    let system = rustix::system::sysinfo();
    let installed = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut machine = Machine {
        name: known.map_or(host, |known| known.name.clone()),
        // This heeds the affinity mask and the cgroup's quota.
        cpu: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64) * WHOLE,
        memory: OwnCgroup::find().and_then(|own| own.memory_limit()).map_or(installed, |limit| limit.min(installed)),
        speed: WHOLE,
        ..Machine::default()
    };
    match Gpus::open() {
        Ok(gpus) => {
            (machine.gpus, machine.model) =
                gpus.as_ref().map_or((0, None), |gpus| (gpus.count, Some(gpus.model.clone())));
            (machine, gpus)
        }
        // A driver that is halfway through an upgrade must not strip the queues of their GPUs.
        Err(error) => {
            (machine.gpus, machine.model) = known.map_or((0, None), |known| (known.gpus, known.model.clone()));
            tracing::warn!(
                "NVML failed ({error}), so {} GPUs are assumed; check `nvidia-smi`, then restart",
                machine.gpus
            );
            (machine, None)
        }
    }
}
