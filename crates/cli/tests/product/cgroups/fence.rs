//! The fence around a worker's GPUs, and its share of CPU time. With no driver behind them, a device file that may be opened
//! gives ENXIO, and one that may not gives EPERM.

use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::{Group, serve_in, start};
use crate::gpus::{a100s, machine_with};
use crate::site::{AWAIT_GO, Guard, Site, assert_says, eventually};

/// Prints the files in `dev` that may be opened.
const OPEN_ALL: &str =
    "for it in dev/*; do case $(head -c0 $it 2>&1) in *'not permitted') ;; *) printf '%s ' ${it#dev/} ;; esac; done";

fn make_devices(site: &Site, numbers: &[(u32, u32)]) {
    std::fs::create_dir(site.path("dev")).unwrap();
    for &(major, minor) in numbers {
        let path = site.path(&format!("dev/{major}:{minor}"));
        mknodat(CWD, path, FileType::CharacterDevice, Mode::from_raw_mode(0o666), makedev(major, minor)).unwrap();
    }
}

/// Starts a server under a program that changes what it may do or see.
fn serve_under(site: &Site, wrapper: &[&str]) -> Guard {
    let serve = site.command("serve --listen 127.0.0.1:0");
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(serve.get_program()).args(serve.get_args()).current_dir(site.path(""));
    command.envs(serve.get_envs().filter_map(|(name, value)| Some((name, value?))));
    start(site, command)
}

#[test]
#[ignore = "needs root, and a cgroup that it may divide"]
fn root_cgroup_enforces_that_a_worker_opens_only_its_own_gpus() {
    let (group, site) = (Group::new("fence"), machine_with(&a100s(4)));
    make_devices(&site, &[(195, 40), (195, 41), (195, 42), (195, 43), (195, 253), (196, 41)]);
    let mut server = serve_in(&group.0, &site);
    let script = format!("{OPEN_ALL}; echo $ALLOT_GPUS $CUDA_VISIBLE_DEVICES; {AWAIT_GO}");
    let [one, two, none] = ["1", "2", "0"].map(|gpus| site.submit(&format!("--cpus 0.1 --gpus {gpus}"), &script));
    site.await_log(&one, "195:253 195:41 196:41 0 0\n");
    site.await_log(&two, "195:253 195:40 195:43 196:41 1,2 0,1\n");
    site.await_log(&none, "195:253 196:41 \n");
    assert_says(&site.allot("doctor"), &["a job can open only its own GPUs"]);

    // A restarted server may find itself in a leaf that the first has made.
    let place = std::fs::read_to_string(format!("/proc/{}/cgroup", server.0.id())).unwrap();
    drop(server);
    server = serve_in(&group.0.join(if place.contains("allot-server") { "allot-server" } else { "" }), &site);
    let said =
        site.try_allot(&format!("exec {one} -- sh -c 'cat dev/195:41; cat dev/195:40; mknod new c 195 40 && cat new'"));
    let errors: Vec<_> = said.err.lines().map(|line| line.rsplit(": ").next().unwrap()).collect();
    assert!(errors[0].starts_with("No such device") && errors[1..] == ["Operation not permitted"; 2], "{}", said.err);
    site.write("go", "");
    site.allot(&format!("wait {one} {two} {none}"));
    drop(server);
}

#[test]
#[ignore = "needs root"]
fn root_a_worker_opens_only_its_own_mig_instance() {
    let site = machine_with("81920 41 63 -1 2 NVIDIA A100-SXM4-80GB\n81920 40 63 -1 0 NVIDIA A100-SXM4-80GB\n");
    make_devices(&site, &[(195, 40), (195, 41), (120, 66), (120, 67), (120, 75), (120, 76)]);
    site.write("devices", "Character devices:\n195 nvidia\n120 nvidia-caps\n");
    site.write(
        "minors",
        "config 1\ngpu41/gi7/access 66\ngpu41/gi7/ci0/access 67\ngpu41/gi8/access 75\ngpu41/gi8/ci0/access 76\n",
    );
    let as_the_driver =
        "mount --bind devices /proc/devices; mount -t tmpfs none /proc/driver; mkdir /proc/driver/nvidia-caps
        cp minors /proc/driver/nvidia-caps/mig-minors; exec \"$@\"";
    let _server = serve_under(&site, &["unshare", "--mount", "sh", "-ec", as_the_driver, "sh"]);
    let id = site.submit("--gpus 1 --gpu-model 1g.10gb", OPEN_ALL);
    site.await_state(&id, "succeeded");
    assert_eq!(site.logs(&id).trim(), "120:75 120:76 195:41");
}

#[test]
#[ignore = "needs root"]
fn root_without_the_right_to_fence_gpus_are_named_safely_and_a_stray_job_is_reported() {
    let site = machine_with(&a100s(3));
    let _server = serve_under(&site, &["setpriv", "--bounding-set=-sys_admin,-net_admin,-bpf"]);
    let script = format!("echo $$ >$ALLOT_JOB_ID; echo on $CUDA_VISIBLE_DEVICES.; {AWAIT_GO}");
    let [stray, owner] = [0, 1].map(|_| site.submit("--gpus 1 --cpus 0.1", &script));
    site.await_log(&owner, "on 1.");
    site.write("processes", &format!("1 {} 300\n", site.await_pid(&stray)));
    for (id, words) in [(&stray, "which is not its own"), (&owner, "job 1 was seen on its GPU 1")] {
        eventually(words, || site.allot(&format!("status {id}")).contains(words).then_some(()));
    }
    assert_says(&site.try_allot("doctor").out, &["no fence can be made", "job 1 on GPU 1"]);
    site.write("go", "");
    site.write("state", "0 lost\n");
    eventually("the loss", || site.allot("node list").contains("quarantined").then_some(()));
    assert_eq!(site.allot("run --gpus 2 -- printenv CUDA_VISIBLE_DEVICES"), "GPU-40,GPU-43\n");
}

/// Both jobs spin on one CPU, and their own CPU times are compared, so the machine's other load does not matter.
#[test]
#[ignore = "needs root, and a cgroup that it may divide"]
fn root_cgroup_enforces_shares_of_cpu_time_in_proportion_to_requests() {
    let (group, site) = (Group::new("shares"), super::site_with_one_node());
    let _server = serve_in(&group.0, &site);
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap();
    let spin = format!("echo $$ >$ALLOT_JOB_ID; exec taskset -c {cpu} sh -c 'until [ -e go ]; do :; done'");
    let ids = ["1", "4"].map(|cpus| site.submit(&format!("--cpus {cpus}"), &spin));
    let pids = ids.each_ref().map(|id| site.await_pid(id));
    let nanoseconds = |pid| -> f64 {
        std::fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap().split(' ').next().unwrap().parse().unwrap()
    };
    let after =
        |seconds: f64| eventually("CPU time", || Some(pids.map(nanoseconds)).filter(|used| used[1] > seconds * 1e9));
    let (before, after) = (after(1.0), after(3.0));
    let ratio = (after[1] - before[1]) / (after[0] - before[0]);
    assert!((3.0..5.3).contains(&ratio), "{ratio}");
    site.write("go", "");
    site.allot(&format!("wait {}", ids.join(" ")));
}
