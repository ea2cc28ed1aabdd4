//! The local executor's part of `allot doctor`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use allot_api::admin::Check;
use allot_core::units::{count, jobs, listing};
use allot_executor::{host, lock};
use nvml_wrapper::Nvml;

use crate::LocalExecutor;
use crate::cgroup::{CGROUP_REMEDY, Parents};
use crate::gpus;
use crate::logind::removes_ipc;

fn gpus(parents: &Parents) -> Vec<Check> {
    let (cards, nvml) = match Nvml::init().and_then(|nvml| Ok((gpus::scan(&nvml)?, nvml))) {
        Ok(found) => found,
        Err(error) if gpus::is_absence(&error) && !Path::new("/proc/driver/nvidia").exists() => {
            return vec![Check::ok("gpus", "there is no NVIDIA driver, so jobs get only CPUs or pretend GPUs")];
        }
        Err(error) => {
            let remedy =
                "make `nvidia-smi` work here, which after a driver's upgrade takes a reboot; then restart the server";
            return vec![Check::failed("gpus", format!("NVML failed: {error}"), remedy)];
        }
    };
    let mut models: BTreeMap<String, usize> = BTreeMap::new();
    for card in cards.iter().filter(|card| !card.is_divided) {
        let remark =
            if card.is_for_display { ", which is taken for a display card unless `hide_gpus` is set" } else { "" };
        *models.entry(format!("{}{remark}", card.model)).or_default() += 1;
    }
    let found = listing(models.iter().map(|(model, &gpus)| format!("{} of model {model}", count(gpus, "GPU"))), "and");
    let mut checks = vec![Check::ok("gpus", if cards.is_empty() { "NVML finds no GPU".to_owned() } else { found })];
    let remedy = "see `nvidia-smi` and `dmesg`; `nvidia-smi -mig 0` ends MIG mode, `nvidia-smi -r` resets a GPU, and a \
                  lost one needs a reboot";
    for card in cards.iter().filter(|card| card.instance.is_none()) {
        if let Some(trouble) = gpus::health::trouble(&nvml, card) {
            checks.push(Check::failed(
                "gpus",
                format!("GPU {} cannot be used, since {}", card.index, trouble.cause),
                remedy,
            ));
        }
    }
    checks.extend((!cards.is_empty()).then(|| match &parents.devices {
        Ok(_) => Check::ok("fence", "a job can open only its own GPUs"),
        Err(error) => {
            let finding = format!("a job can open GPUs that are not its own, since no fence can be made ({error})");
            Check::warning("fence", finding, "run the server as root, as the packaged service does")
        }
    }));
    checks
}

fn cgroups(parents: &Parents) -> Check {
    let finding = match (&parents.memory, &parents.cpu) {
        (Ok(_), Ok(_)) => {
            return Check::ok("cgroups", "memory requests are enforced, and CPU time is shared by requests");
        }
        (Ok(_), Err(error)) => {
            format!("memory requests are enforced, but CPU time is not shared by requests ({error})")
        }
        (Err(error), _) => {
            format!("memory requests are counted but not enforced, since no cgroup can be made ({error})")
        }
    };
    Check::warning("cgroups", finding, CGROUP_REMEDY)
}

fn strays(executor: &LocalExecutor) -> Option<Check> {
    let strays = lock(&executor.gpus.as_ref()?.strays);
    let seen = listing(strays.iter().map(|(job, gpu)| format!("job {job} on GPU {gpu}")), "and");
    let remedy = "have them leave CUDA_VISIBLE_DEVICES as it is given, or run the server as root, which fences jobs";
    (!strays.is_empty())
        .then(|| Check::warning("fence", format!("jobs were seen on GPUs not their own: {seen}"), remedy))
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

fn machine(parents: &Parents) -> Vec<Check> {
    gpus(parents).into_iter().chain([cgroups(parents), shared_memory()]).collect()
}

/// Runs the checks without a server, as a server started from this process would see the machine. This blocks.
pub fn diagnose_alone() -> Vec<Check> {
    machine(&Parents::divide_own())
}

pub(crate) fn diagnose(executor: &LocalExecutor) -> Vec<Check> {
    machine(&executor.cgroups()).into_iter().chain(strays(executor)).chain(workers(executor)).collect()
}
