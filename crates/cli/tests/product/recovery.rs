//! Crashes and restarts.

use serde_json::json;

use crate::site::{AWAIT_GO, ONE_NODE, Site, assert_says, eventually, is_alive};

#[test]
fn running_jobs_are_adopted_with_the_exit_codes_of_those_that_ended_meanwhile() {
    let mut site = Site::new();
    let stays = site.submit("", "echo $$ > stays; exec sleep 600");
    let ends = site.submit("", &format!("echo $PPID > supervisor; {AWAIT_GO}; echo last words; exit 3"));
    let later = site.submit("", "until [ -e end ]; do sleep 0.02; done; exit 4");
    let (pid, supervisor) = (site.await_pid("stays"), site.await_pid("supervisor"));
    site.crash();
    site.write("go", "");
    eventually("the job to end", || (!is_alive(supervisor)).then_some(()));
    site.start();

    assert_eq!((&site.status(&ends)["exit_code"], &*site.logs(&ends)), (&json!(3), "last words\n"));
    site.write("end", "");
    assert_eq!(site.await_state(&later, "failed")["exit_code"], 4);
    site.await_state(&stays, "running");
    site.allot(&format!("cancel {stays}"));
    site.await_state(&stays, "cancelled");
    assert!(!is_alive(pid) && site.outcomes(&stays).len() == 1);
}

#[test]
fn a_claim_and_its_victims_stop_survive_a_restart() {
    let mut site = Site::with("nodes: [{name: n, count: 2, gpus: 4}]");
    let spared = site.submit("--gpus 4 --priority low", AWAIT_GO);
    let victim = site.submit(
        "--gpus 4 --priority low --on-preempt end",
        "trap 'echo term' TERM; echo ready; until [ -e saved ]; do sleep 0.02; done",
    );
    site.await_log(&victim, "ready");
    let high = site.submit("--gpus 4 --priority high", "true");
    site.await_log(&victim, "term");
    site.crash();
    site.start();
    assert_eq!(site.status(&high)["reason"]["code"], "victims_stopping");
    site.write("saved", "");
    site.await_state(&high, "succeeded");
    assert_eq!([site.outcomes(&spared), site.outcomes(&victim)], [["running"], ["preempted"]]);
    assert_eq!(site.logs(&victim).matches("term\n").count(), 1);
}

/// Puts a record in the place of that of a worker whose supervisor has ended.
fn crash_and_replace_record(site: &mut Site, record: &str) -> String {
    let id = site.submit("", &format!("[ $ALLOT_ATTEMPT = 2 ] && exit; echo $PPID > supervisor; {AWAIT_GO}"));
    let supervisor = site.await_pid("supervisor");
    site.await_state(&id, "running");
    site.crash();
    site.write("go", "");
    eventually("the job to end", || (!is_alive(supervisor)).then_some(()));
    let path = site.worker_files().into_iter().find(|path| path.ends_with(format!("{id}.1.0"))).unwrap();
    std::fs::write(path, record).unwrap();
    id
}

#[test]
fn a_version_1_record_is_read_whatever_has_been_added_to_it() {
    let mut site = Site::new();
    let record = r#"{"header":{"version":1,"boot_id":"b","tag":"t","master_port":20000,"gpus":[],"cgroup":null,"container":null,"new":1}}
{"launching":{"pid":1,"start_ticks":0}}
{"started":{"pid":1,"start_ticks":0}}
{"unheard_of":true}
{"ended":{"at":1,"end":{"exited":{"code":42,"signalled":false,"note":null}}}}
"#;
    let id = crash_and_replace_record(&mut site, record);
    site.start();
    assert_eq!(site.status(&id)["exit_code"], 42);
}

