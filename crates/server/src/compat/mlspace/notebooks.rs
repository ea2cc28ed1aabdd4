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
use super::{Asked, Member, unheeded};
use crate::access::{Caller, Right};
use crate::http::App;
use crate::http::error::{ApiError, Reply};
use crate::http::extract::{Body, Names};

fn ours(caller: &Caller, id: &str) -> String {
    let mut seen = caller.view.registry.notebooks.iter().filter(|(_, it)| caller.may(Right::SeeNotebook(it)));
    seen.find(|(known, _)| names::stands_for(id, "notebook", known)).map_or(id, |(known, _)| known).to_owned()
}

fn status_name(it: &NotebookStatus) -> &str {
    match (&*it.state, it.reason.as_ref().map(|reason| &*reason.code)) {
        ("pending", _) => "waiting",
        ("starting", _) => "creating",
        ("failed", _) => "error",
        ("paused", Some("idle")) => "paused_by_timer",
        ("paused", Some("schedule")) => "paused_by_schedule",
        ("paused", Some("low_gpu")) => "paused_by_metrics",
        (same, _) => same,
    }
}

fn age(it: &NotebookStatus) -> i64 {
    jiff::Timestamp::now().duration_since(it.created_at).as_secs()
}

fn entry(caller: &Caller, it: &NotebookStatus) -> Value {
    let (layout, image) = (caller.layout(), it.image.as_deref().unwrap_or_default());
    let allocation = layout.allocation_named(&it.allocation).ok();
    let queue = allocation.zip(it.queue.as_ref()).and_then(|(id, name)| layout.queue_named(id, name).ok());
    json!({
        "uid": uuid("notebook", &it.id),
        "name": it.name,
        "status": status_name(it),
        "reason": it.reason.as_ref().map_or("", |reason| &reason.message),
        "author": it.owner,
        "namespace": it.workspace,
        "description": it.description,
        "image": image,
        "short_image": image.rsplit('/').next(),
        "imageDisplayName": image,
        "portal_ref": "",
        "region": allocation.map_or("", |id| names::region(&layout[id])),
        "is_shared": false,
        "instanceType": it.instance_type,
        "creationTimestamp": it.created_at.as_second(),
        "ageSeconds": age(it),
        "allocation_name": it.allocation,
        "allocation_id": uuid("allocation", &it.allocation),
        "queue_name": it.queue,
        "queue_id": queue.map(|queue| names::queue_uuid(layout, queue)),
        "autoshutdown_config": Rules::from(it.pause.clone()),
    })
}

/// What pausing and resuming answer, in which every field is text.
fn detail(caller: &Caller, it: &NotebookStatus) -> Json<Value> {
    let all = entry(caller, it);
    let kept = ["uid", "name", "status", "image", "author", "namespace", "reason"].map(|key| (key, all[key].clone()));
    let ages =
        [("age", allot_core::units::duration(age(it) as f64).into()), ("ageSeconds", age(it).to_string().into())];
    Json(kept.into_iter().chain(ages).collect())
}

pub async fn list(State(app): App, Member(caller, workspace): Member, asked: Asked) -> Reply<Value> {
    let mut all = app.notebooks.list(&caller).await?;
    let is_sought = |it: &NotebookStatus| {
        asked.one("search").is_none_or(|part| it.name.to_lowercase().contains(&part.to_lowercase()))
    };
    all.retain(|it| it.workspace == workspace && asked.admits("status", status_name(it)) && is_sought(it));
    // None is shared, and all are of one type.
    all.retain(|_| asked.admits("access_mode", "private"));
    let mut rows: Vec<Value> = all.iter().map(|it| entry(&caller, it)).collect();
    if let Some(key) = asked.one("order_by") {
        rows.sort_by_cached_key(|row| (row[key].as_i64(), row[key].to_string()));
    }
    if asked.is_true("desc") {
        rows.reverse();
    }
    let page = asked.page()?;
    Ok(Json(json!({"notebooks": rows.into_iter().skip(page.start).take(page.len()).collect::<Value>()})))
}

pub async fn in_queue(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let queue = names::queue_uuid(caller.layout(), names::queue(&caller, &id)?);
    let all = app.notebooks.list(&caller).await?;
    let rows = all.iter().filter(|it| !["paused", "failed"].contains(&&*it.state)).map(|it| entry(&caller, it));
    Ok(Json(json!({"notebooks": rows.filter(|row| row["queue_id"] == queue).collect::<Value>()})))
}

