//! GPUs and other people's processes on them, through a stand-in for NVML that is loaded just as the real one is.

mod health;
mod idle;
mod inventory;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use serde_json::json;

use crate::site::{AWAIT_GO, Guard, Said, Site, assert_says, is_alive};

const LIBRARY: &str = "libnvidia-ml.so.1";
const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/product/gpus/nvml.c");

/// The library path of every site, so that no test sees the machine's own driver. Without `NVML_FOLDER` the stand-in has
/// no GPUs.
pub fn library_path() -> &'static OsString {
    static PATH: OnceLock<OsString> = OnceLock::new();
    PATH.get_or_init(|| {
        let folder = PathBuf::from(concat!(env!("CARGO_TARGET_TMPDIR"), "/nvml"));
        fs::create_dir_all(&folder).unwrap();
        // Another run of the tests may have the library loaded, so it is replaced and not overwritten.
        let built = tempfile::NamedTempFile::new_in(&folder).unwrap().into_temp_path();
        assert!(Command::new("cc").args(["-shared", "-fPIC", SOURCE, "-o"]).arg(&built).status().unwrap().success());
        built.persist(folder.join(LIBRARY)).unwrap();
        let inherited = env::var_os("LD_LIBRARY_PATH");
        env::join_paths([folder].into_iter().chain(inherited.iter().flat_map(env::split_paths))).unwrap()
    })
}

/// The loader gives up at an empty file, where it would go on from a missing one to the machine's own.
fn take_nvml_away(site: &mut Site) {
    fs::create_dir(site.path("no-nvml")).unwrap();
    site.write(&format!("no-nvml/{LIBRARY}"), "");
    site.env = vec![("LD_LIBRARY_PATH", site.path("no-nvml").into())];
}

/// Returns the stand-in's lines for so many like GPUs. Their minor numbers go 41, 40, 43, 42.
pub fn a100s(count: u32) -> String {
    (0..count).map(|index| format!("81920 {} 63 -1 0 NVIDIA A100-SXM4-80GB\n", 40 + (index ^ 1))).collect()
}

/// Returns a site whose machine has these GPUs, and no server yet.
pub fn machine_with(gpus: &str) -> Site {
    let mut site = Site::without_server();
    site.write("gpus", gpus);
    site.env = vec![("NVML_FOLDER", site.path("").into())];
    site
}

fn site_with(gpus: &str) -> Site {
    let mut site = machine_with(gpus);
    site.start();
    site
}

pub fn site_with_gpus() -> Site {
    site_with(&a100s(2))
}

fn node(site: &Site) -> serde_json::Value {
    site.json("node list")[0].take()
}

fn node_name(site: &Site) -> String {
    node(site)["name"].as_str().unwrap().to_owned()
}

/// Submits a job that holds its GPUs until `go`, and returns its id and their numbers.
#[track_caller]
fn hold(site: &Site, flags: &str) -> (String, String) {
    let id = site.submit(&format!("--cpus 0.01 {flags}"), AWAIT_GO);
    let gpus = site.await_state(&id, "running")["attempts"][0]["workers"][0]["gpus"].to_string();
    (id, gpus)
}

