//! Every route, asked by every role.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Teams, answer, waiting_notebooks};
use crate::site::{AWAIT_GO, Site};

/// The administrator is last, since one route stops the server.
const EVERYONE: &str = "alice amir bob carol pat quinn olga admin";

/// A route, what follows its path, its body, and who is let through. The job, the notebook and the token are alice's.
const NATIVE: &str = r#"
POST /jobs | | {"command": "true", "workspace": "vision", "hold": true} | alice amir admin
POST /jobs/dry-run | | {"command": "true", "workspace": "vision"} | alice amir admin
GET /jobs | ?workspace=vision | | alice amir pat admin
GET /jobs/{id} | | | alice amir bob pat olga admin
GET /jobs/{id}/wait | ?timeout=0 | | alice amir bob pat olga admin
GET /jobs/{id}/dependents | | | alice amir bob pat olga admin
GET /jobs/{id}/logs | | | alice amir admin
PATCH /jobs/{id} | | {"priority": "low"} | alice pat admin
PATCH /jobs/{id} | | {"time_limit": "1h"} | alice pat admin
GET /jobs/{id}/ports/{port} | | | alice
POST /jobs/{id}/exec | | {"command": ["true"]} | alice
GET /jobs/{id}/files | ?path=absent | | alice
PUT /jobs/{id}/files | ?path=. | | alice
PUT /snapshots/{snapshot} | | | alice amir bob carol admin
GET /snapshots/{snapshot} | | | alice amir bob carol admin
GET /events | | | everyone
GET /events | ?job=1 | | alice amir pat admin
GET /me/webhook-secret | | | everyone
POST /jobs/{id}/resubmit | | | alice
POST /jobs/{id}/input | | x | alice
PUT /jobs/{id}/terminal-size | | {"rows": 1, "columns": 1} | alice
POST /jobs/{id}/requeue | | | alice pat admin
POST /jobs/{id}/cancel | | | alice pat admin
POST /jobs/cancel | ?workspace=vision&name=none | | alice amir pat admin
POST /apply | ?dry_run=true | {"allocations": [{"name": "main", "max_grace": "1m"}]} | pat admin
POST /apply | ?dry_run=true | {"allocations": [{"name": "main", "price": {"currency": "EUR"}}]} | admin
POST /apply | ?dry_run=true | {"allocations": [{"name": "main", "project": "sales"}]} | admin
POST /apply | ?dry_run=true | {"allocations": [{"name": "other", "workspaces": ["ads", "more"]}]} | quinn admin
POST /apply | ?dry_run=true | {"workspaces": [{"name": "vision", "default_queue": "shared"}]} | pat admin
POST /apply | ?dry_run=true | {"local": {"storage": {"vision": "/"}}} | admin
POST /apply | ?dry_run=true | {"notebooks": {"command": "true"}} | admin
POST /apply | ?dry_run=true | {"nodes": [{"name": "extra"}]} | admin
GET /export | | | admin
GET /history | ?last=1h | | admin
GET /allocations | | | everyone
DELETE /allocations/{allocation} | ?dry_run=true&force=true | | olga
DELETE /allocations/{allocation}/queues | ?dry_run=true&force=true | | pat admin
DELETE /allocations/{allocation}/queues/{queue} | ?dry_run=true | | pat admin
GET /queues | | | everyone
GET /workspaces | | | everyone
DELETE /workspaces/{workspace} | ?dry_run=true&force=true | | admin
PUT /allocations/{allocation}/workspaces/{workspace} | ?queue=production-pipeline | | pat admin
DELETE /allocations/{allocation}/workspaces/{workspace} | ?queue=production-pipeline | | pat admin
GET /workspaces/{workspace}/pause-rules | | | alice amir pat admin
PUT /workspaces/{workspace}/pause-rules | | {} | pat admin
GET /nodes | | | everyone
GET /nodes/{node} | | | alice amir bob pat olga admin
GET /nodes/{node}/load | | | alice amir bob pat olga admin
GET /overview | | | everyone
GET /overview/history | ?allocation=main | | alice amir bob pat olga admin
GET /timeline | ?allocation=main | | alice amir bob pat olga admin
GET /map | | | everyone
GET /map | ?allocation=main | | alice amir bob pat olga admin
GET /map | ?node=n-1 | | alice amir bob pat olga admin
POST /tickets | | | everyone
POST /session | | | everyone
DELETE /session | | | everyone
PATCH /nodes/{node} | | {"drained": false} | admin
POST /nodes/{node}/quarantine | | {"gpu": 0} | admin
POST /nodes/{node}/release | | {} | admin
GET /links | | | everyone
PUT /probes/{node} | | {"address": "127.0.0.1:1", "every": 1, "peers": []} | admin
GET /me | | | everyone
GET /users | | | admin
PUT /users/{user} | | {"admin": true} | admin
DELETE /users/{user} | | | admin
GET /tokens | | | everyone
POST /tokens | | {"user": "alice"} | alice admin
DELETE /tokens/{token} | | | alice admin
GET /audit | | | admin
GET /usage | ?by=workspace | | everyone
GET /budgets | | | everyone
POST /apply | ?dry_run=true | {"budgets": [{"workspace": "vision", "gpu_hours": 1}]} | admin
GET /usage | ?by=project | | pat quinn olga admin
GET /usage.csv | ?by=workspace | | everyone
GET /usage.csv | ?by=project | | pat quinn olga admin
GET /notebooks | | | everyone
POST /notebooks | | {"workspace": "vision", "cpus": 0.1} | alice amir admin
POST /notebook-dry-run | | {"workspace": "vision", "cpus": 0.1} | alice amir admin
GET /notebooks/{notebook} | | | alice amir admin
PATCH /notebooks/{notebook} | | {} | alice admin
POST /notebooks/{notebook}/ticket | | | alice
POST /notebooks/{notebook}/pause | | | alice admin
POST /notebooks/{notebook}/resume | | | alice
DELETE /notebooks/{notebook} | | | alice admin
GET /schedulers | | | everyone
PUT /schedulers/{scheduler} | | {"workspaces": ["vision"]} | admin
DELETE /schedulers/{scheduler} | | | admin
GET /cell | | |
GET /cell/changes | ?since=0 | |
POST /cell/transactions | | {"placements": []} |
GET /server | | | everyone
GET /server/checks | | | admin
POST /server/backup | | | admin
POST /server/stop | | | admin
"#;

