//! The Kubernetes [`Executor`]: it knows which workers exist, and runs a task for each.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allot_api::admin::Check;
use allot_core::cell::{Ask, Cell};
use allot_core::directive::Report;
use allot_core::job::{Job, Origin, Rejection, WorkerEnd};
use allot_core::layout::Layout;
use allot_core::machine::Machine;
use allot_core::resources::{Demand, Resources, Shape};
use allot_core::rules::Rules;
use allot_core::scheduler::Request;
use allot_core::units::WHOLE;
use allot_core::{JobId, Refusal, Span, Time, WorkerId};
use allot_executor::frames::Frame;
use allot_executor::*;
use anyhow::Context;
use futures_util::future::{BoxFuture, OptionFuture};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::sync::{Notify, watch};

use crate::cache::Cache;
use crate::client::{ApiError, ApiResult, Client, Connection, path, retry};
use crate::facts::dra::GPU_CLASS;
use crate::facts::{Key, Pod};
use crate::notices::{self, Notice};
use crate::reconcile::KubeReconciler;
use crate::sampler::KubeSampler;
use crate::setup::{CONTROL_FOLDER, Setup};
use crate::worker::{Copier, Desired, Gang, Keyboard, Plan, Worker};
use crate::{FINALIZER, Identity, Prometheus, Settings};

const REMOVE_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// The state that the executor's tasks and the reconciler share. No two of its locks are held at once, except that any
/// other may be taken while `cache` is held.
pub struct KubeState {
    pub client: Client,
    pub cache: Mutex<Cache>,
    /// Wakes the engine.
    pub changed: Notify,
    pub notices: mpsc::Sender<Notice>,
    pub reports: Reports,
    pub connections: allot_executor::Connections,
    pub logs: Arc<dyn LogStore>,
    pub archives: Arc<dyn ArchiveStore>,
    pub keyboards: Mutex<FxHashMap<WorkerId, Keyboard>>,
    pub images_without_shell: Mutex<FxHashSet<String>>,
    pub lessons: Mutex<crate::tenancy::Lessons>,
    /// The nodes that jobs wait for, once that is known.
    pub asks: watch::Sender<Option<Vec<Ask>>>,
    /// False from a start until the placeholders allow for it.
    pub placeholders_are_current: watch::Sender<bool>,
    pub autoscaler_error: Mutex<Option<String>>,
    pub prometheus: Option<Prometheus>,
    connection: Connection,
    /// The origin of each live job that consists of external pods.
    pub origins: Mutex<FxHashMap<JobId, Origin>>,
    /// The settings in force, as they were given and as they were resolved.
    settings: Mutex<Option<(Arc<ExecutorSettings>, Arc<Settings>)>>,
    /// The reasons why the cache cannot be trusted at the moment, by the watch or ping that reported each.
    outages: Mutex<BTreeMap<&'static str, String>>,
    /// Every worker from its launch until its end is stored.
    workers: Mutex<FxHashMap<WorkerId, watch::Sender<Desired>>>,
    /// The workers that are stopped with [`StopIntent::Final`].
    pub unwanted: Mutex<FxHashSet<WorkerId>>,
    /// The UIDs of the pods that are being removed.
    removing: Mutex<FxHashSet<String>>,
}

impl KubeState {
    pub fn settings(&self) -> Arc<Settings> {
        lock(&self.settings).as_ref().map(|(_, resolved)| resolved.clone()).unwrap_or_default()
    }

    /// Resolves settings. That reads every pod template, so the result for the settings in force is reused.
    pub fn resolve(&self, given: &Arc<ExecutorSettings>) -> Result<Arc<Settings>, Refusal> {
        let in_force = lock(&self.settings).clone();
        match in_force {
            Some((known, resolved)) if Arc::ptr_eq(&known, given) => Ok(resolved),
            _ => Settings::new(&given.kubernetes).map(Arc::new),
        }
    }

    /// Returns why nothing can be placed at the moment.
    pub fn unavailable(&self) -> Option<String> {
        self.unreachable().or_else(|| lock(&self.outages).values().next().cloned())
    }

