//! The Python client's own tests, as pip installs it.

use std::process::Command;

use crate::site::Said;

#[test]
#[ignore = "needs the Python packages"]
fn python_client_passes_its_tests() {
    let mut tests = Command::new(super::python_folder().join("bin/python"));
    tests.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../clients/python/tests/test_client.py"));
    let said = Said::from(tests.env("ALLOT", env!("CARGO_BIN_EXE_allot")).output().unwrap());
    assert!(said.code == 0 && said.err.ends_with("\nOK\n"), "{}", said.err);
}
