//! GPU discovery and other people's processes, through a stand-in for NVML that is loaded just as the real one is.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use serde_json::json;

use crate::site::{AWAIT_GO, Guard, Site, assert_says, is_alive};

const LIBRARY: &str = "libnvidia-ml.so.1";

/// Another run of the tests may have the library loaded, so it is replaced and not overwritten.
fn build_stand_in(folder: &Path, gpus: u32) {
    fs::create_dir_all(folder).unwrap();
    let built = tempfile::NamedTempFile::new_in(folder).unwrap().into_temp_path();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/product/nvml.c");
    let status =
        Command::new("cc").args(["-shared", "-fPIC", &format!("-DGPUS={gpus}"), source, "-o"]).arg(&built).status();
    assert!(status.unwrap().success());
    built.persist(folder.join(LIBRARY)).unwrap();
}

/// The library path of every site that sets none, so that no test sees the machine's own driver.
pub fn path_to_no_gpus() -> &'static OsString {
    static PATH: OnceLock<OsString> = OnceLock::new();
    PATH.get_or_init(|| {
        let folder = PathBuf::from(concat!(env!("CARGO_TARGET_TMPDIR"), "/no-gpus"));
        build_stand_in(&folder, 0);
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

pub fn site_with_gpus() -> Site {
    let mut site = Site::without_server();
    build_stand_in(&site.path(""), 2);
    site.env = vec![("LD_LIBRARY_PATH", site.path("").into()), ("NVML_PROCESSES", site.path("processes").into())];
    site.env.push(("NVML_LOAD", site.path("load").into()));
    site.start();
    site
}

#[test]
fn a_gpu_that_a_stranger_holds_is_not_handed_out_unless_an_administrator_says_so() {
    let site = site_with_gpus();
    let node = site.json("node list")[0].clone();
    assert_eq!(json!([node["gpus"], node["gpu_model"]]), json!([2.0, "a100"]));
    let stranger = Guard(Command::new("sleep").arg("600").spawn().unwrap());
    let pid = stranger.0.id();
    site.write("processes", &format!("0 {pid} 20480\n1 {pid} 200\n"));

    let submit = || site.submit("--gpus 1 --cpus 0.1", &format!("echo gpu $CUDA_VISIBLE_DEVICES; {AWAIT_GO}"));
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

#[test]
fn a_gpu_that_is_lost_or_in_mig_mode_is_not_handed_out_and_the_other_is() {
    for (variable, cause) in [("NVML_LOST", "NVML cannot reach it"), ("NVML_MIG", "MIG mode")] {
        let mut site = site_with_gpus();
        site.crash();
        site.env.push((variable, "0".into()));
        site.start();
        assert_eq!(site.allot("run --gpus 1 -- printenv CUDA_VISIBLE_DEVICES"), "1\n");
        let both = site.submit("--gpus 2", "true");
        assert_says(&site.allot(&format!("why {both}")), &["GPU 0", cause]);
        assert_says(&site.try_allot("doctor").out, &["GPU 0", cause]);
    }
}
