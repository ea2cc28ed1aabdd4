//! Arrays that are stored and changed over several commits.

use serde_json::json;

use crate::site::{Site, assert_says};

const ONE_CPU: &str = "nodes: [{name: n, cpus: 1}]";

#[test]
fn each_command_has_reached_all_members_when_it_answers() {
    let mut site = Site::with(ONE_CPU);
    let id = site.submit("--hold --array 1-4200", "sleep 600");
    let array = |site: &Site| site.status(&id)["array"].clone();
    assert_eq!(array(&site), json!({"size": 4200, "states": {"pending": 4200}, "held": 4200}));

    site.allot("release 1");
    site.await_state("1_1", "running");
    assert_eq!(array(&site)["held"], 0);

    // Had a later member outranked the first at any moment, it would have evicted that.
    for priority in ["high", "low"] {
        site.allot(&format!("reprioritise 1 {priority}"));
        for member in ["1_1", "1_2000", "1_4200"] {
            assert_eq!(site.status(member)["priority"], priority);
        }
    }
    assert_says(&site.refusal("reprioritise 1 shared-low"), &["shared-low"]);
    site.allot("hold 1");
    site.crash();
    site.start();
    assert_eq!(array(&site), json!({"size": 4200, "states": {"pending": 4199, "running": 1}, "held": 4199}));
    assert_eq!(site.status("1_1")["attempts"].as_array().unwrap().len(), 1);

    site.allot("release 1");
    site.allot("cancel 1");
    assert_eq!(site.status("1_2")["state"], "cancelled");
    site.await_state("1_1", "cancelled");
    assert_eq!(array(&site)["states"], json!({"cancelled": 4200}));
    assert_eq!(site.status("1_2")["attempts"], json!([]));
    assert_eq!(site.allot("audit").matches("cancelled job 1").count(), 1);
}

#[test]
fn an_array_whose_dependency_was_met_is_still_free_to_start_after_a_crash() {
    let mut site = Site::with(ONE_CPU);
    site.submit("--hold", "true");
    site.submit("--after 1 --array 1-2500", "sleep 600");
    site.allot("release 1");
    site.await_state("2_1", "running");
    site.crash();
    site.start();
    site.allot("cancel 2_1");
    site.await_state("2_2", "running");
    assert_eq!(site.status("2")["array"]["size"], 2500);
}

#[test]
fn an_array_that_cannot_start_in_time_or_at_all_ends_whole() {
    let site = Site::with(ONE_CPU);
    site.submit("--hold", "false");
    site.submit("--after 1 --array 1-2500", "true");
    site.submit("--after 2", "true");
    site.allot("release 1");
    assert_eq!(site.try_allot("wait 2").code, 1);
    site.submit("--after 1 --array 1-2500", "true");
    site.submit("--hold --max-wait 1s --array 1-2500", "true");
    for (id, state) in [("2", "cancelled"), ("4", "cancelled"), ("5", "expired")] {
        assert_eq!(site.try_allot(&format!("wait {id}")).code, 1);
        assert_eq!(site.status(id)["array"]["states"], json!({state: 2500}));
    }
    assert_says(&site.allot("why 2_2500"), &["after job 1", "failed"]);
    assert_eq!(site.status("3")["state"], "cancelled");
}
