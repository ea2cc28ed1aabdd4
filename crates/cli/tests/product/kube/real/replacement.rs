//! Nodes that are replaced under running jobs.

use serde_json::json;

use super::{Real, mounting};
use crate::site::eventually;

/// Brings back any node that is missing when it is dropped.
struct AllNodes<'a>(&'a Real);

impl Drop for AllNodes<'_> {
    fn drop(&mut self) {
        for node in ["1", "2", "3"] {
            self.0.space.test_cluster("add", node);
        }
    }
}

/// Counts its attempts in a file, which it saves only when it is told to stop.
const SAVER: &str = r#"f=/saves/$ALLOT_JOB_ID.$ALLOT_WORKER; n=$(cat $f || echo 0); trap 'echo $((n + 1)) >$f; exit' TERM
    echo attempt $ALLOT_ATTEMPT runs; until [ -e /saves/go ]; do sleep 0.2; done"#;

#[test]
#[ignore = "needs kubelets"]
fn every_node_is_replaced_under_load_and_no_job_is_lost_and_no_queue_shrinks() {
    let saves = tempfile::tempdir().unwrap();
    let template = mounting(&[(saves.path().to_str().unwrap(), "/saves")]);
    let real = Real::with("", &format!("pod_template: {template}"));
    let (site, space, _all) = (&real.site, &real.space, AllNodes(&real));
    space.test_cluster("remove", "3");
    eventually("two nodes", || (site.column("node list", "name").len() == 2).then_some(()));
    for queue in ["x", "y"] {
        site.allot(&format!("queue create {queue} --gpus 8 --workspace default"));
    }
    let jobs = [real.submit("-q x --gpus 8", SAVER), real.submit("-q y --workers 2 --gpus 4", SAVER)];
    let waiter = real.submit("-q x --gpus 1", "true");
    let await_attempts = || {
        jobs.each_ref().map(|id| {
            let attempts = site.await_state(id, "running")["attempts"].take();
            let (count, workers) = (attempts.as_array().unwrap().len(), if id == &jobs[0] { 1 } else { 2 });
            eventually("its workers", || {
                (site.logs(id).matches(&format!("attempt {count} runs")).count() == workers).then_some(())
            });
            attempts[count - 1]["workers"][0]["node"].as_str().unwrap().to_owned()
        })
    };

    // The second goes with no warning, as a spot instance may.
    for (new, old, is_drained) in [("3", "1", true), ("1", "2", false), ("2", "3", true)] {
        let name = format!("node-{old}");
        let hit = &jobs[await_attempts().iter().position(|node| *node == name).unwrap()];
        let attempts = site.outcomes(hit).len();
        space.test_cluster("add", new);
        if is_drained {
            space.kubectl(&format!("drain {name} --delete-emptydir-data --timeout 60s"));
        }
        space.test_cluster("remove", old);
        eventually("another attempt", || (site.outcomes(hit).len() > attempts).then_some(()));
        assert!(!await_attempts().contains(&name));
        for queue in ["x", "y"] {
            assert_eq!(site.json(&format!("queue show {queue}"))["size"]["gpus"], json!(8.0));
        }
    }

    let saved =
        |id| std::fs::read_to_string(saves.path().join(format!("{id}.0"))).map_or(0, |n| n.trim().parse().unwrap());
    assert_eq!(jobs.iter().map(saved).sum::<u32>(), 2, "each drain lets its job save");
    std::fs::write(saves.path().join("go"), "").unwrap();
    site.allot(&format!("wait {} {waiter}", jobs.join(" ")));
    assert_eq!(jobs.iter().map(|id| site.outcomes(id).len()).sum::<usize>(), 5);
}
