//! Budgets on a real server.

use super::Teams;
use crate::site::{AWAIT_GO, assert_says, eventually};

fn apply(teams: &Teams, budgets: &str) {
    teams.site.write("budgets.yaml", &format!("budgets: [{budgets}]"));
    teams.site.allot("apply -f budgets.yaml");
}

#[test]
fn a_spent_budget_holds_new_jobs_through_a_restart_and_stops_none() {
    let mut teams = Teams::new();
    let first = teams.submit("alice", "--gpus 1", AWAIT_GO);
    apply(
        &teams,
        "{user: alice, money: 0.0001, currency: EUR, period: year, when_spent: shared}, {workspace: ads, gpu_hours: 1}",
    );
    eventually("a warning", || {
        teams.attempt("alice", "submit --dry-run -- true").err.contains("has spent").then_some(())
    });
    let second = teams.submit("alice", "--gpus 1", "true");
    teams.site.crash();
    teams.site.start();
    teams.tokens.insert("admin", teams.site.info().unwrap().token);
    assert_eq!(teams.site.status(&second)["reason"]["code"], "over_budget");
    assert_says(&teams.allot("alice", &format!("why {second}")), &["has spent their budget", "only in queue `shared`"]);
    for (user, flags) in [("alice", "--gpus 1 -q shared"), ("alice", ""), ("amir", "--gpus 1")] {
        teams.allot(user, &format!("run {flags} -- true"));
    }
    let usage = teams.allot("alice", "usage");
    assert_says(&usage, &["user alice", "spent: only `shared`"]);
    assert!(!usage.contains("ads") && teams.json("amir", "usage --budgets") == serde_json::json!([]));
    assert_says(&teams.site.allot("audit"), &["user `alice` has spent"]);

    teams.site.write("now.yaml", &teams.site.allot("export"));
    assert_eq!(teams.site.allot("apply -f now.yaml --prune"), "nothing to change\n");
    teams.site.write("more.yaml", "budgets: [{user: alice, money: 1000, currency: EUR, period: year}]");
    assert_eq!(teams.site.json("apply -f more.yaml --dry-run")["started"], serde_json::json!([second]));
    teams.site.allot("apply -f more.yaml");
    teams.site.await_state(&second, "succeeded");
    assert_eq!(teams.site.outcomes(&first), ["running"]);
}

#[test]
fn a_malformed_budget_or_provider_is_refused_with_its_cause() {
    let teams = Teams::new();
    let sso = |keys| format!("sso: {{client_id: a, redirect_url: 'https://allot.example/', {keys}}}");
    for (file, words) in [
        ("budgets: [{gpu_hours: 1}]".to_owned(), "one `workspace` or one `user`"),
        ("budgets: [{user: a, money: 1}]".to_owned(), "`money` and `currency`"),
        ("budgets: [{user: a, money: 1, currency: USD}]".to_owned(), "no allocation has a price in `USD`"),
        ("budgets: [{workspace: vison, gpu_hours: 1}]".to_owned(), "`vision`"),
        ("budgets: [{user: a, gpu_hours: 1}, {user: a, gpu_hours: 2}]".to_owned(), "twice"),
        ("budgets: [{user: a, gpu_hours: 0}]".to_owned(), "is 0"),
        (sso("issuer: 'http://login.example', groups: {}"), "https://"),
        (sso("issuer: 'https://login.example', groups: {a: {workspaces: [vison]}}"), "`vision`"),
    ] {
        teams.site.write("bad.yaml", &file);
        assert_says(&teams.site.refusal("apply -f bad.yaml"), &[words]);
    }
}
