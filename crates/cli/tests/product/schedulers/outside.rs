//! Outside schedulers, over HTTP.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use reqwest::blocking::Client;
use serde_json::{Value, json};

use super::spawn_example;
use crate::site::{AWAIT_GO, Site, assert_says, eventually};
use crate::teams::{answer, http};

pub struct Outside {
    http: Client,
    url: String,
    token: String,
}

impl Outside {
    pub fn new(site: &Site, words: &str) -> Outside {
        let token = site.allot(&format!("scheduler create {words}")).trim().to_owned();
        Outside { http: http(), url: site.info().unwrap().url + "/api/v1/cell", token }
    }

    fn get(&self, rest: &str) -> (u16, Value) {
        answer(self.http.get(format!("{}{rest}", self.url)).bearer_auth(&self.token))
    }

    fn changes(&self, view: &Value, seconds: u32) -> (u16, Value) {
        self.get(&format!("/changes?since={}&timeout={seconds}", view["version"].as_str().unwrap()))
    }

    fn commit(&self, transaction: Value) -> (u16, Value) {
        answer(self.http.post(format!("{}/transactions", self.url)).bearer_auth(&self.token).json(&transaction))
    }

    /// Each placement's result, or the code of its conflict.
    pub fn results(&self, transaction: Value) -> Vec<String> {
        let (status, reply) = self.commit(transaction);
        let word = |it: &Value| it["conflict"]["code"].as_str().or(it["result"].as_str()).unwrap().to_owned();
        reply["results"].as_array().unwrap_or_else(|| panic!("{status} {reply}")).iter().map(word).collect()
    }
}

pub fn on(job: &str, nodes: &[&str]) -> Value {
    json!({"job": job, "workers": Value::from_iter(nodes.iter().map(|node| json!({"node": node})))})
}

fn keys(map: &Value) -> Vec<&str> {
    map.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn a_scheduler_sees_its_own_allocations_follows_their_changes_and_commits_within_its_caps() {
    let mut site = Site::with(
        "nodes: [{name: n, count: 3, gpus: 2, cpus: 8}]
allocations: [{name: main, nodes: [n-1, n-2], workspaces: [a], queues: []}, {name: other, nodes: [n-3], workspaces: [b]}]",
    );
    let own = Outside::new(&site, "own -w a --max-gpus 3 --max-jobs 2");
    let (_, empty) = own.get("");
    assert_eq!([keys(&empty["nodes"]), keys(&empty["queues"])], [["n-1", "n-2"], ["main/default", "main/shared"]]);
    assert_says(&site.refusal("submit -w b --scheduler own -- true"), &["workspace `b` has no scheduler `own`"]);
    assert_says(&site.refusal("submit -w a --scheduler onw -- true"), &["unknown scheduler `onw`; use `own`"]);
    assert_says(&site.refusal("submit -w a --scheduler own --gpus 2 --workers 2 -- true"), &["past a cap"]);
    site.allot("run -w b -- true");
    assert_eq!(own.changes(&empty, 0).1["nodes"], json!({}));

    let news = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| own.changes(&empty, 25).1);
        site.submit("-w a --scheduler own --gpus 2 --array 0-1", AWAIT_GO);
        waiting.join().unwrap()
    });
    assert_eq!((keys(&news["jobs"]), &news["jobs"]["2_0"]["waiting"]), (vec!["2_0", "2_1"], &json!(true)));
    assert_says(&site.refusal("submit -w a --scheduler own -- true"), &["has 2 jobs and may have 2"]);
    assert_says(&site.allot("why 2_0"), &["left to scheduler `own`"]);

    let both = json!([on("2_0", &["n-2"]), on("2_1", &["n-1"])]);
    assert_eq!(own.results(json!({"placements": both, "all_or_nothing": true})), ["aborted", "over_cap"]);
    assert_eq!(
        own.results(json!({"placements": [on("2_0", &["n-3"]), on("1", &["n-1"])]})),
        ["malformed", "not_waiting"]
    );
    let (_, reply) = own.commit(json!({"placements": [{"job": "2_0", "workers": [{"node": "n-1", "gpus": [0, 7]}]}]}));
    assert_says(&reply.to_string(), &["malformed", "the job needs 2 GPUs"]);
    assert_eq!(own.get("/transaction").0, 404);
    assert_eq!(own.results(json!({"placements": both})), ["started", "over_cap"]);
    let (_, placed) = own.changes(&news, 0);
    assert_eq!(
        (keys(&placed["nodes"]), &placed["nodes"]["n-2"]["free"]["main/default"]["gpus"]),
        (vec!["n-2"], &json!([0.0, 0.0]))
    );

    let state = |view: &Value| view["jobs"]["2_0"]["state"].clone();
    assert!(state(&placed) == "running" || state(&own.changes(&placed, 25).1) == "running");

    site.crash();
    site.start();
    assert_eq!(
        (own.changes(&placed, 0).0, own.commit(json!({"placements": both, "unchanged_since": placed["version"]})).0),
        (410, 410)
    );
    site.allot("scheduler set own --max-gpus none");
    assert_eq!(own.results(json!({"placements": both})), ["not_waiting", "started"]);
    let (_, running) = own.get("");
    assert_says(&site.refusal("scheduler delete own"), &["has 2 jobs", "--force"]);
    site.write("go", "");
    site.allot("wait 2");
    assert_eq!(own.changes(&running, 0).1["jobs"], json!({"2_0": null, "2_1": null}));
    site.allot("scheduler set own --new-token");
    assert_eq!(own.get("").0, 401);
}

