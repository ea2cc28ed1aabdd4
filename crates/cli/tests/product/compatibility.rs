//! What each release offered, from its folder in `tests/releases`. This one may add to that, and take nothing away.
//!
//! `ALLOT_TEST_RECORD=0.2 scripts/test` records a new release. A recorded one is never edited.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::api::references;
use crate::postgres::Postgres;
use crate::site::{Said, Site};
use crate::teams::{answer, http};

const RELEASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/releases");
const CLUSTER: &str = "
nodes: [{name: n, count: 2, gpus: 4, gpu_model: a100, labels: {rack: r1}}]
links: [{from: n-1, to: n-2, rtt: 1ms, bandwidth: 10Gbit}]
instance_types: {small: {gpus: 1, cpus: 2}}
allocations:
  - name: main
    nodes: all
    price: {currency: EUR, gpu_hour: 3600}
    order: fair
    workspaces: [vision]
    queues: [{name: prod, size: {gpus: 4}, workspaces: [vision], borrow: true, max_time_limit: 1d}]
local: {log_limit: 1Mi}
notebooks: {command: ['true']}
retention: {jobs: forever}";
/// Their answers do not change with time.
const QUESTIONS: [&str; 9] = [
    "export",
    "jobs --state succeeded,failed,cancelled,timed_out",
    "user list",
    "token list",
    "notebook list",
    "scheduler list",
    "node list",
    "audit",
    "usage --by user --from 2020-01-01",
];

/// With `ALLOT_TEST_RECORD`, first writes this release's file.
fn releases(file: &str, record: impl FnOnce(&Path)) -> Vec<PathBuf> {
    if let Some(name) = std::env::var_os("ALLOT_TEST_RECORD") {
        let path = Path::new(RELEASES).join(name).join(file);
        assert!(!path.exists(), "{} is recorded already", path.display());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        record(&path);
    }
    let all = Vec::from_iter(fs::read_dir(RELEASES).unwrap().map(|folder| folder.unwrap().path().join(file)));
    assert!(!all.is_empty());
    all
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The place of the first thing in `old` that `new` lacks. Lists may have grown anywhere.
fn loss(old: &Value, new: &Value, passed_over: &[&str]) -> Option<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(_)) => {
            // In a schema's `properties`, these keys are names.
            let mut kept = old.iter().filter(|(key, value)| !passed_over.contains(&key.as_str()) || value.is_object());
            kept.find_map(|(key, old)| Some(format!("/{key}{}", loss(old, &new[key], passed_over)?)))
        }
        (Value::Array(old), Value::Array(new)) => {
            let lost = old.iter().find(|old| new.iter().all(|new| loss(old, new, passed_over).is_some()))?;
            Some(format!(" has no {lost}"))
        }
        _ => (old != new).then(|| format!(" was {old}, and is {new}")),
    }
}

fn fill(site: &Site) {
    let server = site.info().unwrap();
    let post = |path: &str, body: Value| {
        let (status, reply) =
            answer(http().post(format!("{}/api/v1/{path}", server.url)).bearer_auth(&server.token).json(&body));
        assert_eq!(status, 200, "{reply}");
    };
    let submit = |keys: &str| {
        post("jobs", allot_api::parse::yaml(&format!("{{workspace: vision, workdir: /, {keys}}}"), "").unwrap())
    };
    submit("command: sleep 0.2, gpus: 2, workers: 2, description: a gang");
    submit("command: exit $ALLOT_ARRAY_INDEX, array: 0-1, retries: 1, queue: shared, gpus: 0.5");
    submit("command: sleep 60, time_limit: 1s, queue: prod, instance_type: small");
    submit("command: echo $KEY, env: {KEY: kept}, hold: true, name: held");
    submit("command: 'true', after: 4");
    post("notebooks", json!({"name": "lab", "workspace": "vision"}));
    ["1", "2", "3", "6"].into_iter().for_each(|id| _ = site.try_allot(&format!("wait {id}")));
    site.allot("user create alice --workspaces vision --shared-account");
    site.allot("token create --user alice --name laptop");
    site.allot("scheduler create own --workspaces vision");
    site.allot("node drain n-2");
}

fn answers(site: &Site) -> Value {
    Value::Object(QUESTIONS.iter().map(|&words| (words.to_owned(), site.json(words))).collect())
}

fn record_answers(mut site: Site, database: &Path, save: impl FnOnce(&Site)) {
    site.configure(CLUSTER);
    site.start();
    fill(&site);
    fs::write(database.with_extension("json"), format!("{:#}\n", answers(&site))).unwrap();
    save(&site);
}

fn check_answers(mut site: Site, database: &Path) {
    site.start();
    let old = read_json(&database.with_extension("json"));
    for (words, old) in old.as_object().unwrap() {
        assert_eq!(loss(old, &site.json(words), &["to"]), None, "`allot {words}` on {}", database.display());
    }
    site.allot("node undrain n-2");
    site.allot("release 4");
    site.allot("wait 5");
    assert_eq!((&*site.logs("4"), &*site.submit("--workspace vision", "true")), ("kept\n", "7"));
}

