//! The Mesos scheduler API.

use serde_json::{Value, json};

use super::framework::{Framework, subscription, task, url};
use super::spawn_example;
use crate::site::{Site, assert_says, each, eventually};
use crate::teams::{answer, http};

/// Tasks do not run in the test's folder.
const FOREVER: &str = "sleep 1000";

fn site(nodes: &str, flags: &str) -> Site {
    let mut site = Site::without_server();
    site.configure(&format!("nodes: [{nodes}]\nallocations: [{{name: main, workspaces: [a, b], queues: []}}]"));
    site.serve_flags += &format!(" --mesos-listen 127.0.0.1:0 {flags}");
    site.start();
    site
}

fn small_site() -> Site {
    site("{name: n1, cpus: 4, memory: 4Gi}", "--mesos-offer-timeout 1h")
}

fn amounts(offer: &Value) -> String {
    each(&offer["resources"], "scalar/value").join(" ")
}

#[test]
fn the_worked_example_holds_and_tasks_are_ordinary_jobs() {
    let site = small_site();
    let mut first = Framework::new(&site, "a", json!({}));
    let (offer, mut second) = (first.offer(), Framework::new(&site, "b", json!({})));
    assert_eq!(amounts(&offer), "4.0 4096.0");
    let mut greeter = task("é", 1.0, 2048, "printenv");
    greeter["command"] = json!({"shell": false, "value": "sh", "arguments": ["sh", "-c", "echo $WHO; exec sleep 1000"],
        "environment": {"variables": [{"name": "WHO", "value": "wörld"}]}});
    first.launch(&offer, &[task("t", 2.0, 1024, FOREVER), greeter], 5);
    assert_eq!(amounts(&second.offer()), "1.0 1024.0");

    site.await_log("2", "wörld\n");
    let status = site.status("2");
    assert_eq!(json!([status["queue"], status["workspace"], status["scheduler"]]), json!(["shared", "a", first.id]));
    assert_says(&site.allot("scheduler list"), &["naïve ☃ of admin in main/shared, connected"]);
    assert_eq!([first.update(), first.update()].map(|it| it.ends_with("TASK_RUNNING")), [true; 2]);
    first.call("KILL", json!({"task_id": {"value": "t"}}));
    assert_eq!(first.update(), "t TASK_KILLED");
    assert_eq!(first.call("TEARDOWN", Value::Null), 202);
    site.await_state("2", "cancelled");
    assert_eq!(site.column("scheduler list", "name"), [second.id]);
    assert_eq!(site.json("usage --by workspace")[0]["name"], "a");
}

#[test]
fn the_fairness_example_ends_at_three_tasks_and_two() {
    let site = site("{name: n1, cpus: 9, memory: 18Gi}", "--mesos-offer-timeout 1h --planners 2");
    let mut frameworks = ["b", "a"].map(|workspace| Framework::new(&site, workspace, json!({})));
    for (number, turn) in [0, 1, 1, 0, 1].into_iter().enumerate() {
        let ((cpus, mem), offer) = ([(3.0, 1024), (1.0, 4096)][turn], frameworks[turn].offer());
        frameworks[turn].launch(&offer, &[task(&number.to_string(), cpus, mem, FOREVER)], 0);
    }
    assert_eq!(site.column("jobs", "workspace"), ["b", "a", "a", "b", "a"]);
    assert_eq!(site.column("scheduler list", "framework/offered/cpus"), ["0.0"; 2]);
}

#[test]
fn an_owner_rescinds_and_then_preempts_and_an_unanswered_offer_times_out() {
    let site = site("{name: n, count: 2, gpus: 1, cpus: 2, memory: 1Gi}", "--mesos-offer-timeout 10s");
    let capabilities = ["GPU_RESOURCES", "PARTITION_AWARE"].map(|kind| json!({"type": kind}));
    let mut framework = Framework::new(
        &site,
        "a",
        json!({"capabilities": capabilities, "labels": {"labels": [{"key": "nodes", "value": "n-2"}]}}),
    );
    let offers = framework.next("OFFERS")["offers"].take();
    assert_eq!((each(&offers, "hostname"), &*amounts(&offers[0])), (vec!["n-2".to_owned()], "2.0 1024.0 1.0"));
    site.allot("run -w b --nodes n-2 -- true");
    assert_eq!(framework.next("RESCIND")["offer_id"], offers[0]["id"]);
    framework.launch(&offers[0], &[task("late", 1.0, 1, "true")], 0);
    assert_eq!(framework.update(), "late TASK_DROPPED REASON_INVALID_OFFERS");

    let offer = framework.offer();
    framework.launch(&offer, &[task("guest", 1.0, 100, FOREVER)], 0);
    assert_eq!(framework.update(), "guest TASK_RUNNING");
    let unanswered = framework.offer();
    assert_eq!(framework.next("RESCIND")["offer_id"], unanswered["id"]);
    site.allot("run -w b --nodes n-2 --cpus 2 -- true");
    assert_eq!(framework.update(), "guest TASK_GONE REASON_CONTAINER_PREEMPTED");
}

