//! Applying cluster files, and the commands that edit one thing.

use serde_json::json;

use crate::site::{AWAIT_GO, Site, assert_says, eventually};

const TWO_NODES: &str = "nodes: [{name: n, count: 2, gpus: 8, cpus: 64, memory: 512Gi}]\n";

#[test]
fn with_no_file_the_machine_is_discovered_and_is_allocation_main() {
    let mut site = Site::without_server();
    site.start();
    let node = &site.json("node list")[0];
    assert_eq!(
        (&node["cpus"], &node["pretend"]),
        (&json!(std::thread::available_parallelism().unwrap().get() as f64), &json!(false))
    );
    assert!(node["memory"].as_u64().unwrap() > 100 << 20);
    let main = site.json("allocation show main");
    assert_eq!(
        json!([main["queues"], main["workspaces"], main["owner"]]),
        json!([["default", "shared"], ["default"], "admin"])
    );

    site.write("pretend.yaml", TWO_NODES);
    site.allot("apply -f pretend.yaml");
    assert_eq!(site.json("allocation show main")["nodes"], json!(["n-1", "n-2"]));
    site.write("real.yaml", "allocations: [{name: main}]");
    site.allot("apply -f real.yaml --prune");
    assert_eq!(site.json("allocation show main")["nodes"], json!([node["name"]]));
}

#[test]
fn apply_is_atomic_and_a_dry_run_only_shows_the_difference() {
    let site = Site::with(TWO_NODES);
    let file = |second: &str| {
        format!(
            "allocations: [{{name: main, workspaces: [a], queues: [{{name: p, size: {{gpus: 4}}}}, {{name: q, {second}}}]}}]"
        )
    };
    site.write("bad.yaml", &file("size: {gpus: 13}"));
    site.write("good.yaml", &file("nodes: [n-2]"));
    let before = site.json("queue list");
    assert_says(&site.refusal("apply -f bad.yaml"), &["13 GPUs", "at most 12 GPUs"]);
    assert_says(&site.allot("apply -f good.yaml --dry-run"), &["add queue `q`", "add workspace `a`", "dry run"]);
    assert_eq!((site.json("queue list"), site.column("workspace list", "name")), (before, vec!["default".to_owned()]));
    site.allot("apply -f good.yaml");
    assert_eq!(site.column("queue list", "size/gpus"), ["4.0", "4.0", "8.0", "16.0"]);
    assert_eq!(site.allot("apply -f good.yaml"), "nothing to change\n");
}

#[test]
fn a_queue_is_created_lends_is_resized_and_is_deleted() {
    let site = Site::with(TWO_NODES);
    site.allot("queue create prod --gpus 12 --workspaces default --max-grace 5s");
    assert_says(&site.refusal("queue create prod --gpus 1"), &["exists already"]);
    let own = site.submit("--queue prod --gpus 8", AWAIT_GO);
    site.submit("--queue shared --gpus 6", AWAIT_GO);
    let prod = site.json("queue show prod");
    assert_eq!(json!([prod["used"]["gpus"], prod["gpus_lent"], prod["max_grace"]]), json!([8.0, 4.0, 5.0]));
    assert_eq!(site.json("queue show shared")["size"]["gpus"], 8.0);

    site.allot("queue set prod --backfill false");
    assert_eq!(site.json("queue resize prod --nodes n-2 --force --dry-run")["evicted"], json!([own, "2"]));
    assert_says(&site.refusal("queue delete prod"), &["still has work", "--force"]);
    site.allot("queue delete prod --force");
    assert_eq!(site.await_state(&own, "cancelled")["queue"], "prod");
    assert_eq!(site.column("queue list", "name"), ["default", "shared"]);
}

#[test]
fn allocations_come_and_go_and_never_touch_users_files() {
    let site = Site::with(TWO_NODES);
    assert_says(&site.refusal("allocation create side --nodes n-2"), &["never overlap"]);
    site.allot("allocation resize main --gpus 8");
    site.allot("allocation create side --gpus 8 --no-queues --workspaces team --project research");
    assert_eq!(site.allot("run --workspace team --gpus 8 -- sh -c 'echo kept > result; cat result'"), "kept\n");
    assert_says(&site.refusal("submit --workspace team --priority high -- true"), &["no priorities"]);
    site.allot("allocation set side --queues on");
    site.allot("run --workspace team --priority high -- true");
    site.allot("allocation set side --queues off");
    site.allot("allocation resize side --gpus 2");
    site.allot("allocation dissolve side");
    assert_eq!(
        (site.column("allocation list", "name"), &*site.read("result"), &*site.logs("1")),
        (vec!["main".into()], "kept\n", "kept\n")
    );
    assert_eq!(site.status("1")["allocation"], "side");
}

#[test]
fn a_workspace_is_bound_given_defaults_and_unbound() {
    let site = Site::with(TWO_NODES);
    site.allot("queue create prod --nodes n-2");
    site.allot("workspace create speech");
    assert_says(&site.refusal("submit --workspace speech -- true"), &["bound to no allocation"]);
    site.allot("workspace bind speech --queue prod");
    site.allot("workspace set speech --default-queue prod");
    let [running, waiting] = [(); 2].map(|()| site.submit("--workspace speech --gpus 8", AWAIT_GO));
    assert_eq!(site.column("jobs --workspace speech", "queue"), ["prod", "prod"]);
    site.allot("workspace unbind speech");
    site.write("go", "");
    site.await_state(&running, "succeeded");
    assert_eq!(site.status(&waiting)["reason"]["code"], "held");
    assert_says(&site.refusal("workspace delete speech"), &["still has work"]);
    site.allot("workspace bind speech");
    assert_eq!(site.status(&waiting)["reason"]["code"], "held");
    site.allot("workspace bind speech --queue prod");
    site.await_state(&waiting, "succeeded");
    site.allot("workspace delete speech");
    assert_eq!(site.column("jobs --all --workspace speech", "id").len(), 2);
}

