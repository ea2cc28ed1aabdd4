//! A researcher's day on kubelets.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::json;

use super::Real;
use crate::day;
use crate::site::{Said, assert_says};

#[test]
#[ignore = "needs kubelets"]
fn code_is_submitted_entered_reached_extended_evicted_told_of_and_fetched() {
    let mut real = Real::with("", "");
    day::code_is_submitted_entered_reached_extended_evicted_told_of_and_fetched(&mut real.site, "--workers 3 --gpus 8");
}

#[test]
#[ignore = "needs kubelets"]
fn files_and_streams_go_in_and_come_out_whole() {
    let mut real = Real::with("", "");
    day::files_and_streams_go_in_and_come_out_whole(&mut real.site);
}

#[test]
#[ignore = "needs kubelets"]
fn input_outlasts_a_server_and_never_ends_when_its_client_is_lost() {
    let mut real = Real::with("", "");
    day::input_outlasts_a_server_and_never_ends_when_its_client_is_lost(&mut real.site);
}

#[test]
#[ignore = "needs kubelets"]
fn a_terminal_outlives_a_restart_and_a_lost_client_until_its_timeout() {
    let mut real = Real::with("", "");
    day::a_terminal_outlives_a_restart_and_a_lost_client_until_its_timeout(&mut real.site);
}

#[test]
#[ignore = "needs kubelets"]
fn a_local_script_brings_its_folder_and_its_outputs_outlive_a_drain_and_a_server() {
    let mut real = Real::with("", "output_limit: 1Mi");
    let script = "#!/bin/sh\n[ ! -e saved ] || { head -c 2000000 /dev/zero >large; mkdir d; ln saved 'd/a\\b'; ln -s d/* last; cat saved; echo late >&2; sleep 1; exit; }\n\
        trap 'sleep 1; echo kept >saved; exit 0' TERM; echo ready; while :; do sleep 0.1; done";
    real.site.write("train.sh", script);
    fs::set_permissions(real.site.path("train.sh"), PermissionsExt::from_mode(0o755)).unwrap();
    assert_says(&real.site.refusal("submit --output log -- true"), &["would be lost with the pod"]);
    let mut run = real.site.spawn("run --cpus 0.1 --output logs/%j -- ./train.sh", "run");
    real.site.await_text("run.out", "ready");
    let pod = real.pod("1");
    real.site.crash();
    real.space.kubectl(&format!("delete pod {pod} --wait=false"));
    real.site.start();
    assert_eq!(run.exit_code(), Some(0));
    assert_eq!(real.site.read("run.out"), "ready\nkept\n");
    assert_says(&real.site.read("run.err"), &["late\n", "1 file did not fit", "`large`"]);
    real.site.allot("cp 1:logs/1 log");
    real.site.allot("cp 1:last .");
    real.site.allot("cp 1:d .");
    assert_eq!([real.site.read("last"), real.site.read("d/a\\b")], ["kept\n"; 2]);
    assert_says(&real.site.read("log"), &["ready\n", "kept\n", "late\n"]);
    real.space.await_none("pods");
}

#[test]
#[ignore = "needs kubelets"]
fn a_job_from_a_shared_folder_runs_there_with_its_users_account_and_environment() {
    let mut real = Real::without_server("", "");
    let shared = real.site.path("shared");
    fs::create_dir_all(shared.join("bin")).unwrap();
    fs::write(shared.join("bin/tool"), "#!/bin/sh\necho $(id -u) $(id -G) $COLOUR $PWD; touch made; sleep 1").unwrap();
    for path in [&shared, &shared.join("bin"), &shared.join("bin/tool")] {
        fs::set_permissions(path, PermissionsExt::from_mode(0o777)).unwrap();
    }
    real.site.start();
    let site = &real.site;
    site.write("shared.yaml", &format!("kubernetes: {{shared_folders: ['{}/']}}", shared.display()));
    site.allot("apply -f shared.yaml");
    site.allot("user create alice -w default");
    let token = site.json("token create --user alice")["token"].as_str().unwrap().to_owned();
    let as_alice = |words: &str| -> Said {
        let mut command = site.command(words);
        command.current_dir(&shared).env("ALLOT_TOKEN", &token).env("COLOUR", "teal");
        command.env("PATH", format!("{}/bin:/bin", shared.display())).output().unwrap().into()
    };
    assert_says(&as_alice("run -- tool").err, &["--account UID:GID"]);
    assert_says(&site.refusal("user set alice --account 0:0"), &["UID above 0"]);
    site.allot("user set alice --account 4321:4000:4001");

    let said = as_alice("run --cpus 0.1 --output out/%j -- tool");
    assert_eq!(said.out, format!("4321 4000 4001 teal {}\n", shared.display()), "{}", said.err);
    assert_says(&said.err, &["this job sees no GPU"]);
    assert_eq!((site.read("shared/out/1"), shared.join("made").metadata().unwrap().uid()), (said.out, 4321));

    let said = as_alice("run --cpus 0.1 --snapshot -- bin/tool");
    assert!(!said.err.contains("no GPU"), "{}", said.err);
    let copy = site.status("2")["workdir"].as_str().unwrap().to_owned();
    assert_says(&said.out, &[&format!("teal {}/.allot/runs/2-", shared.display())]);
    assert_eq!(fs::metadata(format!("{copy}/bin/tool")).unwrap().uid(), 4321);

    // A folder below one that the account may not enter stays out of its reach.
    fs::create_dir_all(shared.join("private/open")).unwrap();
    fs::set_permissions(shared.join("private"), PermissionsExt::from_mode(0o700)).unwrap();
    assert_eq!(as_alice("run --cpus 0.1 --workdir private/open -- true").code, 127);

    let fetched = site.path("fetched");
    assert_eq!(as_alice(&format!("cp 2:made {}", fetched.display())).err, "");
    assert!(fetched.is_file());
    assert_says(&as_alice("cp 1:/tmp .").err, &["went with its pod"]);
    real.space.await_none("pods");

    // Any other job may be root in its container, and so must not see the folder.
    assert_eq!(site.try_allot(&format!("run --cpus 0.1 -- test -e {}/made", shared.display())).code, 1);
}