/// Each is asked for workspace `vision`.
pub const ML_SPACE: &str = r#"
POST /jobs | | {"script": "true", "type": "binary", "instance_type": "free.0gpu"} | alice amir admin
GET /jobs | | | alice amir admin
POST /jobs/restart | | {"job_name": "1"} | alice
GET /jobs/{job} | | | alice amir pat admin
GET /jobs/{job}/logs | | | alice amir admin
GET /jobs/{job}/nodes | | | alice amir pat admin
GET /jobs/{job}/params | | | alice amir pat admin
GET /jobs/{job}/preemptors | | | alice amir pat admin
GET /jobs/{job}/pods | | | alice amir pat admin
GET /jobs/elastic/{job}/pods | | | alice amir pat admin
DELETE /jobs/{job} | | | alice pat admin
GET /workspaces/v3/ | | | everyone
GET /workspaces/v3/{workspace} | | | alice amir pat admin
GET /workspaces/v3/{workspace}/allocations | | | alice amir pat admin
GET /workspaces/v3/{workspace}/allocations/{allocation}/queues | | | alice amir pat admin
GET /workspaces/v1/x_api_key | | | everyone
GET /allocations/ | | | everyone
GET /allocations/defaults | | | alice amir admin
GET /allocations/{allocation} | | | alice amir bob pat olga admin
GET /allocations/{allocation}/nodes | | | alice amir bob pat olga admin
GET /allocations/{allocation}/assignments | | | alice amir bob pat olga admin
GET /allocations/{allocation}/instance-types | | | alice amir bob pat olga admin
POST /allocations/{allocation}/defaults | | {"org_structure": {"id": "vision", "type": "workspace"}, "default_for": "job"} | pat admin
DELETE /allocations/{allocation}/defaults | | {"org_structure": {"id": "vision", "type": "workspace"}, "default_for": "job"} | pat admin
GET /instance_types/{region}/available | | | alice amir admin
GET /configs | | | alice amir admin
GET /queues/ | ?allocation_id=main | | alice amir bob pat olga admin
POST /queues/ | | {"name": "new", "allocation_id": "main"} | pat admin
GET /queues/defaults | ?allocation_id=main | | alice amir admin
GET /queues/{queue} | | | alice amir bob pat olga admin
PUT /queues/{queue} | | {"description": "x"} | pat admin
POST /queues/{queue}/nodes | | {"nodes": ["n-1"]} | pat admin
POST /queues/{queue}/assign | | {"org_structure": {"id": "vision", "type": "workspace"}} | pat admin
DELETE /queues/{queue}/assign | | {"org_structure": {"id": "vision", "type": "workspace"}} | pat admin
POST /queues/{queue}/workspaces/assign | | {"workspace_ids": ["vision"]} | pat admin
POST /queues/{queue}/defaults | | {"org_structure": {"id": "speech", "type": "workspace"}, "default_for": "job"} | pat admin
DELETE /queues/{queue}/defaults | | {"org_structure": {"id": "speech", "type": "workspace"}, "default_for": "job"} | pat admin
GET /queues/{queue}/instance-types | | | alice amir bob pat olga admin
GET /queues/{queue}/jobs | | | alice amir bob pat olga admin
GET /queues/{queue}/pods | | | alice amir bob pat olga admin
GET /queues/{queue}/notebooks | | | alice amir bob pat olga admin
GET /queues/{queue}/awaiting-launch-resources | | | alice amir bob pat olga admin
DELETE /queues/{queue} | | | pat admin
GET /notebooks/v2/notebooks | | | alice amir admin
POST /notebooks/v2/{namespace}/notebook | | {"name": "x", "instance_type": "free.0gpu"} | alice amir admin
GET /notebooks/v1/notebook/{notebook} | | | alice amir admin
POST /notebooks/v2/notebook/{notebook}/modify | | {} | alice admin
POST /notebooks/v2/notebook/{notebook}/pause | | | alice admin
POST /notebooks/v1/{namespace}/notebook/{notebook}/resume | | {} | alice
DELETE /notebooks/v2/notebook/{notebook} | | | alice admin
POST /notebooks/v2/autoshutdown-rules/workspace/{workspace} | | {"by_timer": {"shutdown_in": 600}} | pat admin
GET /notebooks/v2/autoshutdown-rules/workspace/{workspace} | | | alice amir pat admin
DELETE /notebooks/v1/autoshutdown-rules/workspace/{workspace} | | | pat admin
"#;