#[test]
fn a_slow_reader_is_told_to_resynchronise() {
    let site = Site::new();
    let [slow, busy] = ["slow", "busy --max-jobs 100000"].map(|words| Outside::new(&site, words));
    let (_, old) = slow.get("");
    site.submit("--scheduler busy --array 0-69999", "true");
    let (status, reply) = slow.changes(&old, 0);
    assert_eq!((status, &reply["error"]["code"]), (410, &json!("resynchronise")));
    assert_eq!(slow.changes(&slow.get("").1, 0).0, 200);
    assert_eq!(busy.commit(json!({"placements": vec![on("1_0", &["n1"]); 1001]})).0, 400);
}

/// Puts every waiting job on the first nodes that its snapshot shows to have room, heedless of its own other jobs.
fn race(scheduler: &Outside, all_or_nothing: bool, conflicts: &AtomicUsize) {
    loop {
        let (_, cell) = scheduler.get("");
        let has_room = |name: &&str| cell["nodes"][name]["free"]["main/default"]["gpus"][0] == 1.0;
        let free = Vec::from_iter(keys(&cell["nodes"]).into_iter().filter(has_room));
        let waiting = keys(&cell["jobs"]).into_iter().filter(|id| cell["jobs"][id]["waiting"] == true);
        let placements = Vec::from_iter(waiting.zip(free.chunks_exact(2)).map(|(id, nodes)| on(id, nodes)));
        if keys(&cell["jobs"]).is_empty() {
            return;
        } else if !placements.is_empty() {
            let results = scheduler.results(json!({"placements": placements, "all_or_nothing": all_or_nothing}));
            conflicts.fetch_add(results.iter().filter(|it| *it == "no_room").count(), Relaxed);
        }
        assert_eq!(scheduler.changes(&cell, 5).0, 200);
    }
}

#[test]
fn eight_racing_schedulers_never_overcommit_or_split_a_gang_beside_one_that_stalls_floods_or_is_stale() {
    let site = Site::with("nodes: [{name: n, count: 6, gpus: 1, cpus: 4}]");
    let racers = Vec::from_iter((0..8).map(|number| Outside::new(&site, &format!("racer{number}"))));
    let [_stalled, flooder] = ["stalled", "flooder"].map(|name| Outside::new(&site, name));
    let [stuck, unplaced] =
        ["stalled", "flooder"].map(|name| site.submit(&format!("--scheduler {name} --gpus 1 --priority high"), "true"));
    let script = "touch $ALLOT_JOB_ID.$RANK; until [ -e $ALLOT_JOB_ID.$((1 - RANK)) ]; do sleep 0.02; done";
    for number in 0..8 {
        site.submit(&format!("--scheduler racer{number} --workers 2 --gpus 1 --array 0-5"), script);
    }
    let (conflicts, throttled, is_over) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let flood = |stale: Value| {
            let placements = vec![on(&unplaced, &["n-1"]); 100];
            while !is_over.load(Relaxed) {
                let (status, _) =
                    flooder.commit(json!({"placements": placements, "all_or_nothing": true, "unchanged_since": stale}));
                if status == 429 {
                    throttled.fetch_add(1, Relaxed);
                    flooder.get("");
                }
            }
        };
        (0..12).for_each(|number| {
            _ = scope.spawn(move || flood(if number % 4 == 0 { json!("0.0") } else { Value::Null }))
        });
        let conflicts = &conflicts;
        let racing = Vec::from_iter(
            racers.iter().enumerate().map(|(number, it)| scope.spawn(move || race(it, number % 2 == 0, conflicts))),
        );
        let have_finished = racing.into_iter().map(|racer| racer.join().is_ok()).min();
        is_over.store(true, Relaxed);
        assert_eq!(have_finished, Some(true));
    });
    assert!(conflicts.into_inner() > 0 && throttled.into_inner() > 0);
    assert_eq!(site.column("jobs", "id"), [stuck, unplaced]);

    let (ended, mut stays) = (site.json("jobs --state succeeded"), BTreeSet::new());
    for attempt in ended.as_array().unwrap().iter().map(|job| &job["attempts"][0]) {
        let [from, to] =
            ["started_at", "ended_at"].map(|key| attempt[key].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
        stays
            .extend(attempt["workers"].as_array().unwrap().iter().map(|worker| (worker["node"].to_string(), from, to)));
    }
    assert_eq!(stays.len(), 8 * 6 * 2);
    assert!(stays.iter().zip(stays.iter().skip(1)).all(|(one, next)| one.0 != next.0 || one.2 <= next.1), "{stays:?}");
}

#[test]
#[ignore = "needs the Python packages"]
fn python_example_runs_the_shortest_job_first_on_the_fastest_node_and_rides_through_a_crash() {
    let mut site = Site::with("nodes: [{name: slow, gpus: 1, cpus: 4}, {name: fast, gpus: 1, cpus: 4, speed: 2}]");
    let token = site.allot("scheduler create sjf");
    let ids = ["1h", "1m", "10m"]
        .map(|time| site.submit(&format!("--scheduler sjf --gpus 1 --expected-duration {time}"), AWAIT_GO));
    let _example = spawn_example(&site, "schedulers/shortest_first.py", &token);
    let node = |id| site.await_state(id, "running")["attempts"][0]["workers"][0]["node"].take();
    assert_eq!([node(&ids[1]), node(&ids[2])], ["fast", "slow"]);
    site.crash();
    site.start();
    site.write("go", "");
    site.allot("run --scheduler sjf --workers 4 --gpus 0.5 -- true");
    eventually("the longest job", || site.column("jobs", "id").is_empty().then_some(()));
    assert!(include_str!("../../../../../examples/schedulers/shortest_first.py").lines().count() < 100);
}
