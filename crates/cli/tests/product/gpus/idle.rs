//! GPUs that are held and do nothing.

use super::{a100s, hold, site_with};
use crate::site::{assert_says, eventually};

#[test]
fn a_job_whose_gpus_are_all_idle_is_warned_and_then_stopped_and_the_hours_are_its_users() {
    let site = site_with(&a100s(4));
    site.write("load", "1 1\n");
    let (half_busy, _) = hold(&site, "--gpus 2 --max-idle 2s");
    let (unwatched, _) = hold(&site, "--gpus 0.5");
    let said = site.try_allot("run --gpus 1 --cpus 0.1 --max-idle 12s -- sleep 600");
    assert_says(&said.err, &["stay so for 3s more", "timed_out", "`max_idle`"]);
    let events = site.allot("events --job 3");
    assert!(events.find("running; its GPUs have done nothing").unwrap() < events.find("stopping").unwrap());
    assert_eq!([site.outcomes(&half_busy), site.outcomes(&unwatched)], [["running"], ["running"]]);

    site.allot("allocation set main --max-idle 2s");
    site.await_state(&unwatched, "timed_out");
    let events = site.allot(&format!("events --job {unwatched}"));
    assert!(events.find("have done nothing").unwrap() < events.find("stopping").unwrap());
    site.write("go", "");
    site.await_state(&half_busy, "succeeded");
    let wasted =
        |row: &serde_json::Value| row["gpu_hours_wasted"].as_f64().unwrap() / row["gpu_hours_used"].as_f64().unwrap();
    // Of 3.5 GPUs, 2.5 were idle, and a job's first seconds are not seen.
    assert!((0.3..0.72).contains(&wasted(&site.json("usage --by user")[0])));
    eventually("the ledger", || (site.sql("SELECT 1 FROM ledger WHERE wasted > 0") > 0).then_some(()));
    assert_says(&site.refusal("submit --max-idle 1h -- true"), &["has none", "max_silence"]);
}
