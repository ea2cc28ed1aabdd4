//! `--planners`.

use crate::site::{AWAIT_GO, Site, assert_says};

#[test]
fn several_planners_place_evict_and_ride_through_a_crash_without_sharing_a_gpu() {
    let mut site = Site::without_server();
    site.configure("nodes: [{name: n1, gpus: 4, cpus: 16}]");
    site.serve_flags += " --planners 4";
    site.start();
    assert_eq!(site.json("server status")["planners"], 4);
    let guest = site.submit("--queue shared --gpus 4", AWAIT_GO);
    site.await_state(&guest, "running");
    assert_eq!(site.json("submit --dry-run --gpus 1 -- true")["victims"][0], guest);
    site.allot("run --gpus 1 --max-wait 0 -- true");
    site.write("go", "");

    let alone = "mkdir gpu$CUDA_VISIBLE_DEVICES && sleep 0.02 && rmdir gpu$CUDA_VISIBLE_DEVICES";
    let arrays = [1, 2, 3].map(|workers| site.submit(&format!("--gpus 1 --workers {workers} --array 0-19"), alone));
    site.crash();
    site.start();
    site.allot(&format!("wait {guest} {}", arrays.join(" ")));
    assert_says(&site.try_allot("serve --planners 0").err, &["planners", "from 1 to 64"]);
}
