//! The executor's front: which workers exist, each with a task of its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allot_core::cell::Cell;
use allot_core::executor::{Environment, Executor, Launch, Program, Report};
use allot_core::job::{Job, Origin, Rejection, WorkerEnd};
use allot_core::layout::Machine;
use allot_core::resources::Shape;
use allot_core::scheduler::Request;
use allot_core::units::WHOLE;
use allot_core::{JobId, Refusal, Span, Time, WorkerId, refuse};
use allot_lease::{Term, now};
use allot_store::Logs;
use anyhow::Context;
use futures_util::future::OptionFuture;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::sync::{Notify, watch};

use crate::client::{Answer, Client, Connection, Trouble, path, persist};
use crate::facts::{Key, Peers, Pod};
use crate::mirror::Mirror;
use crate::notices::{self, Notice};
use crate::worker::{Copier, Gang, Plan, Wishes, Worker};
use crate::{FINALIZER, Identity, Settings, lock, template};

const REMOVE_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// What the executor's tasks and the intake have in common. No two of its locks are held at once, but for `mirror`
/// and then any other.
pub struct Shared {
    pub client: Client,
    pub mirror: Mutex<Mirror>,
    /// Wakes the engine.
    pub stirred: Notify,
    pub notices: mpsc::Sender<Notice>,
    pub reports: UnboundedSender<Report>,
    pub logs: Logs,
    /// That of each live job made of other people's pods.
    pub origins: Mutex<FxHashMap<JobId, Origin>>,
    settings: Mutex<Arc<Settings>>,
    /// Why the mirror cannot be trusted just now, by who says so.
    troubles: Mutex<BTreeMap<&'static str, String>>,
    /// Every worker from its launch until its end is stored.
    workers: Mutex<FxHashMap<WorkerId, watch::Sender<Wishes>>>,
    /// Workers that are stopped for good, and not merely disturbed.
    pub unwanted: Mutex<FxHashSet<WorkerId>>,
    /// The UIDs of pods that are being taken away.
    removing: Mutex<FxHashSet<String>>,
}

impl Shared {
    pub fn settings(&self) -> Arc<Settings> {
        lock(&self.settings).clone()
    }

    pub fn set_trouble(&self, source: &'static str, trouble: Option<String>) {
        let mut troubles = lock(&self.troubles);
        match (troubles.remove(source), &trouble) {
            (None, Some(trouble)) => tracing::warn!("nothing is placed on the cluster for now: {trouble}"),
            (Some(_), None) if troubles.is_empty() => {
                tracing::info!("the cluster can be used again");
                self.stirred.notify_one();
            }
            _ => {}
        }
        troubles.extend(trouble.map(|trouble| (source, trouble)));
    }

    pub fn knows(&self, worker: WorkerId) -> bool {
        lock(&self.workers).contains_key(&worker)
    }

    /// Deletes a pod that no worker needs, and lets its record go.
    pub fn remove(self: &Arc<Shared>, pod: Arc<Pod>) {
        if pod.deletion.is_some() && !pod.has_finalizer || !lock(&self.removing).insert(pod.uid.clone()) {
            return;
        }
        let shared = self.clone();
        self.client.term.spawn(async move {
            while let Some(trouble) = shared.try_to_remove(&pod).await.err().filter(|trouble| !trouble.is_gone()) {
                tracing::warn!("pod {} could not be removed, which will be tried again: {trouble}", pod.key);
                tokio::time::sleep(REMOVE_AGAIN_AFTER).await;
            }
            lock(&shared.removing).remove(&pod.uid);
        });
    }

