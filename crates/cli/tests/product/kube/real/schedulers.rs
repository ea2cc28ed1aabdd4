//! Other schedulers' jobs, as pods.

use serde_json::json;

use super::{AWAIT_GO, LINGER, Real};
use crate::schedulers::framework::{Framework, task};
use crate::schedulers::outside::{Outside, on};
use crate::site::{Said, eventually};

#[test]
#[ignore = "needs kubelets"]
fn an_outside_scheduler_a_framework_and_a_master_each_choose_their_pods_nodes() {
    let mut real = Real::without_server("", "");
    real.site.serve_flags += " --planners 2 --mesos-listen 127.0.0.1:0";
    real.site.start();
    let node_of = |id: &str| {
        real.site.await_log(id, "ready\n");
        real.space.get(&format!("pod {}", real.pod(id)))["spec"]["nodeName"].take()
    };

    let own = Outside::new(&real.site, "own");
    let master = real.submit("--scheduler own --master --env KEY=hush", AWAIT_GO);
    // A node that has just joined may be tainted once more.
    let placement = json!({"placements": [on(&master, &["node-3"])]});
    eventually("node-3 to take the master", || (own.results(placement.clone()) == ["started"]).then_some(()));
    assert_eq!(node_of(&master), "node-3");

    let token = real.space.kubectl(&format!(r#"exec {} -- sh -c "{LINGER}echo \$ALLOT_TOKEN""#, real.pod(&master)));
    assert!(!real.space.get("pods").to_string().contains(token.trim()));
    let mut submit = real.site.command("submit --cpus 0.1 --nodes node-2 -- sh -c");
    submit.arg(format!("[ $KEY = hush ] && {{ {AWAIT_GO}; }}"));
    submit.env("ALLOT_URL", real.site.info().unwrap().url).env("ALLOT_TOKEN", token.trim());
    let child = Said::from(submit.output().unwrap()).out.trim().to_owned();
    assert_eq!(node_of(&child), "node-2");
    real.go(&real.pod(&master));
    real.site.await_state(&child, "cancelled");

    let info = json!({"capabilities": [{"type": "GPU_RESOURCES"}], "labels": {"labels": [{"key": "nodes", "value": "node-1"}]}});
    let mut framework = Framework::new(&real.site, "default", info);
    let offer = framework.offer();
    framework.launch(&offer, &[task("t", 0.1, 64, &format!("{LINGER}{AWAIT_GO}"))], 60);
    assert_eq!((framework.update(), node_of("3")), ("t TASK_RUNNING".to_owned(), json!("node-1")));
    real.go(&real.pod("3"));
    assert_eq!(framework.update(), "t TASK_FINISHED");
}
