//! The local executor's part of `allot doctor`.

use std::collections::BTreeSet;
use std::path::Path;

use allot_api::admin::Check;
use allot_core::units::{count, jobs};
use allot_executor::host;

use crate::LocalExecutor;
use crate::cgroup::{CGROUP_REMEDY, divide_own_cgroup};
use crate::gpus::Gpus;
use crate::logind::removes_ipc;

fn gpus() -> Vec<Check> {
    let gpus = match Gpus::open() {
        Ok(gpus) => gpus,
        Err(error) if Gpus::is_absence(&error) && !Path::new("/proc/driver/nvidia").exists() => {
            return vec![Check::ok("gpus", "there is no NVIDIA driver, so jobs get only CPUs or pretend GPUs")];
        }
        Err(error) => {
            let remedy =
                "make `nvidia-smi` work here, which after a driver's upgrade takes a reboot; then restart the server";
            return vec![Check::failed("gpus", format!("NVML failed: {error}"), remedy)];
        }
    };
    let remedy = "see `nvidia-smi` and `dmesg`; `nvidia-smi -mig 0` ends MIG mode, and a lost GPU needs a reboot";
    let faults =
        (0..gpus.count).filter_map(|gpu| Some(format!("GPU {gpu} cannot be used, since {}", gpus.fault(gpu)?)));
    let found = format!("{} of model {}", count(gpus.count.into(), "GPU"), gpus.model.as_deref().unwrap_or("unknown"));
    [Check::ok("gpus", found)].into_iter().chain(faults.map(|fault| Check::failed("gpus", fault, remedy))).collect()
}

fn cgroups(error: Option<String>) -> Check {
    let Some(error) = error else { return Check::ok("cgroups", "memory requests are enforced") };
    let finding = format!("memory requests are counted but not enforced, since no cgroup can be made ({error})");
    Check::warning("cgroups", finding, CGROUP_REMEDY)
}

/// logind spares root, system accounts and users who linger, but a server that is root runs other people's jobs.
fn shared_memory() -> Check {
    let own = host::account_name(rustix::process::getuid().as_raw()).filter(|_| !host::is_root());
    let lingers = own.is_some_and(|name| Path::new("/var/lib/systemd/linger").join(name).exists());
    if lingers || !removes_ipc(Path::new("/")) {
        return Check::ok("logind", "a logout leaves running jobs their shared memory");
    }
    let finding =
        "`RemoveIPC` deletes a running job's files in /dev/shm when its user logs out, which breaks data loaders";
    let remedy = "put `RemoveIPC=no` in /etc/systemd/logind.conf and restart systemd-logind, or have each user run \
                  `loginctl enable-linger`";
    Check::warning("logind", finding, remedy)
}

fn workers(executor: &LocalExecutor) -> Vec<Check> {
    let unrecorded = Some(executor.unrecorded_workers()).filter(|all| !all.is_empty()).map(|all| {
        let ids: BTreeSet<_> = all.iter().map(|worker| worker.job).collect();
        let ids: Vec<_> = ids.into_iter().collect();
        let finding = format!("the records of running {} have been deleted from `workers`", jobs(&ids));
        Check::warning("workers", finding, "they run on; keep cleaners such as tmpfiles out of ALLOT_HOME")
    });
    let unwritable = executor.unwritable_folder().map(|cause| {
        Check::failed("logs", format!("{cause}, so no job starts"), "make it a folder that this account may write")
    });
    unrecorded.into_iter().chain(unwritable).collect()
}

fn machine(cgroup_error: Option<String>) -> Vec<Check> {
    gpus().into_iter().chain([cgroups(cgroup_error), shared_memory()]).collect()
}

/// Runs the checks without a server, as a server started from this process would see the machine. This blocks.
pub fn diagnose_alone() -> Vec<Check> {
    machine(divide_own_cgroup().err().map(|error| error.to_string()))
}

pub(crate) fn diagnose(executor: &LocalExecutor) -> Vec<Check> {
    machine(executor.cgroup_error()).into_iter().chain(workers(executor)).collect()
}
