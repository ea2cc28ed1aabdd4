//! Several servers on one PostgreSQL database, with real processes as jobs.

use std::collections::BTreeSet;
use std::sync::Mutex;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::postgres::Postgres;
use crate::schedulers::framework::{Framework, task};
use crate::site::{AWAIT_GO, ONE_NODE, Site, assert_says, eventually, signal};
use crate::teams::{answer, http};

/// A client that knows both servers. The first leads, and each has a home of its own.
struct Pair {
    client: Site,
    servers: [Site; 2],
    postgres: Postgres,
}

impl Pair {
    fn new() -> Pair {
        let (postgres, url) = Postgres::up();
        let servers = [(); 2].map(|()| {
            let mut site = Site::without_server();
            site.env.push(("ALLOT_DATABASE", url.clone().into()));
            site.configure(ONE_NODE);
            site.serve_flags += " --mesos-listen 127.0.0.1:0";
            site.start();
            site
        });
        let (mut client, [first, second]) =
            (Site::without_server(), servers.each_ref().map(|site| site.info().unwrap()));
        client.env =
            vec![("ALLOT_URL", format!("{},{}", first.url, second.url).into()), ("ALLOT_TOKEN", first.token.into())];
        Pair { client, servers, postgres }
    }

    fn leader(&self) -> Value {
        self.client.json("server status")["pid"].clone()
    }

    /// Submits from three clients at once, and does `harm` in the middle of that. Every submission must go through.
    fn burst(&mut self, harm: impl FnOnce(&mut Site)) {
        let (client, ids) = (&self.client, Mutex::new(Vec::new()));
        let before = client.column("jobs --all", "id").len();
        let submit = || client.submit("", "echo $ALLOT_JOB_ID >> runs");
        std::thread::scope(|scope| {
            (0..3).for_each(|_| {
                _ = scope.spawn(|| std::iter::repeat_with(submit).take(20).for_each(|id| ids.lock().unwrap().push(id)))
            });
            eventually("the burst to be under way", || (ids.lock().unwrap().len() >= 15).then_some(()));
            harm(&mut self.servers[0]);
        });
        let ids = ids.into_inner().unwrap();
        client.allot(&format!("wait {}", ids.join(" ")));
        assert_eq!(client.column("jobs --all", "id").len(), before + 60, "a submission made two jobs");
        self.assert_each_ran_once(&ids);
    }

