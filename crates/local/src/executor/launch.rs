//! Checking that a job can be launched, and building a [`LaunchSpec`] for each worker's supervisor.

use std::path::{Path, PathBuf};

use allot_core::directive::Report;
use allot_core::job::{Kind, Rejection, WorkerEnd};
use allot_core::refusal::quoted;
use allot_core::resources::Resources;
use allot_core::units::WHOLE;
use allot_core::{Refusal, RefusalKind, Span, Time, WorkerId, refuse};
use allot_executor::{
    Candidate, Checked, Executor, Launch, LaunchWorker, MASTER_PORTS, STORAGE_IN_CONTAINER, STORAGE_VARIABLE, agent,
    lock,
};

use super::{GpuWatch, LocalExecutor};
use crate::account::{Account, with_file_access_of};
use crate::cgroup::Rule;
use crate::container::{self, Container, Rootless};
use crate::protocol::{Header, LaunchSpec, VERSION};
use crate::{affinity, log_files, output_file, program, variables};

/// How long a job waits for a path or an account to come back, before it is taken to have gone for good.
const MOUNT_TIMEOUT: Span = Span::secs(3600);

impl LocalExecutor {
    pub(super) fn check_launchable(&self, job: Candidate) -> Result<Checked, Refusal> {
        let Candidate { workspace, program, environment, starts_later, gang: _ } = job;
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
        with_file_access_of(account.as_ref(), || {
            let folder = program.workdir.clone().unwrap_or_else(|| variables::default_folder(account.as_ref()));
            let is_snapshot = program.snapshot.is_some();
            let folder = if is_snapshot { program::snapshot_base(folder, account.as_ref())? } else { folder };
            // A job from another machine has its output beside its snapshot.
            let has_moved = is_snapshot && program.workdir.as_ref() != Some(&folder);
            if let Some(output) = program.output.as_ref().filter(|_| !has_moved && !starts_later) {
                output_file::check(&Path::new(&folder).join(output).to_string_lossy())?;
            }
            let is_in_snapshot = is_snapshot && program.argv[0].contains('/') && !program.argv[0].starts_with('/');
            let located = program::check_folder(&folder).and_then(|()| match program.image {
                None if is_in_snapshot || program.is_agent => Ok(None),
                Some(_) => Ok(None),
                None => program::locate(&program.argv[0], search_path.as_deref(), &folder).map(Some),
            });
            let located = if starts_later { located.unwrap_or_default() } else { located? };
            let script = program::script(&program.argv, &folder)
                .filter(|_| program.image.is_none() && !is_snapshot && !program.is_agent);
            let snapshot_base = is_snapshot.then_some(folder);
            let folders =
                [snapshot_base.clone().or(program.workdir.clone()), storage].map(|folder| folder.map(PathBuf::from));
            let paths = folders.into_iter().chain([located, script]).flatten().filter(|path| path.exists());
            let required_paths = paths.filter_map(|path| path.into_os_string().into_string().ok()).collect();
            Ok(Checked { required_paths, snapshot_base })
        })
    }

    /// Returns the attempt's port if one of its workers is known, and otherwise a free port.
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

    /// Returns a port that no other attempt has and nothing listens on.
    fn free_port(&self, other_than: Option<u16>) -> Option<u16> {
        let workers = lock(&self.workers);
        // A random start keeps two servers on one host apart.
        let start = getrandom::u32().ok()? as usize % MASTER_PORTS.len();
        let is_free = |&port: &u16| {
            other_than != Some(port)
                && workers
                    .values()
                    .all(|handle| handle.header.master_port != port && handle.header.spare_port != Some(port))
                && std::net::TcpListener::bind(("127.0.0.1", port)).is_ok()
        };
        MASTER_PORTS.cycle().skip(start).take(MASTER_PORTS.len()).find(is_free)
    }

    /// Enters a worker's cgroups and CPUs in its header, and returns the rules on those cgroups.
    fn confine(&self, header: &mut Header, worker: &LaunchWorker, gpus: Option<&GpuWatch>) -> Vec<(PathBuf, Rule)> {
        let Resources { cpu, memory, .. } = worker.demand.size;
        let parents = self.launcher.cgroups();
        let wanted = [
            (parents.memory, (memory > 0).then_some(Rule::Memory(memory))),
            (parents.cpu, Some(Rule::Cpu(cpu))),
            (parents.devices, gpus.and_then(|watch| watch.gpus.files_of_others(worker.gpus)).map(Rule::Deny)),
        ];
        let rules: Vec<_> =
            wanted.into_iter().filter_map(|(parent, rule)| Some((parent.ok()?.join(&header.tag), rule?))).collect();
        for (group, rule) in &rules {
            if matches!(rule, Rule::Memory(_)) {
                header.cgroup = Some(group.clone());
            } else if !header.cgroups().any(|other| other == group) {
                header.other_cgroups.push(group.clone());
            }
        }
        if let Some(watch) = gpus {
            header.cpus = affinity::choose(watch.gpus.cpus_near(worker.gpus), cpu.div_ceil(WHOLE));
        }
        rules
    }

