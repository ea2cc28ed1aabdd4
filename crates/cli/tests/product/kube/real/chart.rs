//! The Helm chart, with the server in the cluster under its own service account.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use super::Real;
use crate::kube::{IMAGE, SCRIPTS, Space, gpus, pod_spec, with};
use crate::site::{Guard, assert_says, eventually};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/allot");
const OWN_IMAGE: &str = "localhost/allot:test";

fn load_image(space: &Space) {
    let folder = tempfile::tempdir().unwrap();
    let archive = folder.path().join("image.tar");
    let mut build = Command::new(format!("{SCRIPTS}/image"));
    assert!(build.args([env!("CARGO_BIN_EXE_allot"), OWN_IMAGE]).arg(&archive).status().unwrap().success());
    space.test_cluster("load", archive.to_str().unwrap());
}

/// Uninstalled when it is dropped.
struct Release<'a>(&'a Space);

impl Release<'_> {
    fn put(&self, cluster: Value, more: Value) {
        let (repository, tag) = OWN_IMAGE.split_once(':').unwrap();
        let values = json!({"image": {"repository": repository, "tag": tag}, "cluster": cluster});
        let words = format!("upgrade --install allot {CHART} -f - --wait --timeout 90s");
        let said = self.0.run("helm", &words, &with(values, more).to_string());
        assert_eq!(said.code, 0, "{}{}", said.err, self.0.run("kubectl", "logs deployment/allot", "").out);
    }
}

impl Drop for Release<'_> {
    fn drop(&mut self) {
        self.0.run("helm", "uninstall allot --no-hooks", "");
    }
}

#[test]
#[ignore = "needs kubelets, Podman and mmdebstrap"]
fn podman_built_chart_runs_jobs_with_least_rights_follows_its_file_measures_links_and_refuses_pods_that_bypass_it() {
    let mut real = Real::without_server("", "");
    let (team, home, disk) = (&real.space, Space::new("ALLOT_TEST_KUBELETS"), tempfile::tempdir().unwrap());
    load_image(team);
    std::fs::set_permissions(disk.path(), PermissionsExt::from_mode(0o777)).unwrap();
    let volume = json!({"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": disk.path()},
        "claimRef": {"namespace": home.name, "name": "allot"}});
    let metadata = json!({"name": home.name, "labels": {"test": home.name}});
    home.create([json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": volume})]);
    let cluster = json!({"kubernetes": {"image": IMAGE, "workspaces": {"default": {"namespace": team.name}}}});
    let scrapers = "only-for-the-metrics-0123456789abcdef";
    home.kubectl(&format!(
        "create secret generic scrapers --from-literal token={scrapers} --from-literal url=http://127.0.0.1:9090"
    ));
    let (release, on) = (Release(&home), json!({"enabled": true}));
    let monitoring = json!({"tokenSecretName": "scrapers", "prometheusSecretName": "scrapers"});
    let more = json!({"admissionPolicy": on, "probe": on, "mesos": on, "monitoring": monitoring});
    // The cluster has no DNS, so probes wait until the server's address is known.
    release.put(cluster.clone(), with(more.clone(), json!({"probe": {"nodeSelector": {"not": "yet"}}})));
    let server = home.list("pods")[0]["status"]["podIP"].as_str().unwrap().to_owned();
    let more = with(more, json!({"probe": {"serverUrl": format!("https://{server}:7700"), "mostBytes": "1Mi"}}));

    let forwarding = std::fs::File::create(real.site.path("forward")).unwrap();
    let _forward =
        Guard(home.command("kubectl", "port-forward service/allot :7700").stdout(forwarding).spawn().unwrap());
    let address = real.site.await_text("forward", "->").split(' ').nth(2).unwrap().to_owned();
    let token = home.kubectl("get secret allot-token -o 'go-template={{base64decode .data.token}}'");
    real.site.env.extend([("ALLOT_URL", format!("https://{address}").into()), ("ALLOT_TOKEN", (&token).into())]);
    let fingerprint = home.kubectl("get secret allot-tls -o 'go-template={{base64decode .data.fingerprint}}'");
    real.site.env.push(("ALLOT_FINGERPRINT", (&fingerprint).into()));
    let (site, http) = (&real.site, crate::tls::pinning(&fingerprint));
    assert_eq!(site.allot("run --cpus 0.1 --gpus 1 --env KEY=hush -- sh -c 'echo $KEY; sleep 1'"), "hush\n");
    team.await_none("pods,secrets");

    let pod = |name: &str, spec| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": with(pod_spec(gpus(1), "true"), spec)});
    team.create([pod("asks", json!({}))]);
    team.kubectl("wait pod/asks --for jsonpath={.status.phase}=Succeeded --timeout 60s");
    let peeks = json!([{"name": "main", "image": IMAGE, "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}]);
    for (spec, words) in [
        (json!({"schedulerName": "default-scheduler"}), "set `schedulerName: allot`"),
        (json!({"nodeName": "node-1"}), "no `nodeName`"),
        (json!({"containers": peeks}), "GPUs that it was not given"),
    ] {
        assert_says(&team.run("kubectl", "create -f -", &pod("bypasses", spec).to_string()).err, &[words]);
    }
    for forbidden in
        ["get secrets", "list secrets", "create pods -n kube-system", "delete pods -n default", "patch nodes"]
    {
        let asked = format!("auth can-i {forbidden} --as system:serviceaccount:{}:allot", home.name);
        assert_eq!(team.run("kubectl", &asked, "").out, "no\n", "{forbidden}");
    }

    assert_says(&site.allot("server status"), &[":5050"]);
    let metrics = http.get(format!("https://{address}/metrics")).bearer_auth(scrapers).send().unwrap();
    assert_says(&metrics.text().unwrap(), &["allot_executor_up 1"]);
    eventually("Prometheus to be asked", || {
        let overview = http.get(format!("https://{address}/api/v1/overview")).bearer_auth(&token);
        overview.send().unwrap().text().unwrap().contains("Prometheus failed").then_some(())
    });

    let started_at = site.json("server status")["started_at"].clone();
    release.put(
        with(cluster, json!({"allocations": [{"name": "main", "queues": [{"name": "prod", "nodes": ["node-3"]}]}]})),
        more,
    );
    eventually("the new queue", || site.allot("export").contains("name: prod").then_some(()));
    assert_eq!(site.json("server status")["started_at"], started_at);
    eventually("the probes' figures", || (site.column("node links", "source") == ["measured"; 6]).then_some(()));
    assert_says(&site.try_allot("doctor").out, &["grants every right needed"]);
    real.site.env.clear();
}
