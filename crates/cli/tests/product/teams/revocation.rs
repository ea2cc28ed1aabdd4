//! Access that has been taken away is gone, in every form.

use std::io::Read;

use serde_json::json;

use super::Teams;
use crate::site::{AWAIT_GO, assert_says, each};

#[test]
fn revoking_a_token_revokes_those_that_were_made_with_it() {
    let mut teams = Teams::new();
    let child = teams.allot("alice", "token create");
    teams.tokens.insert("child", child);
    let grandchild = teams.allot("child", "token create");
    teams.tokens.insert("grandchild", grandchild);
    let other = teams.allot("admin", "token create --user alice");
    teams.tokens.insert("other", other);
    let first = each(&teams.json("alice", "token list"), "id").remove(0);
    assert_eq!(teams.json("admin", &format!("token revoke {first}"))["revoked_with_it"], 2);
    ["alice", "child", "grandchild"]
        .into_iter()
        .for_each(|name| assert_says(&teams.refusal(name, "jobs"), &["revoked"]));
    teams.allot("other", "jobs");
}

#[test]
fn a_user_who_leaves_a_workspace_can_only_stop_their_jobs_there() {
    let teams = Teams::new();
    let as_alice = |line: &str| teams.anonymous(line).bearer_auth(&teams.tokens["alice"]);
    let shell = super::answer(as_alice("POST /api/v1/jobs").json(&json!({"command": ["sh"], "pty": true}))).1;
    let (shell, held) = (shell["id"].as_str().unwrap(), teams.submit("alice", "--hold", "true"));
    let teammates = teams.submit("amir", "", &format!("echo public; {AWAIT_GO}; echo private"));
    teams.site.await_log(&teammates, "public");
    teams.site.await_state(shell, "running");
    let mut log = as_alice(&format!("GET /api/v1/jobs/{teammates}/logs?follow=true")).send().unwrap();
    let typing = || as_alice(&format!("POST /api/v1/jobs/{shell}/input")).body("id\n").send().unwrap().status();
    assert_eq!(typing(), 204);

    teams.site.allot("user set alice -w ''");
    teams.site.write("go", "");
    let mut heard = Vec::new();
    assert!(log.read_to_end(&mut heard).is_err() && !String::from_utf8_lossy(&heard).contains("private"));
    assert_eq!(typing(), 403);
    for words in ["release {}", "reprioritise {} high", "resubmit {}"] {
        assert_says(&teams.refusal("alice", &words.replace("{}", &held)), &["while a member"]);
    }
    teams.allot("alice", &format!("cancel {shell} {held}"));
}

#[test]
fn a_project_administrator_is_told_nothing_of_another_projects_allocation() {
    let teams = Teams::new();
    teams.site.allot("workspace bind ads --allocation main");
    assert_eq!(teams.json("admin", "workspace list")[0]["default_allocation"], "other");
    assert!(!teams.allot("pat", "--json workspace list").contains("other"));
    assert!(!teams.refusal("pat", "allocation resize main --nodes n-1,n-2,n-3").contains("other`"));
    assert!(!teams.refusal("pat", "allocation resize main --nodes n-4").contains("n-3"));
}
