//! The ML Space API, by plain requests.

use serde_json::{Value, json};

use super::{Teams, answer, each};
use crate::site::{Site, assert_says};

const TRAIN: &str = "import os, sys, time
ranks = ' '.join(os.environ[name] for name in ['RANK', 'WORLD_SIZE', 'OMPI_COMM_WORLD_RANK'])
os.write(1, f'{sys.argv[1:]} {ranks}\\n'.encode())
while 'HOLD' in os.environ and not os.path.exists(os.environ['HOLD']): time.sleep(0.02)
";

impl Teams {
    fn ml(&self, user: &str, line: &str, body: impl ToString) -> (u16, Value) {
        let workspace = if user == "bob" { "speech" } else { "vision" };
        let request = self.anonymous(&line.replace(' ', " /public/v2")).body(body.to_string());
        answer(request.header("X-Workspace-Id", workspace).header("X-Api-Key", &self.tokens[user]))
    }

    #[track_caller]
    fn ml_ok(&self, user: &str, line: &str, body: impl ToString) -> Value {
        let (status, reply) = self.ml(user, line, body);
        assert_eq!(status, 200, "{line}: {reply}");
        reply
    }

    /// The vendor's example, with some fields changed.
    fn example(&self, changes: Value) -> Value {
        // A job that is starting would find the script empty while it was written again.
        if !self.site.path("vision/train.py").exists() {
            self.site.write("vision/train.py", TRAIN);
        }
        let mut job = json!({
            "script": self.site.path("vision/train.py"),
            "base_image": "registry.example/torch:2",
            "region": "SR006",
            "instance_type": "a100.1gpu.8C.243G",
            "type": "pytorch2",
            "n_workers": 1,
            "job_desc": "an example",
        });
        job.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        job
    }

    #[track_caller]
    fn ml_submit(&self, user: &str, changes: Value) -> String {
        self.ml_ok(user, "POST /jobs", self.example(changes))["job_name"].as_str().unwrap().to_owned()
    }

    /// The lines of a job that succeeds, in order.
    #[track_caller]
    fn ml_run(&self, changes: Value) -> Vec<String> {
        let id = self.ml_submit("alice", changes);
        assert_eq!(self.site.try_allot(&format!("wait {id}")).code, 0, "{}", self.site.logs(&id));
        let log = self.anonymous(&format!("GET /public/v2/jobs/{id}/logs")).bearer_auth(&self.tokens["alice"]);
        let mut lines: Vec<String> = log.send().unwrap().text().unwrap().lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }
}

/// With a `python3` that every account can run.
fn teams() -> Teams {
    let mut site = Site::without_server();
    site.env = vec![("PATH", "/usr/bin:/bin".into())];
    Teams::on(site, "")
}

#[test]
#[ignore = "needs Python"]
fn python_jobs_of_the_vendors_three_examples_go_where_they_say() {
    let teams = teams();
    let (site, hold) = (&teams.site, json!({"HOLD": teams.site.path("go")}));
    let place = |id: &str, state| {
        let job = site.await_state(id, state);
        json!([job["queue"], job["priority"], job["attempts"][0]["workers"][0]["node"]])
    };
    let plain = teams.ml_submit("alice", json!({}));
    assert_eq!(place(&plain, "succeeded"), json!(["default", "medium", "n-1"]));
    assert_says(&site.status(&plain)["warnings"].to_string(), &["runs on the host"]);

    let filler = teams.ml_submit("alice", json!({"n_workers": 2, "env_variables": hold}));
    let guest = teams
        .ml_submit("alice", json!({"queue_name": "shared", "priority_class": "shared-low", "env_variables": hold}));
    assert_eq!(place(&guest, "running"), json!(["shared", "shared-low", "n-2"]));

    let urgent = json!({"queue_name": "production-pipeline", "priority_class": "high", "n_workers": 2});
    let (status, refusal) = teams.ml("alice", "POST /jobs", teams.example(urgent.clone()));
    assert_eq!((status, &refusal["error_code"]), (403, &json!(403)));
    assert_says(refusal["error_message"].as_str().unwrap(), &["not been granted queue `production-pipeline`"]);
    let granted = teams.ml_submit("bob", urgent);
    assert_eq!(place(&granted, "succeeded"), json!(["production-pipeline", "high", "n-2"]));

    let get = |path: &str| teams.ml_ok("alice", &format!("GET /jobs/{path}"), "");
    assert_eq!(get(&guest)["status"], "terminated");
    let evictor = &get(&format!("{guest}/preemptors"))["preemptors"][0];
    assert_eq!(json!([evictor["name"], evictor["priority"]]), json!([granted, "high"]));
    assert_eq!(get(&format!("{filler}/nodes")), json!({"node_names": ["n-1"]}));
    let params = get(&format!("{filler}/params"));
    assert_eq!(
        json!([params["n_workers"], params["type"], params["env_variables"]]),
        json!([2, "pytorch2", {"HOLD": "***"}])
    );

    for (body, place) in [
        ("{\n \"script\": \"a\",\n}", "line 3, column 1"),
        ("{\"script\": \"a\" \"type\": \"b\"}", "line 1, column 16"),
    ] {
        let (status, refusal) = teams.ml("alice", "POST /jobs", body);
        assert_eq!(status, 400);
        assert_says(refusal["error_message"].as_str().unwrap(), &[place]);
    }
}

