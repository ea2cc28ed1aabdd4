//! A state folder that is copied, moved, partly deleted or damaged.

use std::fs;
use std::process::Command;

use crate::site::{AWAIT_GO, Said, Site, assert_says, eventually};

/// It notes each of its runs.
fn running_job(site: &Site) -> String {
    let id = site.submit("--gpus 8", &format!("echo run >> runs; {AWAIT_GO}"));
    site.await_state(&id, "running");
    site.await_text("runs", "run");
    id
}

fn assert_ran_once(site: &Site, id: &str) {
    site.write("go", "");
    site.await_state(id, "succeeded");
    assert_eq!((site.outcomes(id), site.read("runs")), (vec!["succeeded".to_owned()], "run\n".to_owned()));
}

#[test]
fn a_server_on_a_copy_of_a_live_home_touches_none_of_its_jobs() {
    let site = Site::new();
    let id = running_job(&site);
    assert!(Command::new("cp").arg("-a").args([site.home(), site.path("copy")]).status().unwrap().success());
    let said =
        Said::from(site.command("serve --listen 127.0.0.1:0").env("ALLOT_HOME", site.path("copy")).output().unwrap());
    assert_says(&said.err, &["this is a copy", &format!("job {id} is still running")]);
    assert_ran_once(&site, &id);
}

#[test]
fn running_jobs_are_found_again_when_their_records_are_deleted() {
    for restarts in 0..3 {
        let mut site = Site::new();
        let id = running_job(&site);
        fs::remove_dir_all(site.home().join("workers")).unwrap();
        assert_says(&site.allot("doctor"), &[&format!("records of running job {id} have been deleted")]);
        for _ in 0..restarts {
            site.crash();
            site.start();
        }
        assert_eq!(site.allot("run -- echo next"), "next\n");
        assert_ran_once(&site, &id);
    }
}

#[test]
fn a_job_whose_records_were_deleted_can_be_cancelled_and_leaves_its_result_for_the_next_server() {
    let mut site = Site::new();
    let (cancelled, finished) = (site.submit("", "sleep 1000"), running_job(&site));
    site.crash();
    fs::remove_dir_all(site.home().join("workers")).unwrap();
    site.write("go", "");
    eventually("its result", || (!site.worker_files().is_empty()).then_some(()));
    site.start();
    assert_ran_once(&site, &finished);
    site.allot(&format!("cancel {cancelled}"));
    assert_eq!(site.await_state(&cancelled, "cancelled")["exit_code"], 143);
}

#[test]
fn no_job_runs_while_its_output_would_be_lost() {
    let site = Site::new();
    let held = site.submit("--hold", "echo result");
    fs::remove_dir_all(site.home().join("logs")).unwrap();
    fs::write(site.home().join("logs"), "").unwrap();
    assert_says(&site.refusal("run -- echo result"), &["cannot write in", "logs"]);
    let said = site.try_allot("doctor");
    assert_eq!(said.code, 1);
    assert_says(&said.out, &["so no job starts"]);
    site.allot(&format!("release {held}"));
    eventually("a backoff", || (site.status(&held)["reason"]["code"] == "backing_off").then_some(()));
    fs::remove_file(site.home().join("logs")).unwrap();
    site.await_state(&held, "succeeded");
    assert_eq!(site.logs(&held), "result\n");
}

#[test]
fn a_job_that_runs_again_after_a_restore_starts_its_log_afresh() {
    let mut site = Site::new();
    let id = site.submit("--hold", "echo once");
    site.allot("server backup saved.db");
    site.allot(&format!("release {id}"));
    site.await_state(&id, "succeeded");
    eventually("the worker's files to go", || site.worker_files().is_empty().then_some(()));
    site.crash();
    site.allot("server restore saved.db");
    site.start();
    site.allot(&format!("release {id}"));
    site.await_state(&id, "succeeded");
    assert_eq!(site.logs(&id), "once\n");
}

#[test]
fn a_row_that_cannot_be_read_spoils_only_itself_and_is_named() {
    let mut site = Site::new();
    let [long_grace, bad_job, bad_spec, bad_request] = [(); 4].map(|()| site.submit("--hold", "true"));
    site.crash();
    site.sql("UPDATE submissions SET request = json_set(request, '$.grace', '46296d') WHERE serial = 1");
    site.sql("UPDATE jobs SET job = '{' WHERE serial = 2");
    site.sql("UPDATE submissions SET spec = 'null' WHERE serial = 3");
    site.sql("UPDATE submissions SET request = json_set(request, '$.workdir', 7) WHERE serial = 4");
    site.sql("INSERT INTO records VALUES ('tokens', 'abc', '[')");
    site.start();
    assert_eq!(site.column("jobs --all", "state"), ["pending", "failed", "failed", "pending"]);
    assert_eq!(site.status(&long_grace)["command"][0], "sh");
    assert_says(&site.allot(&format!("why {bad_job}")), &["cannot be read"]);
    site.allot("history");
    let named = [
        format!("job {bad_request}: a stored record cannot be read"),
        format!("job {bad_job} cannot"),
        format!("job {bad_spec} cannot"),
    ];
    assert_says(&site.allot("doctor"), &[&named[0], &named[1], &named[2], "abc among the tokens"]);
    site.allot(&format!("release {long_grace} {bad_request}"));
    // A value that is past one of today's limits is no damage.
    site.await_state(&long_grace, "succeeded");
    assert_says(&site.await_state(&bad_request, "failed")["reason"].to_string(), &["submit it afresh"]);
}

#[test]
fn the_doctor_names_a_database_that_was_deleted_under_the_server() {
    let site = Site::new();
    fs::remove_file(site.home().join("allot.db")).unwrap();
    let said = site.try_allot("doctor");
    assert_eq!(said.code, 1);
    assert_says(&said.out, &["allot.db has been deleted"]);
}

#[test]
fn pruning_by_an_empty_or_cut_file_is_refused() {
    let site = Site::new();
    site.write("empty.yaml", "");
    assert_says(&site.refusal("apply --prune -f empty.yaml"), &["the file is empty"]);
    site.allot("queue create prod --gpus 2");
    let before = site.allot("export");
    site.write("cut.yaml", before.split_once("allocations").unwrap().0);
    for file in ["empty.yaml", "cut.yaml"] {
        assert_says(&site.refusal(&format!("apply --prune -f {file}")), &["--prune would remove"]);
    }
    assert_eq!(site.allot("export"), before);
}
