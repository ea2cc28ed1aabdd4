//! Jobs and other people's pods that run.

use serde_json::json;

use super::{AWAIT_GO, LINGER, Real, mounting};
use crate::kube::{await_node, await_reason, gpus, job_of, pod_spec};
use crate::site::{assert_says, eventually};
use crate::teams::{notebooks::Visitor, python_folder};

#[test]
#[ignore = "needs kubelets"]
fn a_gang_exchanges_data_across_nodes_with_the_same_variables_as_on_one_machine() {
    let real = Real::with("", "");
    let script = "echo $RANK/$WORLD_SIZE $ALLOT_WORKER $PET_NNODES $PET_NPROC_PER_NODE $KEY ${NVIDIA_VISIBLE_DEVICES-unset}; \
        if [ $RANK = 0 ]; then echo pong | nc -l -p $MASTER_PORT; \
        else until echo ping | nc $MASTER_ADDR $PET_MASTER_PORT 2>/dev/null; do sleep 0.2; done; fi";
    let id = real.submit("--workers 2 --gpus 8 --env KEY=hush", script);
    let status = real.site.await_state(&id, "succeeded");
    let workers = &status["attempts"][0]["workers"];
    assert!(workers[0]["node"] != workers[1]["node"] && workers[0]["gpus"].is_null(), "{workers}");

    real.space.await_none("pods,secrets");
    assert_eq!(real.site.logs(&id), "[0] 0/2 0 2 8 hush unset\n[0] ping\n[1] 1/2 1 2 8 hush unset\n[1] pong\n");
}

#[test]
#[ignore = "needs kubelets"]
fn a_pod_is_made_from_its_template_and_keeps_its_secrets_and_its_words_to_itself() {
    let template = "{metadata: {labels: {team: a}}, spec: {securityContext: {runAsUser: 1234}, volumes: [{name: v, emptyDir: {}}], \
        containers: [{workingDir: /data, volumeMounts: [{name: v, mountPath: /data}], env: [{name: KEY, value: usual}]}]}}";
    let real = Real::with("", &format!("pod_template: {template}, log_limit: 10k"));
    let script = "echo $(id -u) $PWD $KEY '$(KEY) $$' $NVIDIA_VISIBLE_DEVICES; dd if=/dev/zero of=/dev/shm/big bs=1M count=100 2>/dev/null";
    let id = real.submit("--env KEY=hush", &format!("{script} && seq 20000 && {AWAIT_GO}; exit 3"));
    real.site.await_log(&id, "1234 /data hush $(KEY) $$ void\n1\n");
    let pod = real.space.get(&format!("pod {}", real.pod(&id)));
    assert!(pod["metadata"]["labels"]["team"] == "a" && !pod.to_string().contains("hush"), "{pod}");

    eventually("all the output", || {
        real.space.kubectl(&format!("logs {}", real.pod(&id))).ends_with("ready\n").then_some(())
    });
    real.go(&real.pod(&id));
    assert_eq!(real.site.await_state(&id, "failed")["exit_code"], 3);
    let log = real.site.logs(&id);
    assert!(
        log.len() < 20_000 && log.contains("reached its limit") && log.ends_with("20000\nready\n"),
        "{:?}",
        log.get(9900..)
    );
    let said = real.site.try_allot("run --cpus 0.1 -- sh -c 'echo hello; sleep 1; exit 7'");
    assert_eq!((said.code, &*said.out), (7, "hello\n"), "{}", said.err);
    for (flags, words) in [
        ("--gpus 0.5", "only whole GPUs"),
        ("--env NVIDIA_VISIBLE_DEVICES=all", "sets `NVIDIA_VISIBLE_DEVICES` itself"),
    ] {
        assert_says(&real.site.refusal(&format!("submit {flags} -- true")), &[words]);
    }
}

#[test]
#[ignore = "needs kubelets"]
fn failures_reach_the_status_in_the_clusters_own_words() {
    let real = Real::with("", "");
    let greedy = real.submit("--memory 32Mi", "tail /dev/zero");
    let missing = real.site.allot("submit --cpus 0.1 -- no-such-program").trim().to_owned();
    let misnamed = real.submit("--image 'Not/An/Image'", "true");
    let unreachable = real.submit("--image localhost:1/absent:1", "true");
    for (id, code, words) in
        [(greedy, 137, "OOMKilled"), (missing, 127, "executable file not found"), (misnamed, 125, "InvalidImageName")]
    {
        let status = real.site.await_state(&id, "failed");
        assert_eq!(status["exit_code"], code, "{status}");
        assert_says(&status["reason"].to_string(), &[words]);
    }
    await_reason(&real.site, &unreachable, "localhost:1/absent:1");
    real.site.allot(&format!("cancel {unreachable}"));
    real.site.await_state(&unreachable, "cancelled");
    real.space.await_none("pods");
}

#[test]
#[ignore = "needs kubelets"]
fn a_shared_job_is_evicted_with_its_grace_and_resumes_from_its_checkpoint() {
    let storage = tempfile::tempdir().unwrap();
    let volumes = format!("[{{name: v, hostPath: {{path: {}}}}}]", storage.path().display());
    let template =
        format!("{{spec: {{volumes: {volumes}, containers: [{{volumeMounts: [{{name: v, mountPath: /data}}]}}]}}}}");
    let real = Real::with("nodes: [node-1]", &format!("pod_template: {template}"));
    let script = "cat /data/step 2>/dev/null && exit; trap 'echo step 7 > /data/step; echo saved; exit 0' TERM; echo ready; sleep 9999 & wait";
    let guest = real.submit("--queue shared --gpus 8", script);
    real.site.await_log(&guest, "ready");
    let owner = real.submit("--gpus 8", "true");

    real.site.await_state(&guest, "succeeded");
    assert_eq!(real.site.outcomes(&guest), ["preempted", "succeeded"]);
    assert_eq!(real.site.outcomes(&owner), ["succeeded"]);
    assert_eq!(real.site.logs(&guest), "ready\nsaved\nstep 7\n");
}

