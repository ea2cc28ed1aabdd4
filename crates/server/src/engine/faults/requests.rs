//! What clients and the cluster ask of the engine. Each asks again until it has an answer.

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_core::edit::Edit;
use allot_core::{JobId, NodeId, Time};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::world::World;
use crate::access::{ADMIN, Caller};
use crate::engine::{EditOptions, EngineState, Failure, Handle, ServerSettings, Source};

pub const NODES: u64 = 3;
/// It takes several commits to store such an array, and several turns to end it.
pub const LARGE_ARRAY: usize = 1100;
pub const CLUSTER: &str = "
nodes: [{name: n, count: 3, gpus: 4, cpus: 8}]
allocations:
  - name: main
    nodes: all
    node_timeout: 60s
    workspaces: [default]
    queues: [{name: own, size: {gpus: 4}, workspaces: [default]}]";

#[derive(Clone, Debug)]
pub enum Request {
    /// Submits a job file. The number gives the job's name and its idempotency key.
    Submit(u64, String),
    Cancel(JobId),
    Hold(JobId, bool),
    /// Tells the engine whether a node is reachable, as of the moment when the engine handles the request.
    ReportNode(u64),
    Apply(String, bool),
}

pub fn node_name(number: u64) -> String {
    format!("n-{}", number + 1)
}

impl World {
    pub fn any_job(&mut self, number: u64, earlier: Option<JobId>) -> Request {
        let seconds = self.pick(&[0, 1, 20, 100, 400]);
        let code = self.pick(&[0, 0, 0, 0, 3]);
        let mut keys = format!("name: j{number}, command: ['{seconds}', '{code}']");
        let after = earlier.map_or(String::new(), |id| format!("{}: {id}", self.pick(&["after", "after_any"])));
        if self.below(200) == 0 {
            self.large_arrays.insert(number);
            // Its limit and its `max_wait` let only a few members run, which keeps the seed short.
            let keys =
                format!("{keys}, array: 1-{LARGE_ARRAY}%2, gpus: 1, max_wait: 60s, {}", self.pick(&["", &after]));
            return Request::Submit(number, format!("{{{keys}}}"));
        }
        let options: [&[&str]; 7] = [
            &["gpus: 0.5", "gpus: 1", "gpus: 2", "gpus: 4", "gpus: 2, workers: 2", "gpus: 1, workers: 3", "cpus: 3"],
            &["priority: low", "priority: high", "queue: own", "queue: own, borrow: true", "queue: shared"],
            &["", "", "time_limit: 50s", "time_limit: 1000s", "max_wait: 200s"],
            &["", "grace: 0s", "grace: 200s"],
            &["", "", "retries: 1", "on_preempt: end"],
            &["", "", "", "", "", "array: 0-2", "array: 0-3%2"],
            &["", "", "", "", "", &after],
        ];
        for choice in options.map(|choices| self.pick(choices)).into_iter().filter(|choice| !choice.is_empty()) {
            keys += &format!(", {choice}");
        }
        Request::Submit(number, format!("{{{keys}}}"))
    }

    pub fn any_change(&mut self) -> Request {
        let change = self.pick(&[
            "queues: [{name: own, size: {gpus: 0}}]",
            "queues: [{name: own, size: {gpus: 2}}]",
            "queues: [{name: own, size: {gpus: 8}}]",
            "order: fair",
            "order: shortest",
            "placement: spread",
            "backfill: false",
            "borrow: true",
            "node_timeout: 10s",
        ]);
        Request::Apply(format!("allocations: [{{name: main, {change}}}]"), self.below(2) == 0)
    }
}

async fn submit(engine: Handle, number: u64, text: String) -> Result<Option<JobId>, Failure> {
    let caller = Caller::new(engine.view(), ADMIN, None, Time(0)).expect("there is always an administrator");
    let job = engine.prepare(&caller, parse::yaml(&text, "a job")?, Source::Api).await?;
    engine.submit(job.with_key(Some(number.to_string()))).await.map(Some)
}

impl Request {
    fn carry_out(self, state: &mut EngineState) -> Result<(), Failure> {
        match self {
            Request::Submit(..) => unreachable!("it has a message of its own"),
            Request::Cancel(id) => state.scheduler.cancel(state.now, id, "a client cancelled it"),
            Request::Hold(id, holds) => state.scheduler.hold(state.now, id, holds)?,
            Request::ReportNode(node) => {
                let is_down = super::world(|world| world.silent.contains(&node_name(node)));
                state.scheduler.set_node_down(state.now, NodeId(node as u32), is_down);
            }
            Request::Apply(text, force) => {
                let edit = Edit::Apply { spec: parse::yaml::<ClusterFile>(&text, "a change")?.spec()?, prune: false };
                state.edit(
                    &Caller::server(),
                    edit,
                    ServerSettings::default(),
                    EditOptions { force, ..EditOptions::default() },
                )?;
            }
        }
        Ok(())
    }

    /// Sends the request. The answer to a submission is the job's id.
    pub fn ask(self, engine: Handle) -> LocalBoxFuture<'static, Result<Option<JobId>, Failure>> {
        match self {
            Request::Submit(number, text) => submit(engine, number, text).boxed_local(),
            request => async move { engine.write(|state| request.carry_out(state)).await.map(|()| None) }.boxed_local(),
        }
    }
}
