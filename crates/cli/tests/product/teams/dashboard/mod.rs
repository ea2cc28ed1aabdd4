//! The dashboard in a real Chromium. Each test plays a scene, which is a function in one of the Python files here.

use std::collections::BTreeMap;
use std::process::Command;

use super::notebooks::{teams_with_jupyter, with_jupyter};
use super::{Teams, python_folder, waiting_notebooks};
use crate::site::{Said, Site};

/// Returns the command that plays a scene on a site's server, with a token for each user.
pub fn scene(site: &Site, tokens: &BTreeMap<&str, String>, name: &str) -> Command {
    let (program, info) = (python_folder().join("bin/python"), site.info().unwrap());
    let mut python = Command::new(&program);
    python.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/product/teams/dashboard/run.py"), name]);
    python.env("ALLOT", env!("CARGO_BIN_EXE_allot")).env("ALLOT_URL", info.url).env("PYTHON", program);
    python.envs(info.fingerprint.map(|fingerprint| ("ALLOT_FINGERPRINT", fingerprint)));
    python.env("TOKENS", serde_json::to_string(tokens).unwrap()).env("HOME", site.path("")).current_dir(site.path(""));
    python
}

#[track_caller]
pub fn play(scene: &mut Command) {
    let said = Said::from(scene.output().unwrap());
    assert_eq!(said.code, 0, "{}{}", said.out, said.err);
}

fn with_waiting_notebooks() -> Teams {
    let site = Site::without_server();
    let command = waiting_notebooks(&site, "");
    Teams::on(site, &command)
}

fn over_tls() -> Teams {
    let mut site = Site::without_server();
    let words = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=allot \
        -addext subjectAltName=IP:127.0.0.1,DNS:*.notebooks.test -addext basicConstraints=CA:FALSE";
    assert!(
        Command::new("openssl").args(words.split(' ')).current_dir(site.path("")).output().unwrap().status.success()
    );
    site.serve_flags = " --tls-cert cert.pem --tls-key key.pem".to_owned();
    with_jupyter(site)
}

macro_rules! scenes {
    ($($test:ident: $name:literal on $teams:expr,)*) => {$(
        #[test]
        #[ignore = "needs Chromium and the Python packages"]
        fn $test() {
            let teams = $teams;
            play(scene(&teams.site, &teams.tokens, $name).env("ALLOT_CA_FILE", authority(&teams.site)));
        }
    )*};
}

fn authority(site: &Site) -> std::path::PathBuf {
    Some(site.path("cert.pem")).filter(|path| path.exists()).unwrap_or_default()
}

scenes! {
    python_chromium_submits_a_job_follows_it_and_sees_it_evicted: "basics.researcher" on Teams::new(),
    python_chromium_resizes_a_queue_through_its_preview: "basics.administrator" on Teams::new(),
    python_chromium_shows_a_quarantine_and_releases_it: "basics.quarantine" on Teams::new(),
    python_chromium_starts_opens_and_pauses_a_notebook: "basics.notebook" on teams_with_jupyter(),
    python_chromium_shows_every_page_on_a_phone_and_only_to_those_who_may_see_it: "basics.visitor" on Teams::new(),
    python_chromium_confirms_no_change_whose_effect_has_changed: "truth.previews" on Teams::new(),
    python_chromium_evicts_nobody_whom_it_has_not_named: "truth.evictions" on with_waiting_notebooks(),
    python_chromium_marks_a_stale_page_and_stops_its_clocks: "truth.staleness" on Teams::new(),
    python_chromium_counts_what_is_reserved_blocked_and_evicted: "truth.figures" on Teams::new(),
    python_chromium_keeps_what_was_typed_and_acts_once_on_jobs_and_arrays: "truth.forms" on Teams::new(),
    python_chromium_shows_a_failed_workers_log_as_a_terminal_does: "truth.logs" on Teams::new(),
    python_chromium_cuts_nothing_off_and_keeps_its_contrast: "truth.looks" on Teams::new(),
    python_chromium_sets_up_a_team: "site_admin.team" on Teams::new(),
    python_chromium_sets_a_budget_and_lifts_it: "site_admin.budgets" on Teams::new(),
    python_chromium_over_tls_opens_a_notebook_under_a_wildcard_domain: "site_admin.wildcard" on over_tls(),
    python_chromium_signs_on_by_a_provider_and_follows_its_groups: "sso.groups" on Teams::new(),
}