    /// Returns the error if the API server does not answer.
    pub fn unreachable(&self) -> Option<String> {
        lock(&self.outages).get(crate::watch::PING).cloned()
    }

    /// Returns the cluster's nodes. A node that has left stays listed for as long as work may still be on it.
    pub fn machines(&self, settings: &Settings, cell: &Cell) -> Vec<Machine> {
        let cache = lock(&self.cache);
        let present = cache.machines(&settings.gpu_resource);
        let gone = cell
            .layout()
            .nodes()
            .filter(|(id, node)| !cache.nodes.contains_key(&node.machine.name) && cell.has_work(*id));
        present.chain(gone.map(|(_, node)| node.machine.clone())).collect()
    }

    /// Records or clears one source's reason to distrust the cache. The engine is woken when the last reason is
    /// cleared.
    pub fn set_outage(&self, source: &'static str, cause: Option<String>) {
        let mut outages = lock(&self.outages);
        match (outages.remove(source), &cause) {
            (None, Some(cause)) => tracing::warn!("nothing is placed on the cluster for now: {cause}"),
            (Some(_), None) if outages.is_empty() => {
                tracing::info!("the cluster can be used again");
                self.changed.notify_one();
            }
            _ => {}
        }
        if let Some(cause) = cause {
            outages.insert(source, cause);
        }
    }

    pub fn knows(&self, worker: WorkerId) -> bool {
        lock(&self.workers).contains_key(&worker)
    }

    /// Deletes a pod that no worker needs, and removes our finalizer from it.
    pub fn remove(self: &Arc<KubeState>, pod: Arc<Pod>) {
        if pod.deletion.is_some() && !pod.has_finalizer || !lock(&self.removing).insert(pod.uid.clone()) {
            return;
        }
        let shared = self.clone();
        self.client.term.spawn(async move {
            while let Some(error) = shared.try_to_remove(&pod).await.err().filter(|error| !error.is_gone()) {
                tracing::warn!("pod {} could not be removed, which will be tried again: {error}", pod.key);
                tokio::time::sleep(REMOVE_AGAIN_AFTER).await;
            }
            lock(&shared.removing).remove(&pod.uid);
        });
    }

    async fn try_to_remove(&self, pod: &Pod) -> ApiResult<()> {
        let client = &self.client;
        // A keeper that nobody lets go would use up all of its long grace period.
        if pod.deletion.is_none() || crate::worker::has_keeper(pod) && !pod.has_ended() {
            retry(|| client.delete_pod(pod, Time(0))).await?;
        }
        if pod.has_finalizer { self.lift_finalizer(&pod.key, &pod.uid).await } else { Ok(()) }
    }

