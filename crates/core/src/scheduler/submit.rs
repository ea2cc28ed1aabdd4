//! Accepting or refusing a submission.

use std::sync::Arc;

use super::Scheduler;
use super::lifecycle::broken_dependency;
use crate::cell::{Change, Feasibility, JobChange, Submission};
use crate::explain::never_fits;
use crate::job::PlacementHints;
use crate::job::{Condition, Dependency, JobSpec, Kind, OnPreempt, Origin, Silence, State, Warning};
use crate::layout::{Defaults, InstanceType, Layout};
use crate::level::Level;
use crate::refusal::quoted;
use crate::resources::{Counters, Demand, Group, Resources, Shape};
use crate::rules::Rules;
use crate::units::WHOLE;
use crate::{JobId, Priority, QueueId, Refusal, Span, Time, gpu_model, refuse};

pub const DEFAULT_GRACE: Span = Span::secs(30);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ArraySpec {
    /// The indices are in rising order, without repeats.
    pub indices: Vec<u32>,
    pub limit: Option<u32>,
}

/// A job as it was asked for. Its values have each been checked; how they go together has not.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub name: String,
    /// The [fingerprint](crate::runs::fingerprint) of the job's command.
    pub command: u32,
    /// The name of the script or program that it runs, if it has a command, followed by the text of a batch script.
    pub script: Option<String>,
    pub user: String,
    pub kind: Kind,
    pub origin: Origin,
    pub parent: Option<JobId>,
    pub is_master: bool,
    pub scheduler: Option<Arc<str>>,
    pub workspace: Option<String>,
    pub destination: Defaults,
    pub priority: Option<Priority>,
    pub workers: Option<u32>,
    pub instance_type: Option<String>,
    /// Each field that is set here overrides that of the instance type.
    pub size: InstanceType,
    pub counters: Counters,
    /// The demand as it was asked for. It is set by a caller that adds to the shape.
    pub asked: Option<Box<Demand>>,
    pub selector: std::collections::BTreeMap<String, String>,
    pub nodes: std::collections::BTreeSet<String>,
    pub excluded: std::collections::BTreeSet<String>,
    /// Whether each worker gets a node of its own, if the queue could ever hold them so.
    pub spread: bool,
    pub within: Option<Level>,
    pub work: PlacementHints,
    pub time_limit: Option<Span>,
    pub warning: Option<Warning>,
    pub max_requeues: Option<u32>,
    pub copy_of: Option<JobId>,
    pub max_wait: Option<Span>,
    pub silence: Option<Silence>,
    pub max_idle: Option<Span>,
    pub grace: Option<Span>,
    pub on_preempt: Option<OnPreempt>,
    pub borrow: Option<bool>,
    pub retries: u32,
    pub restart_always: bool,
    pub after: Vec<Dependency>,
    /// The arrays in which each member waits for the member of its own index to succeed.
    pub after_each: Vec<JobId>,
    /// Whether it waits for its user's earlier jobs of the same name to end.
    pub singleton: bool,
    pub begin: Option<Time>,
    pub array: Option<ArraySpec>,
    /// Whether each member is given a serial too, for programs that need a plain number.
    pub numbers_members: bool,
    pub held: bool,
}

impl Request {
    /// Returns the shape that the request asks for, before any executor has added to it.
    pub fn shape(&self, layout: &Layout) -> Result<Shape, Refusal> {
        let types = &layout.instance_types;
        let unknown = |name| Refusal::unknown("instance type", name, types.keys().map(String::as_str));
        let named =
            self.instance_type.as_deref().map(|name| types.get(name).ok_or_else(|| unknown(name))).transpose()?;
        let given = &self.size;
        let none = InstanceType::default();
        let defaults = named.unwrap_or(&none);
        let size = Resources {
            gpu: given.gpu.or(defaults.gpu).unwrap_or(0),
            cpu: given.cpu.or(defaults.cpu).unwrap_or(WHOLE),
            memory: given.memory.or(defaults.memory).unwrap_or(0),
        };
        if size.cpu == 0 && size.gpu == 0 {
            refuse!(
                Invalid,
                "a worker with 0 CPUs and no GPU would count against nothing; ask for at least `cpus: 1m`"
            );
        }
        let models = if given.models.is_empty() { &defaults.models } else { &given.models }.clone();
        let demand = Demand { size, models, counters: self.counters.clone(), ..Demand::default() };
        Ok(Shape {
            groups: vec![Group { workers: self.workers.unwrap_or(1), demand }],
            gpu_weight: None,
            selector: self.selector.clone(),
            nodes: self.nodes.iter().cloned().collect(),
            excluded: self.excluded.iter().cloned().collect(),
            within: None,
        })
    }
}

