//! The calls that frameworks send. Fields that are not listed are ignored, since clients add their own.

use serde::Deserialize;

#[derive(Clone, Default, Deserialize)]
pub struct Id {
    pub value: String,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Kind {
    Subscribe,
    Accept,
    Decline,
    Acknowledge,
    Kill,
    Reconcile,
    Suppress,
    Revive,
    Teardown,
    /// The calls that are accepted and ignored, since any reply but 202 may end a client, and its tasks with it.
    #[serde(
        rename = "MESSAGE",
        alias = "REQUEST",
        alias = "SHUTDOWN",
        alias = "UPDATE_FRAMEWORK",
        alias = "ACCEPT_INVERSE_OFFERS",
        alias = "DECLINE_INVERSE_OFFERS",
        alias = "ACKNOWLEDGE_OPERATION_STATUS",
        alias = "RECONCILE_OPERATIONS"
    )]
    Unspoken,
}

#[derive(Deserialize)]
pub struct Call {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub framework_id: Option<Id>,
    pub subscribe: Option<Subscribe>,
    pub accept: Option<Response>,
    pub decline: Option<Response>,
    pub acknowledge: Option<Acknowledge>,
    pub kill: Option<TaskRef>,
    pub reconcile: Option<Reconcile>,
}

#[derive(Deserialize)]
pub struct Subscribe {
    pub framework_info: FrameworkInfo,
    #[serde(default)]
    pub credentials: Vec<Credential>,
    #[serde(default)]
    pub suppressed_roles: Vec<String>,
}

#[derive(Clone, Deserialize)]
pub struct Credential {
    pub principal: String,
    pub secret: String,
}

#[derive(Deserialize)]
pub struct FrameworkInfo {
    pub name: String,
    pub id: Option<Id>,
    pub principal: Option<String>,
    pub role: Option<String>,
    #[serde(default)]
    pub roles: Vec<String>,
    /// How many seconds the framework has to subscribe again after its stream breaks.
    pub failover_timeout: Option<f64>,
    #[serde(default)]
    pub capabilities: Vec<Capability>,
    pub labels: Option<Labels>,
}

#[derive(Deserialize)]
pub struct Capability {
    #[serde(rename = "type")]
    pub kind: String,
}

#[derive(Deserialize)]
pub struct Labels {
    #[serde(default)]
    pub labels: Vec<Label>,
}

#[derive(Deserialize)]
pub struct Label {
    pub key: String,
    pub value: Option<String>,
}

/// A framework's answer to offers: the body of an ACCEPT or a DECLINE.
#[derive(Deserialize)]
pub struct Response {
    #[serde(default)]
    pub offer_ids: Vec<Id>,
    #[serde(default)]
    pub operations: Vec<Operation>,
    pub filters: Option<Filters>,
}

#[derive(Deserialize)]
pub struct Filters {
    pub refuse_seconds: Option<f64>,
}

#[derive(Deserialize)]
pub struct Operation {
    pub launch: Option<Launch>,
}

#[derive(Deserialize)]
pub struct Launch {
    #[serde(default)]
    pub task_infos: Vec<TaskInfo>,
}

#[derive(Deserialize)]
pub struct TaskInfo {
    pub name: Option<String>,
    pub task_id: Id,
    pub agent_id: Option<Id>,
    pub slave_id: Option<Id>,
    #[serde(default)]
    pub resources: Vec<Resource>,
    pub command: Option<Command>,
    pub executor: Option<serde::de::IgnoredAny>,
    pub container: Option<serde_json::Value>,
    pub kill_policy: Option<KillPolicy>,
    pub max_completion_time: Option<Length>,
}

#[derive(Deserialize)]
pub struct Resource {
    pub name: String,
    pub scalar: Option<Scalar>,
}

#[derive(Deserialize)]
pub struct Scalar {
    pub value: f64,
}

#[derive(Deserialize)]
pub struct Command {
    pub value: Option<String>,
    pub shell: Option<bool>,
    #[serde(default)]
    pub arguments: Vec<String>,
    pub environment: Option<Variables>,
    #[serde(default)]
    pub uris: Vec<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
pub struct Variables {
    #[serde(default)]
    pub variables: Vec<Variable>,
}

#[derive(Deserialize)]
pub struct Variable {
    pub name: String,
    pub value: Option<String>,
}

#[derive(Deserialize)]
pub struct KillPolicy {
    pub grace_period: Option<Length>,
}

#[derive(Deserialize)]
pub struct Length {
    pub nanoseconds: f64,
}

#[derive(Deserialize)]
pub struct Acknowledge {
    pub task_id: Id,
    pub uuid: String,
}

#[derive(Deserialize)]
pub struct TaskRef {
    pub task_id: Id,
}

#[derive(Deserialize)]
pub struct Reconcile {
    #[serde(default)]
    pub tasks: Vec<TaskRef>,
}
