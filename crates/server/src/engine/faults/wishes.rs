//! What clients and the cluster ask of the engine. Each asks again until it has an answer.

use allot_api::cluster::ClusterFile;
use allot_api::job::JobFile;
use allot_api::parse;
use allot_core::layout::Edit;
use allot_core::{JobId, NodeId};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::world::World;
use crate::access::Caller;
use crate::engine::{Desk, EditOptions, Failure, Handle, NewJob, ServerSettings};

pub const NODES: u64 = 3;
pub const CLUSTER: &str = "
nodes: [{name: n, count: 3, gpus: 4, cpus: 8}]
allocations:
  - name: main
    nodes: all
    node_timeout: 60s
    workspaces: [default]
    queues: [{name: own, size: {gpus: 4}, workspaces: [default]}]";

#[derive(Clone, Debug)]
pub enum Wish {
    /// With a number that is its name and its idempotency key.
    Submit(u64, String),
    Cancel(JobId),
    Hold(JobId, bool),
    /// Says whether a node answers, as that is when the engine gets to it.
    TellOf(u64),
    Apply(String, bool),
}

pub fn node_name(number: u64) -> String {
    format!("n-{}", number + 1)
}

impl World {
    pub fn any_job(&mut self, number: u64, earlier: Option<JobId>) -> Wish {
        let (seconds, code) = (self.pick(&[0, 1, 20, 100, 400]), self.pick(&[0, 0, 0, 0, 3]));
        let mut keys = format!("name: j{number}, command: ['{seconds}', '{code}']");
        let after = earlier.map_or(String::new(), |id| format!("{}: {id}", self.pick(&["after", "after_any"])));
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
        Wish::Submit(number, format!("{{{keys}}}"))
    }

    pub fn any_change(&mut self) -> Wish {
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
        Wish::Apply(format!("allocations: [{{name: main, {change}}}]"), self.below(2) == 0)
    }
}

fn new_job(number: u64, text: &str) -> NewJob {
    let file: JobFile = parse::yaml(text, "a job").unwrap();
    NewJob {
        request: allot_core::scheduler::Request {
            workspace: Some("default".to_owned()),
            ..file.request("user", str::parse).unwrap()
        },
        file: serde_json::to_string(&file).unwrap(),
        program: file.program(),
        environment: Default::default(),
        idempotency_key: Some(number.to_string()),
        launchable: Ok(()),
    }
}

impl Wish {
    fn carry_out(self, desk: &mut Desk) -> Result<(), Failure> {
        match self {
            Wish::Submit(..) => unreachable!("it has a message of its own"),
            Wish::Cancel(id) => desk.scheduler.cancel(desk.now, id, "a client cancelled it"),
            Wish::Hold(id, holds) => desk.scheduler.hold(desk.now, id, holds)?,
            Wish::TellOf(node) => {
                let is_down = super::world(|world| world.silent.contains(&node_name(node)));
                desk.scheduler.set_node_down(desk.now, NodeId(node as u32), is_down);
            }
            Wish::Apply(text, force) => {
                let edit = Edit::Apply { spec: parse::yaml::<ClusterFile>(&text, "a change")?.spec()?, prune: false };
                desk.edit(&Caller::server(), edit, ServerSettings::default(), EditOptions { force })?;
            }
        }
        Ok(())
    }

    /// The answer to a submission is its job.
    pub fn ask(self, engine: Handle) -> LocalBoxFuture<'static, Result<Option<JobId>, Failure>> {
        match self {
            Wish::Submit(number, text) => {
                async move { engine.submit(new_job(number, &text)).await.map(Some) }.boxed_local()
            }
            wish => async move { engine.write(|desk| wish.carry_out(desk)).await.map(|()| None) }.boxed_local(),
        }
    }
}
