//! Real PyTorch, Lightning, Accelerate and Hugging Face programs, from the environment that `scripts/test` makes.

mod launchers;
mod recipes;
mod worlds;

use std::path::PathBuf;

use crate::examples::EXAMPLES;
use crate::site::{AWAIT_GO, Site};

pub fn environment() -> PathBuf {
    std::env::var_os("ALLOT_TEST_PYTORCH").expect("ALLOT_TEST_PYTORCH is not set; run scripts/test").into()
}

/// One with four CPUs, and with the programs in its folder.
fn site() -> Site {
    let mut site = Site::without_server();
    let path = format!("{}/bin:{}", environment().display(), std::env::var("PATH").unwrap());
    site.env = vec![("PATH", path.into()), ("HOME", site.path("").into()), ("HF_HUB_OFFLINE", "1".into())];
    site.configure(
        "{nodes: [{name: n1, cpus: 4}], allocations: [{name: main, nodes: all, max_grace: 4m, queues: [{name: shared, max_grace: 4m}]}]}",
    );
    site.start();
    for name in ["train.py", "train_lightning.py", "train_hf.py"] {
        std::fs::copy(format!("{EXAMPLES}/pytorch/{name}"), site.path(name)).unwrap();
    }
    site.write("saver.py", include_str!("saver.py"));
    site.write("world.py", include_str!("world.py"));
    site
}

/// Takes all the room, and gives it back once `meanwhile` has run.
fn evict(site: &Site, meanwhile: impl FnOnce()) {
    let owner = site.submit("--cpus 4", AWAIT_GO);
    site.await_state(&owner, "running");
    meanwhile();
    site.write("go", "");
}

/// The number after the last occurrence of some words.
#[track_caller]
pub fn number_after(log: &str, words: &str) -> f64 {
    let (_, rest) = log.rsplit_once(words).unwrap_or_else(|| panic!("{words:?} is not in: {log}"));
    let digits = rest.split(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap();
    digits.parse().unwrap_or_else(|_| panic!("no number follows {words:?} in: {log}"))
}
