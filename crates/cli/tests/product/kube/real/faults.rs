//! Servers that crash, pods that are deleted, nodes that fall silent and kubelets that say no.

use serde_json::json;

use super::{AWAIT_GO, Real};
use crate::kube::{await_node, await_reason, gpus, pod_spec, with};
use crate::site::{assert_says, eventually};

#[test]
#[ignore = "needs kubelets"]
fn kill_9_in_the_middle_of_launches_leaves_no_duplicate_or_orphan_pod() {
    let runs = tempfile::tempdir().unwrap();
    let volumes = format!("[{{name: v, hostPath: {{path: {}}}}}]", runs.path().display());
    let template =
        format!("{{spec: {{volumes: {volumes}, containers: [{{volumeMounts: [{{name: v, mountPath: /runs}}]}}]}}}}");
    let mut real = Real::with("", &format!("pod_template: {template}"));
    let (script, mut expected) = ("echo $ALLOT_JOB_ID.$ALLOT_WORKER.$KEY >> /runs/all; echo out", Vec::new());
    // Crashes as soon as the job is stored, once its pods are made, once one has a node, and once one has ended.
    for moment in ["", "pods", "pods --field-selector spec.nodeName!=", "pods --field-selector status.phase=Succeeded"]
    {
        let id = real.submit("--workers 2 --env KEY=k", script);
        eventually(moment, || {
            let is_past = || real.site.status(&id)["state"] == "succeeded";
            (moment.is_empty() || !real.space.list(&format!("{moment} -l allot/job={id}")).is_empty() || is_past())
                .then_some(())
        });
        real.site.crash();
        real.site.start();
        expected.extend([0, 1].map(|worker| format!("{id}.{worker}.k")));
    }
    let unwanted = real.submit("--workers 2", AWAIT_GO);
    real.site.allot(&format!("cancel {unwanted}"));
    real.site.crash();
    real.site.start();

    real.site.allot("wait 1 2 3 4");
    real.site.await_state(&unwanted, "cancelled");
    real.space.await_none("pods,secrets");
    let mut found: Vec<String> =
        std::fs::read_to_string(runs.path().join("all")).unwrap().lines().map(str::to_owned).collect();
    found.sort();
    assert_eq!(found, expected);
    assert_eq!(["1", "2", "3", "4"].map(|id| real.site.logs(id)), ["[0] out\n[1] out\n"; 4]);
}

#[test]
#[ignore = "needs kubelets"]
fn a_pod_deleted_by_hand_ends_in_a_requeue_and_one_that_had_finished_keeps_its_result() {
    let mut real = Real::with("", "");
    let id = real.submit("", &format!("echo attempt $ALLOT_ATTEMPT; {AWAIT_GO}; exit 5"));
    for (attempt, flags) in [(1, ""), (2, "--force --grace-period 0")] {
        real.site.await_log(&id, &format!("attempt {attempt}\nready"));
        real.space.kubectl(&format!("delete pod {} {flags}", real.pod(&id)));
    }
    real.site.await_log(&id, "attempt 3\nready");
    assert_says(&real.site.status(&id)["attempts"][0]["cause"].to_string(), &["was deleted by someone else"]);

    let pod = real.pod(&id);
    real.site.crash();
    real.go(&pod);
    real.space.kubectl(&format!("wait pod/{pod} --for jsonpath={{.status.phase}}=Failed --timeout 60s"));
    real.site.start();
    assert_eq!(real.site.await_state(&id, "failed")["exit_code"], 5);
    assert_eq!(real.site.outcomes(&id), ["lost", "lost", "failed"]);
    assert_eq!(real.site.allot(&format!("logs {id} --attempt 3")), "attempt 3\nready\n");
}

/// Thaws the kubelet when it is dropped.
struct Silence<'a>(&'a Real, &'static str);

impl Silence<'_> {
    fn of<'a>(real: &'a Real, node: &'static str) -> Silence<'a> {
        real.space.test_cluster("pause", node);
        Silence(real, node)
    }
}

impl Drop for Silence<'_> {
    fn drop(&mut self) {
        self.0.space.test_cluster("resume", self.1);
    }
}

