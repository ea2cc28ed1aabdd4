//! What only cgroup v2 has, and the package's units under systemd. These change the machine, so they need the guest.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{
    EAT_100_MIB, Group, assert_enforces, children, group_of, members, serve_in, site_with_one_node, start, within,
};
use crate::site::{AWAIT_GO, Guard, Said, Site, assert_says, eventually};

fn require_guest() {
    assert!(std::env::var_os("ALLOT_TEST_GUEST").is_some(), "this test runs only under scripts/test-guest");
}

#[track_caller]
fn shell(script: &str) -> String {
    let said = Said::from(Command::new("sh").args(["-ec", script]).output().unwrap());
    assert_eq!(said.code, 0, "{script}: {}", said.err);
    said.out.trim().to_owned()
}

#[track_caller]
fn assert_only_counts(site: &Site, cause: &str) {
    let said = site.try_allot(&format!("run --memory 20Mi -- {EAT_100_MIB}"));
    assert_eq!(said.code, 0, "{}", said.err);
    assert_says(&said.err, &["not enforced", cause, "Delegate=yes"]);
}

#[test]
#[ignore = "needs scripts/test-guest"]
fn a_server_in_the_root_cgroup_divides_it_and_stays() {
    require_guest();
    let (root, site) = (Path::new("/sys/fs/cgroup"), site_with_one_node());
    let server = serve_in(root, &site);
    assert_enforces(&site);
    assert!(members(root).contains(&server.0.id()));
}

#[test]
#[ignore = "needs scripts/test-guest"]
fn a_server_that_is_not_alone_moves_nobody_and_says_why_it_only_counts() {
    require_guest();
    let (group, site) = (Group::new("shared"), site_with_one_node());
    let other = Guard(Command::new("sleep").arg("600").spawn().unwrap());
    fs::write(group.0.join("cgroup.procs"), other.0.id().to_string()).unwrap();
    let _server = serve_in(&group.0, &site);
    assert_only_counts(&site, "other processes share");
    assert!(children(&group.0).is_empty());
}

#[test]
#[ignore = "needs scripts/test-guest"]
fn a_server_that_was_given_no_memory_controller_stays_and_says_so() {
    require_guest();
    let (group, site) = (Group::new("undivided"), site_with_one_node());
    let inner = Group::at(group.0.join("inner"));
    let _server = serve_in(&inner.0, &site);
    assert_only_counts(&site, "no memory controller");
    assert!(children(&inner.0).is_empty());
}

#[test]
#[ignore = "needs scripts/test-guest"]
fn a_server_that_is_restarted_in_its_leaf_keeps_its_jobs_and_goes_no_deeper() {
    require_guest();
    let (group, site) = (Group::new("restart"), site_with_one_node());
    let first = serve_in(&group.0, &site);
    let leaf = group_of(first.0.id(), &group.0);
    let id = site.submit("--memory 20Mi", &format!("echo $$ > main; {AWAIT_GO}; exec {EAT_100_MIB}"));
    site.await_pid("main");
    drop(first);
    let _second = serve_in(&leaf, &site);
    assert_enforces(&site);
    site.write("go", "");
    assert_says(&site.await_state(&id, "failed").to_string(), &["ran out of the 20Mi"]);
    assert!(children(&leaf).is_empty());
    assert_eq!(children(&group.0), [leaf]);
}

#[test]
#[ignore = "needs scripts/test-guest"]
fn a_job_that_dies_of_a_limit_above_its_own_is_not_told_to_ask_for_more() {
    require_guest();
    let (group, site) = (Group::new("above"), site_with_one_node());
    let _server = serve_in(&group.0, &site);
    group.limit(200 << 20);
    let eat = "echo 1000 > /proc/self/oom_score_adj; exec dd if=/dev/zero of=/dev/null bs=400M count=1";
    let said = site.try_allot(&format!("run --memory 1Gi -- sh -c '{eat}'"));
    assert_eq!(said.code, 137, "{}", said.err);
    assert!(said.err.contains("SIGKILL") && !said.err.contains("ask for more"), "{}", said.err);
}

#[test]
#[ignore = "needs scripts/test-guest"]
fn a_server_that_is_not_root_divides_a_scope_that_is_delegated_to_it() {
    require_guest();
    let (group, site) = (Group::new("delegated"), site_with_one_node());
    let folder = site.path("..");
    let (scope, folder) = (group.0.display(), folder.display());
    // These are the files that systemd hands over.
    shell(&format!("chown nobody {scope} {scope}/cgroup.procs {scope}/cgroup.subtree_control"));
    shell(&format!("mkdir -m 700 {folder}/home; chown -R nobody {folder}"));
    // The binary is opened first, since its folder may be closed to the account.
    let script = r#"exec setpriv --reuid nobody --regid nogroup --clear-groups /proc/self/fd/3 "$@" 3< "$0""#;
    let mut serve = Command::new("sh");
    serve.args([
        "-c",
        script,
        env!("CARGO_BIN_EXE_allot"),
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--config=cluster.yaml",
    ]);
    serve.current_dir(site.path("")).env("ALLOT_HOME", site.home());
    let _server = start(&site, within(&group.0, &serve));
    assert_enforces(&site);
}

#[test]
#[ignore = "needs scripts/test-guest"]
fn the_packages_units_keep_a_job_and_its_limit_through_a_restart_of_the_server() {
    require_guest();
    let mut site = Site::without_server();
    let units = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/debian");
    shell(&format!(
        "cp '{units}'/*.service '{units}'/*.socket /run/systemd/system
        ln -sf '{}' /usr/bin/allot
        rm -rf /etc/default/allot /var/lib/allot
        systemctl daemon-reload
        systemctl start allot",
        env!("CARGO_BIN_EXE_allot"),
    ));
    site.env = vec![("ALLOT_HOME", "/var/lib/allot".into())];
    let id = site.submit("--memory 20Mi", &format!("echo $$ > main; {AWAIT_GO}; exec {EAT_100_MIB}"));
    let main = site.await_pid("main");
    let unit = shell("systemctl show --property ControlGroup --value 'allot-jobs@*'");
    let unit = Path::new("/sys/fs/cgroup").join(unit.trim_start_matches('/'));
    group_of(main, &unit);

    shell("systemctl daemon-reload; systemctl restart allot");
    assert_enforces(&site);
    site.write("go", "");
    assert_says(&site.await_state(&id, "failed").to_string(), &["ran out of the 20Mi"]);
    assert_eq!(site.outcomes(&id).len(), 1);
    eventually("the first unit to go with its last job", || (!unit.exists()).then_some(()));
    shell("systemctl stop allot allot-jobs.socket 'allot-jobs@*'");
}
