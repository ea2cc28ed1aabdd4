//! Queues of one name in two allocations, bindings that come and go, and capacity that moves.

use serde_json::json;

use crate::site::{AWAIT_GO, Site};

const CLUSTER: &str = "
nodes: [{name: n, count: 2, gpus: 8}]
allocations:
  - {name: east, nodes: [n-1], workspaces: [a], queues: [{name: lab, size: {gpus: 4}, workspaces: [a]}]}
  - {name: west, nodes: [n-2], workspaces: [b], queues: [{name: lab, size: {gpus: 4}, workspaces: [b]}]}
workspaces: [{name: a, default_queue: lab}]";

#[test]
fn a_queue_is_known_by_its_allocation_too() {
    let site = Site::with(CLUSTER);
    let goes_to = |flags: &str| {
        let job = site.json(&format!("submit --dry-run -w a {flags} -- true"));
        format!("{}/{}", job["allocation"].as_str().unwrap(), job["queue"].as_str().unwrap())
    };
    site.allot("workspace bind a --allocation west");
    assert_eq!([goes_to(""), goes_to("--allocation west")], ["east/lab", "west/default"]);
    assert_eq!(site.json("workspace list")[0]["grants"], json!([{"allocation": "east", "queue": "lab"}]));
    site.allot("queue delete lab --allocation east");
    assert_eq!(goes_to(""), "east/default");

    site.allot("workspace unbind b --allocation west");
    site.allot("workspace bind b --allocation west");
    assert_eq!(site.json("workspace list")[1]["grants"], json!([]));
}

#[test]
fn a_forced_resize_takes_idle_gpus_before_it_evicts() {
    let site = Site::with("nodes: [{name: n, count: 2, gpus: 8}]");
    site.allot("queue create q --gpus 12");
    site.allot("workspace bind default --queue q");
    let id = site.submit("--queue q --gpus 4", AWAIT_GO);
    site.await_state(&id, "running");
    assert_eq!(site.json("queue resize q --gpus 8 --force")["evicted"], json!([]));
    assert_eq!(site.json("queue resize q --gpus 4 --force")["evicted"], json!([]));
    assert_eq!(site.json("queue resize q --gpus 2 --force")["evicted"], json!([id]));
}
