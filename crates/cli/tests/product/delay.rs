//! Placement by delay on a real server, and real probes over loopback.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::examples::EXAMPLES;
use crate::site::{Guard, Site, assert_says, each, eventually};

const CLUSTER: &str = "
nodes:
  - {name: near, cpus: 1, labels: {zone: a}}
  - {name: fast, cpus: 1, labels: {zone: b}, speed: 2, contention: 0.5}
links: [{from: zone=a, to: zone=b, rtt: 20ms, bandwidth: 80Mbit}]
registry: zone=a
allocations: [{name: main, queues: [], placement: {policy: dacs, alpha: 0.25}}]";
const PROBE_TOKEN: &str = "0123456789abcdef0123456789abcdef";

#[test]
fn why_shows_the_delays_of_a_place_and_its_runner_up_even_after_a_crash() {
    let mut site = Site::with(CLUSTER);
    let id = site.submit("--expected-duration 80s --inputs zone=a=1,near=1GB", "true");
    site.await_state(&id, "succeeded");
    site.crash();
    site.start();
    let why = site.allot(&format!("why {id}"));
    let rows: Vec<Vec<&str>> = why.lines().skip(3).map(|line| line.split_whitespace().collect()).collect();
    assert_says(&why, &["placement `dacs:0.25`"]);
    assert_eq!(rows, [["near", "80s", "0.1ms", "0s", "20s"], ["fast", "40s", "1m40s", "0s", "85s"]]);

    let exported = site.json("export");
    assert_eq!(exported["allocations"][0]["placement"], json!({"policy": "dacs", "alpha": 0.25}));
    site.write("again.yaml", &site.allot("export"));
    assert_eq!(site.json("apply -f again.yaml --prune")["changes"], json!([]));
    assert_says(&site.read("again.yaml"), &["rtt: 20ms", "bandwidth: 80Mbit"]);
    site.write("slip.yaml", "links: [{from: zone=a, to: zone=c, rtt: 30}]");
    assert_says(&site.refusal("apply -f slip.yaml"), &["write 30ms"]);
    site.write("slip.yaml", "links: [{from: zone=a, to: zone=c, rtt: 30ms}]");
    assert_says(&site.allot("apply -f slip.yaml --dry-run"), &["site `zone=c` has no nodes"]);
    assert_says(&site.allot("node links"), &["zone=a", "20ms", "80Mbit", "declared"]);
    assert_says(&site.refusal("submit --inputs nera=1Gi -- true"), &["did you mean `near`"]);
}

#[test]
fn a_patient_job_starts_when_the_better_node_comes_free() {
    let site = Site::with(CLUSTER);
    assert_says(&site.try_allot("submit --hold --patience 1h -- true").err, &["does not look at `patience`"]);
    site.allot("allocation set main --placement delay --patience 1d");
    let first = site.submit("--expected-duration 1h", "exec sleep 1000");
    let second = site.submit("--expected-duration 1d", "true");
    assert_says(&site.allot(&format!("why {second}")), &["better_place", "`fast`"]);
    site.allot(&format!("cancel {first}"));
    assert_eq!(site.await_state(&second, "succeeded")["attempts"][0]["workers"][0]["node"], "fast");
}

fn probe(site: &Site, node: &str, token: &str) -> Guard {
    let mut command = site.command(&format!("probe --node {node} --listen 127.0.0.1:0 --every 5s --most-bytes 1Mi"));
    command.env("ALLOT_TOKEN", token).stderr(std::fs::File::create(site.path(node)).unwrap());
    Guard(command.spawn().unwrap())
}

fn await_links(site: &Site, source: &str) -> Value {
    eventually(&format!("links that are {source}"), || {
        Some(site.json("node links")).filter(|it| each(it, "source") == [source; 2])
    })
}

#[test]
fn probes_measure_outlive_the_server_admit_no_stranger_and_go_stale() {
    let mut site = Site::without_server();
    site.configure(CLUSTER);
    site.write("probe.token", PROBE_TOKEN);
    site.serve_flags += " --probe-token-file probe.token";
    site.start();
    assert_eq!(probe(&site, "near", "not-the-token").exit_code(), Some(1));
    assert_says(&site.read("near"), &["--probe-token-file"]);
    let as_probe = site.command("jobs").env("ALLOT_TOKEN", PROBE_TOKEN).output().unwrap();
    assert_says(&String::from_utf8_lossy(&as_probe.stderr), &["the token is missing, wrong or revoked"]);

    let probes = ["near", "fast"].map(|node| probe(&site, node, PROBE_TOKEN));
    let links = await_links(&site, "measured");
    assert_ne!(links[0]["bandwidth"], 80e6);
    eventually("speeds", || {
        site.json("node list").as_array()?.iter().all(|it| it["measured_speed"].is_f64()).then_some(())
    });

    let address = site.read("near").lines().next().unwrap().rsplit(' ').next().unwrap().to_owned();
    let (mut stranger, mut heard) = (std::net::TcpStream::connect(address).unwrap(), Vec::new());
    stranger.write_all(&[1; 16 + 32 + 4]).unwrap();
    _ = stranger.read_to_end(&mut heard);
    assert!(heard.len() <= 16 + 32, "a stranger got more than the greeting");

    site.crash();
    site.start();
    await_links(&site, "measured");
    drop(probes);
    assert_eq!(await_links(&site, "declared")[0]["bandwidth"], 80e6);
}

#[test]
fn the_papers_settings_give_what_their_page_says() {
    let (site, page) = (Site::without_server(), std::fs::read_to_string(format!("{EXAMPLES}/dacs/README.md")).unwrap());
    let policies = page.lines().find_map(|line| line.strip_prefix("policies=")).unwrap();
    for setting in ["equal", "unequal"] {
        let printed = site.allot(&format!("sim compare {EXAMPLES}/dacs/{setting}.yaml --vary placement={policies}"));
        let (_, table) = printed.split_once("\n\n").unwrap();
        assert_eq!(table.lines().count(), 11);
        assert_says(&page, &[table]);
    }
}
