//! Measured use. Custom resources stand in for metrics-server, and a fixed page for the exporters behind a real
//! Prometheus.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use super::{Lab, pod};
use crate::kube::{gpus, job_of};
use crate::monitoring::Prometheus;
use crate::site::{assert_says, eventually};

fn metrics_kind(plural: &str, kind: &str, scope: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.metrics.k8s.io"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {"group": "metrics.k8s.io", "scope": scope, "names": {"plural": plural, "kind": kind},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}]},
    })
}

/// Serves the page as it is at each request, and returns its address.
pub fn export(page: impl Fn() -> String + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut scraper in listener.incoming().flatten() {
            BufReader::new(&scraper).lines().map_while(Result::ok).find(String::is_empty);
            _ = write!(scraper, "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n{}", page());
        }
    });
    address
}

#[test]
#[ignore = "needs a Kubernetes control plane and Prometheus"]
fn prometheus_and_the_metrics_api_give_the_use_of_pods_and_nodes() {
    let mut lab = Lab::without_server(&[("a", json!({})), ("b", json!({}))], "");
    let (node, namespace) = (lab.named("a"), lab.space.name.clone());
    let device = format!(r#"gpu="1",Hostname="{node}",namespace="{namespace}",pod="train""#);
    let page = format!(
        "DCGM_FI_DEV_GPU_UTIL{{{device}}} 70\nDCGM_FI_DEV_FB_USED{{{device}}} 1024\nDCGM_FI_DEV_FB_FREE{{{device}}} 3072\n\
         node_filesystem_size_bytes{{node=\"{node}\",mountpoint=\"/\"}} 1000\n\
         node_filesystem_avail_bytes{{node=\"{node}\",mountpoint=\"/\"}} 400\n\
         node_network_transmit_bytes_total{{hostname=\"{node}:9100\",device=\"eth0\"}} 5\n"
    );
    let prometheus = Prometheus::scraping(&lab.site, &export(move || page.clone()), "none");
    lab.site.serve_flags += &format!(" --prometheus {}", prometheus.url);
    lab.site.start();
    let await_load = |what: &str, node: &str, is_it: &dyn Fn(&Value) -> bool| {
        eventually(what, || Some(lab.site.get(&format!("/nodes/{node}/load"))).filter(is_it))
    };
    let load = await_load("a remedy", &node, &|it| it["unmeasured"].to_string().contains("install metrics-server"));
    assert!(load["now"]["cpus"].is_null());

    lab.space
        .create([metrics_kind("pods", "PodMetrics", "Namespaced"), metrics_kind("nodes", "NodeMetrics", "Cluster")]);
    lab.space.await_kind("pods.metrics.k8s.io");
    lab.space.await_kind("nodes.metrics.k8s.io");
    let containers = ["1500000000n", "500m"].map(|cpu| json!({"usage": {"cpu": cpu, "memory": "512Mi"}}));
    lab.space.create([
        pod("train", gpus(1), json!({}), json!({"nodeSelector": {"kubernetes.io/hostname": node}})),
        lab.global("metrics.k8s.io/v1beta1", "NodeMetrics", "a", json!({"usage": {"cpu": "2500m", "memory": "4194304Ki"}})),
        json!({"apiVersion": "metrics.k8s.io/v1beta1", "kind": "PodMetrics", "metadata": {"name": "train"}, "containers": containers}),
    ]);
    lab.await_binding("train");
    lab.space.patch("pod train --subresource status", json!({"status": {"phase": "Running"}}));
    let job = job_of(&lab.site, "train");
    let used =
        eventually("its use", || Some(lab.site.status(&job)["measured_use"].take()).filter(|it| it["gpu_load"] == 70));
    assert_eq!(json!([used["mean_cpus"], used["peak_memory"]]), json!([2.0, 1 << 30]));
    let load = await_load("every figure", &node, &|it| it["now"]["sent"] == 0.0 && it["now"]["cpus"] == 2.5);
    assert_eq!(load["devices"][1], json!({"load": 70, "memory_used": 1 << 30, "memory_size": 1_u64 << 32}));
    assert_eq!(
        json!([load["now"]["disk_used"], load["now"]["received"], load["unmeasured"]]),
        json!([600.0, null, []])
    );
    let other = lab.site.get(&format!("/nodes/{}/load", lab.named("b")));
    assert!(other["now"].as_object().unwrap().values().all(Value::is_null), "{other}");

    drop(prometheus);
    let load = await_load("the loss to show", &node, &|it| it["now"]["gpu_load"].is_null());
    assert_says(&load["unmeasured"].to_string(), &["Prometheus failed"]);
    lab.space.kubectl("delete crd pods.metrics.k8s.io nodes.metrics.k8s.io");
}