    fn launch_spec(
        &self,
        launch: &Launch,
        worker: &LaunchWorker,
        account: Option<Account>,
        master_port: u16,
    ) -> Result<LaunchSpec, Refusal> {
        let id = launch.id(worker);
        let settings = lock(&self.settings).clone();
        let program = launch.program;
        let files = self.files(id);
        let memory = worker.demand.size.memory;
        let name = format!("allot-{}-{id}", self.instance);
        let gpus = worker.gpus.to_vec();
        let mut header = Header {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            tag: name.clone(),
            master_port,
            spare_port: (launch.job.spec.kind == Kind::Notebook).then(|| self.free_port(Some(master_port))).flatten(),
            gpus,
            calls_back: true,
            ..Header::default()
        };
        let mut argv = program.argv.clone();
        let mut storage = self.storage(&launch.job.spec.workspace, &program.run_as);
        let real_gpus = self.gpus.as_deref().filter(|_| !settings.pretend);
        // A runtime that is not a user's own puts its container in cgroups of its own, with only the GPUs that it is told.
        let is_in_our_cgroups = program.image.is_none() || account.is_some();
        let rules = if is_in_our_cgroups { self.confine(&mut header, worker, real_gpus) } else { Vec::new() };
        let names = |is_fenced| match real_gpus {
            Some(watch) => watch.gpus.names(worker.gpus, is_fenced, watch.has_faults()),
            None if is_fenced => (0..worker.gpus.len()).map(|place| place.to_string()).collect(),
            None => worker.gpus.iter().map(u16::to_string).collect(),
        };
        let devices = names(program.image.is_some() || rules.iter().any(|(_, rule)| matches!(rule, Rule::Deny(_))));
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
            let gpus = if settings.pretend { Vec::new() } else { names(false) };
            argv = container.argv(
                image,
                launch,
                &files.env_file(&container),
                &gpus,
                worker.demand.size,
                storage.as_deref(),
            );
            header.container = Some(container);
            storage = storage.map(|_| STORAGE_IN_CONTAINER.to_owned());
        }
        let mut variables = variables::for_worker(launch, worker, &header, &devices, account.as_ref());
        variables.extend(storage.map(|folder| (STORAGE_VARIABLE.to_owned(), folder)));
        let mut scratch = None;
        if program.is_agent {
            let unguessable = getrandom::u64().map_err(|error| Refusal::invalid(error.to_string()))?;
            let folder = format!("/tmp/allot-{id}-{unguessable:016x}");
            scratch = header.container.is_none().then(|| PathBuf::from(&folder));
            variables.insert(agent::SCRATCH.to_owned(), folder);
            variables.extend(header.container.as_ref().map(|_| (agent::OWN_HOSTS.to_owned(), "1".to_owned())));
        }
        let in_folder = |path: &String| {
            let base = program.workdir.clone().unwrap_or_else(|| variables::default_folder(account.as_ref()));
            Path::new(&base).join(path).to_string_lossy().into_owned()
        };
        Ok(LaunchSpec {
            output: program.output.as_ref().map(in_folder),
            reads_input: program.reads_input && worker.number == 0,
            separate_stderr: program.separate_stderr,
            is_exec: false,
            scratch,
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
            rules,
            memory,
        })
    }

    pub(super) fn launch(&self, launch: Launch) {
        let port = self.master_port(&launch);
        let account = Account::of(&launch.program.run_as);
        let unwritable = self.unwritable_folder();
        for worker in &launch.workers {
            let id = launch.id(worker);
            if self.knows(id) {
                continue;
            }
            let end = match (port, account.clone()) {
                _ if worker.has_started => WorkerEnd::Lost("no trace of its process is left".to_owned()),
                _ if let Some(cause) = unwritable.clone() => {
                    WorkerEnd::Refused(Rejection { cause, is_temporary: true })
                }
                (None, _) => WorkerEnd::LaunchFault("no port is free for MASTER_PORT".to_owned()),
                // The directory of users may be slow to come up.
                (_, Err(Refusal { kind: RefusalKind::Invalid, message, .. })) => {
                    WorkerEnd::Refused(Rejection { cause: message, is_temporary: true })
                }
                (Some(port), account) => match account
                    .and_then(|account| self.launch_spec(&launch, worker, account, port))
                {
                    Err(refusal) => WorkerEnd::Unlaunchable { code: container::RUNTIME_FAILED, cause: refusal.message },
                    Ok(spec) => {
                        // A database that was restored from a backup may have forgotten a run with the same id.
                        if std::fs::remove_file(&spec.log).is_ok() {
                            _ = std::fs::remove_file(log_files::marks_path(&spec.log));
                        }
                        let preparation = self.preparation(&launch.job.spec.user, launch.program, spec.account.clone());
                        let watch = self.track(id, spec.header.clone());
                        let turns = lock(&self.pacing).turns_of(&launch.job.spec);
                        self.term.spawn(watch.launch(self.launcher.clone(), turns, spec, preparation));
                        continue;
                    }
                },
            };
            self.report_end(id, end);
        }
    }

    pub(super) fn probe_launch(&self, launch: Launch) {
        let job = launch.job.id;
        let program = launch.program.clone();
        let reports = self.reports.clone();
        let refused_at = launch.job.attempts.last().map_or(Time(0), |attempt| attempt.started);
        let is_temporary = allot_executor::now() - refused_at.max(self.opened) < MOUNT_TIMEOUT;
        if let Some(cause) = self.unwritable_folder() {
            _ = reports.send(Report::Probed(job, Err(Rejection { cause, is_temporary: true })));
            return;
        }
        // A file system that is unavailable may block for ever.
        tokio::task::spawn_blocking(move || {
            let account = Account::of(&program.run_as).map_err(|refusal| refusal.message);
            let found = account.and_then(|account| {
                program::check_required(&program.required_paths, account.as_ref()).map_err(|rejection| rejection.cause)
            });
            _ = reports.send(Report::Probed(job, found.map_err(|cause| Rejection { cause, is_temporary })));
        });
    }
}