/// What a request would become.
pub(super) struct Checked {
    pub spec: JobSpec,
    pub priority: Priority,
    pub waits_for: Vec<Dependency>,
    pub broken: Option<Broken>,
}

impl Scheduler {
    /// Accepts or refuses a job. `ended` gives the final states of the jobs that an id stands for, other than those
    /// still in the outbox.
    pub fn submit(
        &mut self,
        now: Time,
        request: Request,
        ended: impl Fn(JobId) -> Vec<State>,
    ) -> Result<JobId, Refusal> {
        let shape = request.shape(self.cell.layout())?;
        self.submit_shaped(now, request, shape, ended)
    }

    /// Like [`submit`](Self::submit), for a caller that has worked out the shape, which may then have unequal groups.
    pub fn submit_shaped(
        &mut self,
        now: Time,
        mut request: Request,
        shape: Shape,
        ended: impl Fn(JobId) -> Vec<State>,
    ) -> Result<JobId, Refusal> {
        let Request { held, singleton, numbers_members, .. } = request;
        let begin = request.begin.filter(|&begin| begin > now);
        let indices = request.array.as_mut().map(|array| std::mem::take(&mut array.indices));
        let paired = self.pair_members(&mut request, indices.as_deref().unwrap_or_default(), &ended);
        let Checked { mut spec, priority, mut waits_for, broken } = self.check_request(now, request, shape, ended)?;
        if singleton {
            let namesakes = self.cell.jobs().filter(|job| job.spec.name == spec.name && job.spec.user == spec.user);
            let roots: std::collections::BTreeSet<JobId> = namesakes.map(|job| job.id.root()).collect();
            waits_for.extend(roots.into_iter().map(|on| Dependency { on, condition: Condition::Ends }));
        }
        self.cell.check_limits(&spec, indices.as_ref().map_or(1, Vec::len))?;
        let id = self.cell.next_id();
        let spare_serials = indices.as_ref().filter(|_| numbers_members).map_or(0, |all| all.len() as u64);
        if indices.is_some() {
            spec.array_waits_for = std::mem::take(&mut waits_for);
        }
        let spec = Arc::new(spec);
        let submission = Submission { id, spec, priority, held, waits_for, indices, begin, spare_serials };
        self.cell.apply(now, Change::Submit(submission));
        for (index, on, state) in paired {
            let Some(member) = self.cell.job(id.member(index)) else { continue };
            match state {
                None => {
                    let waits_for = [&member.waits_for[..], &[Dependency { on, condition: Condition::Succeeds }]];
                    self.cell.change(now, member.id, JobChange::Depend(waits_for.concat()));
                }
                Some(State::Succeeded) => {}
                Some(state) => self.cancel(now, member.id, &broken_dependency(on, state)),
            }
        }
        if let Some((on, state)) = broken {
            self.cancel(now, id, &broken_dependency(on, state));
        }
        Ok(id)
    }

    /// Returns each index with a member that it waits for, and that member's final state if it has one. A job that lacks
    /// a member for some index is waited for as a whole.
    fn pair_members(
        &self,
        request: &mut Request,
        indices: &[u32],
        ended: impl Fn(JobId) -> Vec<State>,
    ) -> Vec<(u32, JobId, Option<State>)> {
        let mut paired = Vec::new();
        for array in std::mem::take(&mut request.after_each) {
            let pair = |&index: &u32| {
                let on = array.member(index);
                let state = if self.cell.job(on).is_some() { None } else { Some(self.final_states(on, &ended).pop()?) };
                Some((index, on, state))
            };
            match indices.iter().map(pair).collect::<Option<Vec<_>>>() {
                Some(pairs) if !pairs.is_empty() && array.array_index().is_none() => paired.extend(pairs),
                _ => request.after.push(Dependency { on: array, condition: Condition::Succeeds }),
            }
        }
        paired
    }

    fn final_states(&self, id: JobId, ended: impl Fn(JobId) -> Vec<State>) -> Vec<State> {
        let lately = self.cell.outbox().finished.iter().filter(|job| id.span().contains(&job.id));
        ended(id).into_iter().chain(lately.map(|job| job.state())).collect()
    }

