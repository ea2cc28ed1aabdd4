//! Mesos frameworks: their streams and tasks, kept in step with the cell. The core's market decides what they are
//! offered.

mod call;
mod launch;
mod offers;
mod routes;
mod status;
mod stream;
mod subscribe;
mod tasks;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use allot_core::cell::{Cell, Outbox};
use allot_core::job::{Job, Kind, Origin};
use allot_core::layout::Layout;
use allot_core::{Span, Time};
use allot_executor::lock;
use allot_store::Store;
use futures_util::future::BoxFuture;

use self::call::{Acknowledge, TaskRef};
pub use self::routes::{PAUSE, ROUTES, router, switched_off};
use self::status::{Phase, Status};
use self::stream::Stream;
use self::tasks::Tasks;
use crate::access::registry::{FrameworkRegistration, Registry};
use crate::access::{Caller, Right, View};
use crate::engine::{Controller, EngineState};
use crate::services::schedulers::cancel_delegated_jobs;

/// The kind of record that holds a task's end until it is acknowledged. The key is the job's id, and the value includes
/// the framework's id.
const ENDINGS: &str = "task_endings";
/// A framework that lost its stream because of the server has at least this long to come back.
const SERVER_FAULT_GRACE: Span = Span::secs(120);

enum Link {
    Open(Stream),
    /// The framework has no stream, and is removed at this time unless it subscribes again.
    Broken(Time),
}

struct Framework {
    link: Link,
    tasks: Tasks,
}

impl Framework {
    fn stream(&mut self) -> Option<&mut Stream> {
        if let Link::Open(stream) = &mut self.link { Some(stream) } else { None }
    }
}

/// The state of each enrolment in the registry, by its id. That id is also the `scheduler` of the framework's jobs.
#[derive(Default)]
struct Frameworks(BTreeMap<String, Framework>);

impl Frameworks {
    fn of(registry: &Registry, cell: &Cell, now: Time) -> Frameworks {
        let mut frameworks = BTreeMap::new();
        for (id, registration) in &registry.frameworks {
            let mut tasks = Tasks::default();
            for job in cell.delegated_to(id).jobs.iter().map(|&job| &cell[job]) {
                let Origin::Task(task) = &job.spec.origin else { continue };
                let claimed = job.claim.iter().flat_map(|claim| &claim.placement);
                let placement = job.attempts.iter().map(|attempt| &attempt.workers[0].placement).chain(claimed).next();
                let node =
                    placement.map(|placement| cell.layout()[placement.node].machine.name.clone()).unwrap_or_default();
                tasks.record(Status::of(task, job, node, registration, now));
            }
            let link = Link::Broken(now + registration.failover.max(SERVER_FAULT_GRACE));
            frameworks.insert(id.clone(), Framework { link, tasks });
        }
        Frameworks(frameworks)
    }

    pub fn stream_id(&self, id: &str) -> Option<&str> {
        if let Link::Open(stream) = &self.0.get(id)?.link { Some(&stream.id) } else { None }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let deadline = |framework: &Framework| match framework.link {
            Link::Open(_) => framework.tasks.next_send_time(),
            Link::Broken(removal) => Some(removal),
        };
        self.0.values().filter_map(deadline).min()
    }
}

/// The state that the engine's loop and the routes share. Both use it only from inside the engine, so its lock is never
/// contended.
#[derive(Clone, Default)]
pub struct Mesos(Arc<Mutex<Frameworks>>);

/// The frameworks together with the engine's state, which is what Mesos calls its master.
struct Master<'a> {
    frameworks: &'a mut Frameworks,
    state: &'a mut EngineState,
}

impl Mesos {
    fn with_master<T>(&self, state: &mut EngineState, work: impl FnOnce(&mut Master) -> T) -> T {
        let mut master = Master { frameworks: &mut lock(&self.0), state };
        master.drop_deleted();
        work(&mut master)
    }
}

