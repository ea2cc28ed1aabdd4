//! The local [`Executor`]: it knows which workers exist, and passes the server's calls on to their supervisors.

mod adoption;
mod gpus;
mod inside;
mod launch;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allot_api::admin::Check;
use allot_api::limits;
use allot_api::status::JobStatus;
use allot_api::value::Words;
use allot_core::cell::{Cell, ForeignUse};
use allot_core::directive::Report;
use allot_core::job::WorkerEnd;
use allot_core::layout::Layout;
use allot_core::machine::Machine;
use allot_core::{JobId, Refusal, Span, Time, WorkerId};
use allot_executor::*;
use anyhow::Context;
use futures_util::future::BoxFuture;
use rustix::fs::Access;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::{block_in_place, spawn_blocking};

pub(crate) use self::gpus::GpuWatch;
use crate::cgroup::{CGROUP_REMEDY, Parents};
use crate::launcher::{Launcher, LauncherSource};
use crate::log_files;
use crate::pacing::Pacing;
use crate::protocol::{Control, Header, WorkerFiles, create_privately};
use crate::sampler::LocalSampler;
use crate::watch::Watch;

/// The most terminal input in one control line. It is small enough for the line to be written to the pipe atomically.
const INPUT_BYTES_PER_LINE: usize = 512;

/// The arguments of [`LocalExecutor::open`].
pub struct LocalOptions<'a> {
    /// The folder that holds workers' records and logs.
    pub home: &'a Path,
    /// The name of the database, which keeps its workers apart from another's.
    pub instance: &'a str,
    pub launcher: LauncherSource,
    /// What an earlier server found on this machine.
    pub known: Option<&'a Machine>,
    /// Whether the GPUs in `known` are dropped if they cannot be found again.
    pub forget_gpus: bool,
    pub archives: Arc<dyn ArchiveStore>,
    pub reports: Reports,
    pub term: Term,
}

#[derive(Clone, Default)]
struct Settings {
    container_runtime: Option<String>,
    log_limit: u64,
    /// Each workspace's folder.
    storage: BTreeMap<String, String>,
    /// Whether the nodes are pretend ones, in which case containers get no devices.
    pretend: bool,
    /// Whether the scheduler has this machine as a node.
    is_in_layout: bool,
    /// This is `None` until the executor has been configured.
    hide_gpus: Option<Option<Words>>,
}

struct Handle {
    header: Header,
    controls: UnboundedSender<Control>,
}

type Workers = Arc<Mutex<BTreeMap<WorkerId, Handle>>>;

/// The executor that runs workers as processes on the server's machine.
pub struct LocalExecutor {
    machine: Machine,
    pub(crate) gpus: Option<Arc<GpuWatch>>,
    home: PathBuf,
    records: PathBuf,
    logs: PathBuf,
    storage: PathBuf,
    instance: String,
    boot_id: String,
    opened: Time,
    warned_of_cgroups: AtomicBool,
    settings: Mutex<Settings>,
    /// Every worker from its launch until its end is stored.
    workers: Workers,
    launcher: Arc<Launcher>,
    pacing: Mutex<Pacing>,
    archives: Arc<dyn ArchiveStore>,
    /// A lock for each folder into which a snapshot is being unpacked.
    unpacking: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>>,
    reports: Reports,
    term: Term,
}

/// Returns the serial of the last job that has left a log or a worker in a home, under any database.
pub fn last_serial(home: &Path) -> u64 {
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let traces = ["logs", "workers"]
        .into_iter()
        .flat_map(|name| entries(home.join(name)))
        .flat_map(|entry| entries(entry.path()));
    traces.filter_map(|entry| entry.file_name().to_str()?.split(['.', '_']).next()?.parse().ok()).max().unwrap_or(0)
}

fn unwritable<'a>(folders: impl IntoIterator<Item = &'a PathBuf>) -> Option<String> {
    folders.into_iter().find_map(|folder| {
        let writable = create_privately(folder).and_then(|()| Ok(rustix::fs::access(folder, Access::WRITE_OK)?));
        let error = writable.err().filter(|error| error.kind() != io::ErrorKind::StorageFull)?;
        Some(format!("the server cannot write in {} ({error})", folder.display()))
    })
}

