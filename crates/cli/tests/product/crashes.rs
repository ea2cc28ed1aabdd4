//! `kill -9` under load, again and again. `ALLOT_TEST_ROUNDS=200` sets how often.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::postgres::Postgres;
use crate::site::{Site, eventually};
use crate::teams::http;

const CLIENTS: usize = 4;
/// It notes each start, and any GPU that it finds taken. One in three leaves a process behind.
const WORKER: &str = r#"
    echo "$ALLOT_JOB_ID $ALLOT_ATTEMPT $ALLOT_WORKER" >> starts
    trap 'exit 0' TERM
    exec 9> "gpu$CUDA_VISIBLE_DEVICES"
    flock -n 9 || echo "$ALLOT_JOB_ID" >> clashes
    [ $((ALLOT_JOB_ID % 3)) = 0 ] && setsid sleep 600 &
    sleep "0.0$((ALLOT_JOB_ID % 10))"
    exit $((ALLOT_JOB_ID % 2 * 7))
"#;

/// The number is in its name and its key, so that a repeat is the same job. Some are gangs, and some evict.
fn submit(site: &Site, number: usize) -> Option<String> {
    let (priority, workers) = (["low", "medium", "high"][number % 3], 1 + usize::from(number.is_multiple_of(5)));
    let job = json!({
        "name": format!("n{number}"), "command": WORKER, "workdir": site.path(""), "gpus": 1, "grace": "1s",
        "priority": priority, "workers": workers,
    });
    let server = site.info()?;
    let request = http().post(format!("{}/api/v1/jobs", server.url)).bearer_auth(server.token);
    let reply: Value = request.header("Idempotency-Key", number).json(&job).send().ok()?.json().ok()?;
    Some(reply["id"].as_str()?.to_owned())
}

fn ride_through_crashes(mut site: Site, usual_rounds: usize, after_crash: impl Fn()) {
    let rounds = std::env::var("ALLOT_TEST_ROUNDS").map_or(usual_rounds, |rounds| rounds.parse().unwrap());
    site.configure("nodes: [{name: n, gpus: 6, cpus: 16}]");
    site.start();
    let (acknowledged, next, in_doubt) = (Mutex::new(BTreeMap::new()), AtomicUsize::new(0), Mutex::new(Vec::new()));
    for round in 0..rounds {
        let (has_crashed, enough) = (AtomicBool::new(false), acknowledged.lock().unwrap().len() + 4 + round % 13);
        let client = || {
            while !has_crashed.load(Ordering::Relaxed) {
                let number = in_doubt.lock().unwrap().pop().unwrap_or_else(|| next.fetch_add(1, Ordering::Relaxed));
                match submit(&site, number) {
                    Some(id) => assert_eq!(acknowledged.lock().unwrap().insert(id, number), None, "an id came twice"),
                    None => in_doubt.lock().unwrap().push(number),
                }
            }
        };
        std::thread::scope(|scope| {
            (0..CLIENTS).for_each(|_| _ = scope.spawn(client));
            eventually("the load to be under way", || (acknowledged.lock().unwrap().len() >= enough).then_some(()));
            // No wait for anything: it only moves the blow to another point of a commit.
            std::thread::sleep(Duration::from_micros(round as u64 * 937 % 15_000));
            crate::site::signal(site.server_pid(), rustix::process::Signal::KILL);
            has_crashed.store(true, Ordering::Relaxed);
        });
        site.crash();
        after_crash();
        site.start();
        eventually("the line to be short", || {
            let status = site.try_allot("--json server status").out;
            (serde_json::from_str::<Value>(&status).ok()?["jobs"].as_u64()? < 30).then_some(())
        });
    }
    let mut acknowledged = acknowledged.into_inner().unwrap();
    acknowledged.extend(in_doubt.into_inner().unwrap().into_iter().map(|it| (submit(&site, it).unwrap(), it)));
    eventually("every job to end", || site.column("jobs", "id").is_empty().then_some(()));
    check_what_ran(&site, &acknowledged);
    assert_eq!(site.json("node list")[0]["used"]["gpus"], 0.0);
    eventually("every worker's files to go", || site.worker_files().is_empty().then_some(()));
    assert_eq!(site.processes(), 1, "only the server may be left");
    println!("{rounds} crashes, {} jobs, {} starts", acknowledged.len(), site.read("starts").lines().count());
}

fn check_what_ran(site: &Site, acknowledged: &BTreeMap<String, usize>) {
    assert_eq!(site.read("clashes"), "", "two workers had one GPU");
    let (text, mut starts) = (site.read("starts"), BTreeMap::<&str, usize>::new());
    text.lines().for_each(|line| *starts.entry(line).or_default() += 1);
    assert_eq!(starts.iter().find(|(_, times)| **times > 1), None, "a worker ran twice");
    let jobs = site.json("jobs --all");
    assert_eq!(jobs.as_array().unwrap().len(), acknowledged.len(), "a job was lost, or made twice");
    for job in jobs.as_array().unwrap() {
        let (id, attempts) = (job["id"].as_str().unwrap(), job["attempts"].as_array().unwrap());
        assert_eq!(job["name"], format!("n{}", acknowledged[id]));
        assert_eq!(job["exit_code"], id.parse::<u64>().unwrap() % 2 * 7, "{job}");
        let (last, earlier) = attempts.split_last().unwrap();
        assert!(starts.keys().any(|start| start.starts_with(&format!("{id} {} ", last["number"]))), "{job} never ran");
        // A launch that the crash cut short is lost, and never ran.
        let never_ran = |attempt: &Value| !text.contains(&format!("\n{id} {} ", attempt["number"]));
        // Half the jobs fail, so by chance several may do so in a row on one GPU, which is then doubted.
        let was_spared = |attempt: &Value| {
            let cause = attempt["cause"].as_str().unwrap_or_default();
            attempt["exit_code"] == 7 && cause.contains("spends no retry")
        };
        let is_explained = |it: &Value| it["outcome"] == "preempted" || never_ran(it) || was_spared(it);
        assert!(earlier.iter().all(is_explained), "{job} ran again");
    }
}

#[test]
fn crashes_lose_no_job_run_none_twice_and_leak_nothing() {
    ride_through_crashes(Site::without_server(), 10, || ());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_crashes_lose_no_job_run_none_twice_and_leak_nothing() {
    let ((_postgres, url), mut site) = (Postgres::up(), Site::without_server());
    site.env.push(("ALLOT_DATABASE", url.clone().into()));
    // Spares each round the six seconds of a dead server's lease, which the tests of failover wait out.
    let end_lease = || {
        let said = std::process::Command::new("psql").args([&url, "-qc", "UPDATE lease SET until = now()"]).output();
        assert!(said.unwrap().status.success());
    };
    ride_through_crashes(site, 5, end_lease);
}