    async fn try_to_remove(&self, pod: &Pod) -> Answer<()> {
        let (client, Key { namespace, name }) = (&self.client, &pod.key);
        if pod.deletion.is_none() {
            persist(|| client.delete_pod(pod, Time(0))).await?;
        }
        if pod.has_finalizer {
            let patch = json!({"metadata": {"uid": pod.uid, "$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
            persist(|| client.patch(path("pods", namespace), name, patch.clone())).await?;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct KubeExecutor(pub(crate) Arc<Shared>);

impl KubeExecutor {
    /// Returns once it has seen the whole cluster. `holder` says where the database is, unless servers share it.
    pub async fn open(
        connection: &Connection,
        identity: Identity,
        holder: Option<String>,
        term: Term,
        logs: Logs,
        reports: UnboundedSender<Report>,
    ) -> anyhow::Result<KubeExecutor> {
        let (notices, to_post) = mpsc::channel(notices::KEPT);
        let shared = Arc::new(Shared {
            client: Client::new(connection, term.clone(), identity),
            mirror: Mutex::default(),
            stirred: Notify::new(),
            origins: Mutex::default(),
            settings: Mutex::default(),
            troubles: Mutex::default(),
            workers: Mutex::default(),
            unwanted: Mutex::default(),
            removing: Mutex::default(),
            notices,
            reports,
            logs,
        });
        if let Some(holder) = holder {
            crate::lease::acquire(&shared, holder).await?;
        }
        crate::watch::start(&shared, &connection.url).await?;
        term.spawn(notices::keep_posting(shared.clone(), to_post));
        Ok(KubeExecutor(shared))
    }

    pub fn configure(&self, settings: Arc<Settings>) {
        *lock(&self.0.settings) = settings;
    }

    pub fn log_limit(&self) -> u64 {
        self.0.settings().log_limit
    }

    /// Before it is told to stop.
    pub fn note_unwanted(&self, worker: WorkerId) {
        lock(&self.0.unwanted).insert(worker);
    }

    /// Returns when the cluster has changed.
    pub async fn stirred(&self) {
        self.0.stirred.notified().await;
    }

    /// Why nothing can be placed just now.
    pub fn trouble(&self) -> Option<String> {
        self.absence().or_else(|| lock(&self.0.troubles).values().next().cloned())
    }

    /// The same, where it is that the API server does not answer.
    pub fn absence(&self) -> Option<String> {
        lock(&self.0.troubles).get(crate::watch::PING).cloned()
    }

    /// The cluster's nodes. One that has left stays for as long as work may still be on it.
    pub fn machines(&self, settings: &Settings, cell: &Cell) -> Vec<Machine> {
        let mirror = lock(&self.0.mirror);
        let present = mirror.nodes.iter().map(|(name, node)| node.machine(name, &settings.gpu_resource));
        let gone = cell
            .layout()
            .nodes()
            .filter(|(id, node)| !mirror.nodes.contains_key(&node.machine.name) && cell.has_work(*id));
        present.chain(gone.map(|(_, node)| node.machine.clone())).collect()
    }

    /// Makes the shape of a job into that of its pods, which may have sidecars and rules of their own.
    pub fn dress(
        &self,
        settings: &Settings,
        id: JobId,
        request: &mut Request,
        shape: &mut Shape,
        program: &Program,
    ) -> Result<(), Refusal> {
        let (workspace, group) = (request.workspace.as_deref().unwrap_or_default(), &mut shape.groups[0]);
        if !group.demand.size.gpu.is_multiple_of(WHOLE) {
            refuse!(
                Invalid,
                "Kubernetes gives a pod only whole GPUs, so a fraction of one cannot be had; ask for `gpus: 1`"
            );
        }
        let namespace = &settings.site(workspace)?.namespace;
        if !lock(&self.0.mirror).peers.namespaces.contains_key(namespace) {
            refuse!(Invalid, "namespace `{namespace}` of workspace `{workspace}` does not exist; create it");
        }
        if settings.site(workspace)?.image_for(program).is_none() {
            refuse!(
                Invalid,
                "a job on Kubernetes needs an image; name one with --image, or set `kubernetes: {{image: NAME}}` in the cluster file"
            );
        }
        if let Some(name) = group
            .demand
            .counters
            .keys()
            .find(|name| ["cpu", "memory", "pods", &settings.gpu_resource].contains(&&***name))
        {
            refuse!(Invalid, "`resources` cannot name `{name}`; use `gpus`, `cpus` and `memory`");
        }
        let pod = settings.outline(workspace, id, &group.demand)?;
        let rules = lock(&self.0.mirror).rules(pod.peer());
        if let Some(cause) =
            rules.blocked.clone().or_else(|| Peers::gang_conflict([(&rules, group.workers)].into_iter()))
        {
            refuse!(Invalid, "the pods of workspace `{workspace}` cannot be placed: {cause}");
        }
        request.asked = Some(group.demand.clone().into());
        (group.demand.size, group.demand.counters) = pod.needs.split(&settings.gpu_resource);
        group.demand.rules = Some(rules.into());
        Ok(())
    }

    /// Refuses a gang that its namespace's quotas could never hold. It would otherwise evict others before that showed.
    pub async fn check_quota(&self, workspace: &str, shape: &Shape) -> Result<(), Refusal> {
        let settings = self.0.settings();
        let Ok(site) = settings.site(workspace) else { return Ok(()) };
        let pod = site.outline(JobId(0), &shape.groups[0].demand, &settings.gpu_resource);
        match self.0.client.shortfall(&site.namespace, &pod, shape.workers(), false).await.filter(|it| it.is_lasting) {
            Some(shortfall) => refuse!(NeverFits, "{}; ask for less, or have the quota raised", shortfall.cause),
            None => Ok(()),
        }
    }

    /// Brings the stored log of someone else's pod up to date, and keeps it so. Our own pods' always are.
    pub async fn fetch_log(&self, job: &Job, worker: WorkerId) {
        let Some(pod) = job.spec.origin.pods().get(worker.worker as usize) else { return };
        let wishes = lock(&self.0.workers).get(&worker).cloned();
        if wishes.as_ref().is_none_or(|wishes| !wishes.borrow().log) {
            let Some(pod) = lock(&self.0.mirror).pod(&pod.into(), &pod.uid).cloned() else { return };
            Copier::new(self.0.clone(), worker, &pod).catch_up().await;
            wishes.iter().for_each(|wishes| wishes.send_modify(|wishes| wishes.log = true));
        }
    }

    /// To a port on a worker's own loopback, through the API server. So it works from outside the cluster too.
    pub async fn connect(
        &self,
        worker: WorkerId,
        port: u16,
    ) -> anyhow::Result<impl AsyncRead + AsyncWrite + Unpin + use<>> {
        let (Key { namespace, name }, _) = self.find(worker).context("it has no pod")?;
        let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(self.0.client.inner.clone(), &namespace);
        let mut tunnel = pods.portforward(&name, &[port]).await?;
        let (stream, fault) =
            (tunnel.take_stream(port).context("its port was not forwarded")?, tunnel.take_error(port));
        self.0.client.term.spawn(async move {
            _ = tokio::join!(OptionFuture::from(fault), tunnel.join());
        });
        Ok(stream)
    }

    /// The key and, if it is someone else's, the UID of a worker's pod, where one is known.
    fn find(&self, worker: WorkerId) -> Option<(Key, Option<String>)> {
        let outside =
            lock(&self.0.origins).get(&worker.job).and_then(|it| it.pods().get(worker.worker as usize).cloned());
        match outside {
            Some(pod) => Some((Key::from(&pod), Some(pod.uid))),
            None => Some((lock(&self.0.mirror).of_worker.get(&worker)?.first()?.key.clone(), None)),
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
        let (wishes, receiver) = watch::channel(Wishes { kill_at, must_not_save, warning: false, log: uid.is_none() });
        lock(&self.0.workers).insert(id, wishes);
        self.0.client.term.spawn(Worker::new(self.0.clone(), id, key, uid, receiver).run(plan));
    }

    fn stop(&self, worker: WorkerId, kill_at: Time, must_not_save: bool) {
        let known = lock(&self.0.workers).get(&worker).cloned();
        match known {
            Some(wishes) => wishes.send_modify(|wishes| {
                wishes.kill_at.get_or_insert(kill_at);
                wishes.must_not_save |= must_not_save;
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
    fn check(&self, _: &str, program: &Program, environment: &Environment, _: bool) -> Result<Vec<String>, Refusal> {
        template::check(program, environment).map(|()| Vec::new())
    }

    fn ensure_running(&self, launch: Launch) {
        let (settings, identity) = (self.0.settings(), &self.0.client.identity);
        let workers: Vec<_> = launch.workers.iter().filter(|worker| !self.knows(launch.id(worker))).collect();
        let gang = Gang::new(workers.len(), workers.first().is_some_and(|first| first.number == 0));
        for worker in workers {
            let id = launch.id(worker);
            let mut plan = Plan::new(worker, gang.clone());
            let found = match (self.find(id), settings.site(&launch.job.spec.workspace)) {
                (Some(outside @ (_, Some(_))), _) => outside,
                (found, Ok(site)) => {
                    plan.make(&launch, worker, |has_secret| {
                        site.pod(&launch, worker, identity, &settings.gpu_resource, has_secret)
                    });
                    found.unwrap_or_else(|| (Key::new(&site.namespace, &identity.pod_name(id)), None))
                }
                (Some(found), Err(_)) => found,
                (None, Err(refusal)) => {
                    self.end(id, WorkerEnd::Refused(Rejection { cause: refusal.message, passing: true }));
                    continue;
                }
            };
            self.track(id, found, Some(plan), None, false);
        }
    }

    fn probe(&self, launch: Launch) {
        let (shared, settings, job) = (self.0.clone(), self.0.settings(), launch.job.id);
        let has_secret = !launch.environment.stated.is_empty() || launch.workers.len() > 1;
        let workers = launch.job.spec.shape.workers();
        let nobody = Identity { instance: "probe".to_owned(), ..Identity::default() };
        let trial = settings.site(&launch.job.spec.workspace).map(|site| {
            (site.namespace.clone(), site.pod(&launch, &launch.workers[0], &nobody, &settings.gpu_resource, has_secret))
        });
        self.0.client.term.spawn(async move {
            let tried = async {
                let (namespace, pod) = trial.map_err(|refusal| Trouble::new(0, refusal.message))?;
                shared.client.create_pod(&namespace, &pod, true).await?;
                if let Some(shortfall) = shared.client.shortfall(&namespace, &pod, workers, has_secret).await {
                    return Err(Trouble::new(0, shortfall.cause));
                }
                let secret = json!({"metadata": {"name": pod.metadata.name}});
                if has_secret { shared.client.create("secrets", &namespace, &secret, true).await } else { Ok(()) }
            };
            _ = shared.reports.send(Report::Probed(job, tried.await.map_err(Trouble::rejection)));
        });
    }

    fn knows(&self, worker: WorkerId) -> bool {
        self.0.knows(worker)
    }

    fn ensure_stopped(&self, worker: WorkerId, grace: Span) {
        self.stop(worker, now() + grace, false);
    }

    fn ensure_killed(&self, worker: WorkerId) {
        self.stop(worker, now(), true);
    }

    fn ensure_warned(&self, worker: WorkerId) {
        let known = lock(&self.0.workers).get(&worker).cloned();
        known.iter().for_each(|wishes| wishes.send_modify(|wishes| wishes.warning = true));
    }

    fn forget(&self, worker: WorkerId) {
        lock(&self.0.workers).remove(&worker);
        lock(&self.0.unwanted).remove(&worker);
        let pods = lock(&self.0.mirror).of_worker.get(&worker).cloned();
        pods.into_iter().flatten().for_each(|pod| self.0.remove(pod));
    }
}
