//! `allot run`, and the server that it starts.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rustix::process::Signal;

use crate::site::{AWAIT_GO, Guard, Site, assert_says, signal};
use crate::terminal::Terminal;

#[test]
fn with_no_server_run_starts_one_says_so_and_returns_the_jobs_exit_code() {
    let mut site = Site::without_server();
    site.env = vec![("LANGCHAIN_API_KEY", "hunter2".into())];
    assert_says(&site.refusal("jobs"), &["no server is running", "allot server start"]);
    let said = site.try_allot("run -- sh -c 'echo out; echo err >&2; exit 7'");
    assert_eq!((said.code, &*said.out), (7, "out\n"));
    assert_says(&said.err, &["\nerr\n", "started a server in the background", "allot server stop"]);
    assert_eq!(site.try_allot("run -- true").err, "");
    let killed = site.try_allot("run -- sh -c 'kill -9 $$'");
    assert!(killed.code == 137 && killed.err.contains("SIGKILL"), "{}", killed.err);

    let mode = |name: &str| site.home().join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(""), mode("server.json"), mode("allot.db")], [0o700, 0o600, 0o600]);
    let environment = std::fs::read_to_string(format!("/proc/{}/environ", site.info().unwrap().pid)).unwrap();
    assert!(!environment.contains("hunter2"));
    site.allot("server stop");
    assert!(site.info().is_none() && !site.home().join("server.json").exists());
}

#[test]
fn streams_that_lead_to_one_place_keep_their_order() {
    let site = Site::new();
    let both = File::create(site.path("both")).unwrap();
    let mut run = site.command("run -- sh -c 'for n in $(seq 500); do echo $n >&$((n % 2 + 1)); done'");
    assert!(run.stdout(both.try_clone().unwrap()).stderr(both).status().unwrap().success());
    assert_eq!(site.read("both"), (1..=500).map(|n| format!("{n}\n")).collect::<String>());
}

#[test]
fn clients_that_start_a_server_at_once_all_use_one() {
    let site = Site::without_server();
    let mut clients: Vec<Guard> = (0..6).map(|n| site.spawn("submit -- true", &format!("client{n}"))).collect();
    assert!(clients.iter_mut().all(|client| client.exit_code() == Some(0)));
    assert_eq!(site.column("jobs --all", "id"), ["1", "2", "3", "4", "5", "6"]);
}

#[test]
fn run_shows_why_it_waits_and_follows_a_job_through_preemption() {
    let site = Site::new();
    let busy = site.submit("--gpus 8", "until [ -e free ]; do sleep 0.02; done");
    let script = "echo attempt $ALLOT_ATTEMPT; [ $ALLOT_ATTEMPT = 2 ] && exit 4; trap \"echo bye; exit 0\" TERM; echo ready; while :; do sleep 0.02; done 2>/dev/null";
    let mut run = site.spawn(&format!("run --queue shared --gpus 8 -- sh -c '{script}'"), "run");
    assert_says(&site.await_text("run.err", "is waiting"), &["queue_full", &format!("job {busy}")]);
    site.write("free", "");
    site.await_text("run.out", "ready");
    let owner = site.submit("--gpus 8", "true");
    assert_eq!((run.exit_code(), &*site.read("run.out")), (Some(4), "attempt 1\nready\nbye\nattempt 2\n"));
    assert_says(&site.read("run.err"), &[&format!("preempted (job {owner} evicted it)"), "attempt 2"]);
}

#[test]
fn run_survives_a_server_restart_without_losing_or_repeating_output() {
    let mut site = Site::new();
    let mut run = site.spawn(
        &format!(
            "run -- sh -c 'echo one; {AWAIT_GO}; echo two; touch said; until [ -e end ]; do sleep 0.02; done; exit 3'"
        ),
        "run",
    );
    site.await_text("run.out", "one");
    site.crash();
    site.write("go", "");
    site.await_text("run.err", "the server is away");
    site.start();
    site.await_text("run.out", "two");
    site.write("end", "");
    assert_eq!((run.exit_code(), &*site.read("run.out")), (Some(3), "one\ntwo\n"));
}

#[test]
fn ctrl_c_cancels_and_the_jobs_last_words_are_shown() {
    let site = Site::new();
    let mut run =
        site.spawn("run -- sh -c 'trap \"echo bye; exit 0\" TERM; echo ready; while :; do sleep 0.02; done'", "run");
    site.await_text("run.out", "ready");
    signal(run.0.id(), Signal::INT);
    assert_eq!((run.exit_code(), &site.status("1")["state"]), (Some(130), &"cancelled".into()));
    assert_says(&site.read("run.out"), &["bye"]);
}

#[test]
fn a_job_that_was_stopped_never_gives_run_a_0() {
    let site = Site::new();
    let mut run = site.spawn("run -- sh -c 'trap \"exit 0\" TERM; echo ready; while :; do sleep 0.02; done'", "run");
    site.await_text("run.out", "ready");
    site.allot("cancel 1");
    assert_eq!(run.exit_code(), Some(1));
}

#[test]
fn a_job_whose_output_has_nowhere_to_go_is_cancelled() {
    let site = Site::new();
    let mut run =
        Guard(site.command("run -- sh -c 'while echo y; do sleep 0.02; done'").stdout(Stdio::piped()).spawn().unwrap());
    run.0.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(run.exit_code(), Some(141));
    site.await_state("1", "cancelled");
}

#[test]
fn slips_that_would_pass_silently_are_pointed_out() {
    let site = Site::new();
    assert_says(&site.try_allot("run echo --gpus 1").err, &["--gpus comes after the program"]);
    assert_eq!(site.try_allot("run -- echo --gpus 1").err, "");
    let fed = site.command("run -- cat").stdin(File::open(site.path("cluster.yaml")).unwrap()).output().unwrap();
    assert_says(&String::from_utf8_lossy(&fed.stderr), &["does not read this standard input"]);
    let nested = format!(
        "run --env XDG_STATE_HOME={} -- {} submit -- true",
        site.path("").display(),
        env!("CARGO_BIN_EXE_allot")
    );
    assert_says(&site.try_allot(&nested).err, &["inside a job would end with it"]);
}

#[test]
fn tables_have_colour_on_a_terminal() {
    let (site, mut terminal) = (Site::new(), Terminal::open(24));
    assert_eq!(terminal.run(&site, "node list").exit_code(), Some(0));
    terminal.type_and_expect("", "ready");
    assert!(terminal.screen.contains("\x1b["));
}
