//! The demo, and what is in `examples/`.

use rustix::process::Signal;
use serde_json::json;

use crate::site::{Site, assert_says, eventually, signal};
use crate::teams::{answer, http};

pub const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

#[test]
fn the_demo_tells_its_story_and_cleans_up_even_when_interrupted() {
    let mut site = Site::without_server();
    std::fs::create_dir(site.path("tmp")).unwrap();
    site.env = vec![("TMPDIR", site.path("tmp").into())];
    let leftovers = || (std::fs::read_dir(site.path("tmp")).unwrap().count(), site.processes(), site.home().exists());
    let story = site.allot("demo");
    let step = |before: &str| story.split_once(before).and_then(|(_, rest)| rest.lines().next()).unwrap();
    assert_eq!(step("saved a checkpoint at step "), step("attempt 2 resumed from step "));
    assert_says(&story, &["borrowing", "worker 1 of 2 met its peer", "preempted, then succeeded"]);
    assert_eq!(leftovers(), (0, 0, false));

    let mut demo = site.spawn("demo --pause 500ms", "demo");
    site.await_text("demo.out", "vit of vision");
    signal(demo.0.id(), Signal::INT);
    assert_eq!((demo.exit_code(), leftovers()), (Some(1), (0, 0, false)));
}

#[test]
fn the_live_demo_keeps_its_cluster_busy_until_it_is_interrupted() {
    let mut site = Site::without_server();
    std::fs::create_dir(site.path("tmp")).unwrap();
    site.env = vec![("TMPDIR", site.path("tmp").into())];
    let mut demo = site.spawn("demo --live", "demo");
    let said = site.await_text("demo.out", "Ctrl-C");
    let link = said.lines().next().unwrap().rsplit(' ').next().unwrap();
    let (url, token) = link.split_once("/#/enter/").unwrap();
    eventually("lending and a line", || {
        let overview = answer(http().get(format!("{url}/api/v1/overview")).bearer_auth(token)).1;
        let is_some = |figure| overview["allocations"][0]["figures"][figure].as_f64() > Some(0.0);
        (is_some("gpus_lent") && is_some("jobs_waiting")).then_some(())
    });
    signal(demo.0.id(), Signal::INT);
    assert_eq!(demo.exit_code(), Some(0));
    eventually("its processes to go", || (site.processes() == 0).then_some(()));
    assert_eq!(std::fs::read_dir(site.path("tmp")).unwrap().count(), 0);
}

#[test]
fn the_scenario_runs() {
    let site = Site::without_server();
    let report = site.json(&format!("sim run {EXAMPLES}/scenario.yaml"));
    let sweep = report["jobs"][1]["attempts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|attempt| json!([attempt["start"], attempt["outcome"]]));
    assert_eq!(json!(sweep.collect::<Vec<_>>()), json!([[0.0, "preempted"], [6620.0, "lost"], [14700.0, "succeeded"]]));
    assert_eq!(site.json(&format!("sim run {EXAMPLES}/scenario.yaml --no-jobs")).get("jobs"), None);
    assert_says(&site.allot(&format!("sim run {EXAMPLES}/scenario.yaml")), &["quick", "mean wait"]);
}

#[test]
fn a_trace_is_replayed_beside_the_scenarios_own_jobs() {
    let site = Site::without_server();
    site.write("history.psv", "1|2024-03-01T10:00:00|00:10:00\n1.0|2024-03-01T10:00:00|00:10:00\n");
    let said = site.try_allot(&format!(
        "sim run {EXAMPLES}/scenario.yaml --json --trace speech=history.psv --trace-columns JobID,Submit,Elapsed"
    ));
    assert_says(&said.err, &["read 1 job as sacct; skipped 1 row (job step)", "its jobs have no GPUs"]);
    let report: serde_json::Value = serde_json::from_str(&said.out).unwrap();
    assert_eq!(
        json!([report["jobs"][5]["workspace"], report["jobs"][5]["end"], report["traces"][0]["skipped"]]),
        json!(["speech", 600.0, {"job step": 1}])
    );
}

#[test]
fn the_cluster_file_divides_one_machine() {
    let site = Site::without_server();
    site.allot(&format!("server start --config {EXAMPLES}/cluster.yaml"));
    let devices =
        |workspace: &str| site.allot(&format!("run --workspace {workspace} --gpus 2 -- printenv CUDA_VISIBLE_DEVICES"));
    assert_eq!([devices("vision"), devices("speech")], ["0,1\n", "4,5\n"]);
}

/// Two copies of a two-worker job fill `shared`; a `default` job evicts one, which must end as the other does.
fn evict_one_of_two(site: &Site, job: &str, under_way: &str) {
    let copies = [(); 2].map(|()| site.allot(&format!("submit {job}")).trim().to_owned());
    copies.iter().for_each(|id| site.await_log(id, under_way));
    site.allot("run --cpus 2 -- true");
    site.write("go", "");
    site.allot(&format!("wait {}", copies.join(" ")));
    assert_eq!(copies.clone().map(|id| site.outcomes(&id).join(" ")), ["succeeded", "preempted succeeded"]);

    let [untouched, evicted] = copies.map(|id| site.logs(&id));
    let after = |log: &str, words: &str| {
        log.split_once(words).unwrap_or_else(|| panic!("{words:?} is not in {log}")).1.lines().next().map(str::to_owned)
    };
    assert_eq!(after(&evicted, "saved a checkpoint at step "), after(&evicted, "resumed at step "));
    assert_eq!(after(&evicted, "[1] finished with"), after(&untouched, "[1] finished with"));
}

#[test]
fn a_shared_gang_is_evicted_checkpoints_and_resumes() {
    let site = Site::with("nodes: [{name: n1, cpus: 4}]");
    let script = r#"
        file=checkpoint-$ALLOT_JOB_ID-$RANK step=0 sum=0
        if [ -e $file ]; then read -r step sum < $file; echo "resumed at step $step"; fi
        trap 'echo $step $sum > $file; echo "saved a checkpoint at step $step"; exit 0' TERM
        while [ $step -lt 20 ]; do
            [ $step = 10 ] && echo halfway && until [ -e go ]; do sleep 0.02; done
            step=$((step + 1)) sum=$((sum + step))
        done
        echo "finished with $sum""#;
    site.write("train.sh", script);
    site.write("job.yaml", "{command: [sh, train.sh], queue: shared, workers: 2}");
    let both_workers = "halfway\n[1] halfway";
    evict_one_of_two(&site, "-f job.yaml", both_workers);
}