    pub async fn lift_finalizer(&self, Key { namespace, name }: &Key, uid: &str) -> ApiResult<()> {
        let patch = json!({"metadata": {"uid": uid, "$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
        retry(|| self.client.patch(path("pods", namespace), name, patch.clone())).await
    }

    /// Lets go of an external pod whose result has been stored.
    pub fn let_go(self: &Arc<KubeState>, pod: Arc<Pod>) {
        let shared = self.clone();
        self.client.term.spawn(async move { _ = shared.lift_finalizer(&pod.key, &pod.uid).await });
    }
}

/// The arguments of [`KubeExecutor::open`].
pub struct KubeOptions {
    pub connection: Connection,
    pub identity: Identity,
    /// The database's location, unless several servers share it. It tells the original from a copy.
    pub holder: Option<String>,
    pub prometheus: Option<Prometheus>,
    pub logs: Arc<dyn LogStore>,
    pub archives: Arc<dyn ArchiveStore>,
    pub connections: allot_executor::Connections,
    pub reports: Reports,
    pub term: Term,
}

/// The executor that runs workers as pods.
pub struct KubeExecutor(pub(crate) Arc<KubeState>);

impl KubeExecutor {
    /// Starts the watches, and returns once they have listed the whole cluster.
    pub async fn open(options: KubeOptions) -> anyhow::Result<KubeExecutor> {
        let KubeOptions { connection, identity, holder, prometheus, logs, archives, connections, reports, term } =
            options;
        let (notices, to_post) = mpsc::channel(notices::QUEUE_CAPACITY);
        let shared = Arc::new(KubeState {
            client: Client::new(&connection, term.clone(), identity),
            cache: Mutex::default(),
            changed: Notify::new(),
            origins: Mutex::default(),
            settings: Mutex::default(),
            outages: Mutex::default(),
            workers: Mutex::default(),
            unwanted: Mutex::default(),
            removing: Mutex::default(),
            keyboards: Mutex::default(),
            images_without_shell: Mutex::default(),
            lessons: Mutex::default(),
            asks: watch::Sender::new(None),
            placeholders_are_current: watch::Sender::new(true),
            autoscaler_error: Mutex::default(),
            archives,
            connections,
            notices,
            reports,
            logs,
            prometheus,
            connection,
        });
        if let Some(holder) = holder {
            crate::lease::acquire(&shared, holder).await?;
        }
        crate::watch::start(&shared, &shared.connection.url).await?;
        term.spawn(notices::keep_posting(shared.clone(), to_post));
        term.spawn(crate::autoscaler::keep_showing(shared.clone(), shared.asks.subscribe()));
        Ok(KubeExecutor(shared))
    }

    /// Brings the stored log of an external pod up to date, and keeps it so. Our own pods' logs are always copied.
    async fn copy_log(&self, job: &Job, worker: WorkerId) {
        let Some(pod) = job.spec.origin.external_workers().get(worker.worker as usize) else { return };
        let desired = lock(&self.0.workers).get(&worker).cloned();
        if desired.as_ref().is_none_or(|desired| !desired.borrow().log) {
            let Some(pod) = lock(&self.0.cache).pod(&pod.into(), &pod.uid).cloned() else { return };
            Copier::new(self.0.clone(), worker, &pod).catch_up().await;
            if let Some(desired) = &desired {
                desired.send_modify(|desired| desired.log = true);
            }
        }
    }

    /// Forwards a pod's port through the API server, so it works from outside the cluster too.
    async fn forward_port(&self, worker: WorkerId, port: Option<u16>) -> anyhow::Result<Box<dyn Stream>> {
        let port = port.unwrap_or_else(|| crate::template::master_port(worker));
        let (key, _) = self.find(worker).context("it has no pod")?;
        let mut tunnel = self.0.pods(&key).portforward(&key.name, &[port]).await?;
        let stream = tunnel.take_stream(port).context("its port was not forwarded")?;
        let fault = tunnel.take_error(port);
        self.0.client.term.spawn(async move {
            _ = tokio::join!(OptionFuture::from(fault), tunnel.join());
        });
        Ok(Box::new(stream))
    }

    fn own_pod(&self, worker: WorkerId) -> anyhow::Result<Arc<Pod>> {
        lock(&self.0.cache).of_worker.get(&worker).and_then(|pods| pods.first().cloned()).context("it has no pod")
    }

    fn setup<'a>(
        &self,
        settings: &'a Settings,
        launch: &Launch,
    ) -> Result<(&'a crate::settings::Site, Setup), Refusal> {
        let site = settings.site(&launch.job.spec.workspace)?;
        let lacks_shell = |image| lock(&self.0.images_without_shell).contains(&image);
        Ok((site, Setup::new(settings, launch, !site.image_for(launch.program).is_some_and(lacks_shell))?))
    }

    fn send_to_terminal(&self, worker: WorkerId, frame: Frame) {
        if self.knows(worker) {
            _ = lock(&self.0.keyboards).entry(worker).or_default().sender.try_send(frame);
        }
    }

    /// Returns the key of a worker's pod if one is known, with the pod's UID if it is external.
    fn find(&self, worker: WorkerId) -> Option<(Key, Option<String>)> {
        let external = lock(&self.0.origins)
            .get(&worker.job)
            .and_then(|origin| origin.external_workers().get(worker.worker as usize).cloned());
        match external {
            Some(pod) => Some((Key::from(&pod), Some(pod.uid))),
            None => Some((lock(&self.0.cache).of_worker.get(&worker)?.first()?.key.clone(), None)),
        }
    }

    fn track(
        &self,
        id: WorkerId,
        (key, uid): (Key, Option<String>),
        plan: Option<Plan>,
        kill_at: Option<Time>,
        must_not_save: bool,
    ) {
        let (desired, receiver) =
            watch::channel(Desired { kill_at, must_not_save, warning: false, log: uid.is_none() });
        lock(&self.0.workers).insert(id, desired);
        self.0.client.term.spawn(Worker::new(self.0.clone(), id, key, uid, receiver).run(plan));
    }

    fn stop(&self, worker: WorkerId, kill_at: Time, must_not_save: bool) {
        let known = lock(&self.0.workers).get(&worker).cloned();
        match known {
            Some(desired) => desired.send_modify(|desired| {
                desired.kill_at.get_or_insert(kill_at);
                if must_not_save {
                    desired.must_not_save = true;
                }
            }),
            None => match self.find(worker) {
                Some(found) => self.track(worker, found, None, Some(kill_at), must_not_save),
                None => self.end(worker, WorkerEnd::NeverLaunched),
            },
        }
    }

    fn end(&self, worker: WorkerId, end: WorkerEnd) {
        _ = self.0.reports.send(Report::Ended { worker, at: now(), end });
    }
}

impl Executor for KubeExecutor {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "kubernetes",
            runs_on_host: false,
            allows_pretend_nodes: false,
            has_private_ports: true,
            sees_gpus: false,
            // A log in the database grows less often than a file, and costs more to look at.
            log_poll_interval: Duration::from_millis(250),
        }
    }

