//! Application masters.

use super::example;
use crate::site::{AWAIT_GO, Said, Site, assert_says};

#[test]
fn a_masters_token_reaches_only_its_children_and_ends_with_its_attempt() {
    let mut site = Site::new();
    let stranger = site.submit("", AWAIT_GO);
    let script = "echo $ALLOT_URL $ALLOT_TOKEN > token$ALLOT_ATTEMPT; until [ -e end$ALLOT_ATTEMPT ]; do sleep 0.02; done; exit 1";
    let master = site.submit("--master --retries 1 --priority low --env COLOUR=red", script);
    let as_master = |site: &Site, attempt: u32, words: &str| {
        let line = site.await_text(&format!("token{attempt}"), "\n");
        let (url, token) = line.trim().split_once(' ').unwrap();
        Said::from(site.command(words).env("ALLOT_URL", url).env("ALLOT_TOKEN", token).output().unwrap())
    };
    assert_eq!(as_master(&site, 1, "run -- sh -c 'echo $COLOUR $ALLOT_TOKEN'").out, "red\n");
    let child = as_master(&site, 1, "submit -- sleep 1000").out.trim().to_owned();
    assert_says(&as_master(&site, 1, &format!("cancel {stranger}")).err, &["there is no job"]);
    assert_says(&as_master(&site, 1, &format!("submit --after {stranger} -- true")).err, &["there is no job"]);
    assert_says(&as_master(&site, 1, "token create").err, &["serves only"]);

    site.crash();
    site.start();
    site.write("end1", "");
    let found: serde_json::Value = serde_json::from_str(&as_master(&site, 2, "jobs --json").out).unwrap();
    assert_eq!(crate::site::each(&found, "id"), [&*child]);
    assert_says(&as_master(&site, 1, "jobs").err, &["an attempt that has ended"]);
    assert_eq!(site.column(&format!("jobs --all --parent {master}"), "priority"), ["low"; 2]);
    site.write("end2", "");
    assert_says(
        site.await_state(&child, "cancelled")["reason"]["message"].as_str().unwrap(),
        &["its application master"],
    );
}

const NODES: &str = "nodes: [{name: n, count: 3, cpus: 2}]";

fn places(site: &Site) -> Vec<String> {
    let (names, nodes) = (
        site.column("jobs --all --parent 1", "name"),
        site.column("jobs --all --parent 1", "attempts/0/workers/0/node"),
    );
    names.iter().zip(nodes).map(|(name, node)| format!("{name}@{node}")).collect()
}

#[test]
#[ignore = "needs the Python packages"]
fn python_shell_runs_on_every_node_and_after_a_crash_finds_its_children_again() {
    let site = Site::with(NODES);
    let shell = format!("echo $$ >> pid; exec {} '{AWAIT_GO}; echo hello'", example("masters/shell.py"));
    let master = site.submit("--master --retries 1", &shell);
    crate::site::eventually("its children", || (site.column("jobs --state running", "id").len() == 4).then_some(()));
    crate::site::signal(site.await_pid("pid"), rustix::process::Signal::KILL);
    site.write("go", "");
    site.allot(&format!("wait {master}"));
    assert_eq!(site.outcomes(&master), ["failed", "succeeded"]);
    assert_says(&site.logs(&master), &["n-1: hello", "n-2: hello", "n-3: hello"]);
    assert_eq!(places(&site), ["n-1@n-1", "n-2@n-2", "n-3@n-3"]);
}

#[test]
#[ignore = "needs the Python packages"]
fn python_mapreduce_puts_its_maps_by_their_data() {
    let site = Site::with(NODES);
    site.write("a.txt", "to be or not to be\n");
    site.write("b.txt", "To do\n");
    let counts =
        site.allot(&format!("run --master -- {} run out n-3=a.txt n-2=b.txt", example("masters/mapreduce.py")));
    assert!(counts.starts_with("3 to\n2 be\n") && counts.lines().count() == 5, "{counts}");
    assert_eq!(places(&site)[..2], ["map-0@n-3", "map-1@n-2"]);
}

#[test]
#[ignore = "needs the Python packages"]
fn python_dask_grows_and_shrinks() {
    let site = Site::with(NODES);
    let said = site.allot(&format!("run --master --time-limit 3m -- {}", example("masters/dask_cluster.py")));
    assert_says(&said, &["the sum is 328350", "idle, with 0 workers"]);
    assert!(places(&site).len() > 1, "{said}");
}
