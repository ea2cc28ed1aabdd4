//! Starting and stopping real process trees.

use rustix::process::Signal;

use crate::site::{AWAIT_GO, Site, assert_says, eventually, is_alive, signal};

/// Leaves the session, the process group, its parent and its environment behind, and ignores SIGTERM.
const ESCAPE: &str = "(env -i PATH=\"$PATH\" setsid sh -c 'trap \"\" TERM; echo $$ > escaped; exec sleep 600' &)";

#[test]
fn sigterm_reaches_a_program_under_a_wrapper_that_swallows_it_or_dies_of_it() {
    for wrapper in ["trap : TERM; sh inner.sh & while ! wait; do :; done", "sh inner.sh; true"] {
        let site = Site::new();
        // Its checkpoint outlasts the wrapper, and is made by a helper that must not be signalled in turn.
        site.write("inner.sh", &format!("trap 'echo saving; sh -c \"{AWAIT_GO}\" && echo saved; exit' TERM; echo ready; while :; do sleep 0.02; done"));
        let id = site.submit("--grace 2m", wrapper);
        site.await_log(&id, "ready");
        site.allot(&format!("cancel {id}"));
        site.await_log(&id, "saving");
        assert_eq!(site.status(&id)["state"], "stopping");
        site.write("go", "");
        site.await_state(&id, "cancelled");
        assert_says(&site.logs(&id), &["saved"]);
    }
}

#[test]
fn stopping_a_job_leaves_no_descendant_and_its_room_waits_for_the_last() {
    let site = Site::new();
    let id = site.submit("--gpus 8 --grace 300ms", &format!("{ESCAPE}; {AWAIT_GO}"));
    let escaped = site.await_pid("escaped");
    let next = site.submit("--gpus 8", &format!("! kill -0 {escaped}"));
    site.allot(&format!("cancel {id}"));
    site.await_state(&id, "cancelled");
    assert!(!is_alive(escaped));
    site.await_state(&next, "succeeded");
}

#[test]
fn the_end_of_the_main_process_leaves_no_descendant() {
    let site = Site::new();
    let id = site.submit("", &format!("{ESCAPE}; until [ -s escaped ]; do sleep 0.02; done; exit 0"));
    site.await_state(&id, "succeeded");
    assert!(!is_alive(site.await_pid("escaped")));
    eventually("the worker's files to go", || site.worker_files().is_empty().then_some(()));
}

#[test]
fn a_job_that_ignores_sigterm_is_killed_after_its_grace() {
    let site = Site::new();
    let id =
        site.submit("--queue shared --priority shared-low --grace 2m --gpus 8", "trap '' TERM; echo ready; sleep 600");
    site.await_log(&id, "ready");
    site.allot("run --gpus 8 -- true");
    assert_eq!(site.await_state(&id, "preempted")["exit_code"], 137);
}

#[test]
fn one_failing_worker_stops_the_others() {
    let site = Site::new();
    assert_eq!(site.try_allot("run --workers 2 -- sh -c '[ $RANK = 1 ] && exit 6; exec sleep 600'").code, 6);
}

#[test]
fn a_launch_that_fails_says_why_and_frees_its_room() {
    let site = Site::new();
    site.write("script", "#!/bin/sh\r\necho from Windows\r\n");
    site.write("bare", "echo no first line");
    site.allot("run -- chmod +x script bare");
    assert_eq!(site.allot("run -- ./bare"), "no first line\n");
    let busy = site.submit("--gpus 8", AWAIT_GO);
    // A program that is missing at submission is refused, unless the job waits for another that might make it.
    let missing = site.allot(&format!("submit --gpus 8 --retries 3 --after {busy} -- ./missing")).trim().to_owned();
    let unrunnable = site.allot("submit --gpus 8 -- ./script").trim().to_owned();
    let next = site.submit("--gpus 8", "true");
    site.write("go", "");
    site.await_state(&next, "succeeded");
    for (id, code, cause) in [(missing, 127, "no program `./missing`"), (unrunnable, 126, "`#!` line")] {
        let status = site.await_state(&id, "failed");
        assert_eq!((&status["exit_code"], site.outcomes(&id).len()), (&code.into(), 1));
        assert_says(status["reason"]["message"].as_str().unwrap(), &[cause]);
    }
}

#[test]
fn a_killed_supervisors_processes_are_ended_before_the_job_runs_again() {
    for how in [Signal::KILL, Signal::TERM] {
        let site = Site::new();
        let first = "(env -i PATH=\"$PATH\" sh -c 'echo $$ > orphan; exec sleep 600' &); echo $$ > main; echo $PPID > supervisor; exec sleep 600";
        let is_gone = |name: &str| format!("! grep -qs '^State:.[^Z]' /proc/$(cat {name})/status");
        let id = site.submit(
            "",
            &format!("if [ $ALLOT_ATTEMPT = 1 ]; then {first}; fi; {} && {}", is_gone("main"), is_gone("orphan")),
        );
        site.await_pid("orphan");
        signal(site.await_pid("supervisor"), how);
        site.await_state(&id, "succeeded");
        assert_eq!(site.outcomes(&id), ["lost", "succeeded"]);
    }
}

#[test]
fn a_server_that_cannot_enforce_memory_says_so_once() {
    let site = Site::new();
    let enforces = site.json("server status")["enforces_memory"] == true;
    let said = [(); 2].map(|()| site.try_allot("run --memory 1Gi -- true").err).concat();
    for text in [said, site.read("server.err")] {
        assert_eq!(text.matches("not enforced").count(), usize::from(!enforces));
    }
}

#[test]
fn a_killed_launcher_harms_no_job_and_is_replaced() {
    let site = Site::new();
    let id = site.submit("", &format!("cut -d' ' -f4 /proc/$PPID/stat > launcher; {AWAIT_GO}"));
    let launcher = site.await_pid("launcher");
    signal(launcher, Signal::KILL);
    eventually("the launcher to die", || (!is_alive(launcher)).then_some(()));
    assert_eq!(site.allot("run -- touch go"), "");
    site.await_state(&id, "succeeded");
    assert_eq!([site.outcomes(&id), site.outcomes("2")], [["succeeded"]; 2]);
}
