//! Who gets a job's stop signal, and when.

pub mod shapes;

use self::shapes::{Bench, path_with};
use crate::site::{AWAIT_GO, Site, assert_says};

fn under(shell: &str, test: impl FnOnce(&Bench)) {
    let site = Site::new();
    let folder = site.path("");
    test(&Bench { site: &site, folder: &folder, flags: &path_with(shell, &folder) });
}

#[test]
#[ignore = "needs the system's Python"]
fn python_saves_once_in_every_shape_under_dash() {
    under("/bin/dash", |bench| bench.stop_every_shape());
}

#[test]
#[ignore = "needs the system's Python"]
fn python_saves_once_in_every_shape_under_bash() {
    under("/bin/bash", |bench| bench.stop_every_shape());
}

#[test]
fn nothing_outlives_its_grace_and_the_status_says_so() {
    under("/bin/sh", |bench| {
        bench.kill_one_that_outstays_its_grace();
        assert_eq!(bench.site.read("stubborn/events"), "trap\n");
    });
}

#[test]
#[ignore = "needs the system's Python"]
fn python_is_warned_of_its_time_limit() {
    under("/bin/sh", |bench| bench.warn_before_the_time_limit());
}

#[test]
fn a_warning_reaches_a_shell_in_the_middle_of_a_fork() {
    for shell in ["/bin/dash", "/bin/bash"] {
        under(shell, |bench| bench.warn_shells_that_keep_forking());
    }
}

#[test]
fn a_warning_is_not_repeated_by_the_next_server_and_a_job_that_then_finishes_succeeds() {
    let mut site = Site::new();
    let script = format!("trap 'echo warned' USR1; echo >ready; {AWAIT_GO}");
    let id = site.submit("--time-limit 2h --warn-before 1h --stop-signal USR1", &script);
    site.await_text("ready", "\n");
    site.allot(&format!("update {id} --time-limit 3601s"));
    site.await_log(&id, "warned");
    site.crash();
    site.start();
    site.allot("run -- touch go");
    site.await_state(&id, "succeeded");
    assert_eq!(site.logs(&id), "warned\n");
}

#[test]
fn a_requeue_at_the_time_limit_spends_no_retry() {
    let site = Site::new();
    let script = "case $ALLOT_ATTEMPT in 1|2) sleep 1000;; 3) exit 1;; esac";
    let id = site.submit("--time-limit 4s --on-time-limit requeue --retries 1", script);
    site.await_state(&id, "succeeded");
    assert_eq!(site.outcomes(&id), ["timed_out", "timed_out", "failed", "succeeded"]);
}

#[test]
fn a_capped_grace_is_told_at_submission_and_in_the_status() {
    let site = Site::new();
    let said = site.try_allot("submit --hold --queue shared --grace 10h -- true");
    for text in [said.err, site.allot("status 1"), site.allot("submit --dry-run --queue shared --grace 10h -- true")] {
        assert_says(&text, &["its grace of 10h is capped at", "`max_grace`"]);
    }
    assert_eq!(site.try_allot("submit --hold --grace 10s -- true").err, "");
}

#[test]
fn keys_that_would_do_nothing_are_refused() {
    let site = Site::new();
    for (flags, words) in [
        ("--stop-signal KILL", "TERM"),
        ("--signal-to some", "auto"),
        ("--warn-before 1m", "give `time_limit` too"),
        ("--warn-before 1m --time-limit 1m", "before the start"),
        ("--on-time-limit requeue", "give `time_limit` too"),
        ("--time-limit 1m --max-requeues 3", "`on_time_limit: requeue`"),
    ] {
        assert_says(&site.refusal(&format!("submit {flags} -- true")), &[words]);
    }
}
