//! What each user sees, tokens, logins and the record of changes.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use serde_json::json;

use super::{Teams, each};
use crate::site::{AWAIT_GO, Said, assert_says, eventually};

#[test]
fn of_another_teams_work_a_member_sees_only_size_and_priority() {
    let teams = Teams::new();
    let theirs =
        teams.submit("bob", "--name hush --description hush --gpus 2 -p high", &format!("echo hush; {AWAIT_GO}"));
    let own = teams.submit("alice", "--gpus 1", "true");
    teams.site.await_state(&theirs, "running");

    assert_eq!(each(&teams.json("amir", "jobs"), "id"), [&*own]);
    assert_eq!(each(&teams.json("pat", "jobs"), "id"), [theirs.clone(), own.clone()]);
    assert_eq!(teams.json("quinn", "jobs"), json!([]));
    let why = teams.allot("alice", &format!("why {own}"));
    assert_says(&why, &[&format!("job {theirs} of another team is running at priority high: 1 worker; GPUs 2")]);
    let mut seen =
        why + &teams.refusal("alice", &format!("logs {theirs}")) + &teams.refusal("alice", &format!("cancel {theirs}"));
    let views =
        ["allocation list", "queue list", "node list", "workspace list", "usage", "usage --by user", "token list"];
    for words in views.map(str::to_owned).into_iter().chain([format!("status {theirs}"), format!("status {own}")]) {
        seen += &teams.json("alice", &words).to_string();
    }
    for secret in ["hush", "bob", "speech", "ads", "sales", "n-3"] {
        assert!(!seen.contains(secret), "{secret} is in {seen}");
    }
    assert_says(&teams.refusal("carol", &format!("status {theirs}")), &["no job"]);
    assert_says(&teams.refusal("carol", &format!("submit --after {theirs} -- true")), &["no job"]);

    teams.allot("amir", "cancel --all");
    teams.allot("alice", "cancel --all");
    assert_eq!([&theirs, &own].map(|id| teams.site.status(id)["state"].clone()), ["running", "cancelled"]);
}

#[test]
fn a_token_is_kept_as_a_hash_and_ends_when_it_expires_or_is_revoked() {
    let mut teams = Teams::new();
    let made = teams.json("alice", "token create --name ci --expires-in 1h");
    teams.tokens.insert("ci", made["token"].as_str().unwrap().to_owned());
    assert_eq!(teams.json("ci", "token create")["expires_at"], made["expires_at"], "a token cannot outlast its maker");
    teams.tokens.insert("brief", teams.allot("alice", "token create --expires-in 1s"));
    teams.site.crash();
    teams.site.start();

    assert_eq!(teams.json("ci", "whoami")["name"], "alice");
    for file in teams.site.files_in_home() {
        assert!(!String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains(&teams.tokens["ci"]));
    }
    eventually("the token to expire", || teams.attempt("brief", "whoami").err.contains("expired").then_some(()));
    teams.allot("alice", &format!("token revoke {}", made["id"].as_str().unwrap()));
    assert_says(&teams.refusal("ci", "jobs"), &["revoked"]);
    teams.site.allot("user delete amir");
    teams.site.allot("user create amir");
    assert_says(&teams.refusal("amir", "jobs"), &["revoked"]);
}

#[test]
fn a_login_is_checked_saved_privately_and_used_until_logout() {
    let teams = Teams::new();
    let elsewhere = |words: &str, input: &str| -> Said {
        let mut command = teams.site.command(words);
        command.env_remove("ALLOT_HOME").env("XDG_CONFIG_HOME", teams.site.path("config"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        child.wait_with_output().unwrap().into()
    };
    let (login, saved) =
        (format!("login {}", teams.site.info().unwrap().url), teams.site.path("config/allot/login.json"));
    assert_says(&elsewhere(&login, "wrong\n").err, &["wrong or revoked"]);
    assert!(!saved.exists());
    assert_says(&elsewhere(&login, &format!(" {}\r\n", teams.tokens["bob"])).out, &["as bob"]);
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(elsewhere("run -- echo hello", "").out, "hello\n");
    assert_eq!(teams.site.status("1")["user"], "bob");
    assert_eq!((elsewhere("logout", "").code, saved.exists()), (0, false));
}

#[test]
fn who_changed_what_is_recorded_and_what_was_refused_is_not() {
    let mut teams = Teams::new();
    let job = teams.submit("alice", "--hold", "true");
    teams.allot("pat", "queue resize production-pipeline --gpus 1");
    teams.refusal("quinn", "queue delete production-pipeline --allocation main");
    teams.allot("pat", &format!("cancel {job}"));
    teams.site.allot("user set alice -w speech");
    teams.site.crash();
    teams.site.start();
    let log = teams.site.allot("audit --user pat");
    assert_says(&log, &["production-pipeline", &format!("cancelled job {job}")]);
    assert_says(&teams.site.allot("audit --limit 1"), &["admin", "set user alice", "workspaces=speech"]);
    assert_eq!(teams.site.json("audit --user quinn"), json!([]));
}

#[test]
fn a_workspace_that_is_made_again_has_none_of_its_old_members() {
    let teams = Teams::new();
    teams.site.allot("workspace delete ads");
    teams.allot("quinn", "workspace bind ads");
    assert_says(&teams.refusal("carol", "submit -w ads -- true"), &["may not use workspace `ads`"]);
}

#[test]
fn a_project_administrator_has_no_hold_on_another_projects_work() {
    let teams = Teams::new();
    assert_says(&teams.refusal("quinn", "workspace bind vision"), &["only other projects have"]);
    teams.site.allot("workspace bind vision --allocation other");
    for words in [
        "workspace set vision --default-allocation other",
        "workspace set vision --notebook-allocation other",
        "notebook rules -w vision --pause-idle 1s",
    ] {
        assert_says(&teams.refusal("quinn", words), &["may not"]);
    }
    teams.site.write("typo.yaml", "allocations: [{name: other, shares: {typo: 1}}]");
    let slips = ["jobs --queue typo", "jobs --allocation typo", "apply -f typo.yaml"]
        .map(|words| teams.refusal("quinn", words));
    let said = slips.concat()
        + &teams.refusal("carol", "submit --allocation typo -- true")
        + &teams.allot("quinn", "queue list");
    assert!(["`main`", "production", "speech"].iter().all(|name| !said.contains(name)), "{said}");
}

#[test]
fn a_project_sees_the_bill_for_its_own_time_and_pays_for_what_it_runs() {
    let teams = Teams::new();
    let job = teams.submit("alice", "--gpus 2", AWAIT_GO);
    teams.site.await_state(&job, "running");
    teams.allot("pat", "queue delete production-pipeline");
    assert_says(&teams.refusal("pat", "allocation resize main --gpus 1"), &["smaller than what runs"]);
    teams.site.write("go", "");
    teams.site.await_state(&job, "succeeded");
    teams.site.allot("allocation set main --project sales");
    assert_eq!(each(&teams.json("pat", "usage --by project"), "name"), ["research"]);
    assert!(each(&teams.json("quinn", "usage --by project"), "name").iter().all(|name| name == "sales"));
    assert_eq!(each(&teams.json("pat", "usage --by user"), "name"), ["alice"]);
    assert_eq!(teams.json("quinn", "usage --by user"), json!([]));

    teams.site.allot("user delete alice");
    assert_says(&teams.site.refusal("user create alice"), &["left jobs"]);
}