#[test]
fn each_releases_sqlite_database_opens_whole() {
    let record = |path: &Path| {
        record_answers(Site::without_server(), path, |site| _ = site.allot(&format!("server backup {path:?}")));
    };
    for database in releases("sqlite.db", record) {
        let site = Site::without_server();
        site.allot(&format!("server restore {database:?}"));
        check_answers(site, &database);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_dump_of_each_release_opens_whole() {
    let on_new_database = || {
        let ((postgres, url), mut site) = (Postgres::up(), Site::without_server());
        site.env = vec![("ALLOT_DATABASE", url.clone().into())];
        (postgres, url, site)
    };
    let run = |script: &str, url: &str, file: &Path| {
        let said =
            Said::from(Command::new("bash").args(["-euo", "pipefail", "-c", script, url]).arg(file).output().unwrap());
        assert_eq!(said.code, 0, "{}", said.err);
    };
    let record = |path: &Path| {
        // Less what names the machine that made it, and what only some versions of psql read.
        let dump = r#"psql "$0" -qc "DELETE FROM server_tokens; DELETE FROM settings WHERE name = 'workplace'"
            pg_dump "$0" --no-owner | grep -Ev '^(--|$|SET |\\(un)?restrict)' > "$1""#;
        let (_postgres, url, site) = on_new_database();
        record_answers(site, path, |site| {
            site.allot("server stop");
            run(dump, &url, path);
        });
    };
    for dump in releases("postgres.sql", record) {
        let (_postgres, url, site) = on_new_database();
        run(r#"psql "$0" -q -v ON_ERROR_STOP=1 -f "$1""#, &url, &dump);
        check_answers(site, &dump);
    }
}

/// What a request must have, by the place where the document says so.
fn demands(document: &Value) -> BTreeSet<(String, String)> {
    let (mut all, mut schemas, mut seen) = (BTreeSet::new(), Vec::new(), BTreeSet::new());
    for (path, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            let parameters =
                operation["parameters"].as_array().into_iter().flatten().filter(|it| it["required"] == true);
            all.extend(
                parameters.map(|it| (format!("/paths/{}/{method}", path.replace('/', "~1")), it["name"].to_string())),
            );
            schemas.extend(references(&operation["requestBody"]));
        }
    }
    while let Some(target) = schemas.pop() {
        let schema = document.pointer(&target[1..]).unwrap();
        all.extend(
            schema["required"].as_array().into_iter().flatten().map(|key| (target[1..].to_owned(), key.to_string())),
        );
        schemas.extend(references(schema).into_iter().filter(|&inner| seen.insert(inner)));
    }
    all
}

#[test]
fn the_api_keeps_every_route_and_field_and_demands_nothing_new() {
    let site = Site::new();
    let new = answer(http().get(format!("{}/openapi.json", site.info().unwrap().url))).1;
    for path in releases("openapi.json", |path| fs::write(path, format!("{new}\n")).unwrap()) {
        let old = read_json(&path);
        assert_eq!(loss(&old, &new, &["description", "summary", "version"]), None, "{}", path.display());
        let added = &demands(&new) - &demands(&old);
        assert_eq!(added.iter().find(|(place, _)| old.pointer(place).is_some()), None, "{}", path.display());
    }
}

fn help(site: &Site, command: &str) -> String {
    let own = site.allot(&format!("{command} -h"));
    let listed = own.split_once("\nCommands:\n").map_or("", |(_, rest)| rest.split("\n\n").next().unwrap());
    let names = listed.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let inner = names.filter(|name| !["", "help"].contains(name)).map(|name| help(site, &format!("{command} {name}")));
    format!("$ allot{command} -h\n{own}\n") + &String::from_iter(inner)
}

/// Each command with each of its flags, whether that takes a value, and how many arguments it needs.
fn offers(help: &str) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for (command, text) in help.split("$ allot").filter_map(|section| section.split_once(" -h\n")) {
        let usage = text.lines().find(|line| line.starts_with("Usage: ")).unwrap();
        all.insert(format!("allot{command} needs {}", usage.matches(" <").count()));
        for line in text.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --")) {
            let form = line.trim_start().split("  ").next().unwrap();
            let flags = form.split([' ', ',', '[']).filter(|word| word.starts_with('-'));
            all.extend(
                flags.map(|flag| format!("allot{command} {flag}{}", if form.contains('<') { " VALUE" } else { "" })),
            );
        }
    }
    all
}

#[test]
fn the_command_line_keeps_every_command_and_flag() {
    let new = help(&Site::without_server(), "");
    for path in releases("help.txt", |path| fs::write(path, &new).unwrap()) {
        let old = offers(&fs::read_to_string(&path).unwrap());
        assert!(old.contains("allot queue create --gpus VALUE"));
        assert_eq!(&old - &offers(&new), BTreeSet::new(), "{}", path.display());
    }
}
