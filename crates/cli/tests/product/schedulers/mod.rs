//! Other schedulers on the same cell.

pub mod framework;
mod masters;
mod mesos;
pub mod outside;
mod planners;

use std::fs::File;
use std::process::Command;

use crate::examples::EXAMPLES;
use crate::site::{Guard, Site};
use crate::teams::python_folder;

/// The words that run one of the examples.
fn example(name: &str) -> String {
    format!("{} {EXAMPLES}/{name}", python_folder().join("bin/python").display())
}

/// Its output goes to `example.out` and `example.err`.
fn spawn_example(site: &Site, words: &str, token: &str) -> Guard {
    let words = shlex::split(&example(words)).unwrap();
    let [out, err] = ["example.out", "example.err"].map(|name| File::create(site.path(name)).unwrap());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("ALLOT_URL", site.info().unwrap().url).env("ALLOT_TOKEN", token.trim());
    Guard(command.env("NO_PROXY", "*").stdout(out).stderr(err).spawn().unwrap())
}
