//! The HTTP API, as a client that is not ours sees it.

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::{Value, json};

use crate::site::{AWAIT_GO, Site, assert_says, eventually};
use crate::teams::{answer, http};

pub struct Api {
    http: Client,
    url: String,
    token: String,
}

fn message(body: &Value) -> &str {
    body["error"]["message"].as_str().unwrap()
}

impl Api {
    pub fn of(site: &Site) -> Api {
        let info = site.info().unwrap();
        Api { http: http(), url: info.url, token: info.token }
    }

    fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, path).bearer_auth(&self.token)
    }

    fn post_job(&self) -> RequestBuilder {
        self.request(Method::POST, "/api/v1/jobs")
    }
}

pub fn references(value: &Value) -> Vec<&str> {
    match value {
        Value::Object(fields) => {
            fields.values().flat_map(references).chain(fields.get("$ref").and_then(Value::as_str)).collect()
        }
        Value::Array(items) => items.iter().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn every_route_but_health_the_description_and_the_dashboards_files_needs_the_token() {
    let site = Site::new();
    let api = Api::of(&site);
    assert_eq!(api.anonymous(Method::GET, "/healthz").send().unwrap().status(), 200);
    let (_, document) = answer(api.anonymous(Method::GET, "/openapi.json"));
    references(&document)
        .into_iter()
        .for_each(|target| assert!(document.pointer(&target[1..]).is_some(), "{target} dangles"));

    let mut routes = vec![
        (Method::GET, "/nowhere".to_owned()),
        (Method::GET, "/metrics".to_owned()),
        (Method::PUT, "/api/v1/jobs".to_owned()),
    ];
    for (path, methods) in document["paths"].as_object().unwrap().iter().filter(|(path, _)| *path != "/healthz") {
        routes.extend(
            methods
                .as_object()
                .unwrap()
                .keys()
                .map(|method| (method.to_uppercase().parse().unwrap(), path.replace(['{', '}'], ""))),
        );
    }
    assert!(routes.len() > 25);
    for (method, path) in routes {
        let bare = api.anonymous(method.clone(), &path);
        let wrong = [&api.token[1..], "", &api.token.to_uppercase()]
            .map(|token| api.anonymous(method.clone(), &path).bearer_auth(token));
        for request in wrong.into_iter().chain([bare]) {
            let (status, body) = answer(request);
            assert_eq!((status, &body["error"]["code"]), (401, &json!("unauthorized")), "{method} {path}");
        }
    }
}

#[test]
fn a_client_elsewhere_uses_the_url_and_token() {
    let (site, mut elsewhere) = (Site::new(), Site::without_server());
    let info = site.info().unwrap();
    elsewhere.env = vec![("ALLOT_URL", info.url.into()), ("ALLOT_TOKEN", "wrong".into())];
    assert_says(&elsewhere.refusal("run -- true"), &["token is missing, wrong or revoked"]);
    elsewhere.env[1].1 = info.token.into();
    assert_eq!(elsewhere.allot("run -- echo hello"), "hello\n");
    assert!(!elsewhere.home().exists());
    elsewhere.env.clear();
}

#[test]
fn a_posted_job_runs_with_none_of_the_servers_own_environment() {
    let mut site = Site::without_server();
    site.env = vec![("SERVER_SECRET", "x".into())];
    site.start();
    let api = Api::of(&site);
    let (status, job) =
        answer(api.post_job().json(&json!({"command": ["env"], "cpus": 0.5, "time_limit": 600, "env": {"A": "1"}})));
    assert_eq!((status, &job["name"], &job["time_limit"]), (200, &json!("env"), &json!(600.0)));
    let path = format!("/api/v1/jobs/{}", job["id"].as_str().unwrap());
    assert_eq!(
        answer(api.request(Method::GET, &format!("{path}/wait?timeout=90"))),
        answer(api.request(Method::GET, &path))
    );
    let log = api.request(Method::GET, &format!("{path}/logs")).send().unwrap().text().unwrap();
    assert!(log.contains("A=1\n") && log.contains("PATH=") && !log.contains("SERVER_SECRET"), "{log}");
}

#[test]
fn an_idempotency_key_makes_one_job_even_at_once_or_across_a_restart() {
    let mut site = Site::new();
    site.write("once", "#!/bin/sh\nrm once\n");
    site.allot("run -- chmod +x once");
    let job = json!({"command": ["./once"], "workdir": site.path("")});
    let post = |api: &Api, job: &Value| answer(api.post_job().header("Idempotency-Key", "k").json(job));
    let api = Api::of(&site);
    let ids = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| post(&api, &job).1["id"].clone())).map(|thread| thread.join().unwrap())
    });
    assert_eq!(ids, ["2"; 8]);
    site.allot("wait 2");
    site.crash();
    site.start();
    assert_eq!(post(&Api::of(&site), &job).1["id"], "2");
    let (status, body) = post(&Api::of(&site), &json!({"command": "true"}));
    assert_eq!((status, site.column("jobs --all", "id").len()), (409, 2));
    assert_says(message(&body), &["job 2", "new key"]);
}

