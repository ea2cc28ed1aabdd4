//! The stories on one machine, and what needs no second executor to show.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use super::in_project;
use crate::events::Receiver;
use crate::site::{AWAIT_GO, Guard, Site, assert_says, eventually};

#[test]
#[ignore = "needs BusyBox"]
fn busybox_code_is_submitted_entered_reached_extended_evicted_told_of_and_fetched() {
    super::code_is_submitted_entered_reached_extended_evicted_told_of_and_fetched(&mut Site::new(), "--gpus 8");
}

#[test]
fn files_and_streams_go_in_and_come_out_whole() {
    super::files_and_streams_go_in_and_come_out_whole(&mut Site::new());
}

#[test]
fn input_outlasts_a_server_and_never_ends_when_its_client_is_lost() {
    super::input_outlasts_a_server_and_never_ends_when_its_client_is_lost(&mut Site::new());
}

#[test]
#[ignore = "needs BusyBox"]
fn busybox_terminal_outlives_a_restart_and_a_lost_client_until_its_timeout() {
    super::a_terminal_outlives_a_restart_and_a_lost_client_until_its_timeout(&mut Site::new());
}

fn project() -> Site {
    let site = Site::new();
    fs::create_dir(site.path("project")).unwrap();
    site
}

#[test]
fn a_snapshot_has_what_is_not_ignored_is_stored_once_and_expires_with_its_jobs() {
    let site = project();
    fs::create_dir_all(site.path("project/sub/cache")).unwrap();
    site.write("project/.gitignore", "\u{feff}*.log\r\n!keep.log\r\n/top\r\n");
    site.write("project/sub/.allotignore", "cache/\n");
    for name in ["a.log", "keep.log", "top", "sub/top", "sub/cache/x", ".env", "../secret"] {
        site.write(&format!("project/{name}"), name);
    }
    symlink("../secret", site.path("project/link")).unwrap();
    let list = "sh -c 'find . ! -type d ! -name \"made*\" | sort; readlink link; touch made$ALLOT_ARRAY_INDEX'";
    let said = in_project(&site, &format!("run --snapshot -- {list}"));
    let link = site.path("project/../secret");
    assert_eq!(
        said.out,
        format!("./.env\n./.gitignore\n./keep.log\n./link\n./sub/.allotignore\n./sub/top\n{}\n", link.display())
    );
    assert_eq!(in_project(&site, &format!("run --snapshot --array 0-9 -- {list}")).code, 0);
    assert_eq!(site.sql("SELECT 1 FROM archives"), 1);
    assert_says(&in_project(&site, "run --snapshot -- cat top").err, &["`top` is ignored"]);

    let folder = std::path::PathBuf::from(site.status("2")["workdir"].as_str().unwrap());
    site.write("retention.yaml", "retention: {jobs: 1s}");
    site.allot("apply -f retention.yaml");
    let rows = "SELECT 1 FROM archives UNION ALL SELECT 1 FROM archive_pieces";
    eventually("the snapshot to expire", || (site.sql(rows) == 0).then_some(()));
    assert!(
        folder.starts_with(site.path("project")) && (0..10).all(|index| folder.join(format!("made{index}")).exists())
    );
}

#[test]
fn a_huge_folder_is_refused_with_its_largest_parts_before_anything_is_sent() {
    let site = project();
    fs::create_dir(site.path("project/datasets")).unwrap();
    site.write("project/a.py", "");
    fs::File::create(site.path("project/datasets/all")).unwrap().set_len(1 << 40).unwrap();
    let said = in_project(&site, "submit --snapshot -- true");
    assert_says(&said.err, &["largest parts are datasets (1Ti", ".allotignore"]);
    assert_eq!((said.code, site.sql("SELECT 1 FROM archives UNION ALL SELECT 1 FROM jobs")), (1, 0));
}

#[test]
fn every_job_has_its_commit_and_a_copy_has_that_of_the_code_that_it_runs() {
    let site = project();
    let git = |words: &str| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=n", "-c", "user.email=n@example.org"]).args(words.split(' '));
        String::from_utf8(git.current_dir(site.path("project")).output().unwrap().stdout).unwrap().trim().to_owned()
    };
    let state = |words: &str| site.status(in_project(&site, words).out.trim())["git"].take();
    git("init");
    assert!(state("submit -- true").is_null());
    site.write("project/code", "1");
    site.write("project/.gitignore", "code\n");
    git("add -f code .gitignore");
    git("commit -m first");
    let clean = serde_json::json!({"commit": git("rev-parse HEAD"), "dirty": false});
    assert_eq!(state("submit --snapshot -- cat code"), clean);
    site.allot("wait 2");
    assert_eq!(site.logs("2"), "1", "git does not ignore what it tracks");
    assert_eq!(state("submit -- true"), clean, "a snapshot's copy leaves the tree clean");
    site.write("project/code", "2");
    assert_eq!((state("resubmit 2"), state("resubmit 3")["dirty"].as_bool()), (clean, Some(true)));
}