#[test]
fn tasks_and_unacknowledged_ends_outlast_a_broken_stream_and_a_crash_but_not_the_failover_timeout() {
    let mut site = small_site();
    let mut framework = Framework::new(&site, "a", json!({"failover_timeout": 3600}));
    let (offer, id) = (framework.offer(), framework.id.clone());
    framework.launch(&offer, &[task("fails", 1.0, 100, "exit 3")], 0);
    assert_eq!(framework.update(), "fails TASK_RUNNING");
    let (unacknowledged, offer) = (framework.next("UPDATE")["status"].take(), framework.offer());
    assert_eq!(unacknowledged["message"], "it exited with code 3");
    framework.launch(&offer, &[task("stays", 1.0, 100, FOREVER)], 0);
    assert_eq!(framework.update(), "stays TASK_RUNNING");

    let again = |site: &Site, timeout: u32| {
        Framework::new(site, "a", json!({"id": {"value": id}, "failover_timeout": timeout}))
    };
    let mut successor = again(&site, 3600);
    assert_eq!(
        (&framework.next("ERROR")["message"], framework.call("REVIVE", Value::Null)),
        (&json!("Framework failed over"), 400)
    );
    assert_eq!(successor.next("UPDATE")["status"], unacknowledged);
    site.crash();
    site.start();
    assert_eq!(successor.call("REVIVE", Value::Null), 403);

    let mut framework = again(&site, 0);
    assert_eq!([framework.update(), framework.update()], ["fails TASK_FAILED", "stays TASK_RUNNING"]);
    framework.call("RECONCILE", json!({"tasks": []}));
    framework.call("RECONCILE", json!({"tasks": [{"task_id": {"value": "fails"}}]}));
    assert_eq!(
        [framework.update(), framework.update()],
        ["stays TASK_RUNNING REASON_RECONCILIATION", "fails TASK_LOST REASON_RECONCILIATION"]
    );
    drop(framework);
    assert_says(site.await_state("2", "cancelled")["reason"]["message"].as_str().unwrap(), &["did not come back"]);
    let mut late = Framework::subscribe(&url(&site), "a", &site.info().unwrap().token, json!({"id": {"value": id}}));
    assert_says(late.next("ERROR")["message"].as_str().unwrap(), &["removed"]);
}

#[test]
fn a_bad_task_gets_an_update_that_names_the_cause_and_makes_no_job() {
    let site = small_site();
    let mut framework = Framework::new(&site, "a", json!({"role": "main/default"}));
    let with = |key: &str, value: Value| {
        let mut task = task("bad", 1.0, 1, "true");
        task[key] = value;
        task
    };
    let cases = [
        (task("good", 1.0, 1, "true"), "id is that of another task"),
        (task("bad", 3.5, 1, "true"), "what is left of its offers is 3 CPUs"),
        (task("bad", -1.0, 1, "true"), "less than no `cpus`"),
        (task("bad", 1e300, 1, "true"), "cpus"),
        (with("resources", json!([])), "no `cpus`"),
        (with("resources", json!([{"name": "gpus", "scalar": {"value": 0.5}}])), "whole"),
        (with("resources", json!([{"name": "ports", "ranges": {}}])), "`ports` is never offered"),
        (with("agent_id", json!({"value": "n2"})), "its offer is of `n1`"),
        (with("executor", json!({})), "custom executors"),
        (with("command", json!({"value": "true", "uris": [{}]})), "`uris`"),
        (with("command", json!({"value": "no-such-program", "shell": false})), "no-such-program"),
    ];
    let (offer, good) = (framework.offer(), task("good", 1.0, 100, FOREVER));
    framework.launch(&offer, &Vec::from_iter([good].into_iter().chain(cases.iter().map(|case| case.0.clone()))), 0);
    for (_, words) in cases {
        let status = framework.next("UPDATE")["status"].take();
        assert_eq!(status["state"], "TASK_ERROR");
        assert_says(status["message"].as_str().unwrap(), &[words]);
    }
    assert_eq!(site.column("jobs --all", "queue"), ["default"]);
}