    fn assert_each_ran_once(&self, ids: &[String]) {
        let runs = self.client.read("runs");
        assert_eq!(runs.lines().collect::<BTreeSet<_>>(), ids.iter().map(String::as_str).collect());
        assert_eq!(runs.lines().count(), 60, "a job ran twice");
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.client.write("go", "");
        self.client.env.clear();
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_leader_killed_in_a_burst_loses_no_job_runs_none_twice_and_clients_ride_through() {
    let mut pair = Pair::new();
    assert_eq!(
        pair.servers[1].json("server status")["pid"],
        pair.servers[0].server_pid(),
        "a standby passes requests on"
    );
    let mut follower = pair.client.spawn(&format!("run -- sh -c 'echo before; {AWAIT_GO}; echo after; exit 3'"), "run");
    pair.client.await_text("run.out", "before");

    pair.burst(Site::crash);
    assert_eq!(pair.leader(), pair.servers[1].server_pid());
    pair.client.write("go", "");
    assert_eq!((follower.exit_code(), &*pair.client.read("run.out")), (Some(3), "before\nafter\n"));
    assert_eq!(pair.client.outcomes("1"), ["failed"]);

    pair.servers[0].start();
    pair.servers[0].allot("server stop");
    assert_eq!(pair.leader(), pair.servers[1].server_pid(), "stopping a standby leaves its leader be");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_leader_that_was_paused_does_nothing_when_it_wakes_but_stand_by() {
    let mut pair = Pair::new();
    pair.burst(|leader| signal(leader.server_pid(), Signal::STOP));
    signal(pair.servers[0].server_pid(), Signal::CONT);
    pair.servers[0].await_text("server.err", "standing by for the leader");
    assert_eq!(pair.servers[0].json("server status")["pid"], pair.servers[1].server_pid());
    pair.assert_each_ran_once(&pair.client.column("jobs --all", "id"));

    pair.servers[1].allot("server stop");
    assert_eq!(pair.client.allot("run -- echo again"), "again\n");
    assert_eq!(pair.leader(), pair.servers[0].server_pid());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_away_fails_writes_clearly_while_jobs_go_on_and_then_all_recovers() {
    let pair = Pair::new();
    let client = &pair.client;
    let running = client.submit("--gpus 8", &format!("echo up > started; {AWAIT_GO}; echo done > ended"));
    let waiting = client.submit("--gpus 8", "echo once >> runs");
    client.await_text("started", "up");

    pair.postgres.run("stop");
    assert_says(&client.refusal("submit -- true"), &["the server's database failed"]);
    assert_says(&client.refusal(&format!("cancel {waiting}")), &["the server's database failed"]);
    client.write("go", "");
    client.await_text("ended", "done");
    eventually("the leader to know that it is cut off", || {
        client.try_allot("server status").err.contains("has not answered for some seconds").then_some(())
    });

    pair.postgres.run("start");
    eventually("the servers to recover", || {
        (client.try_allot(&format!("wait {running} {waiting}")).code == 0).then_some(())
    });
    assert_eq!((client.column("jobs --all", "id").len(), &*client.read("runs")), (2, "once\n"));
    assert_eq!(client.outcomes(&running), ["succeeded"]);
}

#[test]
fn a_database_that_cannot_be_reached_is_named_without_its_password() {
    let site = Site::without_server();
    let said = site.refusal(&format!(
        "serve --listen 127.0.0.1:0 --database 'postgres://me:hush@localhost/jobs?host={}'",
        site.path("").display()
    ));
    assert!(said.contains("cannot use the database `jobs`") && !said.contains("hush"), "{said}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_standby_passes_a_frameworks_stream_on_and_takes_over_its_tasks_and_a_masters_token() {
    let mut pair = Pair::new();
    let (standby, token) = (pair.servers[1].info().unwrap().url, pair.servers[0].info().unwrap().token);
    let mut framework =
        Framework::at(&standby, "default", &token, json!({"capabilities": [{"type": "GPU_RESOURCES"}]}));
    let (offer, script) = (framework.offer(), format!("cd {}; {AWAIT_GO}", pair.client.path("").display()));
    framework.launch(&offer, &[task("t", 1.0, 100, &script)], 60);
    assert_eq!(framework.update(), "t TASK_RUNNING");
    let start_child = format!("ALLOT_URL={standby} {} run -- true", env!("CARGO_BIN_EXE_allot"));
    let master = pair.client.submit("--master", &format!("{AWAIT_GO}; {start_child}"));
    pair.client.await_state(&master, "running");

    pair.servers[0].crash();
    assert_eq!(pair.leader(), pair.servers[1].server_pid());
    pair.client.write("go", "");
    pair.client.allot(&format!("wait 1 {master}"));
    let mut framework = Framework::at(&standby, "default", &token, json!({"id": {"value": framework.id}}));
    assert_eq!([framework.update(), framework.update()], ["t TASK_RUNNING", "t TASK_FINISHED"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_standby_serves_metrics_and_keeps_a_browser_signed_in_when_it_takes_over() {
    let mut pair = Pair::new();
    let (standby, token) = (pair.servers[1].info().unwrap().url, pair.servers[0].info().unwrap().token);
    let metrics = http().get(format!("{standby}/metrics")).bearer_auth(&token).send().unwrap();
    assert_says(&metrics.text().unwrap(), &["allot_engine_up 1"]);
    let signed_in = http().post(format!("{standby}/api/v1/session")).bearer_auth(&token).send().unwrap();
    let cookie = signed_in.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned();
    let proof = signed_in.json::<Value>().unwrap()["proof"].as_str().unwrap().to_owned();

    pair.servers[0].crash();
    assert_eq!(pair.leader(), pair.servers[1].server_pid());
    let history = http().get(format!("{standby}/api/v1/overview/history?allocation=main"));
    let (status, reply) = answer(history.header("cookie", cookie).header("allot-proof", proof));
    assert_eq!(status, 200, "{reply}");
}
