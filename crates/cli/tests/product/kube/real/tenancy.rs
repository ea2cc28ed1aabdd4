//! Workers under a cluster's own rules and tools.

use serde_json::json;

use super::{AWAIT_GO, Real};
use crate::kube::{gpus, job_of, pod_spec};
use crate::site::{assert_says, eventually};

#[test]
#[ignore = "needs kubelets"]
fn an_image_that_names_no_user_runs_in_a_restricted_namespace() {
    let real = Real::with("", "");
    real.space.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=restricted", real.space.name));
    real.site.write("job.sh", "id -u; sleep 1");
    assert_eq!(real.site.allot("run --cpus 0.1 -- sh job.sh"), "65534\n");
    assert_says(&real.site.try_allot("doctor").out, &["accepts a job's pod"]);
}

#[test]
#[ignore = "needs kubelets"]
fn a_drain_needs_no_force_and_the_job_saves_and_moves() {
    let real = Real::with("", "");
    let id = real.submit("--gpus 1", AWAIT_GO);
    real.site.await_log(&id, "ready");
    let node = real.site.status(&id)["attempts"][0]["workers"][0]["node"].as_str().unwrap().to_owned();
    let said = real.space.run("kubectl", &format!("drain {node} --delete-emptydir-data --pod-selector allot/job"), "");
    real.space.kubectl(&format!("uncordon {node}"));
    assert_eq!(said.code, 0, "{}", said.err);
    real.site.await_log(&id, "term\nready");
    assert_eq!(real.site.outcomes(&id), ["lost", "running"]);
}

#[test]
#[ignore = "needs kubelets"]
fn a_job_that_is_cleaned_up_while_no_server_runs_keeps_its_result() {
    let mut real = Real::with("", "");
    let spec = json!({"ttlSecondsAfterFinished": 0, "template": {"spec": pod_spec(gpus(1), AWAIT_GO)}});
    real.space.create([json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "brief"}, "spec": spec})]);
    let id = job_of(&real.site, "brief");
    real.site.await_state(&id, "running");
    real.site.crash();
    let pod = || real.space.list("pods").remove(0)["metadata"].take();
    real.go(pod()["name"].as_str().unwrap());
    eventually("its deletion", || pod().get("deletionTimestamp").cloned());
    real.site.start();
    real.site.await_state(&id, "succeeded");
    real.space.await_none("pods,jobs");
}

#[test]
#[ignore = "needs kubelets"]
fn a_gang_whose_first_worker_is_slow_still_learns_its_address() {
    let real = Real::with("placement: spread", "");
    let pause = |verb| {
        let mut script = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/test-cluster"));
        assert!(script.arg(verb).arg(&real.space.cluster).arg("1").status().unwrap().success());
    };
    pause("pause");
    let id = real.submit("--workers 2 --gpus 8 --nodes node-1,node-2", "echo $MASTER_ADDR");
    let is_waiting = || real.space.list("pods").iter().any(|pod| pod["status"].to_string().contains("not found"));
    let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("worker 1 to be ready", || is_waiting().then_some(()))
    }));
    pause("resume");
    waited.unwrap();
    real.site.await_state(&id, "succeeded");
    assert_eq!((real.site.logs(&id).matches("] 10.244.1.").count(), real.site.outcomes(&id).len()), (2, 1));
}