/// Case 15.
#[test]
#[ignore = "needs kubelets"]
fn a_terminating_pod_keeps_its_room_and_is_counted_once() {
    let real = Real::with("nodes: [node-1]", "");
    let slow = real
        .submit("--gpus 8 --grace 90s", "trap 'echo term' TERM; echo ready; until [ -e /tmp/go ]; do sleep 0.1; done");
    real.site.await_log(&slow, "ready");
    let next = real.submit("--gpus 8", AWAIT_GO);
    real.site.allot(&format!("cancel {slow}"));
    real.site.await_log(&slow, "term");

    let node = real.site.json("node show node-1");
    assert_eq!([&node["used"]["gpus"], &node["used_by_others"]["gpus"]], [8.0, 0.0]);
    assert_eq!((real.space.list("pods").len(), &real.site.status(&next)["state"]), (1, &json!("pending")));
    real.go(&real.pod(&slow));
    real.site.await_state(&next, "running");
    assert_eq!(real.site.outcomes(&next), ["running"]);
    await_node(&real.site, "node-1", "/used_by_others/gpus", json!(0.0));
}

#[test]
#[ignore = "needs kubelets"]
fn a_plain_job_is_scheduled_preempted_and_replaced_by_its_controller() {
    let real = Real::with("nodes: [node-2]", "");
    let template = json!({"metadata": {"labels": {"allot/priority": "low"}}, "spec": pod_spec(gpus(8), &(LINGER.to_owned() + &AWAIT_GO.replace("exit 0", "exit 1")))});
    let policy = json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]});
    let spec = json!({"template": template, "backoffLimit": 0, "podFailurePolicy": policy});
    real.space.create([json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "plain"}, "spec": spec})]);
    let first = job_of(&real.site, "plain");
    assert_eq!(real.site.await_state(&first, "running")["priority"], "low");
    real.site.await_log(&first, "ready");

    let high = real.submit("--gpus 8 --priority high", AWAIT_GO);
    real.site.await_state(&first, "preempted");
    assert_eq!(real.site.logs(&first), "ready\nterm\n");
    let second = eventually("a replacement", || Some(job_of(&real.site, "plain")).filter(|id| *id != first));
    let pod = real.site.status(&second)["pods"][0].as_str().unwrap().split_once('/').unwrap().1.to_owned();
    eventually("the reason", || {
        real.space.kubectl(&format!("describe pod {pod}")).contains(&format!("in its way: job {high}")).then_some(())
    });

    real.site.allot(&format!("cancel {high}"));
    real.site.await_state(&second, "running");
    real.go(&pod);
    real.site.await_state(&second, "succeeded");
    real.space.kubectl("wait --for condition=complete job/plain --timeout 60s");
    assert_says(&real.space.kubectl(&format!("describe pod {pod}")), &["Successfully assigned"]);
    assert_eq!(real.site.logs(&second), "ready\n");
}

#[test]
#[ignore = "needs kubelets and the Python packages"]
fn python_notebook_runs_in_a_pod_that_only_the_proxy_reaches_and_its_files_outlast_it() {
    let (storage, python) = (tempfile::tempdir().unwrap(), python_folder().display().to_string());
    let template = mounting(&[(&python, &python), (storage.path().to_str().unwrap(), "/home/jovyan")]);
    let real = Real::with("", &format!("pod_template: {template}"));
    real.site.write("lab.yaml", &format!("notebooks: {{command: {python}/bin/jupyter-lab}}"));
    real.site.allot("apply -f lab.yaml");
    real.site.allot("notebook start lab --gpus 1 --cpus 0.1");
    let visitor = Visitor::by(&real.site.allot("notebook open lab"));
    assert_eq!(visitor.run("import os; open('kept', 'w').write('6'); print(os.getcwd())"), "/home/jovyan\n");

    let address = real.space.get(&format!("pod {}", real.pod("1")))["status"]["podIP"].as_str().unwrap().to_owned();
    let neighbour = real.submit("", &format!("cat /home/jovyan/kept; nc -w 5 {address} 8888 2>&1; true"));
    real.site.await_state(&neighbour, "succeeded");
    assert_says(&real.site.logs(&neighbour), &["6", "Connection refused"]);
    real.site.allot("notebook pause lab");
    real.space.await_none("pods,secrets");
    assert!(storage.path().join("kept").exists());
}

#[test]
#[ignore = "needs kubelets"]
fn a_sweeps_gang_is_extended_tailed_and_reached_on_a_port() {
    let real = Real::with("", "");
    let script = "seq 5; echo $ALLOT_PARAM_a; exec nc -ll -p 6006 -e cat";
    let id = real.submit("--workers 2 --time-limit 10m --grid a=x", script);
    let member = format!("{id}_0");
    real.site.await_state(&member, "running");
    real.site.allot(&format!("update {id} --time-limit 1h"));
    real.site.await_log(&member, "[1] x");
    assert_eq!(real.site.allot(&format!("logs {member} --worker 1 --tail 2")), "5\nx\n");
    crate::ports::check_echo(&real.site, &member, "--worker 1 :6006");
}
