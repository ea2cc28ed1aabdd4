//! What the `Executor` trait promises, asked of each executor in the same words. `kube::real` runs these on kubelets.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use allot_api::cluster::ClusterFile;
use allot_api::job::{Environment, JobFile};
use allot_api::parse;
use allot_core::directive::Report;
use allot_core::edit::Edit;
use allot_core::job::WorkerEnd;
use allot_core::{Scheduler, Span, Time, WorkerId};
use allot_executor::{Candidate, Executor, ExecutorSettings, Launch, LaunchWorker, Program, RunAs, StopIntent, now};
use allot_kube::{Connection, Identity, KubeExecutor, KubeOptions};
use allot_local::{LauncherSource, LocalExecutor, LocalOptions};
use allot_store::{Election, Location, Store};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(60);
/// It ends by itself after a minute, in case its test has failed. A shell reports a child's death on standard error,
/// which a container runtime puts anywhere among the lines of standard output.
const AWAIT_SIGNAL: &str = "exec 2>/dev/null; echo ready; n=0; while [ $((n += 1)) -lt 600 ]; do sleep 0.1; done";

pub enum Backend {
    Local,
    /// With a kubeconfig, and the `kubernetes` section of a cluster file.
    Kubernetes(PathBuf, String),
}

/// Plays the engine's part, for one job at a time.
pub struct Rig {
    backend: Backend,
    server: Server,
    scheduler: Scheduler,
    folder: tempfile::TempDir,
}

/// All that ends when a server does.
struct Server {
    executor: Arc<dyn Executor>,
    reports: UnboundedReceiver<Report>,
    settings: Arc<ExecutorSettings>,
    store: Box<Store>,
}

struct Worker {
    id: WorkerId,
    program: Program,
    environment: Environment,
}

impl Backend {
    async fn open(&self, home: &Path) -> Server {
        let mut candidate = allot_store::Candidate::open(&Location::Sqlite(home.join("db"))).await.unwrap();
        let Election::Won(store) = candidate.try_to_lead("").await.unwrap() else { panic!("SQLite has no rivals") };
        let (sender, reports) = unbounded_channel();
        let (instance, term) = (store.instance(), store.term().clone());
        let mut settings = ExecutorSettings::default();
        let executor: Arc<dyn Executor> = match self {
            Backend::Local => {
                let launcher = LauncherSource::Program(env!("CARGO_BIN_EXE_allot").into());
                let options = LocalOptions {
                    home,
                    instance,
                    launcher,
                    known: None,
                    forget_gpus: false,
                    archives: Arc::new(store.archives()),
                    reports: sender,
                    term,
                };
                Arc::new(LocalExecutor::open(options).unwrap())
            }
            Backend::Kubernetes(kubeconfig, section) => {
                allot_server::set_up_tls();
                settings.kubernetes = parse::yaml::<ClusterFile>(section, "the settings").unwrap().kubernetes;
                let options = KubeOptions {
                    connections: tokio::sync::mpsc::unbounded_channel().0,
                    connection: Connection::from_kubeconfig(kubeconfig).await.unwrap(),
                    identity: Identity { instance: instance.to_owned(), secret: "a secret".to_owned() },
                    holder: None,
                    prometheus: None,
                    logs: Arc::new(store.logs().clone()),
                    archives: Arc::new(store.archives()),
                    reports: sender,
                    term,
                };
                Arc::new(KubeExecutor::open(options).await.unwrap())
            }
        };
        Server { executor, reports, settings: settings.into(), store }
    }
}

impl Rig {
    pub async fn new(backend: Backend) -> Rig {
        let folder = tempfile::tempdir().unwrap();
        let server = backend.open(folder.path()).await;
        let mut scheduler = Scheduler::default();
        let machines = server.executor.machines(&server.settings, scheduler.cell()).unwrap();
        let layout = Edit::refresh().perform(scheduler.cell(), &machines, "admin", Time(0)).unwrap();
        server.executor.configure(&server.settings, &layout);
        scheduler.reconfigure(Time(0), layout, false).unwrap();
        Rig { backend, server, scheduler, folder }
    }

    fn executor(&self) -> &dyn Executor {
        &*self.server.executor
    }

    async fn restart(&mut self) {
        self.server.store.close().await.unwrap();
        self.server = self.backend.open(self.folder.path()).await;
        self.executor().configure(&self.server.settings, self.scheduler.cell().layout());
    }

