//! Changing jobs that have been submitted, and copying them with changes.

use crate::site::{Site, assert_says};

const WAIT: &str = "until [ -e go ]; do sleep 0.02; done";
const CLUSTER: &str = "
nodes: [{name: n, gpus: 4, cpus: 8}]
allocations: [{name: main, nodes: all, max_time_limit: 10h, queues: [{name: spare, size: {gpus: 0}}]}]";

#[test]
fn a_running_jobs_time_limit_moves_within_its_queues_maximum_and_outlives_the_server() {
    let mut site = Site::with(CLUSTER);
    let id = site.submit("--time-limit 1h", WAIT);
    site.await_state(&id, "running");
    assert_says(&site.refusal(&format!("update {id} --time-limit 11h")), &["at most 10h"]);
    assert_says(&site.refusal(&format!("update {id} --gpus 1 --time-limit 2h")), &["has started", "resubmit"]);
    assert_says(&site.refusal(&format!("update {id} --retries 1")), &["`retries` cannot be changed"]);
    assert_eq!(site.status(&id)["time_limit"], 3600.0);
    assert_says(&site.allot(&format!("update {id} --time-limit 2h")), &["is running", "its time limit is now 2h"]);
    site.crash();
    site.start();
    assert_eq!(site.status(&id)["time_limit"], 7200.0);
    assert_says(&site.allot("audit"), &["updated job 1: time_limit=2h"]);

    // The timer follows: it is tried until the limit is one that the job has not passed yet.
    let seconds =
        (1..).find(|seconds| site.try_allot(&format!("update {id} --time-limit {seconds}s")).code == 0).unwrap();
    site.await_state(&id, "timed_out");
    assert_says(&site.refusal(&format!("update {id} --time-limit 1h")), &["has ended"]);
    assert_eq!(site.json(&format!("resubmit {id} --hold"))["time_limit"], f64::from(seconds));
}

#[test]
fn the_help_of_update_has_only_the_flags_that_it_takes() {
    let help = Site::without_server().allot("update --help");
    assert_says(&help, &["--time-limit", "--gpus", "--after-any", "--top", "--json", "<ID>"]);
    assert!(["--retries", "--image", "Sweeps", "[default"].iter().all(|word| !help.contains(word)), "{help}");
}

#[test]
fn a_job_that_backfilled_cannot_be_extended_past_the_reservation_that_let_it_in() {
    let site = Site::with(CLUSTER);
    let first = site.submit("--gpus 2 --time-limit 2h", WAIT);
    site.await_state(&first, "running");
    let large = site.submit("--gpus 4", "true");
    let small = site.submit("--gpus 2 --time-limit 30m", WAIT);
    site.await_state(&small, "running");
    assert_says(
        &site.refusal(&format!("update {small} --time-limit 3h")),
        &[&format!("ahead of job {large}"), "at most 1h59m"],
    );
    site.allot(&format!("update {small} --time-limit 1h"));
    site.allot(&format!("update {first} --time-limit 4h"));
    site.allot(&format!("update {small} --time-limit 3h"));
}

#[test]
fn a_waiting_job_takes_another_size_queue_or_parent_and_keeps_its_place() {
    let mut site = Site::with(CLUSTER);
    let holder = site.submit("--gpus 3", WAIT);
    site.await_state(&holder, "running");
    let id = site.submit("--gpus 4 --priority low", "echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS");
    let before = site.status(&id);
    assert_says(&site.refusal(&format!("update {id} --gpus 5")), &["ask for less"]);
    assert_says(&site.refusal(&format!("update {id} --queue nowhere")), &["nowhere"]);
    assert_eq!(site.status(&id)["revision"], before["revision"]);

    let child = site.submit(&format!("--after {id}"), "true");
    assert_says(&site.refusal(&format!("update {id} --after {child}")), &["neither would start"]);
    site.allot(&format!("update {id} --gpus 1 --cpus 2 --queue shared --after {holder}"));
    site.crash();
    site.start();
    let after = site.status(&id);
    assert_eq!((&after["reason"]["code"], &after["priority"]), (&"dependency".into(), &"shared-medium".into()));
    assert_eq!(after["submitted_at"], before["submitted_at"]);
    assert_eq!(site.column("jobs --queue shared", "id"), [&*id]);

    site.allot(&format!("update {id} --after ''"));
    site.await_state(&child, "succeeded");
    assert_eq!(site.logs(&id), "3 2\n");
    let copy = site.json(&format!("resubmit {id} --hold"));
    assert_eq!((&copy["queue"], &copy["gpus"]), (&"shared".into(), &1.0.into()));
}

#[test]
fn several_jobs_are_copied_with_changes_and_a_child_hears_how_its_parents_ended() {
    let site = Site::new();
    let parent = site.submit("--env CODE=3", "exit $CODE");
    let child = site.submit(&format!("--after-any {parent}"), "echo $ALLOT_AFTER_ANY");
    site.await_state(&child, "succeeded");
    assert_eq!(site.logs(&child), "1=failed\n");

    assert_eq!(site.allot(&format!("retry {child} {parent} --env CODE=0 --memory 1Gi")), "3\n4\n");
    assert_eq!(site.await_state("4", "succeeded")["memory"], 1 << 30);
    assert_eq!(site.logs("4"), "3=succeeded\n");
    assert_says(&site.refusal(&format!("resubmit {parent} 99")), &["99"]);
    assert_eq!(site.column("ls --all", "id").len(), 4);
}

#[test]
fn a_dry_run_shows_what_it_read_and_a_script_in_the_folder_is_pointed_to() {
    let site = Site::with(CLUSTER);
    assert_says(&site.allot("submit --dry-run --cpus 2 --memory 1Gi -- true"), &["CPUs 2", "1Gi", "10h"]);
    site.write("slow.py", "print(1)");
    assert_says(&site.try_allot("run -- slow.py").err, &["`./slow.py`"]);
}

#[test]
fn the_last_lines_of_a_log_are_found_from_its_end() {
    let site = Site::new();
    let id = site.submit("--retries 1", &format!("seq 100000; [ $ALLOT_ATTEMPT = 2 ] && {WAIT} && printf last"));
    site.await_log(&format!("{id} --attempt 1"), "100000");
    crate::site::eventually("a second attempt", || (site.status(&id)["attempts"][1].is_object()).then_some(()));
    site.await_log(&format!("{id} --attempt 2"), "100000");
    assert_eq!(site.allot(&format!("logs {id} --tail 2")), "99999\n100000\n");
    assert_eq!(site.allot(&format!("logs {id} --tail 30000")).lines().next(), Some("70001"));
    assert_eq!(site.allot(&format!("logs {id} --tail 999999")).lines().count(), 100_000);
    assert_eq!(site.allot(&format!("logs {id} --tail 0")), "");
    let mut follower = site.spawn(&format!("logs -f {id} --tail 1"), "tail");
    site.await_text("tail.out", "100000\n");
    site.write("go", "");
    assert_eq!((follower.exit_code(), &*site.read("tail.out")), (Some(0), "100000\nlast"));
    assert_eq!(site.allot(&format!("logs {id} -n 1")), "last");
}
