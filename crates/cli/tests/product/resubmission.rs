//! A copy is the same job, in the same order.

use allot_api::admin::ServerInfo;
use serde_json::{Value, json};

use crate::site::{AWAIT_GO, Site, assert_says};
use crate::teams::{answer, http};

fn resubmit(site: &Site, id: &str) -> String {
    site.allot(&format!("resubmit {id}")).trim().to_owned()
}

/// As the dashboard does it, with no environment.
fn resubmit_from_afar(site: &Site, id: &str) -> (u16, Value) {
    let ServerInfo { url, token, .. } = site.info().unwrap();
    answer(http().post(format!("{url}/api/v1/jobs/{id}/resubmit")).bearer_auth(token).json(&json!({})))
}

#[test]
fn a_copy_waits_for_the_copies_of_the_jobs_that_it_came_after() {
    for (flags, member) in [("", ""), ("--array 0-2", "1")] {
        let site = Site::new();
        let script = format!(
            "[ \"$ALLOT_ARRAY_INDEX\" = '{member}' ] || exit 0; [ -e mended ] || exit 1; {AWAIT_GO}; touch model"
        );
        let training = site.submit(flags, &script);
        let evaluation = site.submit(&format!("--after {training}"), "[ -e model ]");
        site.await_state(&evaluation, "cancelled");
        site.await_state(&training, "failed");
        assert_says(&site.refusal(&format!("resubmit {evaluation}")), &[&format!("`allot resubmit {training}` first")]);

        let in_vain = resubmit(&site, &training);
        site.await_state(&in_vain, "failed");
        site.write("mended", "");
        let mended = resubmit(&site, &in_vain);
        let copy = resubmit(&site, &evaluation);
        let status = site.status(&copy);
        assert_eq!([&status["reason"]["code"], &status["copy_of"]], ["dependency", &evaluation]);
        assert_says(&status["reason"]["message"].to_string(), &[&mended]);
        site.write("go", "");
        site.await_state(&copy, "succeeded");
    }
}

#[test]
fn a_copy_still_waits_for_a_job_that_may_end_in_any_way() {
    let site = Site::new();
    let first = site.submit("", &format!("{AWAIT_GO}; false"));
    let second = site.submit(&format!("--after-any {first}"), "true");
    let early = resubmit(&site, &second);
    assert_eq!(site.status(&early)["reason"]["code"], "dependency");
    site.write("go", "");
    site.await_state(&early, "succeeded");
    site.await_state(&resubmit(&site, &second), "succeeded");
}

#[test]
fn a_copy_made_without_a_shell_has_the_originals_environment_or_is_refused() {
    let mut site = Site::new();
    site.env.push(("VIRTUAL_ENV", "/mine".into()));
    let id = site.submit("", &format!("echo $VIRTUAL_ENV; {AWAIT_GO}"));
    let (status, copy) = resubmit_from_afar(&site, &id);
    assert_eq!(status, 200, "{copy}");
    site.await_log(copy["id"].as_str().unwrap(), "/mine");
    site.write("go", "");
    site.await_state(&id, "succeeded");
    let (status, refusal) = resubmit_from_afar(&site, &id);
    assert_eq!(status, 409);
    assert_says(&refusal.to_string(), &[&format!("allot resubmit {id}")]);
}

#[test]
fn a_copy_that_finds_another_program_says_so() {
    let mut site = Site::new();
    site.allot("run -- sh -c 'mkdir other && ln -s /bin/sh other/sh'");
    assert_eq!(site.try_allot("resubmit 1").err, "");
    site.env.push(("PATH", site.path("other").into()));
    assert_says(&site.try_allot("resubmit 1").err, &["its copy runs", "other/sh"]);
}
