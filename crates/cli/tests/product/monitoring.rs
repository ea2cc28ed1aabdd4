//! What is measured on this machine, and what a real Prometheus makes of `/metrics`.

use std::process::Command;

use serde_json::{Value, json};

use crate::site::{AWAIT_GO, Guard, Said, Site, assert_says, eventually};
use crate::teams::{answer, http};

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/monitoring");

pub struct Prometheus {
    pub url: String,
    _process: Guard,
}

impl Prometheus {
    /// `target` is a host and a port.
    pub fn scraping(site: &Site, target: &str, token: &str) -> Prometheus {
        let job = json!({"job_name": "allot", "static_configs": [{"targets": [target]}], "authorization": {"credentials": token}});
        site.write(
            "prometheus.yml",
            &json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}).to_string(),
        );
        let mut command = Command::new("prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--web.listen-address=127.0.0.1:0"]);
        command.current_dir(site.path("")).stderr(std::fs::File::create(site.path("prometheus.err")).unwrap());
        let _process = Guard(command.spawn().unwrap());
        let address = eventually("Prometheus to listen", || {
            let said = site.read("prometheus.err");
            Some(said.split_once(r#""Listening on" address="#)?.1.split_once('\n')?.0.to_owned())
        });
        Prometheus { url: format!("http://{address}"), _process }
    }

    #[track_caller]
    fn await_value(&self, query: &str) -> String {
        eventually(query, || {
            let (status, reply) = answer(http().get(format!("{}/api/v1/query", self.url)).query(&[("query", query)]));
            assert_ne!(status, 400, "{query}: {reply}");
            Some(reply["data"]["result"][0]["value"][1].as_str()?.to_owned())
        })
    }
}

fn await_gpu_load(site: &Site) -> Value {
    site.write("load", "0 90\n1 3\n");
    site.submit("--gpus 1 --cpus 0.1", AWAIT_GO);
    eventually("a measured load", || {
        Some(site.get("/overview")["allocations"][0]["figures"].take()).filter(|it| it["gpu_load_percent"] == 90.0)
    })
}

#[test]
fn a_real_node_is_measured_and_a_pretend_one_is_unknown() {
    let site = crate::gpus::site_with_gpus();
    assert!(await_gpu_load(&site)["memory_measured_bytes"].as_f64() > Some(0.0));
    let path = format!("/nodes/{}/load", site.column("node list", "name")[0]);
    let load = eventually("rates", || Some(site.get(&path)).filter(|it| it["now"]["cpus"].is_number()));
    assert_eq!(load["devices"][1], json!({"load": 3, "memory_used": 2_u64 << 30, "memory_size": 80_u64 << 30}));
    assert_eq!(json!([load["now"]["gpu_load"], load["unmeasured"]]), json!([46.5, []]));
    let figure = |name| load["now"][name].as_f64().unwrap();
    assert!(0.0 < figure("disk_used") && figure("disk_used") <= figure("disk_size"));
    assert!(figure("memory") > 1e6 && figure("sent") >= 0.0);

    site.allot("cancel --all");
    site.await_state("1", "cancelled");
    site.allot("allocation resize main --gpus 1");
    site.allot("user create alice -w default --account '' --shared-account");
    let request = http().get(format!("{}/api/v1{path}", site.info().unwrap().url));
    let (_, load) = answer(request.bearer_auth(site.allot("token create --user alice").trim()));
    assert_eq!(crate::site::each(&load["devices"], "load"), ["null", "3"], "the first is not her allocation's");

    let site = Site::new();
    site.submit("--gpus 1", AWAIT_GO);
    let load = eventually("its workers' memory", || {
        Some(site.get("/nodes/n1/load")).filter(|it| it["now"]["memory"].as_f64() > Some(0.0))
    });
    assert!(["gpu_load", "disk_used", "sent"].iter().all(|name| load["now"][name].is_null()), "{load}");
    assert_says(&load["unmeasured"].to_string(), &["pretend"]);
}

#[test]
#[ignore = "needs Prometheus"]
fn prometheus_scrapes_with_its_own_token_and_answers_every_shipped_query() {
    let promtool = |words: &str, input: std::process::Stdio| {
        let said = Command::new("promtool").args(words.split(' ')).current_dir(SHIPPED).stdin(input).output();
        let said = Said::from(said.unwrap());
        assert_eq!(said.code, 0, "promtool {words}: {}{}", said.out, said.err);
    };
    promtool("check rules alerts.yaml", std::process::Stdio::null());
    promtool("test rules alerts.test.yaml", std::process::Stdio::null());

    let (mut site, token) = (crate::gpus::site_with_gpus(), "only-for-the-metrics-0123456789abcdef");
    site.write("token", token);
    site.crash();
    site.serve_flags += "--metrics-token-file token";
    site.start();
    let url = site.info().unwrap().url;
    site.allot("user create alice -w default --account '' --shared-account");
    let users = site.allot("token create --user alice");
    let status = |path: &str, token: &str| answer(http().get(format!("{url}{path}")).bearer_auth(token.trim())).0;
    assert_eq!(
        [status("/metrics", &users), status("/metrics", "none"), status("/api/v1/jobs", token)],
        [403, 401, 401]
    );

    let prometheus = Prometheus::scraping(&site, url.strip_prefix("http://").unwrap(), token);
    let series =
        || http().get(format!("{url}/metrics")).bearer_auth(token).send().unwrap().text().unwrap().lines().count();
    await_gpu_load(&site);
    let before = series();
    for name in ["a", "b", "c"] {
        site.await_state(&site.submit(&format!("--name {name} --cpus 0.1"), "true"), "succeeded");
    }
    prometheus.await_value(r#"allot_jobs_ended_total{state="succeeded"} == 3"#);
    assert_eq!(prometheus.await_value("allot_queue_gpu_load_percent"), "90");
    assert!(series() <= before, "jobs add no series");

    let read = |name| std::fs::read_to_string(format!("{SHIPPED}/{name}")).unwrap();
    let dashboard: Value = serde_json::from_str(&read("grafana.json")).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        for query in crate::site::each(&panel["targets"], "expr") {
            prometheus.await_value(&query.replace("$allocation", ".*").replace("$__rate_interval", "1m"));
        }
    }
    let alerts = read("alerts.yaml");
    let words = alerts.split(|it: char| it != '_' && !it.is_ascii_alphanumeric());
    words.filter(|word| word.starts_with("allot_")).for_each(|metric| _ = prometheus.await_value(metric));
}