/// Case 20.
#[test]
#[ignore = "needs kubelets"]
fn a_node_that_flaps_restarts_nothing_and_a_job_that_is_given_up_on_it_never_saves_again() {
    let saves = tempfile::tempdir().unwrap();
    let template = super::mounting(&[(saves.path().to_str().unwrap(), "/saves")]);
    let real = Real::with("nodes: [node-1, node-2]", &format!("pod_template: {template}"));
    let id = real.submit(
        "--gpus 4",
        &format!("echo attempt $ALLOT_ATTEMPT; {}", AWAIT_GO.replace("echo term", ": >/saves/saved")),
    );
    real.site.await_log(&id, "ready");
    assert_eq!(real.site.status(&id)["attempts"][0]["workers"][0]["node"], "node-1");
    let wants_it = "--gpus 1 --node-selector kubernetes.io/hostname=node-1";

    let silence = Silence::of(&real, "1");
    await_node(&real.site, "node-1", "/state", json!("down"));
    let waiter = real.submit(wants_it, "true");
    assert_eq!(real.site.status(&waiter)["reason"]["code"], "nodes_down");
    drop(silence);
    real.site.await_state(&waiter, "succeeded");
    assert_eq!(real.site.outcomes(&id), ["running"]);

    let (old_pod, silence) = (real.pod(&id), Silence::of(&real, "1"));
    await_reason(
        &real.site,
        &id,
        &format!("it waits for the node to return; if you know that it no longer runs, `allot give-up {id}`"),
    );
    real.site.allot(&format!("give-up {id}"));
    real.site.await_log(&id, "attempt 2\nready");
    assert_eq!(real.site.outcomes(&id), ["lost", "running"]);
    let waiter = real.submit(&wants_it.replace("--gpus 1", "--gpus 8"), "true");
    drop(silence);
    // The kubelet would reject its pod, were the old one still there.
    real.site.await_state(&waiter, "succeeded");
    assert_eq!(real.site.outcomes(&waiter), ["succeeded"]);
    real.space.await_none(&format!("pods --field-selector metadata.name={old_pod}"));
    assert!(!saves.path().join("saved").exists(), "the stale attempt was allowed to save");
}

/// Case 16. A pod that bypasses allot takes the GPUs of worker 1 while that still waits for the address of worker 0.
#[test]
#[ignore = "needs kubelets"]
fn a_gang_that_a_kubelet_rejects_is_tried_again_whole_and_spends_no_retry() {
    let real = Real::with("nodes: [node-1, node-2]", "");
    let silence = Silence::of(&real, "1");
    let id = real.submit("--workers 2 --gpus 8", &format!("[ $ALLOT_ATTEMPT != 1 ] || {{ {AWAIT_GO}; }}"));
    let spec = with(pod_spec(gpus(8), AWAIT_GO), json!({"nodeName": "node-2"}));
    real.space.create([json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "rival"}, "spec": spec})]);
    real.space.kubectl("wait pod/rival --for condition=Ready --timeout 60s");
    drop(silence);

    await_reason(&real.site, &id, "1 pod that allot did not place");
    assert_says(&real.site.status(&id)["attempts"][0]["cause"].to_string(), &["OutOfnvidia.com/gpu"]);
    real.space.await_none(&format!("pods -l allot/job={id}"));
    real.go("rival");
    real.site.await_state(&id, "succeeded");
    assert_eq!(real.site.outcomes(&id), ["lost", "succeeded"]);
}

#[test]
#[ignore = "needs kubelets"]
fn one_bad_node_costs_a_sweep_no_job_that_may_retry_and_at_most_three_that_may_not() {
    let variable = "{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}";
    let real =
        Real::with("placement: pack", &format!("pod_template: {{spec: {{containers: [{{env: [{variable}]}}]}}}}"));
    let first = real.submit("", "true");
    real.site.await_state(&first, "succeeded");
    let bad = real.site.status(&first)["attempts"][0]["workers"][0]["node"].as_str().unwrap().to_owned();
    for (retries, most) in [(1, 0), (0, 3)] {
        let id = real.submit(&format!("--array 1-10 --retries {retries}"), &format!("[ $NODE != {bad} ] # {retries}"));
        real.site.try_allot(&format!("wait {id}"));
        let states = real.site.status(&id)["array"]["states"].take();
        assert!(states["succeeded"].as_u64().unwrap() >= 10 - most, "{states}");
        await_node(&real.site, &bad, "/state", json!("quarantined"));
        real.site.allot(&format!("node release {bad}"));
    }
}

#[test]
#[ignore = "needs kubelets, PostgreSQL, Chromium and the Python packages"]
fn python_chromium_follows_a_pod_through_a_postgres_failover() {
    let (_postgres, url) = crate::postgres::Postgres::up();
    let mut real = Real::without_server("", "");
    let mut standby = real.space.site("", "");
    for site in [&mut real.site, &mut standby] {
        site.env.push(("ALLOT_DATABASE", url.clone().into()));
        site.start();
    }
    let tokens = [("admin", standby.info().unwrap().token)].into();
    let mut scene = crate::teams::dashboard::scene(&standby, &tokens, "truth.failover");
    crate::teams::dashboard::play(scene.env("LEADER", real.site.server_pid().to_string()));
}
