//! `retention`.

use serde_json::Value;

use crate::site::{AWAIT_GO, Site, assert_says, eventually};

const CLUSTER: &str = "nodes: [{name: n, gpus: 8}]
allocations: [{name: main, nodes: all, price: {currency: EUR, gpu_hour: 3600}}]";

fn retain(site: &Site, setting: &str) -> String {
    site.write("retention.yaml", &format!("retention: {{{setting}}}"));
    site.allot("apply -f retention.yaml")
}

#[test]
fn logs_and_then_jobs_expire_and_the_bill_stays_whole() {
    let mut site = Site::with(CLUSTER);
    let began = jiff::Timestamp::now();
    site.allot("run --gpus 8 -- sh -c 'echo old; sleep 0.3'");
    let array = site.submit("--array 0-1", &format!("echo member; [ $ALLOT_ARRAY_INDEX = 0 ] || {AWAIT_GO}"));
    site.await_state(&format!("{array}_0"), "succeeded");
    let used = |site: &Site| -> Value { site.json("usage --by user --from 2020-01-01")[0]["gpu_hours_used"].take() };
    let before = used(&site);
    assert!(before.as_f64() > Some(0.0), "{before}");

    retain(&site, "logs: 1s");
    eventually("the log to go", || site.try_allot("logs 1").err.contains("has expired").then_some(()));
    assert_eq!(site.status("1")["state"], "succeeded");
    retain(&site, "jobs: 1s");
    eventually("the job to go", || site.try_allot("status 1").err.contains("no job `1`").then_some(()));
    assert_eq!(site.logs(&format!("{array}_0")), "member\n", "an array goes as a whole");
    assert_says(&site.allot("export"), &["jobs: 1s", "logs: 1s"]);

    site.write("go", "");
    site.allot(&format!("cancel {}", site.submit("--array 0-2500 --hold", "true")));
    let leftovers = "SELECT 1 FROM jobs UNION ALL SELECT 1 FROM submissions UNION ALL SELECT 1 FROM secrets \
        UNION ALL SELECT 1 FROM events WHERE sequence < (SELECT max(sequence) FROM events)";
    eventually("all to go", || (site.sql(leftovers) == 0).then_some(()));
    assert!(site.files_in_home().iter().all(|file| !file.starts_with(site.home().join("logs"))));
    site.crash();
    site.start();
    assert_eq!(used(&site), before);
    assert_says(&site.refusal(&format!("usage --from {began}")), &["have expired", "whole days"]);
    assert_eq!(site.submit("", "true"), "4");
    for (life, words) in [("0s", "would keep nothing"), ("365", "could be days"), ("6m", "could be days")] {
        site.write("retention.yaml", &format!("retention: {{jobs: {life}}}"));
        assert_says(&site.refusal("apply -f retention.yaml"), &[words, "90d"]);
    }
    assert_says(&retain(&site, "jobs: 6min, logs: forever"), &["jobs are removed after 6min"]);
}
