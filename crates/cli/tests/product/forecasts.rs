//! Estimates, dry runs and advice on a real server.

use serde_json::{Value, json};

use crate::site::{AWAIT_GO, Site, assert_says, each, eventually};

const TWO_QUEUES: &str = "nodes: [{name: n, count: 2, gpus: 8}]
allocations: [{name: main, workspaces: [default], queues: [{name: q, nodes: [n-2], workspaces: [default]}]}]";

fn seconds(moment: &Value) -> f64 {
    moment
        .as_str()
        .unwrap_or_else(|| panic!("{moment} is no time"))
        .parse::<jiff::Timestamp>()
        .unwrap()
        .as_millisecond() as f64
        / 1000.0
}

fn started(site: &Site, id: &str) -> f64 {
    seconds(&site.await_state(id, "running")["attempts"][0]["started_at"])
}

/// A forecast may be a moment behind on a busy machine.
fn estimated(site: &Site, id: &str) -> Value {
    eventually("an estimate", || {
        Some(site.status(id)).filter(|it| !it["estimated_start_basis"].to_string().contains("newer"))
    })
}

#[test]
fn with_no_history_a_start_goes_by_time_limits_and_without_those_it_is_unknown() {
    let site = Site::with(TWO_QUEUES);
    let first = started(&site, &site.submit("--gpus 8 --time-limit 1h", AWAIT_GO));
    let [second, third] = ["", "--array 0-1"].map(|more| site.submit(&format!("--gpus 8 {more}"), AWAIT_GO));
    let [unknown, known] = [&third, &second].map(|id| estimated(&site, id));
    assert_eq!(
        ["/estimated_start", "/estimated_start_range/latest"]
            .map(|at| (seconds(known.pointer(at).unwrap()) - first).round()),
        [3600.0; 2]
    );
    assert_eq!([&unknown["estimated_start"], &unknown["estimated_start_range"]], [&Value::Null; 2]);
    assert_says(
        &site.allot(&format!("why {second}")),
        &["estimated start: in ", "based on the time limit, for 1 job ahead"],
    );
    assert_says(&site.allot(&format!("why {third}")), &["unknown, since it waits for jobs that have no time limit"]);
    assert_says(&site.allot("jobs"), &["starts in ", "start unknown"]);
    let _run = site.spawn("run --gpus 8 --priority medium -- true", "run");
    site.await_text("run.err", "estimated start: ");
}

#[test]
fn a_status_may_go_without_an_estimate_as_those_of_a_command_on_many_jobs_do() {
    let site = Site::with(TWO_QUEUES);
    site.await_state(&site.submit("--gpus 8 --time-limit 1h", AWAIT_GO), "running");
    let array = site.submit("--gpus 8 --time-limit 1h --array 0-10", "true");
    let has_estimate = |status: &Value| !status["estimated_start_basis"].is_null();
    assert!(has_estimate(&estimated(&site, &format!("{array}_0"))));
    assert!(!has_estimate(&site.get(&format!("/jobs/{array}_0?estimate=false"))));

    let estimates = |words: &str| site.json(words).as_array().unwrap().iter().filter(|it| has_estimate(it)).count();
    site.allot(&format!("hold {array}"));
    assert_eq!(estimates(&format!("release {array}_0-10")), 0);
    site.allot(&format!("hold {array}"));
    assert_eq!(estimates(&format!("release {array}_0-1")), 2);
}

#[test]
fn what_is_learned_of_run_times_survives_a_crash() {
    let mut site = Site::new();
    (0..3).for_each(|_| _ = site.allot("run --time-limit 1d -- true"));
    site.crash();
    site.start();
    let found = site.json("submit --dry-run --time-limit 1d -- true")["predicted_run_time"].take();
    assert_eq!(json!([found["basis"], found["runs"], found["alike_runs"]]), json!(["history", 3, 3]));
    assert!(found["median"].as_f64().unwrap() < 600.0, "{found}");
}

#[test]
fn a_dry_run_gives_a_later_start_with_its_victims_and_the_ways_to_start_sooner() {
    let site = Site::with(TWO_QUEUES);
    let first = started(&site, &site.submit("--gpus 4 --time-limit 1h", AWAIT_GO));
    let low = site.submit("--gpus 2 --priority low", AWAIT_GO);
    let trial = site.json("submit --dry-run --gpus 8 -- true");
    assert_eq!(((seconds(&trial["estimated_start"]) - first).round(), &trial["victims"]), (3600.0, &json!([low])));
    assert_eq!(each(&trial["workers"], "node"), ["n-1"]);
    assert_eq!(each(&trial["alternatives"], "change"), ["--borrow", "--queue shared", "--queue q"]);

    site.submit("--gpus 8 --time-limit 1h", AWAIT_GO);
    let trial = site.json("submit --dry-run --gpus 2 -- true");
    let backfills = &trial["alternatives"][0];
    assert!((3000.0..3600.0).contains(&backfills["time_limit"].as_f64().unwrap()), "{trial}");
    assert_says(&site.allot("submit --dry-run --gpus 2 -- true"), &["SOONER WITH", "--time-limit 5"]);
    started(&site, &site.submit(&format!("--gpus 2 {}", backfills["change"].as_str().unwrap()), AWAIT_GO));
    assert_eq!(site.column("jobs --all", "id").len(), 4);
}