    /// Finds a request's queue, and checks it against that queue's size and rules.
    pub(super) fn check_request(
        &self,
        now: Time,
        mut request: Request,
        mut shape: Shape,
        ended: impl Fn(JobId) -> Vec<State>,
    ) -> Result<Checked, Refusal> {
        shape.within = request.within.filter(|_| shape.workers() > 1);
        self.follow_parent(&mut request)?;
        let layout = self.cell.layout();
        let workspace = request.workspace.as_deref().map_or_else(|| layout.only_workspace(), Ok)?;
        let defaults = layout.workspace_named(workspace)?.defaults(request.kind);
        let queue = layout.destination(workspace, &request.destination, defaults)?;
        let priority = layout.priority_in(queue, request.kind, request.priority)?;
        if request.kind == Kind::Notebook && (shape.workers() > 1 || request.array.is_some()) {
            refuse!(Invalid, "a notebook is one worker; leave `workers` and `array` out");
        }
        if request.scheduler.is_some() && request.borrow == Some(true) {
            refuse!(Invalid, "a job that is left to a `scheduler` cannot borrow; submit it to queue `shared` instead");
        }
        if !shape.nodes.is_empty() {
            let own: Vec<&str> = layout.parts(queue).map(|(node, _)| &*layout[node].machine.name).collect();
            if let Some(name) = shape.nodes.iter().find(|name| !own.contains(&name.as_str())) {
                let unknown =
                    Refusal::unknown("node", name, own.into_iter().collect::<std::collections::BTreeSet<_>>());
                refuse!(Invalid, "`nodes` must be those of {}: {unknown}", layout.title(queue));
            }
        }
        // In a queue that does not score nodes, inputs only describe the job and may name anything.
        for (at, _) in request.work.inputs.iter().filter(|_| layout.scores_nodes(queue)) {
            let known = self.cell.network().topology.check(layout, at, layout.parts(queue).map(|(node, _)| node));
            known.map_err(|refusal| Refusal::invalid(format!("`inputs`: {refusal}")))?;
        }
        let mut shape = self.with_partial_gpus(queue, shape, matches!(request.origin, Origin::External(_)));
        let may_ever_fit = |shape: &Shape| {
            self.cell.feasibility(queue, shape) != Feasibility::NeverFits || self.cell.would_fit_later(queue, shape)
        };
        if request.spread && shape.workers() > 1 {
            let mut spread = shape.clone();
            for group in &mut spread.groups {
                group.demand.is_spread = true;
            }
            if may_ever_fit(&spread) {
                shape = spread;
            }
        }
        if !may_ever_fit(&shape) {
            let lacks_gpus = shape.total().gpu > 0 && layout.nodes().all(|(_, node)| node.machine.size().gpu == 0);
            let remedy = if !layout.allocation_of(queue).node_pools.is_empty() {
                "its allocation's `node_pools` cannot make it large enough either, so ask for less or use another queue"
            } else if !lacks_gpus {
                "ask for less or for what it has, or use another queue"
            } else if shape.groups[0].demand.rules.is_some() {
                "no node has a GPU, so check the cluster's device plugin"
            } else {
                "no node has a GPU, so check that `nvidia-smi` works for the server, or declare pretend `nodes`"
            };
            refuse!(NeverFits, "{}; {remedy}", never_fits(&self.cell, queue, &shape));
        }
        if request.max_idle.is_some() && shape.total().gpu == 0 {
            refuse!(
                Invalid,
                "`max_idle` watches a job's GPUs, and this one has none; give `gpus`, or use `max_silence`"
            );
        }
        let (waits_for, broken) = self.resolve_dependencies(&request.after, ended)?;
        let time_limit = layout.time_limit_in(queue, request.kind, request.time_limit)?;
        match (time_limit, request.warning) {
            (None, Some(_)) => refuse!(Invalid, "`warn_before` counts back from a time limit; give `time_limit` too"),
            (None, None) if request.max_requeues.is_some() => {
                refuse!(Invalid, "`on_time_limit` has no effect alone; give `time_limit` too")
            }
            (Some(limit), Some(Warning { before, .. })) if before >= limit => {
                refuse!(
                    Invalid,
                    "a `warn_before` of {before} would come before the start; give less than the time limit of {limit}"
                )
            }
            _ => {}
        }

        let mut spec = JobSpec {
            command: request.command,
            program: crate::runs::program(&request.user, request.script.as_ref().unwrap_or(&request.name)),
            predicted: None,
            is_brief: false,
            array_waits_for: Vec::new(),
            cancel_cause: None,
            workspace: workspace.to_owned(),
            name: request.name,
            user: request.user,
            kind: request.kind,
            origin: request.origin,
            parent: request.parent,
            is_master: request.is_master,
            scheduler: request.scheduler,
            asked: request.asked,
            work: (request.work != PlacementHints::default()).then(|| request.work.into()),
            queue,
            submitted: now,
            shape: self.cell.mix(queue).shared(shape),
            time_limit,
            warning: request.warning,
            max_requeues: request.max_requeues,
            copy_of: request.copy_of,
            max_wait: request.max_wait,
            silence: request.silence,
            max_idle: request.max_idle,
            grace: request.grace.unwrap_or(DEFAULT_GRACE),
            on_preempt: request.on_preempt,
            borrow: request.borrow,
            retries: request.retries,
            restart_always: request.restart_always,
            array_limit: request.array.as_ref().and_then(|array| array.limit),
        };
        let prediction = self.cell.predict(&spec);
        spec.predicted = prediction.median_from_history();
        spec.is_brief = prediction.is_brief();
        Ok(Checked { spec, priority, waits_for, broken })
    }

