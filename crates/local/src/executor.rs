//! The server's side: which workers exist, and turning launches into briefs for supervisors.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use allot_core::executor::{
    Environment, Executor, Launch, LaunchWorker, MASTER_PORTS, Program, Report, RunAs, STORAGE_IN_CONTAINER,
    STORAGE_VARIABLE, TerminalSize,
};
use allot_core::job::{Kind, Rejection, WorkerEnd};
use allot_core::refusal::quoted;
use allot_core::{JobId, Refusal, RefusalKind, Span, Time, WorkerId, refuse};
use allot_lease::{Term, lock};
use rustix::fs::Access;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::account::{Account, is_root, look_as};
use crate::census::{self, Supervisor};
use crate::cgroup::CGROUP_REMEDY;
use crate::container::{self, Container, Rootless};
use crate::launcher::Launcher;
use crate::protocol::{Brief, Control, Entry, Header, Record, VERSION, WorkerFiles, create_privately};
use crate::watch::Watch;
use crate::{program, variables};

/// Small enough that a line of them is written to the control pipe in one piece.
const INPUT_BYTES_PER_LINE: usize = 512;
/// How long a job waits for a path or an account to come back, before it is taken to have gone for good.
const MOUNT_PATIENCE: Span = Span::secs(3600);

#[derive(Clone, Default)]
pub struct Settings {
    pub container_runtime: Option<String>,
    pub log_limit: u64,
    /// By workspace.
    pub storage: BTreeMap<String, String>,
    /// The nodes are pretend ones, so there are no devices to give to containers.
    pub pretend: bool,
}

/// Of one worker, at one moment.
pub struct Reading {
    pub worker: WorkerId,
    /// Since its start.
    pub cpu_seconds: f64,
    pub memory: u64,
}

struct Handle {
    header: Header,
    controls: UnboundedSender<Control>,
}

pub struct LocalExecutor {
    records: PathBuf,
    logs: PathBuf,
    storage: PathBuf,
    instance: String,
    boot_id: String,
    opened: Time,
    warned_of_cgroups: AtomicBool,
    settings: Mutex<Settings>,
    /// Every worker from its launch until its end is stored.
    workers: Mutex<BTreeMap<WorkerId, Handle>>,
    launcher: Arc<Launcher>,
    reports: UnboundedSender<Report>,
    term: Term,
}