#[test]
fn a_dry_run_of_a_change_says_who_would_start_stall_and_be_evicted() {
    let site = Site::with(TWO_QUEUES);
    let [_, guest, waiting] = ["", "-q shared", ""].map(|more| site.submit(&format!("--gpus 8 {more}"), AWAIT_GO));
    let homeless = site.submit("--gpus 8 -q q --hold", AWAIT_GO);
    site.write("small.yaml", "allocations: [{name: main, queues: [{name: q, size: {gpus: 0, cpus: 0}}]}]");
    let (before, trial) = (site.allot("export"), site.json("apply -f small.yaml --dry-run"));
    assert_eq!(json!([trial["started"], trial["stalled"], trial["evicted"]]), json!([[waiting], [homeless], [guest]]));
    assert_says(&site.allot("apply -f small.yaml --dry-run"), &["evict job 2", "start job 3", "stall job 4"]);
    assert_eq!((site.allot("export"), &site.status(&waiting)["state"]), (before, &json!("pending")));

    site.allot("apply -f small.yaml");
    started(&site, &waiting);
    assert_eq!(site.outcomes(&guest), ["preempted"]);
}

#[test]
fn history_is_a_trace_that_replays_under_other_files_and_gives_advice_that_applies() {
    let site = Site::with(TWO_QUEUES);
    assert_says(&site.refusal("advise"), &["no job has been submitted"]);
    site.submit("--gpus 8 --time-limit 1h --array 0-3 --name '=1+1'", AWAIT_GO);
    site.allot("run -q q --memory 1Gi -- true");
    let trace = site.allot("history --last 1h");
    assert_says(&trace, &["name,at,duration,user,", "\n'=1+1,0,3600,admin,default,main,default,medium,job,1,8,1,"]);
    site.write("past.csv", &trace);
    site.write("cluster.yaml", TWO_QUEUES);
    assert_eq!(site.json("sim run cluster.yaml --trace past.csv")["summary"]["jobs"], 5);

    site.write("borrow.yaml", &TWO_QUEUES.lines().last().unwrap().replace("name: main", "name: main, borrow: true"));
    let runs = site.json("sim compare --history 30d borrow.yaml")["runs"].take();
    assert_eq!(each(&runs, "name"), ["as now", "borrow.yaml"]);
    let [now, borrowing] = [0, 1].map(|run| runs[run]["summary"]["mean_wait"].as_f64().unwrap());
    assert!(now == 4320.0 && borrowing < now / 2.0, "{now} {borrowing}");

    assert_says(&site.allot("advise"), &["main/default", "1. allocation main: let queues borrow", "allot apply -f -"]);
    site.write("advice.yaml", site.json("advise")["changes"][0]["file"].as_str().unwrap());
    site.allot("apply -f advice.yaml");
    site.await_state("1_1", "running");
}

#[test]
fn real_use_is_sampled_and_a_request_that_is_plainly_too_large_gets_a_smaller_one() {
    let site = Site::with("nodes: [{name: n1, cpus: 64, memory: 64Gi}]");
    let script = "held=$(head -c 50000000 /dev/zero | tr '\\0' x); until [ -e go ]; do :; done";
    let [greedy, modest] = ["--cpus 16 --memory 16Gi", ""].map(|flags| site.submit(flags, script));
    for id in [&greedy, &modest] {
        eventually("its use", || {
            let used = site.status(id)["measured_use"].take();
            (used["peak_memory"].as_u64()? > 50_000_000
                && used["peak_cpus"].as_f64()? > 0.05
                && used["watched"].as_f64()? >= 10.0)
                .then_some(())
        });
    }
    assert_eq!(site.status(&greedy)["suggestions"], json!([]));
    site.write("go", "");
    site.allot(&format!("wait {greedy} {modest}"));
    assert_says(
        &site.allot(&format!("status {greedy}")),
        &["memory at most", "could ask for", "--cpus ", "; --memory "],
    );
    assert_eq!(site.status(&modest)["suggestions"], json!([]));
}

#[test]
fn unlike_past_jobs_and_no_time_limit_leave_the_far_end_unknown() {
    let site = Site::new();
    for word in ["a", "b", "c"] {
        site.allot(&format!("run -- echo {word}"));
    }
    let long = site.submit("--gpus 8", AWAIT_GO);
    let behind = site.submit("--gpus 8", "true");
    assert_eq!(site.await_state(&long, "running")["predicted_run_time"], Value::Null);
    assert_says(&site.allot(&format!("status {long}")), &["an unknown time, since it has no time limit"]);
    assert_eq!(estimated(&site, &behind)["estimated_start"], Value::Null);
    assert_says(&site.allot("jobs"), &["start unknown"]);
    assert_eq!(site.json("submit --dry-run -- echo a")["predicted_run_time"]["alike_runs"], 1);
}
