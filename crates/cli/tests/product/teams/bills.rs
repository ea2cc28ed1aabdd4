//! Bills and use, on a server whose clock the test sets.

use serde_json::{Value, json};

use crate::site::{AWAIT_GO, Site, assert_says, eventually};

const CLUSTER: &str = "
nodes: [{name: n, count: 2, gpus: 8, cpus: 64}]
allocations:
  - name: main
    size: {gpus: 8}
    project: 1e5
    price: {currency: USD, gpu_hour: 2.35, cpu_hour: 0.013}
    workspaces: [vision, speech]
    queues: []
";

pub fn set_clock(site: &Site, moment: &str) {
    site.write("next", &format!("2026-{moment}\n"));
    std::fs::rename(site.path("next"), site.path("clock")).unwrap();
}

/// On a clock by which time really passes when it is set.
pub fn start(site: &mut Site) {
    site.write("clock.c", include_str!("clock.c"));
    let mut compiler = std::process::Command::new("cc");
    assert!(
        compiler
            .args(["-shared", "-fPIC", "-o", "clock.so", "clock.c"])
            .current_dir(site.path(""))
            .status()
            .unwrap()
            .success()
    );
    site.start_with_faketime(site.path("clock.so").to_str().unwrap());
}

fn hours(row: &Value) -> Value {
    ["", "_used", "_idle", "_lent", "_borrowed", "_lost"]
        .iter()
        .map(|kind| row[format!("gpu_hours{kind}")].clone())
        .collect()
}

#[test]
#[ignore = "needs libfaketime"]
fn faketime_month_with_two_resizes_and_a_restart_is_billed_to_the_unit() {
    let mut site = Site::without_server();
    site.configure(CLUSTER);
    set_clock(&site, "02-27 12:00:00");
    start(&mut site);

    set_clock(&site, "03-02 00:00:00");
    let guest = site.submit("-w speech -q shared -p shared-low --gpus 6", AWAIT_GO);
    site.await_state(&guest, "running");
    set_clock(&site, "03-02 10:00:00");
    let owner = site.submit("-w vision --gpus 4", AWAIT_GO);
    site.await_state(&owner, "running");
    set_clock(&site, "03-03 10:30:00");
    site.write("go", "");
    site.await_state(&owner, "succeeded");
    let by_team = |site: &Site, period: &str| {
        let rows = site.json(&format!("usage --by workspace {period}"));
        json!([rows[0]["gpu_hours_used"], rows[1]["gpu_hours_used"]])
    };
    assert_eq!(by_team(&site, ""), json!([60.0, 98.0]));
    eventually("ended jobs to enter the ledger", || (site.sql("SELECT id FROM unsettled") == 0).then_some(()));
    assert_eq!(by_team(&site, ""), json!([60.0, 98.0]));

    set_clock(&site, "03-10 06:30:00");
    site.allot("allocation resize main --gpus 12");
    set_clock(&site, "03-15 00:00:00");
    site.crash();
    set_clock(&site, "03-17 00:00:00");
    start(&mut site);
    set_clock(&site, "03-23 18:20:07");
    site.allot("allocation resize main --gpus 4");
    set_clock(&site, "04-03 00:00:00");

    // A GPU with its 8 CPUs costs 2.454 an hour. March had 8 of them for 801,000 s, 12 for 1,165,807 s and 4 for
    // 711,593 s, which is 23,244,056 GPU-seconds: 6,456.682222 hours, and 15,844.6981733 USD.
    let march = "usage --from 2026-03-01 --to 2026-04-01";
    let rows = site.json(&format!("{march} --by project"));
    assert_eq!(
        json!([rows[0]["name"], rows[0]["bill"], rows[0]["currency"], rows[1]]),
        json!(["1e5", "15844.698173", "USD", null])
    );
    assert_eq!(hours(&rows[0]), json!([6456.682222, 158.0, 6298.682222, 60.0, 60.0, 60.0]));
    let queues = site.json(&format!("{march} --by queue"));
    assert_eq!(json!([queues[0]["name"], queues[0]["bill"]]), json!(["main/default", "15844.698173"]));
    let teams = site.json(&format!("{march} --by workspace"));
    assert_eq!(
        json!([hours(&teams[0]), hours(&teams[1])]),
        json!([[null, 60.0, null, null, 60.0, 60.0], [null, 98.0, null, null, 0.0, 0.0]])
    );
    // 24.5 hours of 4 GPUs and a CPU.
    assert_eq!(teams[1]["worth_used"], "230.6185");

    assert_says(
        &site.allot(&format!("{march} --by project --csv")),
        &["name,from,", "\n'1e5,2026-03-01T00:00:00Z,", ",USD,15844.698173,"],
    );
    assert_says(&site.allot(march), &["15844.698173 USD"]);
    // Parts of days at both ends, with a whole day between and without.
    assert_eq!(by_team(&site, "--from 2026-03-01T12:00:00Z --to 2026-03-03T01:00:00Z"), json!([60.0, 60.0]));
    assert_eq!(by_team(&site, "--from 2026-03-02T09:00:00Z --to 2026-03-02T12:00:00Z"), json!([6.0, 8.0]));
    // This month so far: 48 hours of 4.
    assert_eq!(site.json("usage")[0]["bill"], "471.168");
    assert_says(&site.refusal("usage --from 2026-05-01"), &["is empty"]);
}

#[test]
#[ignore = "needs libfaketime"]
fn faketime_gpus_that_a_job_kept_through_a_resize_are_idle_for_nobody() {
    let mut site = Site::without_server();
    site.configure(CLUSTER);
    set_clock(&site, "03-01 00:00:00");
    start(&mut site);
    set_clock(&site, "03-01 10:00:00");
    site.await_state(&site.submit("-w vision --gpus 8", AWAIT_GO), "running");
    site.allot("queue create heir --gpus 8");
    set_clock(&site, "03-01 20:00:00");
    let rows = site.json("usage --by queue");
    assert_eq!(
        json!([hours(&rows[0]), hours(&rows[1])]),
        json!([[80.0, 80.0, 80.0, 0.0, 0.0, 0.0], [80.0, 0.0, 0.0, 0.0, 0.0, 0.0]])
    );
}