#[test]
#[ignore = "needs kubelets"]
fn a_snapshot_runs_on_its_workspaces_storage_where_no_output_is_too_large() {
    let storage = tempfile::tempdir().unwrap();
    let template = super::mounting(&[(storage.path().to_str().unwrap(), "/home/jovyan")]);
    let real = Real::with("", &format!("output_limit: 1Ki, pod_template: {template}"));
    real.site.write("train.sh", "head -c 100000 /dev/zero >large");
    assert_says(&real.site.try_allot("run --cpus 0.1 -- sh train.sh").err, &["runs in /home/jovyan/.allot/runs/1-"]);
    real.site.allot("cp 1:large .");
    assert_eq!(real.site.read("large").len(), 100_000);
}

#[test]
#[ignore = "needs kubelets"]
fn every_attempt_of_a_gang_resumes_from_worker_0s_latest_checkpoint_and_its_own_files() {
    let real = Real::with("", "output_limit: 10Ki");
    real.site.write("shard", "");
    let script = "echo $RANK from $(cat checkpoint own) $(wc -c <grows) $(rm shard && echo shard) end\n\
        head -c $((ALLOT_ATTEMPT * 6000)) /dev/zero >grows; echo own$RANK >own\n\
        [ $RANK = 1 ] || echo step$ALLOT_ATTEMPT >checkpoint; echo ready $ALLOT_ATTEMPT\n\
        [ $ALLOT_ATTEMPT = 3 ] && sleep 1 || { until [ -e /tmp/fail ]; do sleep 0.1; done; exit 1; }";
    real.site.write("train.sh", script);
    real.site.allot("submit --workers 2 --retries 2 --cpus 0.1 -- sh train.sh");
    for attempt in [1, 2] {
        real.site.await_log("1", &format!("[0] ready {attempt}"));
        real.site.await_log("1", &format!("[1] ready {attempt}"));
        // The worker may exit before the command is seen to.
        real.site.try_allot("exec 1 -- touch /tmp/fail");
    }
    real.site.await_state("1", "succeeded");
    let resumed =
        ["0 from shard end", "1 from step1 own1 6000 end", "1 from step2 own1 6000 end", "0 from step2 own0 6000 end"];
    assert_says(&real.site.logs("1"), &resumed);
    assert_says(&real.site.allot("why 1"), &["succeeded", "did not fit", "`grows`"]);
}

#[test]
#[ignore = "needs kubelets"]
fn output_that_the_cluster_has_dropped_is_not_taken_for_a_whole_result() {
    let real = Real::with("", "");
    // As at a rotation, some of the lines that were counted never reach the log.
    let said =
        real.site.try_allot("run --cpus 0.1 -- sh -c 'seq 3; echo allot-lines 5 >/dev/termination-log; sleep 1'");
    assert_eq!((said.code, &*said.out), (1, "1\n2\n3\n"));
    assert_says(&said.err, &["has 3 of the 8 lines", "lacks a part"]);
}

#[test]
#[ignore = "needs kubelets"]
fn an_image_with_no_shell_still_runs_where_its_streams_would_be_kept_apart() {
    let mut template = super::mounting(&[]);
    template["spec"]["volumes"].as_array_mut().unwrap().push(json!({"name": "empty", "emptyDir": {}}));
    let mounts = template["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
    mounts.push(json!({"name": "empty", "mountPath": "/bin"}));
    let real = Real::with("", &format!("pod_template: {template}"));
    let said = real.site.try_allot("run --cpus 0.1 -- /usr/bin/dash -c 'exit 5'");
    assert_eq!(said.code, 5, "{}", said.err);
}

#[test]
#[ignore = "needs kubelets and the Python packages"]
fn python_client_gets_into_jobs() {
    crate::teams::python::passes("InsideTest", &Real::with("", "").site);
}
