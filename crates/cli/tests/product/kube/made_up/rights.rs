//! An account that lacks rights.

use serde_json::{Value, json};

use super::Lab;
use crate::site::{assert_says, eventually};

#[test]
#[ignore = "needs a control plane"]
fn the_doctor_names_missing_rights_and_a_watch_that_keeps_failing_is_a_trouble() {
    let mut lab = Lab::without_server(&[("a", json!({}))], "");
    let (name, rbac) = (lab.named("reader"), "rbac.authorization.k8s.io/v1");
    let rules = |verbs| json!({"rules": [{"apiGroups": ["*"], "resources": ["*"], "verbs": verbs}]});
    let binding =
        json!({"roleRef": {"kind": "ClusterRole", "name": name}, "subjects": [{"kind": "User", "name": name}]});
    lab.space.create([
        lab.global(rbac, "ClusterRole", "reader", rules(["list"])),
        lab.global(rbac, "ClusterRoleBinding", "reader", binding),
    ]);
    let mut config: Value = serde_json::from_str(&lab.space.kubectl("config view --flatten -o json")).unwrap();
    config["users"][0]["user"]["as"] = json!(name);
    lab.site.write("kubeconfig", &config.to_string());
    // A proxy that is meant for the web must not come between.
    lab.site.env =
        vec![("KUBECONFIG", lab.site.path("kubeconfig").into()), ("HTTPS_PROXY", "http://127.0.0.1:1".into())];

    assert_says(&lab.site.try_allot("doctor --executor kubernetes").out, &["across the cluster", "watch nodes"]);
    lab.site.start();
    let in_workspace = format!("in namespace {} this account may not", lab.space.name);
    assert_says(
        &lab.site.try_allot("doctor").out,
        &[&in_workspace, "get pods", "create pods/binding", "extraNamespaces"],
    );
    lab.site.await_text("server.err", "cannot be followed");

    lab.space.patch(&format!("clusterrole {name}"), rules(["*"]));
    eventually("a clean bill of health", || (lab.site.try_allot("doctor").code == 0).then_some(()));
    lab.space.create([super::small("p", json!({}))]);
    assert_eq!(lab.await_binding("p"), "a");
    lab.space.kubectl(&format!("delete clusterrole,clusterrolebinding {name}"));
}
