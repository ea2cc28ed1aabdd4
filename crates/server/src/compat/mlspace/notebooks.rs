//! Routes for Jupyter Servers.

use allot_api::notebook::*;
use allot_api::value::{Cron, Duration, Load};
use allot_core::refusal::keyword;
use allot_core::{Refusal, Span, refuse};
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::names::{self, uuid};
use super::{Member, Query, ignored_field_warnings};
use crate::access::{Caller, Right};
use crate::http::App;
use crate::http::error::{ApiError, Reply};
use crate::http::extract::{Body, Names};

/// Returns allot's id for the notebook that has this UUID. Any other id is returned unchanged.
fn notebook_id(caller: &Caller, id: &str) -> String {
    let mut seen =
        caller.view.registry.notebooks.iter().filter(|(_, notebook)| caller.may(Right::SeeNotebook(notebook)));
    seen.find(|(known, _)| names::stands_for(id, "notebook", known)).map_or(id, |(known, _)| known).to_owned()
}

fn status_name(notebook: &NotebookStatus) -> &str {
    match (&*notebook.state, notebook.reason.as_ref().map(|reason| &*reason.code)) {
        ("pending", _) => "waiting",
        ("starting", _) => "creating",
        ("failed", _) => "error",
        ("paused", Some("idle")) => "paused_by_timer",
        ("paused", Some("schedule")) => "paused_by_schedule",
        ("paused", Some("low_gpu")) => "paused_by_metrics",
        (same, _) => same,
    }
}

fn age(notebook: &NotebookStatus) -> i64 {
    jiff::Timestamp::now().duration_since(notebook.created_at).as_secs()
}

fn entry(caller: &Caller, notebook: &NotebookStatus) -> Value {
    let layout = caller.layout();
    let image = notebook.image.as_deref().unwrap_or_default();
    let allocation = layout.allocation_named(&notebook.allocation).ok();
    let queue = allocation.zip(notebook.queue.as_ref()).and_then(|(id, name)| layout.queue_named(id, name).ok());
    json!({
        "uid": uuid("notebook", &notebook.id),
        "name": notebook.name,
        "status": status_name(notebook),
        "reason": notebook.reason.as_ref().map_or("", |reason| &reason.message),
        "author": notebook.owner,
        "namespace": notebook.workspace,
        "description": notebook.description,
        "image": image,
        "short_image": image.rsplit('/').next(),
        "imageDisplayName": image,
        "portal_ref": "",
        "region": allocation.map_or("", |id| names::region(&layout[id])),
        "is_shared": false,
        "instanceType": notebook.instance_type,
        "creationTimestamp": notebook.created_at.as_second(),
        "ageSeconds": age(notebook),
        "allocation_name": notebook.allocation,
        "allocation_id": uuid("allocation", &notebook.allocation),
        "queue_name": notebook.queue,
        "queue_id": queue.map(|queue| names::queue_uuid(layout, queue)),
        "autoshutdown_config": Rules::from(notebook.pause.clone()),
    })
}

/// Returns the reply to a pause or a resume, in which every field is text.
fn detail(caller: &Caller, notebook: &NotebookStatus) -> Json<Value> {
    let all = entry(caller, notebook);
    let kept = ["uid", "name", "status", "image", "author", "namespace", "reason"].map(|key| (key, all[key].clone()));
    let ages = [
        ("age", allot_core::units::duration(age(notebook) as f64).into()),
        ("ageSeconds", age(notebook).to_string().into()),
    ];
    Json(kept.into_iter().chain(ages).collect())
}

pub async fn list(State(app): App, Member(caller, workspace): Member, query: Query) -> Reply<Value> {
    let mut all = app.notebooks.list(&caller).await?;
    let matches_search = |notebook: &NotebookStatus| {
        query.one("search").is_none_or(|part| notebook.name.to_lowercase().contains(&part.to_lowercase()))
    };
    all.retain(|notebook| {
        notebook.workspace == workspace && query.matches("status", status_name(notebook)) && matches_search(notebook)
    });
    // No notebook is shared, and all are of one type.
    all.retain(|_| query.matches("access_mode", "private"));
    let mut rows: Vec<Value> = all.iter().map(|notebook| entry(&caller, notebook)).collect();
    if let Some(key) = query.one("order_by") {
        rows.sort_by_cached_key(|row| (row[key].as_i64(), row[key].to_string()));
    }
    if query.is_true("desc") {
        rows.reverse();
    }
    let page = query.page()?;
    Ok(Json(json!({"notebooks": rows.into_iter().skip(page.start).take(page.len()).collect::<Value>()})))
}