impl LocalExecutor {
    /// Adopts the workers that an earlier server left. Those that ended meanwhile are reported before this returns.
    pub fn open(options: LocalOptions) -> io::Result<LocalExecutor> {
        let LocalOptions { home, instance, launcher, known, forget_gpus, archives, reports, term } = options;
        let (machine, gpus) = crate::machine::discover(known, forget_gpus);
        let workers = Workers::default();
        let gpus =
            gpus.map(|gpus| Arc::new(GpuWatch::new(gpus, machine.name.clone(), workers.clone(), reports.clone())));
        // A fault must be known before the ends of the workers that it has ended.
        if let Some(watch) = &gpus {
            watch.look(true);
            term.spawn(watch.clone().keep_looking());
        }
        let executor = LocalExecutor {
            machine,
            gpus,
            home: home.to_owned(),
            records: home.join("workers").join(instance),
            logs: home.join("logs").join(instance),
            storage: home.join("storage"),
            instance: instance.to_owned(),
            boot_id: allot_executor::boot_id()?,
            opened: allot_executor::now(),
            warned_of_cgroups: AtomicBool::new(false),
            settings: Mutex::default(),
            workers,
            launcher: Launcher::new(launcher)?.into(),
            pacing: Pacing::new().into(),
            archives,
            unpacking: Mutex::default(),
            reports,
            term,
        };
        create_privately(&executor.records)?;
        executor.adopt_all()?;
        Ok(executor)
    }

    /// Returns why logs or records cannot be written at the moment. A full disk is handled elsewhere.
    pub(crate) fn unwritable_folder(&self) -> Option<String> {
        unwritable([&self.logs, &self.records])
    }

    fn files(&self, id: WorkerId) -> WorkerFiles {
        WorkerFiles(self.records.join(id.to_string()))
    }

    fn track(&self, id: WorkerId, header: Header) -> Watch {
        let (controls, receiver) = unbounded_channel();
        let same_boot = header.boot_id == self.boot_id;
        let gpus = self.gpus.clone().filter(|_| !header.gpus.is_empty());
        lock(&self.workers).insert(id, Handle { header, controls });
        Watch {
            id,
            files: self.files(id),
            controls: receiver,
            early: Vec::new(),
            reports: self.reports.clone(),
            gpus,
            same_boot,
            term: self.term.clone(),
        }
    }

    /// Returns why memory requests are not enforced, or `None` if they are.
    pub(crate) fn cgroup_error(&self) -> Option<String> {
        self.cgroups().memory.err()
    }

    pub(crate) fn cgroups(&self) -> Parents {
        self.launcher.cgroups()
    }

    /// Returns the path of a worker's log. The file is created at the worker's first output.
    fn log_path(&self, worker: WorkerId) -> PathBuf {
        self.logs.join(worker.job.serial().to_string()).join(format!("{worker}.log"))
    }

    /// Lets the workers that are bound to CPUs which are all busy use the others too.
    pub(crate) fn unbind_crowded(&self, are_busy: impl Fn(&[usize]) -> bool) {
        let mut crowded = Vec::new();
        for (&id, Handle { header, .. }) in lock(&self.workers).iter_mut() {
            if !header.cpus.is_empty() && are_busy(&header.cpus) {
                crowded.push((id, std::mem::take(&mut header.cpus)));
            }
        }
        for (id, cpus) in crowded {
            if let Some(supervisor) = self.files(id).read().ok().and_then(|record| record.supervisor) {
                crate::affinity::unbind(supervisor, &cpus);
            }
        }
    }

    pub(crate) fn has_workers(&self) -> bool {
        !lock(&self.workers).is_empty()
    }

    /// Returns each worker's CPU seconds and memory. Containers are left out, since their processes may be a daemon's
    /// children.
    pub(crate) fn consumption(&self) -> Vec<(WorkerId, (f64, u64))> {
        let plain: Vec<_> = lock(&self.workers)
            .iter()
            .filter(|(_, handle)| handle.header.container.is_none())
            .map(|(&id, _)| id)
            .collect();
        let (workers, roots): (Vec<WorkerId>, Vec<_>) =
            plain.into_iter().filter_map(|id| Some((id, self.files(id).read().ok()?.supervisor?))).unzip();
        let found = workers.into_iter().zip(crate::processes::consumption(&roots));
        found.filter_map(|(worker, usage)| Some((worker, usage?))).collect()
    }