#[test]
#[ignore = "needs NVIDIA's header, from PyPI"]
fn python_the_stand_in_agrees_with_nvidias_header() {
    let find = Command::new("find").arg(env::var_os("ALLOT_TEST_PYTHON").unwrap()).args(["-name", "nvml.h"]).output();
    let header = String::from_utf8(find.unwrap().stdout).unwrap();
    let compile = |flags: &[&str]| {
        let said: Said =
            Command::new("cc").args(["-Werror", "-O1", "-S", "-o-", SOURCE]).args(flags).output().unwrap().into();
        assert_eq!(said.code, 0, "{}", said.err);
        // Labels are numbered by all the declarations that come before them.
        said.out.lines().map(|line| line.split(".L").next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(compile(&[]), compile(&["-Wmissing-prototypes", "-include", header.lines().next().unwrap()]));
}

#[test]
fn a_gpu_that_a_stranger_holds_is_not_handed_out_unless_an_administrator_says_so() {
    let site = site_with_gpus();
    let node = site.json("node list")[0].clone();
    assert_eq!(json!([node["gpus"], node["gpu_model"]]), json!([2.0, "a100"]));
    let stranger = Guard(Command::new("sleep").arg("600").spawn().unwrap());
    let pid = stranger.0.id();
    site.write("processes", &format!("0 {pid} 20480\n1 {pid} 200\n"));

    let submit = || site.submit("--gpus 1 --cpus 0.1", &format!("echo gpu $ALLOT_GPUS; {AWAIT_GO}"));
    let (first, second) = (submit(), submit());
    site.await_log(&first, "gpu 1");
    assert_says(&site.allot(&format!("why {second}")), &["GPU 0", &format!("process {pid} (sleep, 20Gi)")]);
    site.allot(&format!("node set {} --ignore-foreign true", node["name"].as_str().unwrap()));
    site.await_log(&second, "gpu 0");
    assert!(is_alive(pid));
}

#[test]
fn a_gpu_comes_back_by_itself_when_the_stranger_leaves() {
    let site = site_with_gpus();
    site.write("processes", &format!("0 {} 20480\n", std::process::id()));
    let id = site.submit("--gpus 2", "true");
    assert_eq!(site.status(&id)["state"], "pending");
    site.write("processes", "");
    site.await_state(&id, "succeeded");
}

#[test]
fn our_own_worker_is_no_stranger_even_with_its_environment_wiped() {
    let site = site_with_gpus();
    let low = site.submit(
        "--gpus 2 --priority low --on-preempt end",
        "env -i PATH=\"$PATH\" sh -c 'echo $$ > pid; exec sleep 600'",
    );
    site.write("processes", &format!("0 {} 20480\n", site.await_pid("pid")));
    site.submit("--gpus 2", "true");
    site.await_state(&low, "preempted");
}

#[test]
fn a_lack_of_nvml_is_a_fault_only_where_the_kernel_has_the_driver() {
    let mut site = Site::without_server();
    take_nvml_away(&mut site);
    site.start();
    assert_eq!(site.json("node list")[0]["gpus"], 0.0);
    assert!(!site.read("server.err").contains("NVML"));
    let has_driver = Path::new("/proc/driver/nvidia").exists();
    assert_says(&site.try_allot("doctor").out, &[if has_driver { "NVML failed" } else { "there is no NVIDIA driver" }]);
}

#[test]
fn a_restart_without_nvml_keeps_the_gpus_the_queues_and_the_jobs() {
    let mut site = site_with_gpus();
    site.allot("queue create q --gpus 1 --workspaces default");
    let id = site.submit("--queue q --gpus 1 --cpus 0.1", AWAIT_GO);
    site.await_state(&id, "running");
    site.crash();
    take_nvml_away(&mut site);
    site.start();
    assert_says(&site.read("server.err"), &["NVML failed", "--prune"]);
    assert_eq!(
        (&site.json("queue show q")["size"]["gpus"], &site.status(&id)["state"]),
        (&json!(1.0), &json!("running"))
    );
    site.crash();
    site.serve_flags = "--prune".to_owned();
    site.start();
    assert_eq!((&site.json("node list")[0]["gpus"], &site.status(&id)["state"]), (&json!(0.0), &json!("running")));
}

#[test]
fn a_job_that_leaves_a_gpu_idle_is_told_to_ask_for_fewer() {
    let site = site_with_gpus();
    site.write("load", "0 80\n");
    let id = site.submit("--gpus 2 --cpus 0.1", AWAIT_GO);
    let watched = || Some(site.status(&id)["measured_use"].take()).filter(|it| it["watched"].as_f64() >= Some(10.0));
    assert_eq!(crate::site::eventually("its load", watched)["gpu_load"], 40);
    site.write("go", "");
    assert_eq!(site.await_state(&id, "succeeded")["suggestions"], json!(["--gpus 1, since it left 1 GPU idle"]));
}
