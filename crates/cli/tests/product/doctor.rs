//! `allot doctor`. Its findings on damage, full disks, GPUs and Kubernetes are tested beside those.

use crate::site::{Site, assert_says};

#[test]
fn the_doctor_starts_no_server_and_asks_one_that_runs() {
    let mut site = Site::without_server();
    assert_eq!(site.column("doctor", "subject"), ["gpus", "cgroups", "logind", "database", "disk", "server"]);
    assert!(!site.home().exists());
    site.serve_flags = "--database elsewhere.db".to_owned();
    site.start();
    assert_says(&site.allot("doctor"), &["elsewhere.db is in order"]);
}

#[test]
fn what_cannot_be_reached_fails_with_a_remedy() {
    let mut site = Site::without_server();
    let socket = format!("unix://{}", site.path("none.sock").display());
    site.env = vec![("ALLOT_URL", socket.into())];
    let said = site.try_allot("doctor");
    assert_eq!(said.code, 1);
    assert_says(&said.out, &["cannot reach the server", "to mend it: start it"]);
    site.env.clear();
    let said = site.try_allot(&format!("doctor --database postgres:///allot?host={}", site.path("").display()));
    assert_says(&said.out, &["failed", "`allot`", "check that it is up"]);
}