    /// Admits a job and places it, and launches nothing.
    async fn place(&mut self, script: &str) -> Worker {
        // Some container runtimes drop output that they have not yet read when a container exits.
        let script = format!("trap 'sleep 1' EXIT; {script}");
        let file = serde_json::json!({"command": script, "workspace": "default", "cpus": 0.1, "env": {"KEY": "a b"}});
        let mut file: JobFile = serde_json::from_value(file).unwrap();
        let environment = file.take_environment().unwrap();
        let program = Program::new(&file.details(), RunAs::Server);
        let candidate = Candidate {
            workspace: "default",
            program: &program,
            environment: &environment,
            gang: None,
            starts_later: false,
        };
        assert!(self.executor().check(candidate).await.is_ok());
        let mut request = file.request("admin", str::parse).unwrap();
        let mut shape = request.shape(self.scheduler.cell().layout()).unwrap();
        let id = self.scheduler.cell().next_id();
        self.executor().adapt(&self.server.settings, id, &program, &mut request, &mut shape).unwrap();
        self.scheduler.submit_shaped(now(), request, shape, |_| Vec::new()).unwrap();
        self.scheduler.plan(now());
        Worker { id: WorkerId { job: id, attempt: 1, worker: 0 }, program, environment }
    }

    fn ensure_running(&self, Worker { id, program, environment }: &Worker, has_started: bool) {
        let cell = self.scheduler.cell();
        let job = &cell[id.job];
        let spot = &job.attempts[0].workers[0].placement;
        let (machine, demand) = (&cell.layout()[spot.node].machine, &job.spec.shape.groups[0].demand);
        let workers = vec![LaunchWorker { number: 0, machine, demand, gpus: &spot.gpus, has_started }];
        self.executor().ensure_running(Launch {
            job,
            attempt: 1,
            program,
            environment,
            grace: Span::secs(30),
            workers,
        });
    }

    /// Launches a job, and returns once it has said that it is ready.
    async fn start(&mut self, script: &str) -> Worker {
        let worker = self.place(script).await;
        self.ensure_running(&worker, false);
        self.await_report(|report| matches!(report, Report::Started(id) if id == worker.id).then_some(())).await;
        self.await_log(worker.id, "ready\n").await;
        worker
    }

    async fn await_report<T>(&mut self, wanted: impl Fn(Report) -> Option<T>) -> T {
        loop {
            let report = timeout(TIMEOUT, self.server.reports.recv()).await.expect("no report came").unwrap();
            if let Some(found) = wanted(report) {
                return found;
            }
        }
    }

    async fn await_end(&mut self, id: WorkerId) -> WorkerEnd {
        let end = |report| match report {
            Report::Ended { worker, end, .. } if worker == id => Some(end),
            _ => None,
        };
        self.await_report(end).await
    }

    async fn log(&self, worker: WorkerId) -> String {
        let mut log = Vec::new();
        loop {
            let more = self.executor().read_log(worker, log.len() as u64).await.unwrap();
            if more.is_empty() {
                return String::from_utf8(log).unwrap();
            }
            log.extend(more);
        }
    }