#[test]
fn lists_are_filtered_and_paged_by_a_link_header() {
    let site = Site::new();
    site.submit("--name other --hold", "true");
    site.submit("--name 'a&b' --hold --array 0-1204", "true");
    let api = Api::of(&site);
    let (mut next, mut pages) =
        (Some("/api/v1/jobs?name=a%26b&state=pending,running&limit=500".to_owned()), Vec::new());
    while let Some(path) = next {
        let response = api.request(Method::GET, &path).send().unwrap();
        next = response
            .headers()
            .get("link")
            .map(|link| link.to_str().unwrap().strip_suffix(">; rel=\"next\"").unwrap()[1..].to_owned());
        let page: Vec<Value> = response.json().unwrap();
        pages.push((page[0]["id"].clone(), page.len()));
    }
    assert_eq!(pages, [(json!("2_0"), 500), (json!("2_500"), 500), (json!("2_1000"), 205)]);
    assert_eq!(
        (site.column("jobs", "id").len(), site.column("jobs --limit 2", "id")),
        (1206, vec!["2_1203".into(), "2_1204".into()])
    );
    assert_eq!(site.json("jobs --name \"' OR 1=1 --\""), json!([]));
}

#[test]
fn bad_requests_get_an_error_body_and_change_nothing() {
    let site = Site::new();
    let api = Api::of(&site);
    let deep = format!("{{\"command\": {}", "[".repeat(100_000));
    let long = json!({"command": ["echo", "x".repeat(200_000)]}).to_string();
    let bodies = [
        ("{\"command\": \"true\",}", 400, "line 1, column 20"),
        ("{\"comand\": \"true\"}", 400, "did you mean `command`?"),
        ("{\"command\": \"true\", \"gpus\": -1}", 400, "key `gpus`: `-1` is negative"),
        ("{\"command\": \"true\", \"cpus\": 1e999}", 400, "out of range"),
        ("{\"command\": \"true\", \"workdir\": \"here\"}", 400, "relative"),
        ("{\"command\": \"true\", \"duration\": 5}", 400, "simulated"),
        ("{\"command\": \"a\\u0000b\"}", 400, "NUL"),
        ("{}", 400, "no command"),
        (&deep, 400, "key `command"),
        (&long, 400, "128Ki"),
        (&" ".repeat(5 << 20), 413, "limit of 4Mi"),
    ];
    for (body, expected, words) in bodies {
        let (status, error) = answer(api.post_job().body(body.to_owned()));
        assert_eq!(status, expected, "{error}");
        assert_says(message(&error), &[words]);
    }
    let routes = [
        (Method::POST, "/api/v1/apply?dry-run=true", 400, "did you mean `dry_run`?"),
        (Method::POST, "/api/v1/jobs/cancel", 400, "no filter"),
        (Method::GET, "/api/v1/jobs?limit=0", 400, "1 to 1000"),
        (Method::GET, "/api/v1/jobs/nonsense", 404, "no job `nonsense`"),
        (Method::PUT, "/api/v1/jobs", 405, "no such method"),
        (Method::GET, "/api/v2", 404, "no such route"),
    ];
    for (method, path, expected, words) in routes {
        let (status, error) = answer(api.request(method, path));
        assert_eq!(status, expected, "{error}");
        assert_says(message(&error), &[words]);
    }
    assert_eq!(site.json("jobs --all"), json!([]));
}

#[test]
fn environment_values_are_never_shown_and_inherited_ones_are_erased() {
    let mut site = Site::new();
    site.env = vec![("API_KEY", "inherited-secret".into())];
    let id = site.submit("--env TOKEN=stated-secret", &format!("echo $PPID > supervisor; {AWAIT_GO}"));
    site.env.clear();
    let supervisor = site.await_pid("supervisor");
    let shown = [format!("status {id}"), format!("status {id} --json"), "jobs --json".to_owned()]
        .map(|words| site.allot(&words))
        .concat();
    let exposed = ["cmdline", "environ"]
        .map(|file| std::fs::read_to_string(format!("/proc/{supervisor}/{file}")).unwrap())
        .concat();
    assert!(shown.contains("TOKEN") && !(shown + &exposed + &site.read("server.err")).contains("-secret"));

    let holders = |secret: &str| {
        let holds = |bytes: Vec<u8>| bytes.windows(secret.len()).any(|window| window == secret.as_bytes());
        site.files_in_home()
            .into_iter()
            .filter(|path| path.is_file() && std::fs::read(path).is_ok_and(holds))
            .collect::<Vec<_>>()
    };
    assert!(
        !holders("inherited-secret").is_empty()
            && holders("-secret").iter().all(|path| path.to_string_lossy().contains("allot.db"))
    );
    site.write("go", "");
    eventually("the inherited environment to leave the disk", || holders("inherited-secret").is_empty().then_some(()));
}

#[test]
fn a_user_with_too_many_requests_in_hand_gets_429_and_others_are_served() {
    let site = Site::new();
    site.allot("user create bob --shared-account");
    let (server, bob) = (site.info().unwrap(), site.allot("token create --user bob"));
    let unfinished = |_| {
        let mut stream = std::net::TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        let head =
            format!("POST /api/v1/jobs HTTP/1.1\r\nAuthorization: Bearer {}\r\nContent-Length: 9\r\n\r\n", bob.trim());
        std::io::Write::write_all(&mut stream, head.as_bytes()).unwrap();
        stream
    };
    let ask = || http().get(format!("{}/api/v1/jobs", server.url)).bearer_auth(bob.trim()).send().unwrap();
    let mut crowd = Vec::from_iter((0..allot_api::limits::REQUESTS_OF_A_USER).map(unfinished));
    let refusal = eventually("a refusal", || {
        // The last question may have taken the place of one of the crowd.
        crowd.push(unfinished(0));
        Some(ask()).filter(|reply| reply.status() == 429)
    });
    assert_eq!(refusal.headers()["retry-after"], "1");
    site.allot("run -- true");
    drop(crowd);
    eventually("room", || (ask().status() == 200).then_some(()));
}
