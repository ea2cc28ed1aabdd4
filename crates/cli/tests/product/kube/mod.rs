//! Against the two clusters that `scripts/test` starts.

mod made_up;
mod real;

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::site::{Said, Site, eventually};

const IMAGE: &str = "localhost/busybox:test";
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");

/// A namespace of one test's own, which is emptied when the test ends.
pub struct Space {
    cluster: PathBuf,
    name: String,
}

impl Space {
    fn new(variable: &str) -> Space {
        let cluster = std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set; run scripts/test"));
        let space = Space { cluster: cluster.into(), name: format!("t{:08x}", getrandom::u32().unwrap()) };
        space.kubectl(&format!("create namespace {}", space.name));
        eventually("a service account", || {
            (space.run("kubectl", "get serviceaccount default", "").code == 0).then_some(())
        });
        space
    }

    #[track_caller]
    fn test_cluster(&self, verb: &str, argument: &str) {
        let mut script = Command::new(format!("{SCRIPTS}/test-cluster"));
        assert!(script.arg(verb).arg(&self.cluster).arg(argument).status().unwrap().success());
    }

    /// Of kubectl or helm, in this namespace.
    fn command(&self, program: &str, words: &str) -> Command {
        let mut command = Command::new("bash");
        command
            .args(["-c", r#". "$0/env" && KUBECACHEDIR=$0/cache HELM_CACHE_HOME=$0/cache exec "$@""#])
            .arg(&self.cluster);
        command.args([program, "-n", &self.name]).args(shlex::split(words).unwrap());
        command
    }

    fn run(&self, program: &str, words: &str, input: &str) -> Said {
        let mut command = self.command(program, words);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    fn kubectl(&self, words: &str) -> String {
        let said = self.run("kubectl", words, "");
        assert_eq!(said.code, 0, "kubectl {words}: {}", said.err);
        said.out
    }

    #[track_caller]
    fn create(&self, objects: impl IntoIterator<Item = Value>) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects.into_iter().collect::<Vec<_>>()});
        let said = self.run("kubectl", "create --validate=false -f -", &list.to_string());
        assert_eq!(said.code, 0, "{}", said.err);
    }

    /// `what` may end in flags.
    #[track_caller]
    fn patch(&self, what: &str, patch: Value) {
        self.kubectl(&format!("patch {what} --type merge -p {}", shlex::try_quote(&patch.to_string()).unwrap()));
    }

    #[track_caller]
    fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    #[track_caller]
    fn list(&self, what: &str) -> Vec<Value> {
        self.get(what)["items"].as_array().unwrap().clone()
    }

    #[track_caller]
    fn await_none(&self, what: &str) {
        eventually(&format!("no {what} to be left"), || self.list(what).is_empty().then_some(()));
    }

    /// `kubectl wait` gives up on a definition that has no conditions yet.
    #[track_caller]
    fn await_kind(&self, name: &str) {
        let is_served = || self.run("kubectl", &format!("get {name}"), "").code == 0;
        eventually(&format!("{name} to be served"), || is_served().then_some(()));
    }

    /// Every pod is refused until a new quota's use has been counted.
    #[track_caller]
    fn set_quota(&self, name: &str, hard: &str) {
        self.kubectl(&format!("create quota {name} --hard {hard}"));
        eventually("its use to be counted", || self.get(&format!("quota {name}"))["status"].get("used").cloned());
    }

    /// A site whose workspace `default` is this namespace. `allocation` and `kubernetes` are more keys for those.
    fn site(&self, allocation: &str, kubernetes: &str) -> Site {
        let mut site = Site::without_server();
        site.env.push(("KUBECONFIG", self.cluster.join("kubeconfig").into()));
        site.configure(&format!(
            "allocations: [{{name: main, queues: [], {allocation}}}]\n\
             kubernetes: {{image: '{IMAGE}', workspaces: {{default: {{namespace: {}}}}}, {kubernetes}}}",
            self.name
        ));
        site.serve_flags += " --executor kubernetes";
        site
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        self.run("kubectl", "delete jobs,deployments --all --wait=false", "");
        for pod in self.run("kubectl", "get pods -o name", "").out.lines() {
            self.run(
                "kubectl",
                &format!(r#"patch {pod} --type merge -p '{{"metadata": {{"finalizers": null}}}}'"#),
                "",
            );
        }
        self.run("kubectl", "delete pods --all --force --grace-period 0 --wait=false", "");
        let everywhere = "nodes,resourceslices,deviceclasses,csinodes,persistentvolumes,storageclasses,runtimeclasses,validatingadmissionpolicies,validatingadmissionpolicybindings";
        self.run("kubectl", &format!("delete {everywhere} -l test={} --wait=false", self.name), "");
        self.run("kubectl", &format!("delete namespace {} --wait=false", self.name), "");
    }
}

/// Puts the keys of `more` into `base`, at any depth.
fn with(mut base: Value, more: Value) -> Value {
    let Value::Object(more) = more else { return more };
    for (key, value) in more {
        base[&key] = with(base.get(&key).cloned().unwrap_or(json!({})), value);
    }
    base
}

/// The spec of a pod that asks for allot.
fn pod_spec(limits: Value, script: &str) -> Value {
    let container =
        json!({"name": "main", "image": IMAGE, "command": ["sh", "-c", script], "resources": {"limits": limits}});
    json!({"schedulerName": "allot", "restartPolicy": "Never", "containers": [container]})
}

fn gpus(count: u32) -> Value {
    json!({"nvidia.com/gpu": count})
}

/// The job that a pod of this name has become.
#[track_caller]
fn job_of(site: &Site, pod: &str) -> String {
    eventually(&format!("pod {pod} to be a job"), || {
        let has_it = |job: &&Value| {
            job["pods"].as_array().unwrap().iter().any(|it| it.as_str().unwrap().contains(&format!("/{pod}")))
        };
        Some(site.json("jobs --all").as_array().unwrap().iter().rfind(has_it)?["id"].as_str()?.to_owned())
    })
}

#[track_caller]
fn await_reason(site: &Site, id: &str, words: &str) {
    eventually(&format!("{words:?} in the reason of job {id}"), || {
        site.status(id)["reason"].to_string().contains(words).then_some(())
    });
}

#[track_caller]
fn await_node(site: &Site, name: &str, field: &str, value: Value) {
    eventually(&format!("{field} of {name} to be {value}"), || {
        let nodes = site.json("node list");
        (nodes.as_array()?.iter().find(|node| node["name"] == name)?.pointer(field)? == &value).then_some(())
    });
}
