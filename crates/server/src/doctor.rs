//! Checks what a server depends on, from inside one or before there is any.

use std::collections::BTreeSet;
use std::path::Path;

use allot_api::admin::{Check, Health};
use allot_api::job::JobFile;
use allot_api::limits;
use allot_core::units::{bytes, count, jobs};
use allot_local::{Gpus, LocalExecutor};
use allot_store::{Filter, Location};
use anyhow::Result;

use crate::engine::{Failure, Handle, stepped};
use crate::home::{Home, was_used};

/// Under this, or a twentieth of the disk if that is more, room is running low.
const ROOMY: u64 = 1 << 30;
const PAGES_EXAMINED: usize = 20;
const ROWS_NAMED: usize = 20;

/// Where a server keeps its state and runs its jobs.
#[derive(Clone)]
pub struct Premises {
    pub(crate) home: Home,
    pub(crate) database: Location,
    pub(crate) cluster: Option<allot_kube::Connection>,
    /// Of the SQLite file that a running server has open.
    pub(crate) database_inode: Option<u64>,
}

fn fine(subject: &str, finding: impl ToString) -> Check {
    Check { subject: subject.to_owned(), state: Health::Ok, finding: finding.to_string(), remedy: None }
}

fn amiss(state: Health, subject: &str, finding: impl ToString, remedy: impl ToString) -> Check {
    Check { state, remedy: Some(remedy.to_string()), ..fine(subject, finding) }
}

fn gpus() -> Vec<Check> {
    let gpus = match Gpus::open() {
        Ok(gpus) => gpus,
        Err(error) if Gpus::is_absence(&error) && !Path::new("/proc/driver/nvidia").exists() => {
            return vec![fine("gpus", "there is no NVIDIA driver, so jobs get only CPUs or pretend GPUs")];
        }
        Err(error) => {
            let remedy =
                "make `nvidia-smi` work here, which after a driver's upgrade takes a reboot; then restart the server";
            return vec![amiss(Health::Failed, "gpus", format!("NVML failed: {error}"), remedy)];
        }
    };
    let remedy = "see `nvidia-smi` and `dmesg`; `nvidia-smi -mig 0` ends MIG mode, and a lost GPU needs a reboot";
    let faults =
        (0..gpus.count).filter_map(|gpu| Some(format!("GPU {gpu} cannot be used, since {}", gpus.fault(gpu)?)));
    let found = format!("{} of model {}", count(gpus.count.into(), "GPU"), gpus.model.as_deref().unwrap_or("unknown"));
    [fine("gpus", found)].into_iter().chain(faults.map(|fault| amiss(Health::Failed, "gpus", fault, remedy))).collect()
}

fn cgroups(obstacle: Option<String>) -> Check {
    let Some(obstacle) = obstacle else { return fine("cgroups", "memory requests are enforced") };
    let finding = format!("memory requests are counted but not enforced, since no cgroup can be made ({obstacle})");
    amiss(Health::Warning, "cgroups", finding, allot_local::CGROUP_REMEDY)
}

/// logind spares root, system accounts and users who linger, but a server that is root runs other people's jobs.
fn shared_memory() -> Check {
    let own = allot_local::account_name(rustix::process::getuid().as_raw()).filter(|_| !allot_local::is_root());
    let lingers = own.is_some_and(|name| Path::new("/var/lib/systemd/linger").join(name).exists());
    if lingers || !allot_local::removes_ipc(Path::new("/")) {
        return fine("logind", "a logout leaves running jobs their shared memory");
    }
    let finding =
        "`RemoveIPC` deletes a running job's files in /dev/shm when its user logs out, which breaks data loaders";
    let remedy = "put `RemoveIPC=no` in /etc/systemd/logind.conf and restart systemd-logind, or have each user run \
                  `loginctl enable-linger`";
    amiss(Health::Warning, "logind", finding, remedy)
}