#[test]
fn a_framework_needs_a_members_token_and_loses_its_stream_with_it() {
    let site = small_site();
    site.allot("user create alice -w a --shared-account");
    let (made, base) = (site.json("token create --user alice"), url(&site));
    let (token, post) = (made["token"].as_str().unwrap(), || http().post(format!("{base}/api/v1/scheduler")));
    let revive = json!({"type": "REVIVE", "framework_id": {"value": "x"}});
    for (request, status) in [
        (post().json(&subscription("a", "wrong", json!({}))), 401),
        (post().json(&subscription("a", token, json!({}))).basic_auth("b", Some(token)), 403),
        (post().json(&subscription("a", token, json!({"role": "prod"}))), 400),
        (post().json(&subscription("a", token, json!({"principal": "b"}))), 400),
        (post().json(&revive).header("Mesos-Stream-Id", "x.y.z"), 400),
        (post().json(&json!({"type": "DANCE"})), 400),
        (post().header("content-type", "application/x-protobuf"), 415),
        (http().get(format!("{base}/version")), 200),
        (http().get(format!("{base}/api/v1/jobs")).bearer_auth(token), 404),
    ] {
        let (got, reply) = answer(request);
        assert_eq!(got, status, "{reply}");
    }
    let (mut framework, others) = (Framework::at(&base, "a", token, json!({})), Framework::new(&site, "a", json!({})));
    let stolen = subscription("a", token, json!({"id": {"value": others.id}}));
    assert_eq!(answer(post().json(&stolen)).0, 403);
    site.allot(&format!("token revoke {}", made["id"].as_str().unwrap()));
    assert_says(framework.next("ERROR")["message"].as_str().unwrap(), &["its token"]);
}

#[test]
#[ignore = "needs the Python packages"]
fn python_mesoshttp_subscribes_declines_launches_is_preempted_and_reconnects() {
    let mut site = site("{name: tiny, cpus: 0.5, memory: 1Gi}, {name: n1, cpus: 1, memory: 1Gi}", "");
    let command = format!("'echo ran; cd {}; {}'", site.path("").display(), crate::site::AWAIT_GO);
    let mut example = spawn_example(
        &site,
        &format!("schedulers/framework.py {} a {command}", url(&site)),
        &site.info().unwrap().token,
    );
    site.await_text("example.out", "task-1 TASK_RUNNING");
    site.await_text("example.out", "declined tiny");
    site.allot("run -w b -- true");
    site.await_text("example.out", "task-1 TASK_LOST REASON_CONTAINER_PREEMPTED job 2 evicted it");
    site.await_text("example.out", "task-2 TASK_RUNNING");

    site.crash();
    site.write("go", "");
    site.start();
    assert_eq!(example.exit_code(), Some(0), "{}", site.read("example.err"));
    let said = site.read("example.out");
    assert_eq!((said.matches(said.lines().next().unwrap()).count(), said.contains("task-2 TASK_FINISHED")), (2, true));
    assert_eq!(
        (site.column("jobs --all", "state").join(" "), site.logs("3")),
        ("preempted succeeded succeeded".into(), "ran\n".into())
    );
    eventually("its teardown", || site.column("scheduler list", "name").is_empty().then_some(()));
}

#[test]
fn a_framework_that_loses_its_priority_loses_its_stream_and_its_tasks_run_on() {
    let site = small_site();
    let info = json!({"role": "default", "labels": {"labels": [{"key": "priority", "value": "high"}]}});
    let mut framework = Framework::new(&site, "a", info);
    let offer = framework.offer();
    framework.launch(&offer, &[task("t", 1.0, 100, FOREVER)], 0);
    assert_eq!(framework.update(), "t TASK_RUNNING");
    site.allot("queue set default --priorities low,medium");
    assert_says(framework.next("ERROR")["message"].as_str().unwrap(), &["or priority has ended"]);
    assert_eq!(site.status("1")["state"], "running");
}