#[test]
#[ignore = "needs Python and Open MPI"]
fn python_scripts_get_the_launcher_of_their_type() {
    let teams = teams();
    let script = "/home/jovyan/train.py --in '/home/jovyan/a b'";
    let both =
        teams.ml_run(json!({"script": script, "n_workers": 2, "processes_per_worker": 2, "flags": {"x": "$(id); y"}}));
    let arguments = format!("'--in', '{}/a b', '--x=$(id); y'", teams.site.path("vision").display());
    assert_eq!(
        both,
        [(0, 0), (0, 2), (1, 1), (1, 3)]
            .map(|(local, rank)| format!("[{arguments}, '--local_rank={local}'] {rank} 4 {rank}"))
    );
    assert_eq!(teams.ml_run(json!({"instance_type": "a100.2gpu", "pytorch_use_env": true})), ["[] 0 2 0", "[] 1 2 1"]);
    // Here only mpirun sets the last.
    assert_eq!(teams.ml_run(json!({"type": "horovod", "processes_per_worker": 2})), ["[] 0 2 0", "[] 1 2 1"]);
    let line = json!({"type": "binary", "script": "ls train.py && echo $A $B", "env_variables": {"A": 1.5, "B": true}, "flags": {"c": 1}});
    assert_eq!(teams.ml_run(line), ["1.5 True --c=1", "train.py"]);

    let elastic = teams.example(json!({"type": "pytorch_elastic", "n_workers": 2, "elastic_min_workers": 1, "tmp_storage": "big", "internet": false}));
    let reply = teams.ml_ok("alice", "POST /jobs", elastic);
    assert_says(&reply["warnings"].to_string(), &["full size of 2 workers", "`tmp_storage` has no effect"]);
    assert_eq!(reply["warnings"].as_array().unwrap().len(), 4);
    assert_says(
        &teams.site.status(reply["job_name"].as_str().unwrap())["command"].to_string(),
        &[r#"["torchrun","--nproc_per_node","1""#],
    );
    for bad in [
        json!({"exclude_nodes": ["n-1"]}),
        json!({"include_nodes": "n-1"}),
        json!({"type": "spark"}),
        json!({"script": "'"}),
        json!({"stop_timer": -1}),
    ] {
        assert_eq!(teams.ml("alice", "POST /jobs", teams.example(bad)).0, 400);
    }
}

#[test]
fn one_process_that_fails_ends_its_worker_but_all_have_their_grace_when_it_is_stopped() {
    let teams = teams();
    let several =
        |script: &str| teams.ml_submit("alice", json!({"type": "binary", "processes_per_worker": 2, "script": script}));
    let failing = several("[ $RANK = 0 ] || exit 7; sleep 600");
    assert_eq!(teams.site.await_state(&failing, "failed")["exit_code"], 7);

    let save = "until [ -e ../go ]; do sleep 0.02; done; echo saved; exit";
    let saving = several(&format!(
        "trap '[ $RANK = 0 ] || {{ echo gone; exit 1; }}; {save}' TERM; echo up $RANK; while :; do sleep 0.05; done"
    ));
    ["up 0", "up 1"].into_iter().for_each(|line| teams.site.await_log(&saving, line));
    teams.ml_ok("alice", &format!("DELETE /jobs/{saving}"), "");
    teams.site.await_log(&saving, "gone");
    teams.site.try_allot(&format!("wait {saving} --timeout 3s"));
    teams.site.write("go", "");
    teams.site.await_state(&saving, "cancelled");
    assert_says(&teams.site.logs(&saving), &["saved"]);
}

#[test]
fn a_job_whose_log_falls_silent_is_ended_or_run_again() {
    let teams = teams();
    let watched = |action, script| {
        teams.ml_submit("alice", json!({"type": "binary", "instance_type": "free.0gpu", "script": script, "health_params": {"log_period": 0.05, "action": action}}))
    };
    let chatty = watched("delete", "until [ -e ../go ]; do echo on; sleep 0.1; done");
    let (hung, once) =
        (watched("delete", "echo a; sleep 600"), watched("restart", "[ $ALLOT_ATTEMPT = 2 ] || sleep 600"));
    teams.site.try_allot(&format!("wait {hung}"));
    let status = teams.ml_ok("alice", &format!("GET /jobs/{hung}"), "");
    assert_eq!(status["status"], "failed");
    assert_says(status["reason"].as_str().unwrap(), &["printed nothing for 3s"]);
    teams.site.await_state(&once, "succeeded");
    assert_eq!((teams.site.outcomes(&once).len(), teams.site.outcomes(&chatty)), (2, vec!["running".to_owned()]));
}

#[test]
fn a_queue_is_made_filled_granted_and_deleted_by_its_routes() {
    let teams = teams();
    let (site, get) = (&teams.site, |user, path: &str| teams.ml_ok(user, &format!("GET {path}"), ""));
    let allocation = get("pat", "/allocations/")[0]["id"].clone();
    let vision = json!({"id": get("pat", "/workspaces/v3/vision")["id"], "type": "workspace"});
    let made =
        teams.ml_ok("pat", "POST /queues/", json!({"name": "lab", "description": "=1", "allocation_id": allocation}));
    let queue = format!("/queues/{}", made["id"].as_str().unwrap());

    let victim = teams.submit("bob", "--gpus 1 --on-preempt end", "sleep 600");
    site.await_state(&victim, "running");
    teams.ml_ok("pat", &format!("POST {queue}/nodes"), json!({"nodes": ["n-1"], "force_withdrawal": true}));
    site.await_state(&victim, "preempted");
    teams.ml_ok("pat", &format!("POST {queue}/assign"), json!({"org_structure": vision}));
    teams.ml_ok("pat", &format!("POST {queue}/workspaces/assign"), json!({"workspace_ids": ["speech"]}));
    teams.ml_ok("pat", &format!("POST {queue}/defaults"), json!({"org_structure": vision, "default_for": "job"}));
    let shown = get("alice", &queue);
    assert_eq!(json!([shown["description"], shown["type"], shown["nodes"]]), json!(["=1", "custom", ["n-1"]]));
    assert_eq!(get("alice", "/queues/defaults?allocation_id=main")[0]["queue"]["name"], "lab");
    assert_eq!(teams.ml("pat", &format!("PUT {queue}"), json!({"name": "other"})).0, 400);

    let running = teams.submit("alice", "--gpus 2 -p high", "sleep 600");
    let waiting = [("bob", "medium"), ("alice", "medium"), ("alice", "high")]
        .map(|(user, it)| teams.submit(user, &format!("-q lab --gpus 1 -p {it}"), "true"));
    let line = &get("alice", &format!("{queue}/awaiting-launch-resources?priority=medium&limit=10&offset=0"))["items"];
    assert_eq!(
        [each(line, "name"), each(line, "author"), each(line, "launch_order")],
        [[&*waiting[0], &waiting[1]], ["", "alice"], ["2", "3"]]
    );
    assert_eq!(each(&get("alice", &format!("{queue}/pods"))["pods"], "job_name"), [running]);
    assert_eq!(get("bob", &format!("{queue}/jobs"))["jobs"].as_array().unwrap().len(), 1);
    assert_eq!(get("alice", "/allocations/main")["resources"]["gpu"]["available"], 2.0);
    assert_eq!(get("alice", "/allocations/main/nodes")["nodes"][0]["queue"]["name"], "lab");

    assert_eq!(teams.ml("pat", &format!("DELETE {queue}"), "").0, 409);
    site.allot("cancel --all");
    site.try_allot("wait 2");
    teams.ml_ok("pat", &format!("DELETE {queue}"), "");
    assert_eq!(site.json("queue show default --allocation main")["nodes"], json!(["n-1"]));
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_processes_of_each_type_find_each_other() {
    let teams = teams();
    let script = "import torch, torch.distributed as all\nall.init_process_group('gloo')\nones = torch.ones(1)\nall.all_reduce(ones)\nassert ones == 4\nall.destroy_process_group()";
    teams.site.write("vision/sum.py", script);
    let path = crate::training::environment().join("bin").display().to_string();
    for kind in ["pytorch", "pytorch2", "torchrun", "pytorch_elastic"] {
        let variables = json!({"PATH": format!("{path}:/usr/bin:/bin")});
        let id = teams.ml_submit("admin", json!({"type": kind, "script": "sum.py", "n_workers": 2, "processes_per_worker": 2, "env_variables": variables}));
        assert_eq!(teams.site.try_allot(&format!("wait {id}")).code, 0, "{kind}: {}", teams.site.logs(&id));
    }
}