/// Its owner's `url` is a ticket.
pub async fn show(State(app): App, caller: Caller, Names(id): Names<String>, headers: HeaderMap) -> Reply<Value> {
    let notebook = app.notebooks.show(&caller, &ours(&caller, &id)).await?;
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
    Body(mut it): Body<Creation>,
) -> Reply<Value> {
    names::check_region(caller.layout(), &workspace, it.region.as_deref())?;
    if !names::stands_for(&namespace, "workspace", &workspace) {
        refuse!(
            Invalid,
            "the namespace of workspace `{workspace}` is `{workspace}`; name that, or use another profile"
        );
    }
    it.rest.retain(|key, _| key != "postponed_pause_enabled" || it.pause_at.is_none());
    let mut warnings: Vec<String> = unheeded(&it.rest).collect();
    let image = it.image.map(|Image { name, tag }| tag.map_or(name.clone(), |tag| format!("{name}:{tag}")));
    let request = NotebookRequest {
        name: Some(it.name),
        description: it.description,
        workspace: Some(workspace),
        allocation: it.allocation_name,
        queue: it.queue_name,
        instance_type: Some(it.instance_type),
        image: app.usable_image(image, &mut warnings),
        pause: PauseRules { schedule: it.pause_at, ..PauseRules::default() },
        ..NotebookRequest::default()
    };
    let mut entry = entry(&caller, &app.notebooks.start(&caller, request).await?);
    entry["warnings"] = warnings.into();
    Ok(Json(entry))
}

pub async fn pause(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    Ok(detail(&caller, &app.notebooks.pause(&caller, &ours(&caller, &id)).await?))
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
    Body(it): Body<Resuming>,
) -> Reply<Value> {
    let (id, notebook) = caller.view.registry.notebook(&caller, &ours(&caller, &id))?;
    names::check_region(caller.layout(), &notebook.workspace, it.region.as_deref())?;
    let changes = Resumption { instance_type: it.instance_type, inherited_env: None };
    Ok(detail(&caller, &app.notebooks.resume(&caller, &id, changes).await?))
}

pub async fn delete(State(app): App, caller: Caller, Names(id): Names<String>) -> Reply<Value> {
    let was = app.notebooks.delete(&caller, &ours(&caller, &id)).await?;
    Ok(Json(json!({"uid": uuid("notebook", &was.id), "name": was.name, "status": "deleting"})))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ByTimer {
    /// In seconds, as are the times below.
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
        let (is_enabled, seconds) = (Some(true), |length: Duration| u32::try_from(length.0.0 / 1000).ok());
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
    /// Those that it does not name stay.
    fn laid_over(self, mut rules: PauseRules) -> Result<PauseRules, Refusal> {
        fn needed<T>(key: &str, value: Option<T>) -> Result<T, Refusal> {
            value.ok_or_else(|| Refusal::invalid(format!("a rule that is enabled has no `{key}`; give one")))
        }
        let seconds = |seconds: u32| Duration(Span::secs(seconds.into()));
        let is_on = |is_enabled: Option<bool>| is_enabled != Some(false);
        if let Some(ByTimer { shutdown_in, is_enabled }) = self.by_timer {
            rules.idle = is_on(is_enabled)
                .then(|| needed("shutdown_in", shutdown_in.map(seconds).or(rules.idle.clone())))
                .transpose()?;
        }
        if let Some(BySchedule { shutdown_at, is_enabled }) = self.by_schedule {
            rules.schedule = is_on(is_enabled).then(|| needed("shutdown_at", shutdown_at)).transpose()?;
        }
        if let Some(it) = self.by_load {
            let rule = || -> Result<LowGpu, Refusal> {
                keyword("metric", it.metric.as_deref().unwrap_or("gpu"), &[("gpu", ())])?;
                let period =
                    needed("evaluation_period", it.evaluation_period)?.saturating_add(it.shutdown_delay.unwrap_or(0));
                Ok(LowGpu {
                    below: needed("threshold", it.threshold)?.to_string().parse::<Load>()?,
                    period: seconds(period),
                })
            };
            rules.low_gpu = is_on(it.is_enabled).then(rule).transpose()?;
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
    Body(it): Body<Modification>,
) -> Reply<Value> {
    let (id, notebook) = caller.view.registry.notebook(&caller, &ours(&caller, &id))?;
    let pause = it.autoshutdown_config.map(|rules| rules.laid_over(notebook.rules)).transpose()?;
    let mut entry = entry(
        &caller,
        &app.notebooks.update(&caller, &id, NotebookPatch { description: it.description, pause }).await?,
    );
    entry["warnings"] = unheeded(&it.rest).collect();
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
        rules.laid_over(caller.view.registry.workspace_pause_rules.get(&workspace).cloned().unwrap_or_default())?;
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