#[test]
fn a_record_from_a_newer_release_is_refused_and_left_alone() {
    let mut site = Site::new();
    let id = crash_and_replace_record(&mut site, r#"{"header":{"version":999}}"#);
    assert_says(&site.refusal("serve --listen 127.0.0.1:0"), &[&format!("worker {id}.1.0"), "newer allot"]);
}

#[test]
fn a_reboot_loses_the_attempt_and_its_old_pid_is_never_signalled() {
    let mut site = Site::new();
    let stranger = crate::site::Guard(std::process::Command::new("sleep").arg("600").spawn().unwrap());
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", stranger.0.id())).unwrap();
    let main = json!({"pid": stranger.0.id(), "start_ticks": stat.split(' ').nth(21).unwrap().parse::<u64>().unwrap()});
    let record = format!(
        "{}\n{{\"launching\":null}}\n{}\n{{\"end",
        json!({"header": {"version": 1, "boot_id": "an earlier one"}}),
        json!({"started": main})
    );
    let id = crash_and_replace_record(&mut site, &record);
    site.start();
    let status = site.await_state(&id, "succeeded");
    assert_eq!(
        json!([status["attempts"][0]["outcome"], status["attempts"][0]["cause"]]),
        json!(["lost", "the machine restarted"])
    );
    assert!(is_alive(stranger.0.id()));
}

#[test]
fn a_second_server_on_the_same_state_is_refused() {
    let site = Site::new();
    let pid = site.info().unwrap().pid.to_string();
    assert_says(&site.refusal("serve --listen 127.0.0.1:0"), &["already running", &pid]);
    let other = Site::without_server();
    let same_database =
        format!("serve --listen 127.0.0.1:0 --database sqlite://{}", site.home().join("allot.db").display());
    assert_says(&other.refusal(&same_database), &["already running", "allot.db"]);
    site.allot("run -- true");
}

#[test]
fn another_databases_running_jobs_are_not_overlooked() {
    let mut site = Site::without_server();
    site.serve_flags = "--database sqlite://elsewhere.db".to_owned();
    site.start();
    site.await_state(&site.submit("", AWAIT_GO), "running");
    site.crash();
    assert_says(&site.refusal("submit -- true"), &["another database", "--database"]);
    site.start();
}

#[test]
fn server_json_is_trusted_only_while_its_server_holds_the_lock() {
    let mut site = Site::new();
    let token = site.info().unwrap().token;
    site.crash();
    assert!(site.home().join("server.json").exists());
    assert_says(&site.refusal("jobs"), &["no server is running"]);
    site.start();
    assert_eq!(site.info().unwrap().token, token);
}

#[test]
fn the_start_file_is_applied_only_when_its_content_has_changed() {
    let mut site =
        Site::with(&format!("{ONE_NODE}allocations: [{{name: main, queues: [{{name: q, size: {{gpus: 2}}}}]}}]"));
    let size_after_restart = |site: &mut Site| {
        site.crash();
        site.start();
        site.json("queue show q")["size"]["gpus"].clone()
    };
    site.allot("queue resize q --gpus 3");
    assert_eq!(size_after_restart(&mut site), 3.0);
    site.write("cluster.yaml", &site.read("cluster.yaml").replace("gpus: 2", "gpus: 4"));
    assert_eq!(size_after_restart(&mut site), 4.0);
}

#[test]
fn after_a_failed_commit_nothing_has_run_and_no_report_is_lost() {
    let site = Site::new();
    let running = site.submit("", &format!("echo $PPID > supervisor; {AWAIT_GO}; exit 3"));
    site.await_state(&running, "running");
    site.sql("CREATE TRIGGER broken BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'the disk is full'); END");
    assert_says(&site.refusal("submit -- touch ran"), &["the disk is full", "try again"]);
    let supervisor = site.await_pid("supervisor");
    site.write("go", "");
    eventually("the report to fail too", || {
        (!is_alive(supervisor) && site.read("server.err").matches("a commit failed").count() > 1).then_some(())
    });
    assert_eq!(site.column("jobs --all", "state"), ["running"]);

    site.sql("DROP TRIGGER broken");
    assert_eq!(site.await_state(&running, "failed")["exit_code"], 3);
    site.allot("run -- true");
    assert!(!site.path("ran").exists());
}
