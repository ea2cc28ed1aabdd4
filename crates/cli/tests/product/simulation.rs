//! `allot sim`: runs, comparisons and the HTML report.

use serde_json::json;

use crate::examples::EXAMPLES;
use crate::site::{Site, assert_says};

const ONE_AT_A_TIME: &str = "nodes: [{name: n1, gpus: 1}]\njobs: [{name: a, gpus: 1, duration: 100, array: 0-1}]\n";

#[test]
fn a_comparison_has_each_combination_in_order_with_the_figures_of_a_lone_run() {
    let site = Site::without_server();
    let compare = format!("sim compare {EXAMPLES}/teams.yaml --vary borrow=false,true --vary order=fifo,fair");
    let runs = site.json(&compare)["runs"].take();
    let names: Vec<_> = runs.as_array().unwrap().iter().map(|run| run["name"].as_str().unwrap()).collect();
    assert_eq!(
        names,
        ["borrow=false order=fifo", "borrow=false order=fair", "borrow=true order=fifo", "borrow=true order=fair"]
    );
    assert_eq!(runs[0]["summary"], site.json(&format!("sim run {EXAMPLES}/teams.yaml"))["summary"]);
    assert_eq!(runs, site.json(&format!("{compare} --parallel 1"))["runs"]);
    let figure = |run: usize, name: &str| runs[run]["summary"][name].as_f64().unwrap();
    assert!(figure(2, "mean_wait") < figure(0, "mean_wait") && figure(2, "work_lost") > 0.0);
    assert_says(
        &site.allot(&compare),
        &["P99 WAIT", "GPU HOURS LOST", "WORKSPACE", "speech", "JOB SIZE", "5 to 8 GPUs"],
    );
}

#[test]
fn further_cluster_files_take_the_first_ones_jobs_and_a_setting_overrides_every_queue() {
    let site = Site::without_server();
    site.write("small.yaml", ONE_AT_A_TIME);
    site.write(
        "large.yaml",
        "nodes: [{name: n1, gpus: 2}]\nallocations: [{name: main, queues: [{name: default, max_time_limit: 1}]}]",
    );
    let compare = "sim compare small.yaml large.yaml --vary max-time-limit=none";
    let runs = site.json(compare)["runs"].take();
    assert_eq!(
        json!([runs[0]["summary"]["end"], runs[1]["summary"]["end"], runs[1]["name"]]),
        json!([200.0, 100.0, "large.yaml max_time_limit=none"])
    );
}

#[test]
fn a_comparison_that_cannot_be_meant_is_refused_and_overwrites_nothing() {
    let site = Site::without_server();
    site.write("a.yaml", ONE_AT_A_TIME);
    site.write("other.yaml", &ONE_AT_A_TIME.replace("100", "5"));
    site.write("idle.yaml", "nodes: [{name: n1}]");
    for (arguments, words) in [
        ("a.yaml", "only one run"),
        ("a.yaml --vary ordre=fifo,fair", "did you mean `order`"),
        ("a.yaml --vary order=fifo,fare", "did you mean `fair`"),
        ("a.yaml --vary order=fifo,", "a value is missing"),
        ("a.yaml other.yaml", "one workload"),
        ("idle.yaml idle.yaml", "no jobs to compare"),
        ("a.yaml idle.yaml --report a.yaml", "is not a report"),
        ("a.yaml idle.yaml --report no/such.html", "does not exist"),
    ] {
        assert_says(&site.try_allot(&format!("sim compare {arguments}")).err, &[words]);
    }
    assert_eq!(site.read("a.yaml"), ONE_AT_A_TIME);
}

#[test]
fn the_report_of_a_large_run_stays_small() {
    let site = Site::without_server();
    site.write("big.yaml", "nodes: [{name: n, count: 400, gpus: 8}]\njobs: [{gpus: 1, duration: 1h, array: 0-4999}]");
    site.allot("sim run big.yaml --no-jobs --report big.html");
    let page = site.read("big.html");
    assert_says(&page, &["n-1 +3", "up to 100% held"]);
    assert!(page.len() < 100_000, "{} bytes", page.len());
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_the_report_with_nothing_fetched_and_a_traces_text_as_text() {
    let site = Site::without_server();
    let name = "</title></svg><img src=x onerror=alert(1)>";
    site.write("<b>.csv", &format!("name,duration,gpus\n{name},60,1\n{name},60,2\n"));
    site.write("a.yaml", ONE_AT_A_TIME);
    site.allot("sim compare a.yaml --vary order=fifo,fair --trace '<b>.csv' --report r.html");

    let page = site.page(site.path("r.html"));

    assert_eq!(page.matches("<svg").count(), 4, "{page}");
    assert_says(
        &page,
        &["&lt;b&gt;.csv: read 2 jobs", "<title>&lt;/title&gt;&lt;/svg&gt;&lt;img src=x", "the rules refused 1 job"],
    );
    for markup in ["<img", "<b>", "<script", "<link", "href=", "url("] {
        assert!(!page.contains(markup), "{markup} is in the page");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_the_comparison_of_architectures() {
    let site = Site::without_server();
    site.write(
        "study.yaml",
        "{machines: 40, until: 2m, sweeps: {t_job: [1, 10], t_task: [], load: [], schedulers: [2]}}",
    );
    assert_says(
        &site.allot("sim architectures study.yaml --report r.html"),
        &["BATCH WAIT", "shared, coarse", "Batch schedulers"],
    );
    let runs = site.json("sim architectures study.yaml")["runs"].take();
    assert_eq!(
        (runs.as_array().unwrap().len(), &runs),
        (17, &site.json("sim architectures study.yaml --parallel 1")["runs"])
    );
    let page = site.page(site.path("r.html"));
    assert_eq!(
        (page.matches("<svg").count(), page.matches("class=\"line ").count(), page.contains("NaN")),
        (12, 60, false)
    );
}

#[test]
fn a_history_of_faults_is_replayed_and_a_bad_one_is_refused_with_its_cause() {
    let site = Site::without_server();
    site.write("a.yaml", "nodes: [{name: n1, gpus: 8}]\njobs: [{name: a, gpus: 8, duration: 1d}]\n");
    let event = |day: f64, kind| json!({"node_id": "x", "event_time": day, "event_type": kind, "fault_type": {}});
    let overlapping = [(0.25, "fault_start"), (0.3, "fault_start"), (0.4, "fault_end"), (0.5, "fault_end")];
    site.write("faults.json", &json!(overlapping.map(|(day, kind)| event(day, kind))).to_string());
    let summary = site.json("sim run a.yaml --faults faults.json")["summary"].take();
    assert_eq!(
        json!([summary["faults"], summary["work_lost_to_faults"], summary["mean_completion"]]),
        json!([1, 8.0 * 21_600.0, 1.5 * 86_400.0])
    );
    for (bad, words) in [(event(-1.0, "fault_start"), "days from the start"), (event(1.0, "begin"), "fault_start")] {
        site.write("faults.json", &json!([bad]).to_string());
        assert_says(&site.refusal("sim run a.yaml --faults faults.json"), &["faults.json", words]);
    }
    site.write("faults.json", "");
    assert_says(&site.refusal("sim run a.yaml --faults faults.json"), &["has no faults"]);
}
