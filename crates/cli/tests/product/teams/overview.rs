//! What the dashboard's pages are made from.

use serde_json::{Value, json};

use super::Teams;
use super::bills::{set_clock, start};
use crate::site::{AWAIT_GO, Site, each, eventually};

fn pick(figures: &Value, names: &str) -> Value {
    names.split(' ').map(|name| figures[name].clone()).collect()
}

#[track_caller]
fn await_equal(expected: Value, mut look: impl FnMut() -> Value) {
    let mut last = Value::Null;
    eventually(&expected.to_string(), || {
        let seen = look();
        if seen != last {
            eprintln!("{seen}");
        }
        last = seen;
        (last == expected).then_some(())
    });
}

#[test]
fn the_overview_the_map_and_the_timeline_agree_on_who_holds_and_who_waits() {
    let teams = Teams::new();
    let own = teams.submit("alice", "--gpus 1 --time-limit 1h", AWAIT_GO);
    teams.site.await_state(&own, "running");
    let gang = teams.submit("alice", "--gpus 2 --time-limit 2h", AWAIT_GO);
    let later = teams.submit("amir", "--gpus 2 --time-limit 2h -p low", AWAIT_GO);
    let guest = teams.submit("alice", "--gpus 2 -q shared", AWAIT_GO);
    teams.site.await_state(&guest, "running");
    teams.site.allot("node drain n-3");

    await_equal(json!([[2.0, 1.0, 0.0, 2.0, 4.0], [2.0, 0.0, 2.0, 0.0, 0.0], [0.0, 2.0, 0.0, 0.0, 0.0]]), || {
        let queues = teams.get("bob", "/overview")["allocations"][0]["queues"].take();
        let figures = queues.as_array().unwrap().iter().map(|queue| &queue["figures"]);
        figures.map(|it| pick(it, "gpus gpus_used gpus_lent jobs_waiting gpus_waiting")).collect()
    });
    let main = teams.get("bob", "/overview")["allocations"].take();
    assert_eq!(each(&main, "name"), ["main"]);
    assert_eq!(
        pick(&main[0]["figures"], "gpus gpus_used gpus_reserved gpus_free gpu_load_percent"),
        json!([4.0, 3.0, 1.0, 0.0, null])
    );

    let states = |user| {
        let nodes = teams.get(user, "/map")["groups"][0]["nodes"].take();
        nodes.as_array().unwrap().iter().map(|node| json!(each(&node["gpus"], "state"))).collect::<Value>()
    };
    await_equal(json!([["own", "reserved"], ["borrowed"], ["closed"]]), || states("admin"));
    assert_eq!(states("carol"), json!([["closed"]]));

    // Each takes its turn at the end of the last one's limit.
    await_equal(json!([["1.0", "2.0", "2.0", "0.0"], ["2", "1", "0", "0"]]), || {
        let forecast = teams.get("alice", "/timeline?allocation=main")["forecast"].take();
        json!([each(&forecast, "gpus_used"), each(&forecast, "jobs_waiting")])
    });
    let line = |user| teams.get(user, "/timeline?allocation=main")["line"].take();
    assert_eq!(each(&line("alice"), "id"), [gang, later]);
    assert!(line("alice")[0]["estimated_start"].is_string());
    assert!(!line("bob").to_string().contains("alice"), "{}", line("bob"));
}

#[test]
fn the_name_of_a_dissolved_allocation_gives_no_others_away() {
    let teams = Teams::new();
    teams.allot("olga", "allocation delete main");
    let (status, reply) =
        super::answer(teams.anonymous("GET /api/v1/map?allocation=main").bearer_auth(&teams.tokens["olga"]));
    assert!(status == 404 && !reply.to_string().contains("other"), "{reply}");
}

#[test]
fn jobs_are_found_by_any_text_and_by_their_node_and_a_log_by_its_end() {
    let site = Site::new();
    let names = ["Sweep_1", "sweepy1", "Обучение-50%"];
    let ids = names.map(|name| site.submit(&format!("--name {name}"), "printf 0123456789"));
    ids.iter().for_each(|id| _ = site.await_state(id, "succeeded"));
    let found = |text| site.column(&format!("jobs --all --search {text}"), "name");
    assert_eq!([found("SWEEP"), found("p_"), found("%")], [&names[..2], &names[..1], &names[2..]]);
    assert_eq!(found("оБУЧ"), names[2..]);

    assert!(site.column("jobs --all --node n1", "id").is_empty());
    let running = site.submit("", AWAIT_GO);
    site.await_state(&running, "running");
    assert_eq!(site.column("jobs --all --node n1", "id"), [running]);

    let info = site.info().unwrap();
    let end = super::http().get(format!("{}/api/v1/jobs/{}/logs?tail=3", info.url, ids[0]));
    let end = end.bearer_auth(info.token).send().unwrap();
    assert_eq!(end.headers()["allot-offset"], "7");
    assert_eq!(end.text().unwrap(), "789");
}

#[test]
#[ignore = "needs libfaketime"]
fn faketime_history_is_averaged_survives_a_crash_has_gaps_and_is_forgotten() {
    let mut site = Site::without_server();
    site.configure(crate::site::ONE_NODE);
    set_clock(&site, "03-02 12:00:00");
    start(&mut site);
    let used = |site: &Site, range: &str| {
        let series = site.get(&format!("/overview/history?allocation=main&range={range}"));
        json!(each(&series["points"], "figures/gpus_used"))
    };
    // The monitor looks at the cell when it is asked.
    let at = |site: &Site, clock: &str, gpus: f64| {
        set_clock(site, clock);
        await_equal(json!([true, gpus]), || {
            let it = site.get("/overview");
            json!([it["at"].as_str().unwrap().contains(&clock[6..]), it["allocations"][0]["figures"]["gpus_used"]])
        });
        used(site, "hour");
    };
    at(&site, "03-02 12:00:00", 0.0);
    at(&site, "03-02 12:01:00", 0.0);
    let id = site.submit("--gpus 8", AWAIT_GO);
    site.await_state(&id, "running");
    at(&site, "03-02 12:01:00", 8.0);
    at(&site, "03-02 12:05:00", 8.0);
    assert_eq!(used(&site, "hour"), json!([vec!["0.0"; 4], vec!["8.0"; 16]].concat()));
    assert_eq!([used(&site, "day"), used(&site, "month")], [json!(["6.4"]), json!(["6.4"])]);

    site.crash();
    set_clock(&site, "03-02 12:30:00");
    start(&mut site);
    at(&site, "03-02 12:30:00", 8.0);
    at(&site, "03-02 12:35:00", 8.0);
    assert_eq!([used(&site, "day"), used(&site, "month")], [json!(["6.4", "8.0"]), json!(["7.2"])]);

    at(&site, "04-20 12:00:00", 8.0);
    at(&site, "04-20 12:05:00", 8.0);
    assert_eq!(used(&site, "month"), json!(["8.0"]));
    assert_eq!(site.sql("SELECT DISTINCT step, start FROM series"), 20 + 1 + 1);
}