pub async fn in_queue(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let queue = names::queue_uuid(caller.layout(), names::queue(&caller, &id)?);
    let all = app.notebooks.list(&caller).await?;
    let rows = all
        .iter()
        .filter(|notebook| !["paused", "failed"].contains(&&*notebook.state))
        .map(|notebook| entry(&caller, notebook));
    Ok(Json(json!({"notebooks": rows.filter(|row| row["queue_id"] == queue).collect::<Value>()})))
}

/// Describes a notebook. For its owner, `url` is a single-use ticket.
pub async fn show(State(app): App, caller: Caller, Names(id): Names<String>, headers: HeaderMap) -> Reply<Value> {
    let notebook = app.notebooks.show(&caller, &notebook_id(&caller, &id)).await?;
    let mut entry = entry(&caller, &notebook);
    entry["url"] = app.ticket(&caller, &notebook.id, &headers).ok().map(|ticket| ticket.url).into();
    Ok(Json(entry))
}

#[derive(Deserialize)]
struct Image {
    name: String,
    tag: Option<String>,
}

#[derive(Deserialize)]
pub struct Creation {
    name: String,
    image: Option<Image>,
    instance_type: String,
    region: Option<String>,
    allocation_name: Option<String>,
    queue_name: Option<String>,
    description: Option<String>,
    pause_at: Option<Cron>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub async fn create(
    State(app): App,
    Member(caller, workspace): Member,
    Names(namespace): Names<String>,
    Body(mut request): Body<Creation>,
) -> Reply<Value> {
    names::check_region(caller.layout(), &workspace, request.region.as_deref())?;
    if !names::stands_for(&namespace, "workspace", &workspace) {
        refuse!(
            Invalid,
            "the namespace of workspace `{workspace}` is `{workspace}`; name that, or use another profile"
        );
    }
    request.rest.retain(|key, _| key != "postponed_pause_enabled" || request.pause_at.is_none());
    let mut warnings: Vec<String> = ignored_field_warnings(&request.rest).collect();
    let image = request.image.map(|Image { name, tag }| tag.map_or(name.clone(), |tag| format!("{name}:{tag}")));
    let request = NotebookRequest {
        name: Some(request.name),
        description: request.description,
        workspace: Some(workspace),
        allocation: request.allocation_name,
        queue: request.queue_name,
        instance_type: Some(request.instance_type),
        image: app.usable_image(image, &mut warnings),
        pause: PauseRules { schedule: request.pause_at, ..PauseRules::default() },
        ..NotebookRequest::default()
    };
    let mut entry = entry(&caller, &app.notebooks.start(&caller, request).await?);
    entry["warnings"] = warnings.into();
    Ok(Json(entry))
}

pub async fn pause(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    Ok(detail(&caller, &app.notebooks.pause(&caller, &notebook_id(&caller, &id)).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resuming {
    region: Option<String>,
    instance_type: Option<String>,
}

pub async fn resume(
    State(app): App,
    caller: Caller,
    Names((_, id)): Names<(String, String)>,
    Body(request): Body<Resuming>,
) -> Reply<Value> {
    let (id, notebook) = caller.view.registry.notebook(&caller, &notebook_id(&caller, &id))?;
    names::check_region(caller.layout(), &notebook.workspace, request.region.as_deref())?;
    let changes = Resumption { instance_type: request.instance_type, inherited_env: None };
    Ok(detail(&caller, &app.notebooks.resume(&caller, &id, changes).await?))
}

pub async fn delete(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let was = app.notebooks.delete(&caller, &notebook_id(&caller, &id)).await?;
    Ok(Json(json!({"uid": uuid("notebook", &was.id), "name": was.name, "status": "deleting"})))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ByTimer {
    /// The idle time in seconds. The times in `ByLoad` are in seconds too.
    shutdown_in: Option<u32>,
    is_enabled: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct BySchedule {
    shutdown_at: Option<Cron>,
    is_enabled: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ByLoad {
    metric: Option<String>,
    threshold: Option<u32>,
    evaluation_period: Option<u32>,
    shutdown_delay: Option<u32>,
    is_enabled: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    by_timer: Option<ByTimer>,
    by_schedule: Option<BySchedule>,
    by_load: Option<ByLoad>,
}

impl From<PauseRules> for Rules {
    fn from(PauseRules { idle, schedule, low_gpu }: PauseRules) -> Rules {
        let is_enabled = Some(true);
        let seconds = |length: Duration| u32::try_from(length.0.0 / 1000).ok();
        Rules {
            by_timer: idle.map(|idle| ByTimer { shutdown_in: seconds(idle), is_enabled }),
            by_schedule: schedule.map(|at| BySchedule { shutdown_at: Some(at), is_enabled }),
            by_load: low_gpu.map(|LowGpu { below, period }| ByLoad {
                metric: Some("GPU".to_owned()),
                threshold: Some(below.0),
                evaluation_period: seconds(period),
                shutdown_delay: Some(0),
                is_enabled,
            }),
        }
    }
}

impl Rules {
    /// Applies these rules on top of `rules`. A rule that is not named stays as it is.
    fn apply_to(self, mut rules: PauseRules) -> Result<PauseRules, Refusal> {
        fn required<T>(key: &str, value: Option<T>) -> Result<T, Refusal> {
            value.ok_or_else(|| Refusal::invalid(format!("a rule that is enabled has no `{key}`; give one")))
        }
        let seconds = |seconds: u32| Duration(Span::secs(seconds.into()));
        let is_on = |is_enabled: Option<bool>| is_enabled != Some(false);
        if let Some(ByTimer { shutdown_in, is_enabled }) = self.by_timer {
            rules.idle = is_on(is_enabled)
                .then(|| required("shutdown_in", shutdown_in.map(seconds).or(rules.idle.clone())))
                .transpose()?;
        }
        if let Some(BySchedule { shutdown_at, is_enabled }) = self.by_schedule {
            rules.schedule = is_on(is_enabled).then(|| required("shutdown_at", shutdown_at)).transpose()?;
        }
        if let Some(by_load) = self.by_load {
            let rule = || -> Result<LowGpu, Refusal> {
                keyword("metric", by_load.metric.as_deref().unwrap_or("gpu"), &[("gpu", ())])?;
                let period = required("evaluation_period", by_load.evaluation_period)?
                    .saturating_add(by_load.shutdown_delay.unwrap_or(0));
                Ok(LowGpu {
                    below: required("threshold", by_load.threshold)?.to_string().parse::<Load>()?,
                    period: seconds(period),
                })
            };
            rules.low_gpu = is_on(by_load.is_enabled).then(rule).transpose()?;
        }
        Ok(rules)
    }
}

#[derive(Deserialize)]
pub struct Modification {
    description: Option<String>,
    autoshutdown_config: Option<Rules>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub async fn modify(
    State(app): App,
    caller: Caller,
    Names(id): Names<String>,
    Body(request): Body<Modification>,
) -> Reply<Value> {
    let (id, notebook) = caller.view.registry.notebook(&caller, &notebook_id(&caller, &id))?;
    let pause = request.autoshutdown_config.map(|rules| rules.apply_to(notebook.rules)).transpose()?;
    let mut entry = entry(
        &caller,
        &app.notebooks.update(&caller, &id, NotebookPatch { description: request.description, pause }).await?,
    );
    entry["warnings"] = ignored_field_warnings(&request.rest).collect();
    Ok(Json(entry))
}

pub async fn usual_rules(caller: Caller, Names(id): Names<String>) -> Reply<Rules> {
    let workspace = names::workspace(&caller, &id)?;
    match caller.view.registry.workspace_pause_rules.get(&workspace) {
        Some(rules) => Ok(Json(rules.clone().into())),
        None => refuse!(
            NotFound,
            "workspace `{workspace}` has no rules for pausing; `mls js autoshutdown set` gives it some"
        ),
    }
}

pub async fn set_usual_rules(
    State(app): App,
    caller: Caller,
    Names(id): Names<String>,
    Body(rules): Body<Rules>,
) -> Reply<Rules> {
    let workspace = names::workspace(&caller, &id)?;
    caller.must(Right::ManageWorkspace(&workspace))?;
    let rules =
        rules.apply_to(caller.view.registry.workspace_pause_rules.get(&workspace).cloned().unwrap_or_default())?;
    app.notebooks.set_usual_rules(&caller, workspace, rules.clone()).await?;
    Ok(Json(rules.into()))
}

pub async fn clear_usual_rules(
    State(app): App,
    caller: Caller,
    Names(id): Names<String>,
) -> Result<StatusCode, ApiError> {
    app.notebooks.set_usual_rules(&caller, names::workspace(&caller, &id)?, PauseRules::default()).await?;
    Ok(StatusCode::NO_CONTENT)
}