fn disk(place: &Path) -> Check {
    let existing = place.ancestors().find(|folder| folder.is_dir()).unwrap_or(place);
    let (shown, remedy) = (place.display(), "free some room, and set `retention` in the cluster file");
    let written = tempfile::tempfile_in(existing).and_then(|mut file| std::io::Write::write_all(&mut file, b"?"));
    match written.and_then(|()| allot_local::disk_room(existing)) {
        Err(error) if error.kind() == std::io::ErrorKind::StorageFull => {
            amiss(Health::Failed, "disk", format!("the disk of {shown} is full"), remedy)
        }
        Err(error) => {
            let remedy = "set ALLOT_HOME to a folder on a local disk that this account may write";
            amiss(Health::Failed, "disk", format!("{shown} cannot be written: {error}"), remedy)
        }
        Ok((free, size)) => match format!("{} of {} is free for {shown}", bytes(free), bytes(size)) {
            finding if free < ROOMY.max(size / 20) => amiss(Health::Warning, "disk", format!("only {finding}"), remedy),
            finding => fine("disk", finding),
        },
    }
}

pub(crate) fn inode(file: &Path) -> Option<u64> {
    file.metadata().ok().map(|it| std::os::unix::fs::MetadataExt::ino(&it))
}

fn workers(executor: &LocalExecutor) -> Vec<Check> {
    let unrecorded = Some(executor.unrecorded_workers()).filter(|all| !all.is_empty()).map(|all| {
        let ids = Vec::from_iter(BTreeSet::from_iter(all.iter().map(|worker| worker.job)));
        let finding = format!("the records of running {} have been deleted from `workers`", jobs(&ids));
        amiss(Health::Warning, "workers", finding, "they run on; keep cleaners such as tmpfiles out of ALLOT_HOME")
    });
    let unwritable = executor.unwritable_folder().map(|cause| {
        amiss(
            Health::Failed,
            "logs",
            format!("{cause}, so no job starts"),
            "make it a folder that this account may write",
        )
    });
    unrecorded.into_iter().chain(unwritable).collect()
}

/// Among the newest.
async fn unreadable_jobs(engine: &Handle) -> Result<Vec<String>, Failure> {
    let (mut filter, mut found) = (Filter { newest_first: true, ..Filter::default() }, Vec::new());
    for _ in 0..PAGES_EXAMINED {
        let mut page = engine.reader.jobs(&filter, limits::PAGE).await?;
        let Some(last) = page.last() else { break };
        filter.after = Some(last.job.id);
        page.dedup_by(|next, last| next.job.id.root() == last.job.id.root() && next.flaw.is_none());
        for stored in page {
            let lost =
                JobFile::salvage(&stored.request).1.pop().map(|key| format!("its stored `{key}` cannot be read"));
            found.extend(stored.flaw.or(lost).map(|flaw| format!("job {}: {flaw}", stored.job.id)));
        }
    }
    Ok(found)
}

impl Premises {
    /// Those that `allot serve` would have with the same flags.
    pub async fn find(home: Home, database: Option<&str>, on_kubernetes: bool) -> Result<Premises> {
        let database = database.map(Location::parse).transpose().map_err(anyhow::Error::msg)?;
        let cluster = if on_kubernetes { Some(allot_kube::Connection::find().await?) } else { None };
        Ok(Premises {
            database: database.unwrap_or_else(|| Location::Sqlite(home.database())),
            home,
            cluster,
            database_inode: None,
        })
    }

    pub(crate) fn sqlite_file(&self) -> Option<&Path> {
        if let Location::Sqlite(path) = &self.database { Some(path) } else { None }
    }

    async fn database(&self) -> Check {
        if let Some(file) = self.sqlite_file().filter(|file| !file.exists()) {
            let remedy = "`allot server restore` a backup, or start the server to begin afresh";
            return match was_used(file) {
                true => amiss(Health::Warning, "database", format!("{} has gone", self.database), remedy),
                false => fine("database", format!("{} will be made at the first start", self.database)),
            };
        }
        match self.database.examine().await {
            Ok(kind) => fine("database", format!("{} is in order ({kind})", self.database)),
            Err(error) => amiss(Health::Failed, "database", format!("{}: {error}", self.database), error.remedy()),
        }
    }

