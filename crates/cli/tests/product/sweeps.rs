//! Sweeps, and naming some of their members.

use crate::site::{AWAIT_GO, Site, assert_says, each};

#[test]
fn each_member_gets_its_values_as_they_were_written_and_no_shell_reads_them() {
    let site = Site::new();
    site.write("runs.csv", "\u{feff}model,note\r\nsmall,\"$(touch ran); a, b\"\r\nlarge,{lr}\r\n");
    site.write("show.sh", r#"printf '%s|' "$@" "$OUT" "$ALLOT_PARAM_lr"; [ "$ALLOT_PARAM_model" = small ]"#);
    let id =
        site.allot("submit --params runs.csv --grid lr=0.10,1e-3 --env OUT=out/{model} -- sh show.sh --lr={lr} {note}");
    assert_eq!(site.try_allot(&format!("wait {id}")).code, 1);
    assert_eq!(site.logs("1_1"), "--lr=1e-3|$(touch ran); a, b|out/small|1e-3|");
    assert_eq!(site.logs("1_2"), "--lr=0.10|{lr}|out/large|0.10|");
    assert!(!site.path("ran").exists());
    assert_eq!(site.status("1_2")["name"], "show.sh lr=0.10 model=large note={lr}");
    assert_eq!(site.status("1")["name"], "show.sh");

    assert_eq!(site.allot("resubmit 1 --hold"), "2\n");
    assert_eq!(site.column("jobs --array 2", "id"), ["2_2", "2_3"]);
    assert_eq!(site.status("2_3")["params"]["lr"], "1e-3");
    assert_says(&site.refusal("submit --grid a=1,2 -- sh -c 'echo {a}'"), &["shell", "ALLOT_PARAM_"]);
    assert_says(&site.refusal("submit --grid a=1,2 --array 0-2 -- echo {a}"), &["no member 2"]);
}

#[test]
fn jobs_are_cancelled_by_a_range_or_a_pattern_and_found_by_their_commands() {
    let site = Site::new();
    site.submit("--hold --array 0-9 --name fit_a", "true");
    site.submit("--hold --name fitXb", "echo needle");
    site.submit("--hold --name Fit_c", "true");
    site.allot("cancel 1_5-99 1_[0,2]");
    assert_eq!(site.column("jobs --array 1", "id"), ["1_1", "1_3", "1_4"]);
    assert_says(&site.refusal("cancel 1_50-99"), &["no job within"]);
    assert_eq!(site.column("jobs --search NEEDLE", "id"), ["2"]);
    assert_eq!(site.column("jobs --name 'fit?b'", "id"), ["2"]);
    site.allot("kill --name 'fit_*'");
    assert_eq!(site.column("ps", "id"), ["2", "3"]);
    assert_says(&site.try_allot("cancel --name 'nothing*'").err, &["no waiting or running job matches"]);
}

#[test]
fn a_large_range_is_changed_by_one_request_and_no_other_member_is() {
    let site = Site::with("nodes: [{name: n, gpus: 1}]");
    site.submit("--gpus 1 --array 0-1499", AWAIT_GO);
    site.await_state("1_0", "running");
    let ids = |indices: std::ops::Range<u32>| Vec::from_iter(indices.map(|index| format!("1_{index}")));

    let held = site.json("hold 1_0-699");
    assert_eq!((each(&held, "id"), &held[699]["reason"]["code"]), (ids(0..700), &"held".into()));
    assert_eq!(site.column("jobs --state held", "id"), ids(1..700));
    assert_says(&site.allot("why 1"), &["1499 pending (699 held), 1 running"]);
    site.allot("release 1_100-9999");
    assert_eq!(site.column("jobs --state held", "id"), ids(1..100));

    site.allot("reprioritise 1_800-1399 low");
    let priorities = [("medium", 800), ("low", 600), ("medium", 100)].map(|(name, count)| vec![name; count]);
    assert_eq!(site.column("jobs", "priority"), priorities.concat());
    assert_says(&site.allot("cancel 1_100-1499"), &["job 1_100 ended as cancelled", "job 1_1499 ended as cancelled"]);
    assert_eq!(site.column("jobs", "id"), ids(0..100));
    let audit = site.allot("audit");
    let entries = ["held job 1_", "released job 1_", "made job 1_", "cancelled job"];
    assert_eq!(entries.map(|words| audit.matches(words).count()), [1; 4], "{audit}");

    site.allot("cancel 1_0");
    site.await_state("1_0", "cancelled");
    assert_says(&site.allot("why 1"), &["99 pending (99 held)", "`allot release 1` puts"]);
    assert_says(&site.refusal("hold 1_200-299"), &["is not waiting"]);
    assert_says(&site.refusal("update 1_1-99 --gpus 0"), &["whole array"]);
}

#[test]
fn a_grids_values_are_read_without_spaces_or_a_stray_comma() {
    let site = Site::new();
    site.allot("submit --hold --grid 'lr=1, 2,' -- echo {lr}");
    assert_eq!(site.column("jobs --array 1", "params/lr"), ["1", "2"]);
    assert_says(&site.refusal("submit --grid lr=, -- echo {lr}"), &["no values"]);
}

#[test]
fn held_jobs_are_listed_and_cancelled_apart_from_others_that_wait() {
    let site = Site::new();
    site.await_state(&site.submit("--gpus 8", crate::site::AWAIT_GO), "running");
    site.submit(r#"--gpus 8 --name '"held":true'"#, "true");
    site.submit("--hold --array 0-1", "true");
    assert_eq!(site.column("jobs --state held,running", "id"), ["1", "3_0", "3_1"]);
    assert_eq!(site.column("jobs --state held,pending", "id"), ["2", "3_0", "3_1"]);
    site.allot("cancel --state held");
    assert_eq!(site.column("jobs", "id"), ["1", "2"]);
}