    /// Sends a control line, and returns whether the worker is known. A worker that has ended ignores the line.
    fn send(&self, worker: WorkerId, control: Control) -> bool {
        lock(&self.workers).get(&worker).map(|handle| _ = handle.controls.send(control)).is_some()
    }

    fn report_end(&self, worker: WorkerId, end: WorkerEnd) {
        _ = self.reports.send(Report::Ended { worker, at: allot_executor::now(), end });
    }
}

impl Executor for LocalExecutor {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "local",
            runs_on_host: true,
            allows_pretend_nodes: true,
            has_private_ports: false,
            sees_gpus: self.gpus.is_some(),
            log_poll_interval: Duration::from_millis(1),
        }
    }

    fn status(&self) -> ExecutorStatus {
        let container_runtime = lock(&self.settings).container_runtime.clone();
        let uid = rustix::process::geteuid().as_raw();
        ExecutorStatus {
            runs_images: container_runtime.is_some(),
            container_runtime,
            enforces_memory: self.cgroup_error().is_none(),
            shared_folders: Vec::new(),
            shared_account: (!host::is_root()).then(|| host::account_name(uid).unwrap_or(format!("#{uid}"))),
        }
    }

    fn configure(&self, settings: &Arc<ExecutorSettings>, layout: &Layout) {
        let is_in_layout = layout.nodes().next().is_some_and(|(_, node)| !node.declared);
        if let Some(watch) = self.gpus.as_ref().filter(|_| is_in_layout && !lock(&self.settings).is_in_layout) {
            watch.repeat_faults();
        }
        let own = &settings.local;
        *lock(&self.settings) = Settings {
            container_runtime: own.container_runtime.clone().and_then(|runtime| runtime.0),
            log_limit: own.log_limit.as_ref().map_or(limits::DEFAULT_LOG_BYTES, |limit| limit.0),
            storage: own.storage.clone(),
            is_in_layout,
            hide_gpus: Some(own.hide_gpus.clone()),
            pretend: layout.nodes().next().is_some_and(|(_, node)| node.declared),
        };
    }

    fn diagnose(self: Arc<Self>) -> BoxFuture<'static, Vec<Check>> {
        Box::pin(async { spawn_blocking(move || crate::doctor::diagnose(&self)).await.unwrap_or_default() })
    }

    fn machines(&self, settings: &Arc<ExecutorSettings>, _: &Cell) -> Result<Vec<Machine>, Refusal> {
        let Some(watch) = &self.gpus else { return Ok(vec![self.machine.clone()]) };
        let hidden = &settings.local.hide_gpus;
        // A GPU that has gone since it was hidden must not keep the server from starting.
        if lock(&self.settings).hide_gpus.as_ref().is_some_and(|in_force| in_force != hidden) {
            watch.gpus.check_names(Words::of(hidden))?;
        }
        Ok(vec![self.machine.clone().with_devices(watch.gpus.devices(hidden.as_ref().map(Words::as_slice)))])
    }

    fn foreign_use(&self) -> Vec<ForeignUse> {
        self.gpus.as_ref().map(|watch| self.find_foreign_use(watch)).unwrap_or_default()
    }

    fn check<'a>(&'a self, job: Candidate<'a>) -> BoxFuture<'a, Result<Checked, CheckError>> {
        Box::pin(async move { Ok(block_in_place(|| self.check_launchable(job))?) })
    }

    /// Only the first job whose memory request cannot be enforced is told so.
    fn warning_for(&self, job: &JobStatus) -> Option<String> {
        let error = self.cgroup_error().filter(|_| job.facts.size.memory > 0 && job.image.is_none())?;
        if self.warned_of_cgroups.swap(true, Ordering::Relaxed) {
            return None;
        }
        Some(format!(
            "memory requests are counted but not enforced, since no cgroup can be made ({error}); to enforce them, \
             {CGROUP_REMEDY}"
        ))
    }

    /// The default folder is in the state folder, which other accounts cannot enter.
    fn storage(&self, workspace: &str, run_as: &RunAs) -> Option<String> {
        let configured = lock(&self.settings).storage.get(workspace).cloned();
        configured.or_else(|| {
            let default =
                Some(self.storage.join(workspace)).filter(|_| *run_as == RunAs::Server || !host::is_root())?;
            (default.is_dir() || create_privately(&default).is_ok())
                .then_some(default)?
                .into_os_string()
                .into_string()
                .ok()
        })
    }

    fn ensure_running(&self, launch: Launch) {
        self.launch(launch);
    }

    fn probe(&self, launch: Launch) {
        self.probe_launch(launch);
    }

    fn adopted_workers(&self) -> Option<Vec<WorkerId>> {
        Some(lock(&self.workers).keys().copied().collect())
    }

    fn knows(&self, worker: WorkerId) -> bool {
        lock(&self.workers).contains_key(&worker)
    }

    fn ensure_stopped(&self, worker: WorkerId, grace: Span, _: StopIntent) {
        if !self.send(worker, Control::Stop { grace }) {
            self.report_end(worker, WorkerEnd::NeverLaunched);
        }
    }

    fn ensure_warned(&self, worker: WorkerId) {
        self.send(worker, Control::Warn);
    }

    fn forget(&self, worker: WorkerId) {
        if lock(&self.workers).remove(&worker).is_some() {
            self.files(worker).remove();
        }
    }

    fn log_limit(&self) -> u64 {
        lock(&self.settings).log_limit
    }

    fn log_length(&self, worker: WorkerId) -> BoxFuture<'_, anyhow::Result<u64>> {
        Box::pin(async move { Ok(std::fs::metadata(self.log_path(worker)).map_or(0, |file| file.len())) })
    }

    fn read_log(&self, worker: WorkerId, offset: u64) -> BoxFuture<'_, anyhow::Result<Vec<u8>>> {
        let path = self.log_path(worker);
        Box::pin(async move { Ok(spawn_blocking(move || log_files::read_chunk(&path, offset)).await??) })
    }

    fn log_marks(&self, worker: WorkerId, bytes: std::ops::Range<u64>) -> BoxFuture<'_, anyhow::Result<Vec<LogMark>>> {
        let path = self.log_path(worker);
        Box::pin(async move { Ok(spawn_blocking(move || log_files::read_marks(&path, bytes)).await??) })
    }

    fn remove_some_logs(&self, root: JobId) -> BoxFuture<'_, anyhow::Result<bool>> {
        Box::pin(async move {
            match block_in_place(|| std::fs::remove_dir_all(self.logs.join(root.serial().to_string()))) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
                _ => Ok(false),
            }
        })
    }

    fn exec(&self, worker: WorkerId, command: Exec) -> BoxFuture<'_, anyhow::Result<Box<dyn Stream>>> {
        Box::pin(self.start_session(worker, command))
    }

    fn read_files<'a>(&'a self, worker: EndedWorker<'a>, path: &'a str) -> BoxFuture<'a, anyhow::Result<Chunks>> {
        Box::pin(async move { block_in_place(|| self.pack_files(worker.program, path)) })
    }

    fn send_input(&self, worker: WorkerId, input: Vec<u8>, is_last: bool) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(self.write_input(worker, input, is_last))
    }

    fn type_into(&self, worker: WorkerId, input: &[u8]) {
        for chunk in input.chunks(INPUT_BYTES_PER_LINE) {
            self.send(worker, Control::Input(chunk.to_vec()));
        }
    }

    fn resize_terminal(&self, worker: WorkerId, size: TerminalSize) {
        self.send(worker, Control::Resize(size));
    }

    fn connect(
        &self,
        worker: WorkerId,
        port: Option<u16>,
        run_as: RunAs,
    ) -> BoxFuture<'_, anyhow::Result<Box<dyn Stream>>> {
        let master_port = lock(&self.workers).get(&worker).map(|handle| handle.header.master_port);
        Box::pin(async move {
            let master_port = master_port.context("it does not run")?;
            Ok(Box::new(crate::listener::connect(port.unwrap_or(master_port), run_as).await?) as Box<dyn Stream>)
        })
    }

    fn sampler(self: Arc<Self>) -> Option<Box<dyn Sampler>> {
        let home = self.home.clone();
        Some(Box::new(LocalSampler::new(self, home)))
    }

    fn gpu_load(&self, gpu: u16) -> Option<u32> {
        self.gpus.as_ref()?.gpus.load(gpu)
    }
}
