//! A wall clock that is wrong, and then put right.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::site::{AWAIT_GO, ONE_NODE, Site, assert_says};

fn set_offset(site: &Site, offset: &str) {
    site.write("next", offset);
    std::fs::rename(site.path("next"), site.path("clock")).unwrap();
}

fn is_today(moment: &Value) -> bool {
    moment.as_str().unwrap().parse::<Timestamp>().unwrap().duration_until(Timestamp::now()).abs()
        < SignedDuration::from_hours(1)
}

#[test]
#[ignore = "needs libfaketime"]
fn faketime_a_year_ahead_ends_nothing_and_deletes_nothing_and_its_correction_corrects_us() {
    for restarts in [false, true] {
        let mut site = Site::without_server();
        site.configure(&format!("{ONE_NODE}retention: {{jobs: 30d}}"));
        let step = |site: &mut Site, offset| {
            set_offset(site, offset);
            if restarts {
                site.crash();
                site.start_with_faketime("");
            }
        };
        set_offset(&site, "+0");
        site.start_with_faketime("");
        let limited = site.submit("--gpus 4 --time-limit 1h", AWAIT_GO);
        let patient = site.submit("--gpus 8 --max-wait 1h", "true");
        site.await_state(&limited, "running");

        step(&mut site, "+365d");
        site.allot("run --gpus 1 --time-limit 1m -- true");
        site.allot("token create --name early --expires-in 1h");
        assert_eq!([&site.status(&limited)["state"], &site.status(&patient)["state"]], ["running", "pending"]);
        assert_says(&site.allot("doctor"), &["clock has been stepped forward by 365d"]);

        step(&mut site, "+0");
        let brief = site.submit("--time-limit 1s", "sleep 1000");
        assert!(is_today(&site.await_state(&brief, "timed_out")["submitted_at"]));
        assert!(is_today(&site.status(&limited)["attempts"][0]["started_at"]));
        assert!(is_today(&site.json("token list")[0]["created_at"]));
        site.write("go", "");
        site.await_state(&patient, "succeeded");
        let usage = site.json("usage");
        assert!(["gpu_hours", "gpu_hours_used"].iter().all(|key| usage[0][key].as_f64() < Some(8.0)), "{usage}");
    }
}
