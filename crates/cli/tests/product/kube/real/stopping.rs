//! Stopping pods whose images hold nothing of ours.

use std::path::Path;

use serde_json::{Value, json};

use super::{Real, mounting};
use crate::examples::EXAMPLES;
use crate::kube::with;
use crate::site::assert_says;
use crate::stopping::shapes::{Bench, path_with};
use crate::training::{environment, number_after};

/// `shell` runs both the jobs and the hook that stops them.
fn under(shell: &str, change: impl FnOnce(&mut Value), test: impl FnOnce(&Bench)) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    let mut template = mounting(&[(path, path)]);
    change(&mut template);
    let real = Real::with("", &format!("pod_template: {template}"));
    test(&Bench { site: &real.site, folder: folder.path(), flags: &path_with(shell, folder.path()) });
    real.space.await_none("pods");
}

/// Runs a test with the script that stands around a job whose standard error is kept apart.
fn relayed(bench: &Bench, test: impl FnOnce(&Bench)) {
    bench.site.write("relayed.yaml", "separate_stderr: true");
    test(&Bench { flags: &format!("{} -f relayed.yaml", bench.flags), ..*bench });
}

#[test]
#[ignore = "needs kubelets"]
fn every_shape_saves_once_under_dash_as_a_user() {
    let as_a_user = json!({"spec": {"securityContext": {"runAsUser": 1234}}});
    under("/usr/bin/dash", |template| *template = with(template.take(), as_a_user), |bench| bench.stop_every_shape());
}

#[test]
#[ignore = "needs kubelets"]
fn every_shape_saves_once_under_bash_and_the_relay() {
    under("/usr/bin/bash", |_| {}, |bench| relayed(bench, |bench| bench.stop_every_shape()));
}

#[test]
#[ignore = "needs kubelets"]
fn every_shape_saves_once_under_busybox_beside_a_sidecar() {
    let idle = "trap exit TERM; sleep 9999 & wait";
    let sidecar = json!([{"name": "side", "image": crate::kube::IMAGE, "command": ["sh", "-c", idle], "restartPolicy": "Always"}]);
    // Now and then a sidecar stays for the whole grace after the job's container has gone, so the grace must be short.
    under(
        "/bin/sh",
        |template| template["spec"]["initContainers"] = sidecar,
        |bench| bench.stop_every_shape_within("45s"),
    );
}

#[test]
#[ignore = "needs kubelets"]
fn a_pod_is_warned_of_its_time_limit_and_killed_after_its_grace_and_its_templates_hook_runs() {
    let hook = json!({"preStop": {"exec": {"command": ["touch", "the template's $hook"]}}});
    under(
        "/bin/sh",
        |template| template["spec"]["containers"][0]["lifecycle"] = hook,
        |bench| {
            relayed(bench, |bench| bench.warn_before_the_time_limit());
            bench.kill_one_that_outstays_its_grace();
            assert!(bench.folder.join("stubborn/the template's $hook").exists());
        },
    );
}

#[test]
#[ignore = "needs kubelets"]
fn a_warning_reaches_a_shell_in_the_middle_of_a_fork() {
    under("/usr/bin/dash", |_| {}, |bench| bench.warn_shells_that_keep_forking());
}

#[test]
#[ignore = "needs kubelets and PyTorch"]
fn pytorch_gang_of_a_nameless_user_is_evicted_and_resumes() {
    let (folder, prefix) = (tempfile::tempdir().unwrap(), environment());
    let [path, prefix] = [folder.path(), &prefix].map(|path| path.to_str().unwrap());
    crate::stopping::shapes::open_to_all(folder.path());
    std::fs::copy(format!("{EXAMPLES}/pytorch/train.py"), Path::new(path).join("train.py")).unwrap();
    let as_a_user = json!({"spec": {"securityContext": {"runAsUser": 1234}}});
    let real = Real::with(
        "nodes: [node-1, node-2]",
        &format!("pod_template: {}", with(mounting(&[(path, path), (prefix, prefix)]), as_a_user)),
    );
    let flags = format!("--queue shared --workers 2 --gpus 8 --workdir {path} --env GLOO_SOCKET_IFNAME=eth0");
    let id = real.submit(
        &flags,
        &format!("{prefix}/bin/torchrun --nproc-per-node 1 train.py --steps 1000000 2>&1 | tee -a log"),
    );
    real.site.await_log(&id, "step 10 ");
    real.submit("--gpus 8", "true");
    real.site.await_log(&id, "[1] resumed at step");
    let log = std::fs::read_to_string(folder.path().join("log")).unwrap();
    assert_eq!(number_after(&log, "saved a checkpoint at step "), number_after(&log, "resumed at step "));
    assert_says(&real.site.outcomes(&id).join(" "), &["preempted running"]);
}
