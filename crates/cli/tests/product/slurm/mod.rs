//! Slurm's commands, its batch scripts, and the programs that call them.

mod clients;
mod scripts;
mod signals;
pub mod steps;

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::site::{Said, Site};

const NODES: &str = "nodes: [
    {name: n1, gpus: 4, gpu_model: a100, cpus: 16, memory: 64Gi, labels: {fast: 'true'}},
    {name: n2, gpus: 4, gpu_model: a100, cpus: 16, memory: 64Gi, labels: {slow: 'true'}}]\n";
const QUEUES: &str = "allocations: [{name: main, nodes: all, queues: []}]";

/// Puts Slurm's commands first on a site's PATH, and then these folders.
pub fn link(site: &mut Site, folders: &[PathBuf]) {
    site.allot("slurm link bin");
    let own = std::env::var_os("PATH").unwrap();
    let all = [site.path("bin")].into_iter().chain(folders.iter().cloned()).chain(std::env::split_paths(&own));
    site.env.extend([("PATH", std::env::join_paths(all).unwrap()), ("HOME", site.path("").into())]);
}

fn site() -> Site {
    let mut site = Site::with(&format!("{NODES}{QUEUES}"));
    link(&mut site, &[]);
    site
}

/// Returns a shell's command, with what the site's own commands get.
pub fn shell(site: &Site, line: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", line]).current_dir(site.path("")).stdin(Stdio::null());
    for (name, value) in site.command("").get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

pub fn try_run(site: &Site, line: &str) -> Said {
    shell(site, line).output().unwrap().into()
}

#[track_caller]
pub fn run(site: &Site, line: &str) -> String {
    let said = try_run(site, line);
    assert_eq!(said.code, 0, "{line}: {}{}", said.out, said.err);
    said.out
}

/// Submits a script, and returns its id.
#[track_caller]
pub fn sbatch(site: &Site, options: &str, script: &str) -> String {
    site.write("job.sh", script);
    run(site, &format!("sbatch --parsable {options} job.sh")).trim().to_owned()
}

/// Takes every GPU with a job of the highest priority, and gives them back.
#[track_caller]
pub fn evict(site: &Site, size: &str) {
    let urgent = site.submit(&format!("--priority high {size}"), "true");
    site.await_state(&urgent, "succeeded");
}

#[test]
#[ignore = "needs Python"]
fn python_the_answers_are_those_recorded_from_slurm() {
    let mut site = Site::with(&format!("{NODES}allocations: [{{name: main, nodes: all}}]"));
    link(&mut site, &[]);
    let compare = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slurm/compare.py");
    println!("{}", run(&site, &format!("python3 -B {compare} check --departures --patience 180")));
}

#[test]
fn links_replace_no_other_program() {
    let site = site();
    site.allot("slurm link bin");
    std::fs::create_dir(site.path("real")).unwrap();
    site.write("real/srun", "theirs");
    crate::site::assert_says(&site.refusal("slurm link real"), &["srun is another program"]);
    assert_eq!((site.read("real/srun"), site.path("real/sbatch").exists()), ("theirs".to_owned(), false));
}