    async fn await_log(&self, worker: WorkerId, ending: &str) {
        let arrival = async {
            while !self.log(worker).await.ends_with(ending) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        assert!(timeout(TIMEOUT, arrival).await.is_ok(), "no {ending:?} came after {:?}", self.log(worker).await);
    }
}

#[track_caller]
fn assert_exit(end: WorkerEnd, expected: (i32, bool)) {
    assert!(matches!(end, WorkerEnd::Exited { code, signalled, .. } if (code, signalled) == expected), "{end:?}");
}

pub async fn a_worker_runs_once_and_its_log_outlives_it(mut rig: Rig) {
    let worker = rig.place(r#"echo "$KEY $ALLOT_JOB_ID"; echo more >&2; exit 3"#).await;
    assert!(!rig.executor().knows(worker.id));
    rig.ensure_running(&worker, false);
    rig.ensure_running(&worker, false);
    assert_exit(rig.await_end(worker.id).await, (3, false));
    // Its end is not stored yet, so the engine may ask again.
    rig.ensure_running(&worker, false);
    assert!(rig.executor().knows(worker.id));
    rig.executor().forget(worker.id);
    assert!(!rig.executor().knows(worker.id));

    let log = rig.log(worker.id).await;
    let mut lines: Vec<&str> = log.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["a b 1", "more"]);
    assert_eq!(rig.executor().log_length(worker.id).await.unwrap(), log.len() as u64);
    assert_eq!(rig.executor().read_log(worker.id, 4).await.unwrap(), log.as_bytes()[4..]);
    while rig.executor().remove_some_logs(worker.id.job).await.unwrap() {}
    assert_eq!(rig.executor().log_length(worker.id).await.unwrap(), 0);
}

pub async fn a_stop_signals_once_however_often_it_is_given(mut rig: Rig) {
    let worker = rig.start(&format!("trap 'echo saving; sleep 1; echo saved; exit 0' TERM; {AWAIT_SIGNAL}")).await;
    rig.executor().ensure_stopped(worker.id, Span::secs(30), StopIntent::Disruption);
    rig.executor().ensure_stopped(worker.id, Span::secs(30), StopIntent::Disruption);
    assert_exit(rig.await_end(worker.id).await, (0, true));
    assert_eq!(rig.log(worker.id).await.matches("saving\nsaved\n").count(), 1);
}

pub async fn a_warned_worker_runs_on_and_nothing_outlives_its_grace(mut rig: Rig) {
    let worker = rig.start(&format!("trap 'echo signalled' TERM; {AWAIT_SIGNAL}")).await;
    rig.executor().ensure_warned(worker.id);
    rig.await_log(worker.id, "signalled\n").await;
    rig.executor().ensure_stopped(worker.id, Span::secs(1), StopIntent::Final);
    assert_exit(rig.await_end(worker.id).await, (137, true));
}

pub async fn stopping_a_worker_that_was_never_launched_ends_it(mut rig: Rig) {
    let worker = rig.place("echo ran").await;
    rig.executor().ensure_stopped(worker.id, Span::secs(30), StopIntent::Final);
    assert_eq!(rig.await_end(worker.id).await, WorkerEnd::NeverLaunched);
}

pub async fn a_started_worker_that_has_vanished_is_lost_and_not_launched_again(mut rig: Rig) {
    let worker = rig.place("echo ran").await;
    rig.ensure_running(&worker, true);
    let end = rig.await_end(worker.id).await;
    assert!(matches!(end, WorkerEnd::Lost(_)), "{end:?}");
    assert_eq!(rig.log(worker.id).await, "");
}

pub async fn the_next_server_adopts_a_worker_and_can_stop_it(mut rig: Rig) {
    let worker = rig.start(&format!("trap 'echo saved; exit 0' TERM; {AWAIT_SIGNAL}")).await;
    rig.restart().await;
    assert!(rig.executor().adopted_workers().is_none_or(|adopted| adopted == [worker.id]));
    rig.ensure_running(&worker, true);
    rig.executor().ensure_stopped(worker.id, Span::secs(30), StopIntent::Disruption);
    assert_exit(rig.await_end(worker.id).await, (0, true));
    let log = rig.log(worker.id).await;
    assert!(log.starts_with("ready\n") && log.ends_with("saved\n") && log.matches("ready").count() == 1, "{log}");
}

/// Makes a test of each story. `$set_up` gives the backend, and whatever must live as long as the test.
macro_rules! conformance_tests {
    ($set_up:expr $(, $attribute:meta)?) => {
        $crate::conformance::conformance_tests!(@each [$(#[$attribute])?] $set_up;
            a_worker_runs_once_and_its_log_outlives_it,
            a_stop_signals_once_however_often_it_is_given,
            a_warned_worker_runs_on_and_nothing_outlives_its_grace,
            stopping_a_worker_that_was_never_launched_ends_it,
            a_started_worker_that_has_vanished_is_lost_and_not_launched_again,
            the_next_server_adopts_a_worker_and_can_stop_it,
        );
    };
    (@each [$($attribute:tt)*] $set_up:expr; $story:ident, $($rest:ident,)*) => {
        #[test]
        $($attribute)*
        fn $story() {
            let (backend, _guard) = $set_up;
            let story = async { $crate::conformance::$story($crate::conformance::Rig::new(backend).await).await };
            tokio::runtime::Runtime::new().unwrap().block_on(story);
        }

        $crate::conformance::conformance_tests!(@each [$($attribute)*] $set_up; $($rest,)*);
    };
    (@each [$($attribute:tt)*] $set_up:expr;) => {};
}

pub(crate) use conformance_tests;

mod local {
    conformance_tests!((super::Backend::Local, ()));
}
