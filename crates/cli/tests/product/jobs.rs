//! Submitting, watching and steering jobs.

use serde_json::json;

use crate::site::{AWAIT_GO, ONE_NODE, Site, assert_says};

#[test]
fn a_status_has_the_fixed_fields() {
    let site = Site::new();
    let id = site.submit("--name train --workers 2 --gpus 2 --priority low", "exit 0");
    site.allot(&format!("wait {id}"));
    let status = site.status(&id);
    let fixed = ["id", "name", "state", "allocation", "queue", "priority", "exit_code", "reason"]
        .map(|field| status[field].clone());
    assert_eq!(json!(fixed), json!([id, "train", "succeeded", "main", "default", "low", 0, null]));
    let attempt = &status["attempts"][0];
    assert_eq!(attempt["workers"], json!([{"node": "n1", "gpus": [0, 1]}, {"node": "n1", "gpus": [2, 3]}]));
    let [started, ended] =
        ["started_at", "ended_at"].map(|field| attempt[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert!(started <= ended && attempt["outcome"] == "succeeded");
}

#[test]
fn a_worker_has_the_submitters_folder_environment_and_umask_and_ours() {
    let mut site = Site::new();
    let token = site.info().unwrap().token;
    site.env = vec![
        ("INHERITED", "yes".into()),
        ("RANK", "99".into()),
        ("CUDA_VISIBLE_DEVICES", "7".into()),
        ("ALLOT_TOKEN", token.into()),
    ];
    let id = site.submit("--workers 2 --gpus 2 --grace 45s --array 5 --env SEED=1", "env > env.$ALLOT_WORKER");
    site.allot(&format!("wait {id}"));
    let expected = format!(
        "INHERITED=yes SEED=1 ALLOT_JOB_ID={id}_5 ALLOT_ATTEMPT=1 ALLOT_WORKER=1 ALLOT_WORKERS=2 ALLOT_ARRAY_INDEX=5 \
         CUDA_VISIBLE_DEVICES=2,3 CUDA_DEVICE_ORDER=PCI_BUS_ID MASTER_ADDR=127.0.0.1 RANK=1 WORLD_SIZE=2 PET_NNODES=2 \
         PET_NODE_RANK=1 PET_NPROC_PER_NODE=2 TORCH_ELASTIC_SHUTDOWN_TIMEOUT=45"
    );
    let env = site.read("env.1");
    expected.split(' ').for_each(|line| assert!(env.lines().any(|found| found == line), "{line} is not in {env}"));
    assert!(!env.contains("ALLOT_TOKEN") && !env.contains("ALLOT_HOME"));
    assert_eq!(site.allot("run -- sh -c 'echo \"[${CUDA_VISIBLE_DEVICES-unset}]\"'"), "[]\n");

    let line = format!(
        "umask 027; exec 7<cluster.yaml; exec {} run -- sh -c 'umask; ls /proc/self/fd/'",
        env!("CARGO_BIN_EXE_allot")
    );
    let said = std::process::Command::new("sh")
        .args(["-c", &line])
        .current_dir(site.path(""))
        .env("ALLOT_HOME", site.home())
        .output();
    assert_eq!(String::from_utf8(said.unwrap().stdout).unwrap(), "0027\n0\n1\n2\n3\n");
}

#[test]
fn a_gang_shares_a_port_that_no_other_attempt_has() {
    let site = Site::new();
    let ids = [(); 2]
        .map(|()| site.submit("--workers 2", &format!("echo $MASTER_PORT > port.$ALLOT_JOB_ID.$RANK; {AWAIT_GO}")));
    let [[a0, a1], [b0, b1]] = ids.map(|id| [0, 1].map(|rank| site.await_text(&format!("port.{id}.{rank}"), "\n")));
    assert!(a0 == a1 && b0 == b1 && a0 != b0);
}

#[test]
fn a_job_file_is_overridden_by_flags_and_its_string_command_runs_in_a_shell() {
    let site = Site::with(&format!("{ONE_NODE}instance_types: {{small: {{gpus: 1, cpus: 2}}}}"));
    std::fs::create_dir(site.path("sub")).unwrap();
    site.write("job.yaml", "name: filed\ninstance_type: small\nworkdir: sub\nenv: {A: 1.10, B: file}\ncommand: echo $A $B ${PWD##*/} | tr a-z A-Z\n");
    assert_eq!(site.allot("run -f job.yaml --name flagged --env B=flag"), "1.10 FLAG SUB\n");
    let status = site.status("1");
    assert_eq!(
        json!([status["name"], status["gpus"], status["cpus"], status["env_names"]]),
        json!(["flagged", 1.0, 2.0, ["A", "B"]])
    );
}

#[test]
fn arguments_stay_text() {
    let site = Site::new();
    assert_eq!(site.allot(r"run -- printf '%s|' '$HOME; touch x' '' --json"), "$HOME; touch x||--json|");
}

#[test]
fn wait_succeeds_only_if_all_did_and_an_array_stands_for_its_members() {
    let site = Site::new();
    let good = site.submit("", "true");
    let array = site.submit("--array 0-3%2", "echo member $ALLOT_ARRAY_INDEX; [ $ALLOT_ARRAY_INDEX != 2 ] || exit 5");
    assert_eq!(site.try_allot(&format!("wait {good} {array}")).code, 1);
    assert_eq!(site.try_allot(&format!("wait {good} {array}_3")).code, 0);
    let status = site.status(&array);
    assert_eq!(
        json!([status["state"], status["exit_code"], status["array"]]),
        json!(["failed", 5, {"size": 4, "held": 0, "states": {"failed": 1, "succeeded": 3}}])
    );
    assert_eq!(site.logs(&array), (0..4).map(|n| format!("[{array}_{n}] member {n}\n")).collect::<String>());
}

#[test]
fn resubmit_repeats_a_job_or_an_arrays_failed_members_in_a_fresh_environment() {
    let mut site = Site::new();
    site.env = vec![("FIXED", "no".into())];
    let array = site
        .submit("--array 0-3 --env KEPT=kept", "echo $KEPT; [ $FIXED = yes ] || [ $((ALLOT_ARRAY_INDEX % 2)) = 0 ]");
    site.await_state(&array, "failed");
    site.env = vec![("FIXED", "yes".into())];
    let again = site.allot(&format!("resubmit {array}")).trim().to_owned();
    site.allot(&format!("wait {again}"));
    assert_eq!(site.logs(&again), format!("[{again}_1] kept\n[{again}_3] kept\n"));
    assert_says(&site.refusal(&format!("resubmit {again}")), &["--all"]);

    let plain = site.submit("", "echo once");
    assert_eq!(site.allot(&format!("logs -f {}", site.allot(&format!("resubmit {plain}")).trim())), "once\n");
}

#[test]
fn a_job_is_held_released_and_reprioritised() {
    let site = Site::new();
    let busy = site.submit("--gpus 8", AWAIT_GO);
    let waiter = site.submit("--gpus 8", "true");
    assert_says(
        &site.allot(&format!("why {waiter}")),
        &["queue_full", "8 GPUs", &format!("job {busy}"), "number 1 of 1"],
    );
    assert_says(&site.refusal(&format!("hold {busy}")), &["not waiting"]);
    site.allot(&format!("hold {waiter}"));
    site.allot(&format!("reprioritise {waiter} high"));
    assert_eq!(site.status(&waiter)["reason"]["code"], "held");
    site.allot(&format!("release {waiter}"));
    site.await_state(&waiter, "succeeded");
    assert_eq!(site.outcomes(&busy)[0], "preempted");
}

#[test]
fn cancel_takes_ids_or_filters() {
    let site = Site::new();
    let ids = ["--name a", "--name a --hold", "--name b --hold", "--name b --queue shared --hold"]
        .map(|flags| site.submit(flags, AWAIT_GO));
    assert_says(&site.refusal("cancel"), &["--all"]);
    assert_says(&site.refusal(&format!("cancel {} 99", ids[0])), &["no job `99`"]);
    assert_eq!(site.json("cancel --name a --state pending"), json!([ids[1]]));
    assert_eq!(site.json("cancel --queue shared"), json!([ids[3]]));
    site.await_state(&ids[0], "running");
    site.allot(&format!("cancel {}", ids[0]));
    assert_eq!(site.await_state(&ids[0], "cancelled")["exit_code"], 143);
    assert_eq!(site.column("jobs", "id"), [&*ids[2]]);
}

#[test]
fn limits_retries_and_dependencies_work_in_real_time() {
    let site = Site::new();
    let late = site.submit("--gpus 8 --time-limit 300ms", AWAIT_GO);
    let flaky = site.submit("--retries 2", "[ $ALLOT_ATTEMPT = 2 ]");
    site.await_state(&late, "timed_out");
    site.await_state(&flaky, "succeeded");
    assert_eq!(site.outcomes(&flaky), ["failed", "succeeded"]);
    site.await_state(&site.submit(&format!("--after {flaky} --after-any {late}"), "true"), "succeeded");
    let doomed = site.await_state(&site.submit(&format!("--after {late}"), "true"), "cancelled");
    assert_says(doomed["reason"]["message"].as_str().unwrap(), &[&format!("job {late}"), "timed_out"]);
    site.await_state(&site.submit("--hold --max-wait 100ms", "true"), "expired");
}

#[test]
fn a_dry_run_names_the_place_and_the_victims_and_changes_nothing() {
    let site = Site::new();
    let guest = site.submit("--queue shared --gpus 6", AWAIT_GO);
    assert_eq!(site.json("submit --dry-run --gpus 2 -- true")["starts_now"], true);
    let trial = site.json("submit --dry-run --gpus 8 -- true");
    assert_eq!(
        json!([trial["starts_now"], trial["victims"], trial["workers"][0]["node"]]),
        json!([false, [guest], "n1"])
    );
    assert_eq!((site.column("jobs --all", "id"), site.outcomes(&guest)), (vec![guest], vec!["running".to_owned()]));
}

#[test]
fn a_log_past_its_limit_keeps_its_start_and_its_end() {
    let site = Site::with(&format!("{ONE_NODE}local: {{log_limit: 10Ki}}"));
    let said = site.try_allot("run -- seq 300000");
    assert_says(&said.err, &["reached its limit", "succeeded, but its output here lacks a part"]);
    assert_eq!(said.code, 1);
    let log = site.logs("1");
    assert!(
        log.starts_with("1\n2\n") && log.ends_with("299999\n300000\n") && log.len() < 80 << 10,
        "{} bytes",
        log.len()
    );
    assert_says(&log, &["reached its limit of 10Ki", "bytes are left out"]);
}

#[test]
fn logs_are_chosen_by_attempt_and_worker() {
    let site = Site::new();
    let id = site.submit("--workers 2 --retries 1", "echo $ALLOT_ATTEMPT.$RANK >&2; touch said.$ALLOT_ATTEMPT.$RANK; until [ -e said.$ALLOT_ATTEMPT.$((1 - RANK)) ]; do sleep 0.02; done; [ $ALLOT_ATTEMPT = 2 ]");
    site.await_state(&id, "succeeded");
    assert_eq!(site.logs(&id), "[0] 1.0\n[1] 1.1\n[0] 2.0\n[1] 2.1\n");
    assert_eq!(site.allot(&format!("logs {id} --attempt 1 --worker 1")), "1.1\n");
    assert_eq!(
        site.json(&format!("logs {id} --attempt 2 --worker 0")),
        json!({"id": id, "attempt": 2, "worker": 0, "text": "2.0"})
    );
    assert_says(&site.refusal(&format!("logs {id} --worker 2")), &["no worker 2"]);
}

#[test]
fn tables_are_aligned_and_have_no_colour_off_a_terminal() {
    let site = Site::new();
    site.submit("--name 漢字 --hold", "true");
    site.submit("--name a-longer-name --hold", "true");
    let table = site.allot("jobs");
    let lines: Vec<String> = table.lines().map(|line| line.replace("漢字", "....")).collect();
    assert_eq!([lines[1].find("pending"), lines[2].find("pending")], [lines[0].find("STATE"); 2]);
    assert!(!table.contains('\x1b'));
    assert_says(&site.allot("completions bash"), &["resubmit", "--time-limit"]);
}