impl Controller for Mesos {
    fn load<'a>(&'a mut self, store: &'a mut Store, state: &'a EngineState) -> BoxFuture<'a, allot_store::Result<()>> {
        let mut frameworks = Frameworks::of(&state.registry, state.scheduler.cell(), state.now);
        Box::pin(async move {
            for (_, text) in store.records(ENDINGS).await? {
                let (id, ending): (String, Status) = serde_json::from_str(&text)?;
                if let Some(framework) = frameworks.0.get_mut(&id) {
                    framework.tasks.record(ending);
                }
            }
            *lock(&self.0) = frameworks;
            Ok(())
        })
    }

    fn next_deadline(&self) -> Option<Time> {
        lock(&self.0).next_deadline()
    }

    /// A new view may end a framework's right to work.
    fn depends_on_view(&self) -> bool {
        !lock(&self.0).0.is_empty()
    }

    fn before_planning(&mut self, state: &mut EngineState, view: &Arc<View>) {
        self.with_master(state, |master| master.check_frameworks(view));
    }

    fn before_commit(&mut self, state: &mut EngineState, outbox: &Outbox) {
        self.with_master(state, |master| master.follow_tasks(outbox));
    }

    fn after_commit(&mut self, state: &mut EngineState) {
        self.with_master(state, |master| master.notify_frameworks());
    }
}

impl FrameworkRegistration {
    /// Returns the caller that the framework acts as, or `None` once its token or its user's membership has ended.
    pub fn caller(&self, view: Arc<View>, now: Time) -> Option<Caller> {
        Caller::new(view, &self.user, self.token.as_deref(), now)
            .filter(|caller| caller.may(Right::WorkIn(&self.workspace)))
    }

    /// Whether the framework could no longer subscribe to its queue at its priority.
    fn is_displaced(&self, layout: &Layout) -> bool {
        let named = layout.allocation_of(self.queue).has_queues().then_some(self.priority);
        !layout.may_use(&self.workspace, self.queue)
            || layout.priority_in(self.queue, Kind::Job, named).ok() != Some(self.priority)
    }
}