#[test]
fn output_has_every_attempt_and_is_refused_where_it_cannot_be_written() {
    let site = Site::new();
    site.try_allot("run --retries 1 --output 'logs/100%%/%j.out' -- sh -c 'echo try $ALLOT_ATTEMPT; exit 1'");
    assert_eq!(site.read("logs/100%/1.out"), "try 1\ntry 2\n");
    site.allot("run --grid n=4,5 --output %j.{n} -- echo member");
    assert_eq!(site.read("2_1.5"), "member\n");
    assert_says(&site.refusal("submit --output logs -- true"), &["cannot write its `output`"]);
    assert_says(&site.refusal("submit --output 2_1.5/below -- true"), &["cannot write its `output`"]);
    assert_says(&site.refusal("submit --output %x -- true"), &["unknown `%`"]);
}

#[test]
fn a_command_beside_a_worker_is_not_taken_for_its_program_and_goes_with_its_client() {
    let site = Site::new();
    let id = site.submit("--grace 1h", &format!("echo $CUDA_VISIBLE_DEVICES ready; {AWAIT_GO}"));
    site.await_log(&id, "ready");
    let client = site.spawn(&format!("exec {id} -- sh -c 'echo $$ >pid; exec sleep 600'"), "first");
    let pid = site.await_pid("pid");
    drop(client);
    eventually("the command to go", || (!crate::site::is_alive(pid)).then_some(()));

    site.allot(&format!(
        "exec {id} -- sh -c '(trap \"echo signalled >told\" TERM; echo >set; while :; do sleep 0.1; done) &'"
    ));
    site.await_text("set", "\n");
    site.allot(&format!("cancel {id}"));
    site.await_state(&id, "cancelled");
    assert_eq!((site.read("told"), site.processes()), (String::new(), 1), "only the server is left in the folder");
}

#[test]
fn top_trades_places_among_one_users_jobs_and_survives_a_restart() {
    let mut site = Site::new();
    site.await_state(&site.submit("--gpus 8", AWAIT_GO), "running");
    for _ in 2..=4 {
        site.submit("--gpus 8", "echo $ALLOT_JOB_ID >>order");
    }
    site.allot("update 4 --top");
    assert_says(&site.refusal("update 1 --top"), &["not waiting"]);
    site.crash();
    site.start();
    site.write("go", "");
    site.allot("wait 1 2 3 4");
    assert_eq!((site.read("order"), site.outcomes("1")), ("4\n2\n3\n".to_owned(), vec!["succeeded".to_owned()]));
}

#[test]
fn input_that_a_restart_has_cut_off_fails_the_run_although_the_job_then_ends_well() {
    let mut site = Site::new();
    fs::File::create(site.path("input")).unwrap().set_len(20 << 20).unwrap();
    let mut run = site.command(&format!("run --stdin -- sh -c 'head -c 1500000 | wc -c >read; {AWAIT_GO}'"));
    run.stdin(fs::File::open(site.path("input")).unwrap()).stderr(fs::File::create(site.path("run.err")).unwrap());
    let mut run = Guard(run.spawn().unwrap());
    site.await_text("read", "1500000");
    site.crash();
    site.write("go", "");
    site.start();
    assert_eq!(run.exit_code(), Some(1));
    assert_says(&site.read("run.err"), &["input may have been lost"]);
}

#[test]
fn a_job_is_not_sent_without_its_code_because_the_server_could_not_say_where_it_runs() {
    let (site, server) = (Site::without_server(), Receiver::new());
    site.write("train.sh", "");
    for (code, is_sent) in [("invalid", false), ("forbidden", true)] {
        let mut submit = site.command("submit -- sh train.sh");
        submit.env("ALLOT_URL", server.url("http")).env("ALLOT_TOKEN", "token");
        let mut submit = Guard(submit.stderr(fs::File::create(site.path("err")).unwrap()).spawn().unwrap());
        assert_says(&server.refuse(code, "not the question"), &["GET /api/v1/server "]);
        if is_sent {
            assert_says(&server.refuse("invalid", "not the job"), &["POST /api/v1/jobs "]);
        }
        assert_eq!(submit.exit_code(), Some(1));
        assert_says(&site.read("err"), &[if is_sent { "not the job" } else { "not the question" }]);
    }
}
