//! The Python client's own tests, as pip installs it.

use std::process::Command;

use crate::site::{Said, Site};

/// Runs one class of them. Those that start no server of their own use the site's.
pub fn passes(class: &str, site: &Site) {
    let mut tests = Command::new(super::python_folder().join("bin/python"));
    tests.args([concat!(env!("CARGO_MANIFEST_DIR"), "/../../clients/python/tests/test_client.py"), class]);
    tests.env("ALLOT_HOME", site.home()).env_remove("ALLOT_URL").env_remove("ALLOT_TOKEN");
    let said = Said::from(tests.env("ALLOT", env!("CARGO_BIN_EXE_allot")).output().unwrap());
    assert!(said.code == 0 && said.err.ends_with("\nOK\n"), "{}", said.err);
}

#[test]
#[ignore = "needs the Python packages"]
fn python_client_passes_its_tests() {
    passes("ClientTest", &Site::without_server());
}

#[test]
#[ignore = "needs the Python packages"]
fn python_client_gets_into_jobs() {
    passes("InsideTest", &Site::new());
}
