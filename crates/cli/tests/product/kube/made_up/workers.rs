//! Our own pods, where something else has a hand in them.

use serde_json::json;

use super::{Lab, pod};
use crate::kube::{Space, await_reason, with};
use crate::site::{assert_says, eventually};

impl Lab {
    #[track_caller]
    fn await_pod(&self, job: &str) -> String {
        let pod = eventually("a pod", || self.space.list(&format!("pods -l allot/job={job}")).pop());
        pod["metadata"]["name"].as_str().unwrap().to_owned()
    }
}

#[test]
#[ignore = "needs a control plane"]
fn a_pod_that_copies_a_workers_name_and_labels_is_not_taken_for_it() {
    let mut lab = Lab::new(&[("a", json!({}))]);
    let mut metadata =
        lab.space.get(&format!("pod {}", lab.await_pod(&lab.site.submit("", "true"))))["metadata"].take();
    let name = metadata["name"].as_str().unwrap().replacen("allot-1-", "allot-2-", 1);
    metadata["labels"]["allot/worker"] =
        metadata["labels"]["allot/worker"].as_str().unwrap().replacen('1', "2", 1).into();
    let (id, elsewhere) = (lab.site.submit("--hold --env KEY=hush", "true"), Space::new("ALLOT_TEST_CONTROL_PLANE"));
    let copy = pod(&name, json!({}), metadata["labels"].take(), json!({}));
    elsewhere.create([with(copy, json!({"metadata": {"annotations": metadata["annotations"]}}))]);
    lab.site.crash();
    lab.site.start();
    lab.site.allot(&format!("release {id}"));
    assert_eq!((lab.await_pod(&id), lab.await_binding(&name)), (name.clone(), "a".to_owned()));
    let copy = elsewhere.get(&format!("pod {name}"));
    assert_eq!((elsewhere.list("secrets").len(), copy["spec"].get("nodeName")), (0, None));
}

#[test]
#[ignore = "needs a control plane"]
fn a_job_that_is_done_stays_so_if_the_server_restarts_while_its_other_containers_stop() {
    let mut lab = Lab::without_server(
        &[("a", json!({}))],
        "pod_template: {spec: {containers: [{name: main}, {name: proxy, image: p}]}}",
    );
    lab.site.start();
    let id = lab.site.submit("", "true");
    let name = lab.await_pod(&id);
    lab.await_binding(&name);
    let status = |name, state| json!({"name": name, "image": "i", "imageID": "i", "ready": false, "restartCount": 0, "state": state});
    let statuses = [status("main", json!({"terminated": {"exitCode": 0}})), status("proxy", json!({"running": {}}))];
    lab.space.patch(
        &format!("pod {name} --subresource status"),
        json!({"status": {"phase": "Running", "containerStatuses": statuses}}),
    );
    lab.await_deletion(&name);
    lab.site.crash();
    lab.site.start();
    lab.space.patch(&format!("pod {name} --subresource status"), json!({"status": {"phase": "Failed"}}));
    lab.site.await_state(&id, "succeeded");
    assert_eq!(lab.site.outcomes(&id), ["succeeded"]);
}

#[test]
#[ignore = "needs a control plane"]
fn a_node_selector_that_is_added_on_admission_is_not_ignored() {
    let mut lab = Lab::without_server(&[("a", json!({}))], "");
    let class = json!({"handler": "runc", "scheduling": {"nodeSelector": {"sandbox": "yes"}}});
    lab.space.create([lab.global("node.k8s.io/v1", "RuntimeClass", "class", class)]);
    lab.site.start();
    lab.site.write(
        "more.yaml",
        &format!("kubernetes: {{pod_template: {{spec: {{runtimeClassName: {}}}}}}}", lab.named("class")),
    );
    lab.site.allot("apply -f more.yaml");
    await_reason(&lab.site, &lab.site.submit("", "true"), "(sandbox=yes); put the same in the workspace's");
}

#[test]
#[ignore = "needs a control plane"]
fn a_server_on_a_copy_of_the_home_starts_only_once_the_original_has_stopped() {
    let mut lab = Lab::new(&[("a", json!({}))]);
    let id = lab.site.submit("--gpus 1", "true");
    eventually("its pod", || lab.space.list("pods").pop());
    let mut copy = lab.space.site(&format!("node_selector: {{test: {}}}", lab.space.name), "");
    let mut cp = std::process::Command::new("cp");
    assert!(cp.arg("-a").args([lab.site.home(), copy.home()]).status().unwrap().success());
    assert_says(&copy.refusal("serve --listen 127.0.0.1:0 --executor kubernetes"), &["this is a copy"]);
    lab.site.crash();
    copy.start();
    assert_eq!((copy.status(&id)["state"].as_str(), lab.space.list("pods").len()), (Some("starting"), 1));
}