impl Master<'_> {
    /// Withdraws a framework's offers, and returns its stream if it had one. Its tasks run on for its failover timeout,
    /// or for `grace` if that is longer.
    fn disconnect(&mut self, id: &str, grace: Span) -> Option<Stream> {
        let removal = self.state.now + self.state.registry.frameworks.get(id)?.failover.max(grace);
        self.state.scheduler.market_mut().leave(id);
        match std::mem::replace(&mut self.frameworks.0.get_mut(id)?.link, Link::Broken(removal)) {
            Link::Open(stream) => Some(stream),
            Link::Broken(_) => None,
        }
    }

    /// Lets go of the frameworks that an administrator has deleted. Their tasks have been cancelled already.
    fn drop_deleted(&mut self) {
        let registry = self.state.registry.clone();
        let deleted: Vec<_> = self.frameworks.0.extract_if(.., |id, _| !registry.frameworks.contains_key(id)).collect();
        for (id, Framework { link, tasks }) in deleted {
            self.state.scheduler.market_mut().leave(&id);
            if let Link::Open(stream) = link {
                stream.end_with("an administrator deleted its scheduler");
            }
            for ending in tasks.all().filter(|status| status.phase.is_end()) {
                self.forget_ending(ending);
            }
        }
    }

    /// Removes a framework and cancels its tasks.
    pub fn remove_framework(&mut self, id: &str, cause: &str) {
        if let Some(stream) = self.disconnect(id, Span::ZERO) {
            stream.end_with(cause);
        }
        let Some(framework) = self.frameworks.0.remove(id) else { return };
        for ending in framework.tasks.all().filter(|status| status.phase.is_end()) {
            self.forget_ending(ending);
        }
        cancel_delegated_jobs(self.state, id, cause);
        self.state.put::<FrameworkRegistration>(id, None);
    }

    pub fn tear_down(&mut self, id: &str) {
        // The framework asked for this, so its stream ends with no error.
        self.disconnect(id, Span::ZERO);
        self.remove_framework(id, "its framework was torn down");
    }

    /// Disconnects the frameworks whose stream or right to work has ended, and removes those whose failover timeout has
    /// passed.
    pub fn check_frameworks(&mut self, view: &Arc<View>) {
        for (id, registration) in &self.state.registry.clone().frameworks {
            let has_lost_access = || registration.caller(view.clone(), self.state.now).is_none();
            let is_displaced = registration.is_displaced(self.state.scheduler.cell().layout());
            if let Link::Open(stream) = &self.frameworks.0[id].link
                && (stream.is_closed() || is_displaced || has_lost_access())
            {
                let message = "its token, its user's membership or its use of the queue or priority has ended";
                if let Some(stream) = self.disconnect(id, Span::ZERO) {
                    stream.end_with(message);
                }
            }
            if !matches!(self.frameworks.0[id].link, Link::Broken(removal) if removal <= self.state.now) {
                continue;
            }
            // An administrator's edit lets running work finish, and so does a sign-on that has run out.
            let has_lapsed = view.registry.has_lapsed(&registration.user, self.state.now);
            if (is_displaced || has_lapsed) && !self.state.scheduler.cell().delegated_to(id).jobs.is_empty() {
                self.disconnect(id, SERVER_FAULT_GRACE);
            } else {
                self.remove_framework(id, "its framework did not come back within its `failover_timeout`");
            }
        }
    }

    /// Updates tasks from the changes to their jobs. It runs before the commit, so that a task's end is stored together
    /// with its job's.
    pub fn follow_tasks(&mut self, outbox: &Outbox) {
        if self.frameworks.0.is_empty() {
            return;
        }
        let cell = self.state.scheduler.cell();
        let now = self.state.now;
        let mut endings = Vec::new();
        let live = outbox.changes.iter().filter_map(|(_, change)| cell.job(change.job()?));
        let mut follow = |job: &Job| {
            let (Origin::Task(task), Some(id)) = (&job.spec.origin, job.spec.scheduler.as_deref()) else { return None };
            let tasks = &mut self.frameworks.0.get_mut(id)?.tasks;
            let status =
                Status::of(task, job, tasks.latest(task)?.node.clone()?, &self.state.registry.frameworks[id], now);
            if status.phase.is_end() {
                if job.exit_code().is_some() {
                    tasks.record(Status { phase: Phase::Running, reason: None, message: None, ..status.clone() });
                }
                endings.push((job.id, (id.to_owned(), status.clone())));
            }
            tasks.record(status);
            Some(())
        };
        for job in live.chain(outbox.finished.iter().map(|job| &**job)) {
            follow(job);
        }
        for (job, ending) in &endings {
            self.state.store_record(ENDINGS, &job.to_string(), Some(ending));
        }
    }

    fn forget_ending(&mut self, ending: &Status) {
        if let Some(job) = ending.job {
            self.state.store_record(ENDINGS, &job.to_string(), None::<&()>);
        }
    }

    /// Sends frameworks their offers and the updates that are due. It runs after the commit.
    pub fn notify_frameworks(&mut self) {
        self.forward_notices();
        for (id, registration) in &self.state.registry.clone().frameworks {
            let Some(Framework { link: Link::Open(stream), tasks }) = self.frameworks.0.get_mut(id) else { continue };
            while let Some(status) = tasks.next_due(self.state.now) {
                stream.push("UPDATE", status.update(registration, true));
            }
            if !stream.flush() {
                let grace = if stream.is_closed() { Span::ZERO } else { SERVER_FAULT_GRACE };
                self.disconnect(id, grace);
            }
        }
    }

    /// Sends an update that needs no acknowledgement and is not repeated.
    fn send_once(&mut self, id: &str, status: &Status) {
        if let Some(stream) = self.frameworks.0.get_mut(id).and_then(Framework::stream) {
            stream.push("UPDATE", status.update(&self.state.registry.frameworks[id], false));
        }
    }

    pub fn acknowledge(&mut self, id: &str, Acknowledge { task_id, uuid }: Acknowledge) {
        let ending =
            self.frameworks.0.get_mut(id).and_then(|framework| framework.tasks.acknowledge(&task_id.value, &uuid));
        if let Some(ending) = &ending {
            self.forget_ending(ending);
        }
    }

    /// Sends the latest status of the named tasks, or of all the framework's tasks if none is named.
    pub fn reconcile(&mut self, id: &str, named: &[TaskRef]) {
        let tasks = &self.frameworks.0[id].tasks;
        let reason = "RECONCILIATION";
        let status = |TaskRef { task_id }: &TaskRef| {
            let unknown =
                || Status::jobless(&task_id.value, Phase::Unknown, reason, "there is no such task", self.state.now);
            tasks.latest(&task_id.value).cloned().unwrap_or_else(unknown)
        };
        let statuses: Vec<Status> =
            if named.is_empty() { tasks.all().cloned().collect() } else { named.iter().map(status).collect() };
        for status in statuses {
            self.send_once(id, &Status { reason: Some(reason.to_owned()), ..status });
        }
    }

    pub fn kill(&mut self, id: &str, task: TaskRef) {
        match self.frameworks.0[id].tasks.latest(&task.task_id.value).and_then(|status| status.job) {
            Some(job) => self.state.scheduler.cancel(self.state.now, job, "its framework killed it"),
            None => self.reconcile(id, &[task]),
        }
    }
}