fn snapshot() -> Vec<u8> {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    archive.append_dir("folder", ".").unwrap();
    archive.into_inner().unwrap().finish().unwrap()
}

/// Returns the routes that it has asked.
fn ask_all(teams: &Teams, prefix: &str, table: &str) -> BTreeSet<String> {
    let job = teams.submit("alice", "", "true");
    teams.site.await_state(&job, "succeeded");
    let (mut asked, mut wrong, mut notebook) = (BTreeSet::new(), Vec::new(), String::new());
    for row in table.trim().lines() {
        let [route, query, body, allowed] = row.split('|').map(str::trim).collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let allowed: Vec<&str> = if allowed == "everyone" { EVERYONE } else { allowed }.split_whitespace().collect();
        // An edit that changes nothing needs no right, so those who must be refused ask first.
        let (refused, let_through): (Vec<&str>, Vec<&str>) =
            EVERYONE.split(' ').partition(|user| !allowed.contains(user));
        for user in [vec!["nobody"], refused, let_through].concat() {
            if route.contains("{notebook}") && teams.attempt("alice", "notebook show own").code != 0 {
                notebook = teams.allot("alice", "notebook start own --cpus 0.1");
            } else if route == "DELETE /queues/{queue}" && user == "admin" {
                teams.site.allot("queue create production-pipeline --allocation main --gpus 1");
            }
            let token = || teams.json("alice", "token create")["id"].as_str().unwrap().to_owned();
            let names = [
                ("{id}", &*job),
                ("{job}", &job),
                ("{notebook}", &notebook),
                ("{token}", &route.contains("{token}").then(token).unwrap_or_default()),
                ("{allocation}", "main"),
                ("{queue}", "production-pipeline"),
                ("{workspace}", "vision"),
                ("{namespace}", "vision"),
                ("{node}", "n-1"),
                ("{port}", "1"),
                ("{snapshot}", &"0".repeat(64)),
                ("{region}", "local"),
                ("{user}", "newcomer"),
                ("{scheduler}", "own"),
                (" ", &format!(" {prefix}")),
            ];
            let line = names.iter().fold(route.to_owned(), |line, (gap, name)| line.replace(gap, name)) + query;
            let request = teams.anonymous(&line).header("x-workspace-id", "vision").body(body.to_owned());
            let request = if route.starts_with("PUT /snapshots") { request.body(snapshot()) } else { request };
            let (status, reply) = answer(request.bearer_auth(teams.tokens.get(user).map_or("none", |token| token)));
            // A conflict is met only past the guard, and what one may not see is not found.
            let expected: &[u16] = match user {
                "nobody" => &[401],
                _ if allowed.contains(&user) => &[200, 204, 409],
                _ => &[403, 404],
            };
            wrong.extend((!expected.contains(&status)).then(|| format!("{user}: {line} {body}: {status} {reply}")));
        }
        asked.insert(route.to_owned());
        // Later rows need room in `default`.
        if route.ends_with("/nodes") && route.starts_with("POST") {
            teams.site.allot("queue resize production-pipeline --allocation main --nodes n-2");
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    asked
}

fn teams() -> Teams {
    let site = Site::without_server();
    let command = waiting_notebooks(&site, "");
    Teams::on(site, &command)
}

#[test]
fn each_route_lets_through_only_its_roles() {
    let teams = teams();
    let document = answer(teams.anonymous("GET /openapi.json")).1;
    let paths = document["paths"].as_object().unwrap().iter();
    let paths = paths.filter_map(|(path, methods)| Some((path.strip_prefix("/api/v1")?, methods.as_object()?)));
    let routes =
        paths.flat_map(|(path, methods)| methods.keys().map(move |it| format!("{} {path}", it.to_uppercase())));
    assert_eq!(ask_all(&teams, "/api/v1", NATIVE), routes.collect());
}

#[test]
fn each_route_of_ml_space_lets_through_only_its_roles() {
    let asked = ask_all(&teams(), "/public/v2", ML_SPACE);
    let asked: BTreeSet<&str> = asked.iter().map(|route| route.split_once(' ').unwrap().1).collect();
    let router = include_str!("../../../../server/src/compat/mlspace/mod.rs");
    let paths = router.split(".route(").skip(1).map(|call| call.split('"').nth(1).unwrap());
    assert_eq!(asked, paths.filter(|&path| path != "/service_auth").collect());
}

#[test]
fn the_tokens_of_masters_and_schedulers_open_only_their_own_routes() {
    let teams = teams();
    let scheduler = teams.allot("admin", "scheduler create own -w vision");
    let id = teams.submit("alice", "--master", &format!("echo $ALLOT_TOKEN; {AWAIT_GO}"));
    teams.site.await_log(&id, "\n");
    let opened_by = |token: &str| {
        let tables = [("/api/v1", NATIVE), ("/public/v2", ML_SPACE)];
        let rows = tables.iter().flat_map(|(prefix, table)| table.trim().lines().map(move |row| (prefix, row)));
        let is_open = |(prefix, route): &(&&str, &str)| {
            let request =
                teams.anonymous(&route.replace(' ', &format!(" {prefix}"))).header("x-workspace-id", "vision");
            ![401, 403].contains(&answer(request.bearer_auth(token.trim())).0)
        };
        let routes = rows.map(|(prefix, row)| (prefix, row.split(" |").next().unwrap()));
        Vec::from_iter(routes.filter(is_open).map(|(_, route)| route)).join(", ")
    };
    assert_eq!(opened_by(&scheduler), "GET /cell, GET /cell/changes, POST /cell/transactions");
    assert_eq!(
        opened_by(&teams.site.logs(&id)),
        "POST /jobs, GET /jobs, GET /jobs/{id}, GET /jobs/{id}/wait, GET /jobs/{id}/logs, POST /jobs/{id}/cancel, GET /nodes"
    );
    assert_eq!(
        [teams.json("amir", "scheduler list")[0]["name"].take(), teams.json("bob", "scheduler list")],
        [json!("own"), json!([])]
    );
}