    fn status(&self) -> ExecutorStatus {
        let shared_folders = self.0.settings().shared_folders.clone();
        ExecutorStatus { runs_images: true, enforces_memory: true, shared_folders, ..ExecutorStatus::default() }
    }

    fn configure(&self, settings: &Arc<ExecutorSettings>, _: &Layout) {
        // The engine has checked them, before it stored them and again when it loaded them.
        if let Ok(resolved) = self.0.resolve(settings) {
            *lock(&self.0.settings) = Some((settings.clone(), resolved));
        }
    }

    fn unavailable(&self) -> Option<String> {
        self.0.unavailable()
    }

    fn diagnose(self: Arc<Self>) -> BoxFuture<'static, Vec<Check>> {
        Box::pin(async move {
            let mut checks = self.0.connection.check_rights(&self.0.settings()).await;
            if let Some(cause) = self.0.unavailable() {
                let finding = format!("nothing is placed on the cluster: {cause}");
                checks.push(Check::failed("kubernetes", finding, "check its API server"));
            } else {
                checks.extend(self.0.check_workspaces().await);
            }
            let remedy = "let the server create, delete and patch the status of pods in its own namespace";
            checks.extend(
                lock(&self.0.autoscaler_error).clone().map(|error| Check::failed("autoscaling", error, remedy)),
            );
            checks
        })
    }

    fn machines(&self, settings: &Arc<ExecutorSettings>, cell: &Cell) -> Result<Vec<Machine>, Refusal> {
        Ok(self.0.machines(&*self.0.resolve(settings)?, cell))
    }

    fn reconciler(self: Arc<Self>) -> Option<Box<dyn Reconciler>> {
        Some(Box::new(KubeReconciler::new(self)))
    }

    fn shares_folder(&self, folder: Option<&str>) -> bool {
        self.0.settings().is_shared(folder)
    }

    fn check<'a>(&'a self, job: Candidate<'a>) -> BoxFuture<'a, Result<Checked, CheckError>> {
        Box::pin(self.0.check(job))
    }

    fn adapt(
        &self,
        settings: &Arc<ExecutorSettings>,
        id: JobId,
        program: &Program,
        request: &mut Request,
        shape: &mut Shape,
    ) -> Result<(), Refusal> {
        let workspace = request.workspace.as_deref().unwrap_or_default();
        let group = &mut shape.groups[0];
        let settings = self.0.resolve(settings)?;
        let demand = self.0.pod_demand(&settings, workspace, id, program, (group.workers, &group.demand))?;
        request.asked = Some(std::mem::replace(&mut group.demand, demand).into());
        Ok(())
    }

    fn rules(&self, settings: &Arc<ExecutorSettings>, workspace: &str) -> Result<Option<Arc<Rules>>, Refusal> {
        let program = Program { image: Some(String::new()), ..Program::default() };
        let asked = Demand { size: Resources { cpu: WHOLE, ..Resources::default() }, ..Demand::default() };
        Ok(self.0.pod_demand(&*self.0.resolve(settings)?, workspace, JobId(0), &program, (1, &asked))?.rules)
    }

    fn ensure_running(&self, launch: Launch) {
        let settings = self.0.settings();
        let identity = &self.0.client.identity;
        let workers: Vec<_> = launch.workers.iter().filter(|worker| !self.knows(launch.id(worker))).collect();
        let gang = Gang::new(workers.len(), workers.first().is_some_and(|first| first.number == 0));
        let setup = self.setup(&settings, &launch);
        for worker in workers {
            let id = launch.id(worker);
            let mut plan = Plan::new(worker, gang.clone());
            let found = match (self.find(id), &setup) {
                (Some(external @ (_, Some(_))), _) => external,
                (found, Ok((site, setup))) => {
                    let gpus = launch.job.spec.asked.as_deref().unwrap_or(worker.demand).size.gpu / WHOLE;
                    let claim =
                        worker.machine.labels.get(GPU_CLASS).filter(|_| gpus > 0).map(|class| (class.clone(), gpus));
                    plan.make(setup, worker, |has_secret| {
                        let mut pod = site.pod(&launch, worker, setup, identity, &settings.gpu_resource, has_secret);
                        if claim.is_some() {
                            crate::worker::take_gpus_by_claim(&mut pod, &settings.gpu_resource);
                        }
                        pod
                    });
                    plan.claim = claim;
                    found.unwrap_or_else(|| (Key::new(&site.namespace, &identity.pod_name(id)), None))
                }
                (Some(found), Err(_)) => found,
                (None, Err(refusal)) => {
                    self.end(id, WorkerEnd::Refused(Rejection { cause: refusal.message.clone(), is_temporary: true }));
                    continue;
                }
            };
            self.track(id, found, Some(plan), None, false);
        }
    }

    fn probe(&self, launch: Launch) {
        let shared = self.0.clone();
        let settings = self.0.settings();
        let job = launch.job.id;
        let setup = self.setup(&settings, &launch);
        let has_secret = setup.as_ref().is_ok_and(|(_, setup)| !setup.variables.is_empty()) || launch.workers.len() > 1;
        let workers = launch.job.spec.shape.workers();
        let probe_identity = Identity { instance: "probe".to_owned(), ..Identity::default() };
        let trial = setup.map(|(site, setup)| {
            (
                site.namespace.clone(),
                site.pod(&launch, &launch.workers[0], &setup, &probe_identity, &settings.gpu_resource, has_secret),
            )
        });
        self.0.client.term.spawn(async move {
            let tried = async {
                let (namespace, pod) = trial.map_err(|refusal| ApiError::new(0, refusal.message))?;
                shared.create_pod(&namespace, &pod, true).await?;
                if let Some(shortfall) = shared.client.shortfall(&namespace, &pod, workers, has_secret).await {
                    return Err(ApiError::new(0, shortfall.cause));
                }
                let secret = json!({"metadata": {"name": pod.metadata.name}});
                if has_secret { shared.client.create("secrets", &namespace, &secret, true).await } else { Ok(()) }
            };
            _ = shared.reports.send(Report::Probed(job, tried.await.map_err(ApiError::rejection)));
        });
    }

    fn adopted_workers(&self) -> Option<Vec<WorkerId>> {
        None
    }

    fn knows(&self, worker: WorkerId) -> bool {
        self.0.knows(worker)
    }

    fn ensure_stopped(&self, worker: WorkerId, grace: Span, intent: StopIntent) {
        if intent == StopIntent::Final {
            lock(&self.0.unwanted).insert(worker);
        }
        self.stop(worker, now() + grace, false);
    }

    fn ensure_killed(&self, worker: WorkerId) {
        self.stop(worker, now(), true);
    }

    fn ensure_warned(&self, worker: WorkerId) {
        let known = lock(&self.0.workers).get(&worker).cloned();
        if let Some(desired) = known {
            desired.send_modify(|desired| desired.warning = true);
        }
    }

    fn forget(&self, worker: WorkerId) {
        lock(&self.0.workers).remove(&worker);
        lock(&self.0.unwanted).remove(&worker);
        lock(&self.0.keyboards).remove(&worker);
        if let Some((key, Some(uid))) = self.find(worker) {
            let kept = lock(&self.0.cache).pod(&key, &uid).filter(|pod| pod.has_finalizer).cloned();
            kept.into_iter().for_each(|pod| self.0.let_go(pod));
        }
        let pods = lock(&self.0.cache).of_worker.get(&worker).cloned();
        for pod in pods.unwrap_or_default() {
            self.0.remove(pod);
        }
    }

    fn log_limit(&self) -> u64 {
        self.0.settings().log_limit
    }

    fn log_length(&self, worker: WorkerId) -> BoxFuture<'_, anyhow::Result<u64>> {
        Box::pin(async move { Ok(self.0.logs.end(worker).await?.length) })
    }

    fn read_log(&self, worker: WorkerId, offset: u64) -> BoxFuture<'_, anyhow::Result<Vec<u8>>> {
        self.0.logs.read(worker, offset)
    }

    fn log_marks(&self, worker: WorkerId, bytes: std::ops::Range<u64>) -> BoxFuture<'_, anyhow::Result<Vec<LogMark>>> {
        self.0.logs.marks(worker, bytes)
    }

    fn fetch_log<'a>(&'a self, job: &'a Job, worker: WorkerId) -> BoxFuture<'a, ()> {
        Box::pin(self.copy_log(job, worker))
    }

    fn remove_some_logs(&self, root: JobId) -> BoxFuture<'_, anyhow::Result<bool>> {
        self.0.logs.remove_some(root)
    }

    fn exec(&self, worker: WorkerId, command: Exec) -> BoxFuture<'_, anyhow::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let pod = self.own_pod(worker)?;
            self.0.exec_for_user(&pod, command).await
        })
    }

    fn read_files<'a>(&'a self, worker: EndedWorker<'a>, path: &'a str) -> BoxFuture<'a, anyhow::Result<Chunks>> {
        Box::pin(self.0.read_files(worker, path))
    }

    fn send_input(&self, worker: WorkerId, input: Vec<u8>, is_last: bool) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async move {
            let pod = self.own_pod(worker)?;
            // A connection that breaks looks like the input's end, so each write is counted, and the end is a command of
            // its own. A program need not read all of its input.
            let write =
                format!(r#"[ "$({{ tee input || : >closed; }} | wc -c)" -eq {} ] || [ -e closed ]"#, input.len());
            let steps = [(!input.is_empty()).then_some((&*write, input)), is_last.then_some((": >end", Vec::new()))];
            for (step, input) in steps.into_iter().flatten() {
                let script = format!("cd {CONTROL_FOLDER} && until [ -p input ]; do sleep 0.1; done && {step}");
                let input = one_chunk(input);
                drain(self.0.run_script(&pod.key, &pod.container, &script, input).await?).await?;
            }
            Ok(())
        })
    }

    fn type_into(&self, worker: WorkerId, input: &[u8]) {
        self.send_to_terminal(worker, Frame::Input(input.to_vec()));
    }

    fn resize_terminal(&self, worker: WorkerId, size: TerminalSize) {
        self.send_to_terminal(worker, Frame::Resize(size));
    }

    fn connect(&self, worker: WorkerId, port: Option<u16>, _: RunAs) -> BoxFuture<'_, anyhow::Result<Box<dyn Stream>>> {
        Box::pin(self.forward_port(worker, port))
    }

    fn sampler(self: Arc<Self>) -> Option<Box<dyn Sampler>> {
        Some(Box::new(KubeSampler::new(self.0.clone())))
    }
}