/// That of the last job that has left a log or a worker in a home, under any database.
pub fn last_serial(home: &Path) -> u64 {
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let traces =
        ["logs", "workers"].into_iter().flat_map(|name| entries(home.join(name))).flat_map(|it| entries(it.path()));
    traces.filter_map(|it| it.file_name().to_str()?.split(['.', '_']).next()?.parse().ok()).max().unwrap_or(0)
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
    pub fn open(
        home: &Path,
        instance: &str,
        launcher: Launcher,
        reports: UnboundedSender<Report>,
        term: Term,
    ) -> io::Result<LocalExecutor> {
        let executor = LocalExecutor {
            records: home.join("workers").join(instance),
            logs: home.join("logs").join(instance),
            storage: home.join("storage"),
            instance: instance.to_owned(),
            boot_id: allot_lease::boot_id()?,
            opened: allot_lease::now(),
            warned_of_cgroups: AtomicBool::new(false),
            settings: Mutex::default(),
            workers: Mutex::default(),
            launcher: launcher.into(),
            reports,
            term,
        };
        create_privately(&executor.records)?;
        let (own, mut found) = (std::fs::canonicalize(&executor.records)?, BTreeMap::new());
        for supervisor in census::supervisors() {
            let id = supervisor.record.file_name().and_then(|name| WorkerId::parse(name.to_str()?));
            let (Some(id), Some(folder)) = (id, supervisor.record.parent()) else { continue };
            if folder == own {
                found.insert(id, supervisor);
            } else if folder.parent() == own.parent() {
                // This server could not see them, and would give their room away.
                return Err(io::Error::other(
                    "some still run for another database; start with that --database, or let them end",
                ));
            } else if executor.files(id).read().is_ok_and(|record| record.supervisor == Some(supervisor.process)) {
                return Err(io::Error::other(format!(
                    "this is a copy, and job {} is still running for the original in {}, whose jobs would run twice; \
                     start the copy on another machine, or once those jobs have ended",
                    id.job,
                    folder.ancestors().nth(2).unwrap_or(folder).display()
                )));
            }
        }
        found.iter().try_for_each(|(&id, supervisor)| executor.restore_record(id, supervisor))?;
        for entry in std::fs::read_dir(&executor.records)? {
            if let Some(id) = entry?.file_name().to_str().and_then(WorkerId::parse) {
                executor.adopt(id, found.get(&id))?;
            }
        }
        Ok(executor)
    }

    /// Writes what can be known of a running worker whose record has been deleted.
    fn restore_record(&self, id: WorkerId, supervisor: &Supervisor) -> io::Result<()> {
        if self.files(id).0.exists() {
            return Ok(());
        }
        let main = crate::processes::family(|stat| stat.parent == supervisor.process.pid).into_iter().min();
        let variable = |name| main.and_then(|main| main.variable(name)).unwrap_or_default();
        let header = Header {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            tag: format!("allot-{}-{id}", self.instance),
            master_port: variable("MASTER_PORT").parse().unwrap_or_default(),
            gpus: variable("CUDA_VISIBLE_DEVICES").split(',').filter_map(|gpu| gpu.parse().ok()).collect(),
            ..Header::default()
        };
        let entries = [Entry::Header(header), Entry::Launching(Some(supervisor.process)), Entry::Started(main)];
        entries.iter().try_for_each(|entry| self.files(id).append(entry).map(drop))
    }

    fn adopt(&self, id: WorkerId, supervisor: Option<&Supervisor>) -> io::Result<()> {
        let header = self.files(id).read()?.header;
        if header.version > VERSION {
            return Err(io::Error::other(format!("worker {id} was started by a newer allot; run that version")));
        }
        if !self.track(id, header).adopt(supervisor) {
            self.forget(id);
        }
        Ok(())
    }

    /// The running workers whose records have been deleted.
    pub fn unrecorded_workers(&self) -> Vec<WorkerId> {
        let own = std::fs::canonicalize(self.records.ancestors().nth(2).unwrap_or(&self.records)).unwrap_or_default();
        let gone = census::supervisors().into_iter().filter(|it| it.record.starts_with(&own) && !it.record.exists());
        gone.filter_map(|it| WorkerId::parse(it.record.file_name()?.to_str()?)).collect()
    }

    /// Why no log or no record could be written just now. A full disk is dealt with elsewhere.
    pub fn unwritable_folder(&self) -> Option<String> {
        unwritable([&self.logs, &self.records])
    }

    fn files(&self, id: WorkerId) -> WorkerFiles {
        WorkerFiles(self.records.join(id.to_string()))
    }

    fn track(&self, id: WorkerId, header: Header) -> Watch {
        let (controls, receiver) = unbounded_channel();
        let same_boot = header.boot_id == self.boot_id;
        lock(&self.workers).insert(id, Handle { header, controls });
        Watch {
            id,
            files: self.files(id),
            controls: receiver,
            reports: self.reports.clone(),
            same_boot,
            term: self.term.clone(),
        }
    }

    pub fn configure(&self, settings: Settings) {
        *lock(&self.settings) = settings;
    }

    /// Why memory requests are not enforced.
    pub fn cgroup_obstacle(&self) -> Option<String> {
        self.launcher.cgroups().err()
    }

    pub fn log_limit(&self) -> u64 {
        lock(&self.settings).log_limit
    }

    /// The file appears with the worker's first output.
    pub fn log_path(&self, worker: WorkerId) -> PathBuf {
        self.logs.join(worker.job.serial().to_string()).join(format!("{worker}.log"))
    }

    /// Of a job, or of all of an array's members.
    pub fn remove_logs(&self, root: JobId) -> io::Result<()> {
        match std::fs::remove_dir_all(self.logs.join(root.serial().to_string())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// The folder that a workspace's jobs share. The usual one is in the state folder, which other accounts cannot enter.
    pub fn storage(&self, workspace: &str, run_as: &RunAs) -> Option<String> {
        let stated = lock(&self.settings).storage.get(workspace).cloned();
        stated.or_else(|| {
            let usual = Some(self.storage.join(workspace)).filter(|_| *run_as == RunAs::Server || !is_root())?;
            (usual.is_dir() || create_privately(&usual).is_ok()).then_some(usual)?.into_os_string().into_string().ok()
        })
    }

    /// The port in a worker's `MASTER_PORT`.
    pub fn port(&self, worker: WorkerId) -> Option<u16> {
        lock(&self.workers).get(&worker).map(|handle| handle.header.master_port)
    }

    /// The records of our workers on a GPU.
    pub(crate) fn records_on(&self, gpu: u16) -> Vec<Record> {
        let on_it: Vec<WorkerId> = lock(&self.workers)
            .iter()
            .filter(|(_, handle)| handle.header.gpus.contains(&gpu))
            .map(|(&id, _)| id)
            .collect();
        on_it.into_iter().map(|id| self.files(id).read().unwrap_or_default()).collect()
    }

    pub fn workers(&self) -> Vec<WorkerId> {
        lock(&self.workers).keys().copied().collect()
    }

    pub fn has_workers(&self) -> bool {
        !lock(&self.workers).is_empty()
    }

    /// Of the workers that are not containers, whose processes may be a daemon's children.
    pub fn readings(&self) -> Vec<Reading> {
        let plain = Vec::from_iter(
            lock(&self.workers).iter().filter(|(_, it)| it.header.container.is_none()).map(|(&id, _)| id),
        );
        let (workers, roots): (Vec<WorkerId>, Vec<_>) =
            plain.into_iter().filter_map(|id| Some((id, self.files(id).read().ok()?.supervisor?))).unzip();
        let found = workers.into_iter().zip(crate::processes::consumption(&roots));
        found
            .filter_map(|(worker, it)| it.map(|(cpu_seconds, memory)| Reading { worker, cpu_seconds, memory }))
            .collect()
    }

    pub fn type_into(&self, worker: WorkerId, input: &[u8]) {
        input.chunks(INPUT_BYTES_PER_LINE).for_each(|chunk| _ = self.send(worker, Control::Input(chunk.to_vec())));
    }

    pub fn resize_terminal(&self, worker: WorkerId, size: TerminalSize) {
        self.send(worker, Control::Resize(size));
    }

    /// Returns whether the worker is known. One that has ended takes no notice.
    fn send(&self, worker: WorkerId, control: Control) -> bool {
        lock(&self.workers).get(&worker).map(|handle| _ = handle.controls.send(control)).is_some()
    }

    fn report_end(&self, worker: WorkerId, end: WorkerEnd) {
        _ = self.reports.send(Report::Ended { worker, at: allot_lease::now(), end });
    }

    /// The attempt's port if one of its workers is known, else one that no other attempt has and nothing listens on.
    fn master_port(&self, launch: &Launch) -> Option<u16> {
        let workers = lock(&self.workers);
        let [first, last] =
            [0, u32::MAX].map(|worker| WorkerId { job: launch.job.id, attempt: launch.attempt, worker });
        if let Some((_, sibling)) = workers.range(first..=last).next() {
            return Some(sibling.header.master_port);
        }
        drop(workers);
        self.free_port(None)
    }

    fn free_port(&self, other_than: Option<u16>) -> Option<u16> {
        let workers = lock(&self.workers);
        // A random start keeps two servers on one host apart.
        let start = getrandom::u32().ok()? as usize % MASTER_PORTS.len();
        let is_free = |&port: &u16| {
            other_than != Some(port)
                && workers.values().all(|it| it.header.master_port != port && it.header.spare_port != Some(port))
                && std::net::TcpListener::bind(("127.0.0.1", port)).is_ok()
        };
        MASTER_PORTS.cycle().skip(start).take(MASTER_PORTS.len()).find(is_free)
    }

    /// Where memory requests are not enforced, the first call says so.
    pub fn memory_warning(&self) -> Option<String> {
        let error = self.cgroup_obstacle().filter(|_| !self.warned_of_cgroups.swap(true, Ordering::Relaxed))?;
        Some(format!(
            "memory requests are counted but not enforced, since no cgroup can be made ({error}); to enforce them, \
             {CGROUP_REMEDY}"
        ))
    }

    fn brief(
        &self,
        launch: &Launch,
        worker: &LaunchWorker,
        account: Option<Account>,
        master_port: u16,
    ) -> Result<Brief, Refusal> {
        let id = launch.id(worker);
        let settings = lock(&self.settings).clone();
        let (program, files, memory) = (launch.program, self.files(id), worker.demand.size.memory);
        let name = format!("allot-{}-{id}", self.instance);
        let gpus = worker.gpus.to_vec();
        let mut header = Header {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            tag: name.clone(),
            master_port,
            spare_port: (launch.job.spec.kind == Kind::Notebook).then(|| self.free_port(Some(master_port))).flatten(),
            gpus,
            ..Header::default()
        };
        let (mut argv, mut devices) = (program.argv.clone(), header.gpus.clone());
        let mut storage = self.storage(&launch.job.spec.workspace, &program.run_as);
        if memory > 0 && (program.image.is_none() || account.is_some()) {
            header.cgroup = self.launcher.cgroups().ok().map(|parent| parent.join(&name));
        }
        if let Some(image) = &program.image {
            container::check(
                settings.container_runtime.as_deref(),
                image,
                program,
                launch.environment,
                account.is_some(),
            )?;
            let unguessable = getrandom::u64().map_err(|error| Refusal::invalid(error.to_string()))?;
            let env_file = format!("/tmp/{name}-{unguessable:016x}.env").into();
            let rootless = account.clone().map(|account| Rootless { account, env_file }.into());
            let container = Container { runtime: settings.container_runtime.unwrap_or_default(), name, rootless };
            let gpus = if settings.pretend { &[] } else { &*devices };
            argv = container.argv(image, launch, &files.env_file(&container), gpus, memory, storage.as_deref());
            (header.container, storage) = (Some(container), storage.map(|_| STORAGE_IN_CONTAINER.to_owned()));
            // A container sees only its own GPUs, numbered from 0.
            devices = (0..devices.len() as u16).collect();
        }
        let mut variables = variables::for_worker(launch, worker, &header, &devices, account.as_ref());
        variables.extend(storage.map(|folder| (STORAGE_VARIABLE.to_owned(), folder)));
        Ok(Brief {
            variables,
            account,
            workdir: program.workdir.clone(),
            terminal: program.terminal,
            umask: program.umask,
            limits: program.limits,
            signalling: program.signalling,
            required_paths: program.required_paths.clone(),
            grace: launch.grace,
            not_after: Time(0),
            log: self.log_path(id),
            log_limit: settings.log_limit,
            files,
            header,
            argv,
            memory,
        })
    }
}

impl Executor for LocalExecutor {
    fn check(
        &self,
        workspace: &str,
        program: &Program,
        environment: &Environment,
        later: bool,
    ) -> Result<Vec<String>, Refusal> {
        if let Some(folder) = program.workdir.as_ref().filter(|folder| !folder.starts_with('/')) {
            refuse!(
                Invalid,
                "`workdir` {} is relative, and the server cannot know to what; give a full path",
                quoted(folder)
            );
        }
        if let Some(cause) = self.unwritable_folder() {
            refuse!(Conflict, "{cause}, so this job's output would be lost; mend that folder");
        }
        let account = Account::of(&program.run_as)?;
        if let Some(image) = &program.image {
            let runtime = lock(&self.settings).container_runtime.clone();
            container::check(runtime.as_deref(), image, program, environment, account.is_some())?;
        }
        let search_path = variables::search_path(program, environment, account.as_ref());
        let storage = lock(&self.settings).storage.get(workspace).cloned();
        look_as(account.as_ref(), || {
            let folder = program.workdir.clone().unwrap_or_else(|| variables::usual_folder(account.as_ref()));
            let located = program::check_folder(&folder).and_then(|()| match program.image {
                Some(_) => Ok(None),
                None => program::locate(&program.argv[0], search_path.as_deref(), &folder).map(Some),
            });
            let located = if later { located.unwrap_or_default() } else { located? };
            let script = program::script(&program.argv, &folder).filter(|_| program.image.is_none());
            let folders = [program.workdir.clone(), storage].map(|folder| folder.map(PathBuf::from));
            let paths = folders.into_iter().chain([located, script]).flatten().filter(|path| path.exists());
            Ok(paths.filter_map(|path| path.into_os_string().into_string().ok()).collect())
        })
    }

    fn ensure_running(&self, launch: Launch) {
        let (port, account) = (self.master_port(&launch), Account::of(&launch.program.run_as));
        let unwritable = self.unwritable_folder();
        for worker in &launch.workers {
            let id = launch.id(worker);
            if self.knows(id) {
                continue;
            }
            let end = match (port, account.clone()) {
                _ if worker.has_started => WorkerEnd::Lost("no trace of its process is left".to_owned()),
                _ if let Some(cause) = unwritable.clone() => WorkerEnd::Refused(Rejection { cause, passing: true }),
                (None, _) => WorkerEnd::LaunchFault("no port is free for MASTER_PORT".to_owned()),
                // The directory of users may be slow to come up.
                (_, Err(Refusal { kind: RefusalKind::Invalid, message, .. })) => {
                    WorkerEnd::Refused(Rejection { cause: message, passing: true })
                }
                (Some(port), account) => match account.and_then(|account| self.brief(&launch, worker, account, port)) {
                    Err(refusal) => WorkerEnd::Unlaunchable { code: container::RUNTIME_FAILED, cause: refusal.message },
                    Ok(brief) => {
                        // A database that was restored from a backup may have forgotten a run with the same id.
                        _ = std::fs::remove_file(&brief.log);
                        self.term.spawn(self.track(id, brief.header.clone()).launch(self.launcher.clone(), brief));
                        continue;
                    }
                },
            };
            self.report_end(id, end);
        }
    }

    fn probe(&self, launch: Launch) {
        let (job, program, reports) = (launch.job.id, launch.program.clone(), self.reports.clone());
        let refused_at = launch.job.attempts.last().map_or(Time(0), |attempt| attempt.started);
        let passing = allot_lease::now() - refused_at.max(self.opened) < MOUNT_PATIENCE;
        if let Some(cause) = self.unwritable_folder() {
            _ = reports.send(Report::Probed(job, Err(Rejection { cause, passing: true })));
            return;
        }
        // A file system that is away may not answer at all.
        tokio::task::spawn_blocking(move || {
            let account = Account::of(&program.run_as).map_err(|refusal| refusal.message);
            let found = account.and_then(|account| {
                program::check_required(&program.required_paths, account.as_ref()).map_err(|rejection| rejection.cause)
            });
            _ = reports.send(Report::Probed(job, found.map_err(|cause| Rejection { cause, passing })));
        });
    }

    fn knows(&self, worker: WorkerId) -> bool {
        lock(&self.workers).contains_key(&worker)
    }

    fn ensure_stopped(&self, worker: WorkerId, grace: Span) {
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
}
