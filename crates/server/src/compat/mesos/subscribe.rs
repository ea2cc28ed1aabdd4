//! Subscribing a framework, for the first time or again.

use std::collections::BTreeSet;

use allot_api::limits;
use allot_core::job::Kind;
use allot_core::layout::{Defaults, Layout};
use allot_core::refusal::quoted;
use allot_core::{QueueId, Refusal, Span, offers, refuse};
use serde_json::json;

use super::call::{FrameworkInfo, Subscribe};
use super::stream::{Events, HEARTBEAT_EVERY, Stream};
use super::tasks::Tasks;
use super::{Framework, Link, Master};
use crate::access::Caller;
use crate::access::registry::FrameworkRegistration;
use crate::access::secrets::signed;

const ANY_ROLE: &str = "*";
const CAPABILITIES: [&str; 3] = ["GPU_RESOURCES", "PARTITION_AWARE", "TASK_KILLING_STATE"];

/// A SUBSCRIBE call that has been checked against its caller's rights.
pub struct Subscription {
    /// The framework's id, if it is subscribing again.
    id: Option<String>,
    registration: FrameworkRegistration,
    nodes: BTreeSet<String>,
    is_suppressed: bool,
}

/// Returns the queue that a role names. A role is `queue` or `allocation/queue`.
fn queue_of(caller: &Caller, workspace: &str, role: &str) -> Result<QueueId, Refusal> {
    let (allocation, queue) =
        role.split_once('/').map_or((None, role), |(allocation, queue)| (Some(allocation), queue));
    let layout = caller.layout();
    let queue = Some(queue).filter(|&queue| queue != ANY_ROLE);
    caller.must_know(allocation, queue)?;
    let defaults = Defaults { queue: Some("shared".to_owned()), ..layout.workspace_named(workspace)?.jobs.clone() };
    let named = Defaults { allocation: allocation.map(str::to_owned), queue: queue.map(str::to_owned) };
    layout.destination(workspace, &named, &defaults)
}

fn nodes_of(layout: &Layout, queue: QueueId, list: &str) -> Result<BTreeSet<String>, Refusal> {
    let known: BTreeSet<&str> = layout.parts(queue).map(|(node, _)| &*layout[node].machine.name).collect();
    let node = |name: &str| {
        known.contains(name).then(|| name.to_owned()).ok_or_else(|| Refusal::unknown("node", name, known.clone()))
    };
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(node).collect()
}

impl Subscription {
    pub fn new(
        caller: &Caller,
        principal: String,
        id: Option<String>,
        call: Subscribe,
    ) -> Result<Subscription, Refusal> {
        let FrameworkInfo { name, role, mut roles, failover_timeout, capabilities, labels, .. } = call.framework_info;
        let layout = caller.layout();
        let workspace = caller.workspace(Some(principal))?;
        if let Some(given) = call.framework_info.principal.filter(|given| !given.is_empty() && *given != workspace) {
            refuse!(
                Invalid,
                "the framework's principal {} is not that of its credentials; make both `{workspace}`",
                quoted(&given)
            );
        }
        if roles.len() > 1 {
            refuse!(Invalid, "a framework has one role here, which is its queue; subscribe once for each");
        }
        let role = roles.pop().or(role).filter(|role| !role.is_empty()).unwrap_or(ANY_ROLE.to_owned());
        let queue = queue_of(caller, &workspace, &role)?;
        let label = |key| labels.iter().flat_map(|list| &list.labels).find(|label| label.key == key)?.value.as_deref();
        let registration = FrameworkRegistration {
            name: name.chars().take(limits::NAME_CHARS).collect(),
            user: caller.name.clone(),
            token: caller.token.clone(),
            priority: layout.priority_in(queue, Kind::Job, label("priority").map(str::parse).transpose()?)?,
            failover: Span::of_secs_f64(failover_timeout.unwrap_or(0.0)),
            capabilities: capabilities
                .into_iter()
                .map(|capability| capability.kind)
                .filter(|kind| CAPABILITIES.contains(&&**kind))
                .collect(),
            workspace,
            role,
            queue,
        };
        Ok(Subscription {
            id: id.or(call.framework_info.id.map(|id| id.value)).filter(|id| !id.is_empty()),
            nodes: nodes_of(layout, queue, label("nodes").unwrap_or_default())?,
            is_suppressed: call.suppressed_roles.contains(&registration.role),
            registration,
        })
    }
}

impl Master<'_> {
    /// Opens a stream for a framework. Returns the stream's id, which identifies later calls, and its events.
    pub fn subscribe(&mut self, subscription: Subscription, nonce: &str) -> Result<(String, Events), Refusal> {
        let Subscription { id, registration, nodes, is_suppressed } = subscription;
        let FrameworkRegistration { user, workspace, queue, priority, .. } = registration.clone();
        let rules = self.state.executor.rules(&self.state.settings.executors, &workspace)?;
        let known = &self.state.registry.frameworks;
        let id = match id.map(|id| known.get_key_value(&id)) {
            Some(Some((id, was))) if (&was.user, &was.workspace) == (&user, &workspace) => id.clone(),
            Some(Some(_)) => {
                refuse!(Forbidden, "that framework is another user's or workspace's; subscribe with no id")
            }
            Some(None) => {
                let (stream, events) = Stream::open(String::new());
                stream.end_with("Framework has been removed; subscribe with no id");
                return Ok((nonce.to_owned(), events));
            }
            None if known.values().filter(|other| other.workspace == workspace).count() >= limits::FRAMEWORKS => {
                refuse!(
                    LimitReached,
                    "workspace `{workspace}` has {} frameworks, which is the limit; tear one down",
                    limits::FRAMEWORKS
                )
            }
            // No outside scheduler can have a `:` in its name.
            None => format!("mesos:{}", &nonce[..12]),
        };
        let stream_id = signed(&self.state.key, &format!("{id}.{}", &nonce[12..28]));
        let (mut stream, events) = Stream::open(stream_id.clone());
        stream.push(
            "SUBSCRIBED",
            json!({"framework_id": {"value": id}, "heartbeat_interval_seconds": HEARTBEAT_EVERY.as_secs()}),
        );
        if let Some(old) = self.disconnect(&id, Span::ZERO) {
            old.end_with("Framework failed over");
        }
        let mut tasks = self.frameworks.0.remove(&id).map_or_else(Tasks::default, |was| was.tasks);
        tasks.send_all_again();
        self.frameworks.0.insert(id.clone(), Framework { link: Link::Open(stream), tasks });

        let market = self.state.scheduler.market_mut();
        let takes_gpus = registration.capabilities.contains("GPU_RESOURCES");
        market
            .join(id.as_str().into(), offers::Framework { workspace, user, queue, priority, takes_gpus, nodes, rules });
        if is_suppressed {
            market.suppress(&id);
        }
        if self.state.registry.frameworks.get(&id) != Some(&registration) {
            self.state.put(&id, Some(registration));
        }
        Ok((stream_id, events))
    }
}