#[test]
fn a_drained_node_stays_drained_across_a_restart() {
    let mut site = Site::new();
    site.await_state(&site.submit("", AWAIT_GO), "running");
    assert_eq!(site.json("node drain n1")["state"], "draining");
    site.crash();
    site.start();
    let waiting = site.submit("", "true");
    assert_says(&site.allot(&format!("why {waiting}")), &["nodes_down", "`n1` (drained)"]);
    site.allot("node undrain n1");
    site.await_state(&waiting, "succeeded");
}

#[test]
fn a_grant_binds_its_workspace_and_the_environment_may_name_one() {
    let mut site = Site::new();
    site.allot("queue create nlp --gpus 1 --workspaces nlp");
    assert_says(&site.refusal("run --queue nlp -- true"), &["several workspaces", "ALLOT_WORKSPACE"]);
    site.env = vec![("ALLOT_WORKSPACE", "nlp".into())];
    site.allot("run --queue nlp -- true");
}

#[test]
fn a_real_job_borrows_is_evicted_and_finishes_in_its_own_queue_across_a_restart() {
    let mut site = Site::with(TWO_NODES);
    site.allot("queue create q --nodes n-1 --workspaces default --borrow true");
    let own = site.submit("--queue q --gpus 8", AWAIT_GO);
    assert_eq!(site.json("submit --dry-run --queue q --gpus 8 --borrow=false -- true")["starts_now"], false);
    let guest = site.submit("--queue q --gpus 8", &format!("echo up; {AWAIT_GO}"));
    site.await_log(&guest, "up");
    site.crash();
    site.start();
    assert_says(&site.allot("jobs"), &["n-2:0-7 (borrowed)"]);
    assert_eq!(site.json("queue show default")["gpus_lent"], 8.0);

    site.await_state(&site.submit("--gpus 8 --priority low", "sleep 1000"), "running");
    site.write("go", "");
    site.allot(&format!("wait {own} {guest}"));
    let attempts = &site.status(&guest)["attempts"];
    let story =
        [0, 1].map(|n| json!([attempts[n]["borrowed"], attempts[n]["outcome"], attempts[n]["workers"][0]["node"]]));
    assert_eq!(story, [json!([true, "preempted", "n-2"]), json!([false, "succeeded", "n-1"])]);
}

#[test]
fn sharing_settings_are_set_by_flags_shown_and_enforced() {
    let site = Site::new();
    let changes = site.allot(
        "queue set default --order fair --shares '{default: {weight: 2}}' --max-time-limit 1h --priorities medium,low",
    );
    assert_says(&changes, &["order was fifo, now fair", "`default` (weight 2", "max_time_limit was none, now 1h"]);
    site.allot("allocation set main --limits '{each_user: {running_gpus: 2, waiting_jobs: 1}}'");
    assert_says(&site.allot("allocation show main"), &["2 GPUs running for each user"]);
    assert_says(&site.allot("queue show default"), &["fair", "7d", "medium, low"]);

    assert_eq!(site.status(&site.submit("--gpus 2", AWAIT_GO))["time_limit"], 3600.0);
    assert_eq!(site.status(&site.submit("--gpus 1", "true"))["reason"]["code"], "limit_reached");
    assert_says(&site.refusal("submit -- true"), &["at most 1 job waiting"]);
    assert_says(&site.refusal("submit --priority high -- true"), &["does not allow priority `high`"]);
    site.allot("allocation set main --limits '{}'");
    site.allot("wait 2");
}

#[test]
fn an_export_applied_to_another_server_exports_the_same() {
    let cluster = "nodes: [{name: n, count: 3, gpus: 8, gpu_model: a100, cpus: 64, memory: 512Gi, labels: {rack: '01', gpus: '8'}}]\n\
        links: [{from: n-1, to: n-2, rtt: 2ms}]\n\
        instance_types: {big: {gpus: 8, memory: 100GB}}\n\
        local: {log_limit: 1Mi}\n\
        kubernetes: {pod_template: {spec: {volumes: [{name: v, emptyDir: {}}]}}}\n\
        workspaces: [{name: a, default_queue: prod}]\n\
        allocations:\n\
        - {name: main, nodes: [n-1, n-2], workspaces: [a, b], order: fair, shares: {a: {weight: 2}}, price: {currency: USD, gpu_hour: 2.5},\n  \
           limits: {each_user: {running_gpus: 4}}, queues: [{name: prod, size: {gpus: 4}, workspaces: [a], max_time_limit: 2h}]}\n\
        - {name: plain, node_selector: {rack: '02'}, workspaces: [c]}\n";
    let exported = Site::with(cluster).allot("export");
    assert_says(&exported, &["memory: 512Gi", "emptyDir: {}", "max_time_limit: 2h", "rack: \"02\""]);
    assert_eq!(Site::with(&exported).allot("export"), exported);
}

#[test]
fn the_cluster_file_is_applied_again_when_it_changes_and_a_bad_one_changes_nothing() {
    let site = Site::with(TWO_NODES);
    site.write("cluster.yaml", "allocations: [{name: main, queus: []}]");
    eventually("the trouble to show", || site.allot("server status").contains("did you mean `queues`?").then_some(()));
    site.write("cluster.yaml", "allocations: [{name: main, queues: [{name: prod, nodes: [n-2]}]}]");
    eventually("the trouble to pass", || (site.json("server status")["troubles"] == json!([])).then_some(()));
    assert_eq!(site.json("queue show prod")["nodes"], json!(["n-2"]));
}
