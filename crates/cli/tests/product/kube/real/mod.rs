//! On three real kubelets. These tests take turns, since each counts on having all the nodes.

mod chart;
mod conformance;
mod day;
mod faults;
mod jobs;
mod output;
mod replacement;
mod schedulers;
mod slurm;
mod stopping;
mod tenancy;

use std::sync::{Mutex, MutexGuard};

use serde_json::{Value, json};

use super::Space;
use crate::site::{Site, eventually};

/// A shell line that blocks until the test creates `/tmp/go` in the pod, or a signal comes. The shell's own report of
/// that signal is dropped, since a pod's log has its two streams in either order.
const AWAIT_GO: &str =
    "exec 2>/dev/null; trap 'echo term; exit 0' TERM; echo ready; until [ -e /tmp/go ]; do sleep 0.1; done";

/// Debian 12's containerd drops output that it has not yet read when a container exits.
const LINGER: &str = "trap 'sleep 1' EXIT; ";

static TURN: Mutex<()> = Mutex::new(());

/// A pod template with folders of this machine, each at a path. The tests' one image has only BusyBox, so the machine's
/// own programs are among them.
fn mounting(folders: &[(&str, &str)]) -> Value {
    let system = ["/usr", "/lib", "/lib64"].into_iter().filter(|path| std::path::Path::new(path).exists());
    let all = system.map(|path| (path, path)).chain(folders.iter().copied()).enumerate();
    let (volumes, mounts): (Vec<_>, Vec<_>) = all
        .map(|(number, (from, to))| {
            let name = format!("v{number}");
            (json!({"name": name, "hostPath": {"path": from}}), json!({"name": name, "mountPath": to}))
        })
        .unzip();
    let main = json!({"volumeMounts": mounts, "env": [{"name": "HOME", "value": "/tmp"}]});
    json!({"spec": {"volumes": volumes, "containers": [main]}})
}

struct Real {
    site: Site,
    space: Space,
    _turn: MutexGuard<'static, ()>,
}

impl Real {
    fn without_server(allocation: &str, kubernetes: &str) -> Real {
        let _turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let space = Space::new("ALLOT_TEST_KUBELETS");
        Real { site: space.site(allocation, kubernetes), space, _turn }
    }

    fn with(allocation: &str, kubernetes: &str) -> Real {
        let mut real = Real::without_server(allocation, kubernetes);
        real.site.start();
        real
    }

    #[track_caller]
    fn submit(&self, flags: &str, script: &str) -> String {
        self.site.submit(&format!("--cpus 0.1 {flags}"), &format!("{LINGER}{script}"))
    }

    /// The name of a job's one pod.
    #[track_caller]
    fn pod(&self, id: &str) -> String {
        let pods = self.space.list(&format!("pods -l allot/job={id}"));
        assert_eq!(pods.len(), 1, "job {id} has {} pods", pods.len());
        pods[0]["metadata"]["name"].as_str().unwrap().to_owned()
    }

    fn go(&self, pod: &str) {
        // The command fails too if the pod ends before it has returned.
        let has_ended = || {
            let state = "--ignore-not-found -o jsonpath={.status.containerStatuses[0].state.running}";
            self.space.kubectl(&format!("get pod {pod} {state}")).is_empty()
        };
        let touch = || self.space.run("kubectl", &format!("exec {pod} -- touch /tmp/go"), "").code == 0;
        eventually(&format!("pod {pod} to be told to go"), || (touch() || has_ended()).then_some(()));
    }
}
