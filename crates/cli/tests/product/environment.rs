//! What a job finds when it starts, and what becomes of it when that is not there.

use std::fs;
use std::process::Command;

use crate::site::{AWAIT_GO, Said, Site, assert_says, eventually};

#[test]
fn defaults_give_way_to_the_submitter_and_to_the_job() {
    let mut site = Site::new();
    let show = |site: &Site, flags: &str| {
        site.allot(&format!(
            "run {flags} -- sh -c 'echo ${{OMP_NUM_THREADS-no}} ${{PYTHONUNBUFFERED-no}} ${{RANK-no}}'"
        ))
    };
    assert_eq!(show(&site, ""), "no 1 no\n");
    assert_eq!(show(&site, "--cpus 2.5"), "3 1 no\n");
    assert_eq!(show(&site, "--cpus 1 --env PYTHONUNBUFFERED= --env RANK=4"), "1 4\n");
    site.env = vec![("OMP_NUM_THREADS", "7".into()), ("RANK", "5".into())];
    assert_eq!(show(&site, "--cpus 2"), "7 1 no\n");
}

#[test]
#[ignore = "needs the system's Python"]
fn python_prints_are_seen_while_it_runs() {
    let site = Site::new();
    let id = site.submit("", r#"/usr/bin/python3 -c 'import time; print("hello"); time.sleep(1000)'"#);
    site.await_log(&id, "hello");
}

#[test]
fn the_submitters_resource_limits_are_passed_on() {
    let site = Site::new();
    let script =
        r#"ulimit -Sn 321; ulimit -Ss 4321; ulimit -Sl 32; "$0" run -- sh -c 'ulimit -n; ulimit -s; ulimit -l'"#;
    let allot = site.command("");
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(allot.get_program()).current_dir(site.path("")).env("ALLOT_HOME", site.home());
    assert_eq!(Said::from(shell.output().unwrap()).out, "321\n4321\n32\n");
}

#[test]
fn a_progress_bar_shows_before_its_newline() {
    let site = Site::new();
    let script = format!("printf '\\r10%%'; {AWAIT_GO}; printf '\\r100%%\\n'");
    let (gang, array) = (site.submit("--workers 2", &script), site.submit("--array 0-1", &script));
    let followers = [format!("logs -f {gang}"), format!("logs -f {array}"), format!("--json logs -f {gang}")];
    let mut followers =
        Vec::from_iter(followers.iter().zip(["gang", "array", "json"]).map(|(words, name)| site.spawn(words, name)));
    site.await_text("gang.out", "[1] 10%");
    site.await_text("array.out", &format!("[{array}_0] 10%"));
    site.await_text("json.out", r#""partial":true"#);
    site.write("go", "");
    followers.iter_mut().for_each(|follower| assert_eq!(follower.exit_code(), Some(0)));
    assert_says(&site.read("gang.out"), &["[0] 100%\n"]);
}

#[test]
fn jobs_wait_for_a_folder_a_program_or_a_script_that_has_gone_missing() {
    let mut site = Site::new();
    fs::create_dir(site.path("mount")).unwrap();
    site.write("mount/train.sh", "#!/bin/sh\necho trained");
    site.allot("run -- chmod +x mount/train.sh");
    let jobs = ["--workdir mount -- true", "-- mount/train.sh", "-- sh mount/train.sh"];
    let ids = jobs.map(|job| site.allot(&format!("submit --hold --retries 3 {job}")).trim().to_owned());
    site.crash();
    fs::rename(site.path("mount"), site.path("away")).unwrap();
    site.start();
    site.allot(&format!("release {}", ids.join(" ")));
    for id in &ids {
        eventually("a backoff", || (site.status(id)["reason"]["code"] == "backing_off").then_some(()));
        assert_says(&site.allot(&format!("why {id}")), &["mount", "is missing now"]);
    }
    fs::rename(site.path("away"), site.path("mount")).unwrap();
    for id in &ids {
        site.await_state(id, "succeeded");
        assert_eq!(site.outcomes(id), ["lost", "succeeded"]);
    }
}
