//! The dashboard in a real Chromium. Each test is a function of `dashboard.py`.

use std::process::Command;

use super::{Teams, python_folder};
use crate::site::Said;

fn drive(teams: Teams, scene: &str) {
    let mut python = Command::new(python_folder().join("bin/python"));
    python.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/product/teams/dashboard.py"), scene]);
    python.env("ALLOT", env!("CARGO_BIN_EXE_allot")).env("ALLOT_URL", teams.site.info().unwrap().url);
    python.env("TOKENS", serde_json::to_string(&teams.tokens).unwrap()).env("HOME", teams.site.path(""));
    let said = Said::from(python.current_dir(teams.site.path("")).output().unwrap());
    assert_eq!(said.code, 0, "{}{}", said.out, said.err);
}

#[test]
#[ignore = "needs Chromium and the Python packages"]
fn python_chromium_submits_a_job_follows_it_and_sees_it_evicted() {
    drive(Teams::new(), "researcher");
}

#[test]
#[ignore = "needs Chromium and the Python packages"]
fn python_chromium_resizes_a_queue_through_its_preview() {
    drive(Teams::new(), "administrator");
}

#[test]
#[ignore = "needs Chromium and the Python packages"]
fn python_chromium_starts_opens_and_pauses_a_notebook() {
    drive(super::notebooks::teams_with_jupyter(), "notebook");
}

#[test]
#[ignore = "needs Chromium and the Python packages"]
fn python_chromium_shows_every_page_on_a_phone_and_only_to_those_who_may_see_it() {
    drive(Teams::new(), "visitor");
}