    async fn rights(cluster: &allot_kube::Connection, settings: &allot_kube::Settings) -> Vec<Check> {
        let failed = |finding, remedy: &str| amiss(Health::Failed, "kubernetes", finding, remedy);
        let lack = |(namespace, rights): (Option<String>, Vec<String>)| match namespace {
            Some(name) if rights.iter().all(|right| right.ends_with("leases")) => amiss(
                Health::Warning,
                "kubernetes",
                format!("in namespace {name} this account may not {}", rights.join(", ")),
                "grant that, or a server on a copy of this database will not notice this one",
            ),
            Some(name) => failed(
                format!("in namespace {name} this account may not {}", rights.join(", ")),
                "add the namespace to the Helm chart's `extraNamespaces`, or bind the chart's workspace role there",
            ),
            None => failed(
                format!("across the cluster this account may not {}", rights.join(", ")),
                "grant it the cluster role in the Helm chart's rbac.yaml",
            ),
        };
        match cluster.missing_rights(settings).await {
            Ok(all) if all.is_empty() => vec![fine("kubernetes", format!("{} grants every right needed", cluster.url))],
            Ok(all) => all.into_iter().map(lack).collect(),
            Err(cause) => vec![failed(format!("{}: {cause}", cluster.url), "check that it is up, and KUBECONFIG")],
        }
    }

    async fn examine(
        &self,
        settings: &allot_kube::Settings,
        cgroup_obstacle: impl FnOnce() -> Option<String>,
    ) -> Vec<Check> {
        let mut checks = match &self.cluster {
            Some(cluster) => Premises::rights(cluster, settings).await,
            None => {
                let gpus = tokio::task::spawn_blocking(gpus).await.unwrap_or_default();
                gpus.into_iter().chain([cgroups(cgroup_obstacle()), shared_memory()]).collect()
            }
        };
        checks.extend([self.database().await, disk(self.home.path())]);
        checks.extend(self.sqlite_file().and_then(Path::parent).filter(|&it| it != self.home.path()).map(disk));
        checks
    }

    /// As a server would find them that was started from this process.
    pub async fn examine_alone(&self) -> Result<Vec<Check>> {
        let settings = allot_kube::Settings::new(&Default::default())?;
        Ok(self.examine(&settings, || allot_local::divide_own_cgroup().err().map(|error| error.to_string())).await)
    }

    pub(crate) async fn examine_with(&self, engine: &Handle) -> Result<Vec<Check>, Failure> {
        // A database that fails is what the checks are for.
        let known = engine.read(|desk| {
            let findings = (desk.config_trouble.clone(), desk.last_clock_step, desk.unreadable.clone());
            Ok((desk.settings.kubernetes.clone(), findings))
        });
        let (stated, (config_trouble, clock_step, unreadable)) = known.await.unwrap_or_default();
        let settings = allot_kube::Settings::new(&stated)?;
        let mut checks = self.examine(&settings, || engine.runner.local()?.cgroup_obstacle()).await;
        let blindness = engine.runner.trouble().map(|cause| format!("nothing is placed on the cluster: {cause}"));
        checks.extend(blindness.map(|it| amiss(Health::Failed, "kubernetes", it, "check its API server")));
        checks.extend(config_trouble.map(|it| amiss(Health::Warning, "server", it, "correct the cluster file")));
        checks.extend(clock_step.map(|step| {
            let finding =
                format!("the clock has been {}, so jobs that ended meanwhile may have wrong dates", stepped(step));
            amiss(Health::Warning, "clock", finding, "check `date`, and keep it right with NTP; a restart clears this")
        }));
        checks.extend(
            engine.runner.local().into_iter().flat_map(|executor| tokio::task::block_in_place(|| workers(executor))),
        );
        let remedy = "the rest is unharmed; submit or make that afresh, or restore a backup";
        let rows = unreadable.into_iter().chain(unreadable_jobs(engine).await.unwrap_or_default());
        checks.extend(rows.take(ROWS_NAMED).map(|row| amiss(Health::Warning, "database", row, remedy)));
        if let Some(file) = self.sqlite_file().filter(|file| inode(file) != self.database_inode) {
            checks.retain(|check| check.subject != "database");
            let finding = format!(
                "{} has been deleted or replaced, so what the server stores is lost when it stops",
                file.display()
            );
            let remedy =
                "save `allot export`, let running jobs end, stop the server, and `allot server restore` a backup";
            checks.push(amiss(Health::Failed, "database", finding, remedy));
        }
        Ok(checks)
    }
}