    /// Lets a shape take partial GPUs if it has no choice, and notes what its devices count for in limits.
    pub(super) fn with_partial_gpus(&self, queue: QueueId, mut shape: Shape, is_external: bool) -> Shape {
        let layout = self.cell.layout();
        if shape.total().gpu == 0 || !self.cell.queue(queue).has_partial_gpus {
            return shape;
        }
        let is_selected = |node| shape.groups.iter().any(|group| layout.selected_by(&shape)(node, &group.demand));
        let models = self.cell.models_in(queue, is_selected);
        // To the rest of Kubernetes, one of a node's GPUs is whatever its device plugin gives.
        if shape.models().is_empty()
            && (is_external || !models.is_empty() && models.iter().all(|model| gpu_model::is_partial(model)))
        {
            shape = shape.with_models(&[gpu_model::ANY.to_owned()]);
        }
        let accepted = models.into_iter().filter(|model| gpu_model::accepts(shape.models(), model));
        let weight = accepted.map(|model| (gpu_model::fraction(model) * WHOLE as f64) as u64).max();
        Shape { gpu_weight: weight.filter(|&weight| weight < WHOLE), ..shape }
    }

    /// A child goes where its application master is, and never outranks it.
    fn follow_parent(&self, request: &mut Request) -> Result<(), Refusal> {
        let Some(id) = request.parent else { return Ok(()) };
        let Some(parent) = self.cell.job(id) else {
            refuse!(Conflict, "job {id} has ended, so it can start no more children; submit a new application master");
        };
        let layout = self.cell.layout();
        let queue = parent.spec.queue;
        let allocation = &layout.allocation_of(queue).name;
        let has_queues = layout.allocation_of(queue).has_queues();
        let Defaults { allocation: named_allocation, queue: named_queue } = &mut request.destination;
        if named_allocation.get_or_insert_with(|| allocation.clone()) != allocation
            || has_queues && *named_queue.get_or_insert_with(|| layout[queue].name.clone()) != layout[queue].name
        {
            let title = layout.title(queue);
            refuse!(Forbidden, "the children of job {id} run in its {title}; leave `allocation` and `queue` out");
        }
        if has_queues && *request.priority.get_or_insert(parent.priority) > parent.priority {
            refuse!(Forbidden, "the children of job {id} cannot outrank it; use `{}` or lower", parent.priority);
        }
        if request.is_master {
            refuse!(Forbidden, "the children of job {id} cannot have their own; leave `master` out");
        }
        Ok(())
    }

    /// Gives each group of a live job or array new rules, if they differ. Nothing that runs is moved.
    pub fn set_rules(&mut self, now: Time, root: JobId, rules: Vec<Arc<Rules>>) {
        let Some(job) = self.cell.members(root).next() else { return };
        if job.spec.shape.groups.iter().map(|group| group.demand.rules.as_ref()).ne(rules.iter().map(Some)) {
            let mut shape = Shape::clone(&job.spec.shape);
            for (group, rules) in shape.groups.iter_mut().zip(rules) {
                group.demand.rules = Some(rules);
            }
            let spec = JobSpec { shape: self.cell.mix(job.spec.queue).shared(shape), ..JobSpec::clone(&job.spec) };
            self.cell.apply(now, Change::Reshape(root, Arc::new(spec)));
        }
    }

    /// Returns the dependencies still to wait for, and the first that is already broken.
    fn resolve_dependencies(
        &self,
        after: &[Dependency],
        ended: impl Fn(JobId) -> Vec<State>,
    ) -> Result<(Vec<Dependency>, Option<Broken>), Refusal> {
        let mut waits_for = Vec::new();
        let mut broken = None;
        for &dependency in after {
            let on = dependency.on;
            let states = self.final_states(on, &ended);
            let is_live = !self.cell.is_over(on);
            if !is_live && states.is_empty() {
                refuse!(Invalid, "there is no job {} to wait for; name one already submitted", quoted(&on.to_string()));
            }
            let mut condition = dependency.condition;
            match (condition, states.into_iter().find(|&state| state != State::Succeeded)) {
                (Condition::Succeeds, Some(state)) => broken = broken.or(Some((on, state))),
                (Condition::Fails, None) if !is_live => broken = broken.or(Some((on, State::Succeeded))),
                (Condition::Fails, Some(_)) => condition = Condition::Ends,
                _ => {}
            }
            if is_live {
                waits_for.push(Dependency { on, condition });
            }
        }
        Ok((waits_for, broken))
    }
}

/// A job that did not end as it had to, and the state that it ended in instead.
pub(super) type Broken = (JobId, State);
