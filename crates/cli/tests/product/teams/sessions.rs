//! How a browser is signed in, and what that lets it do.

use reqwest::blocking::RequestBuilder;

use super::{Teams, answer};
use crate::site::assert_says;

struct Browser {
    cookie: String,
    proof: String,
}

impl Browser {
    fn signed_in(teams: &Teams, secret: &str) -> Browser {
        let response = teams.anonymous("POST /api/v1/session").bearer_auth(secret).send().unwrap();
        let cookie = response.headers()["set-cookie"].to_str().unwrap().to_owned();
        assert_says(&cookie, &["HttpOnly", "SameSite=Strict"]);
        let proof = response.json::<serde_json::Value>().unwrap()["proof"].as_str().unwrap().to_owned();
        Browser { cookie: cookie.split(';').next().unwrap().to_owned(), proof }
    }

    fn asks(&self, teams: &Teams, line: &str) -> u16 {
        status(teams.anonymous(line).header("cookie", &self.cookie).header("allot-proof", &self.proof).body("{}"))
    }
}

fn status(request: RequestBuilder) -> u16 {
    answer(request).0
}

const ME: &str = "GET /api/v1/me";

#[test]
fn a_session_needs_both_its_secrets_and_gives_no_more_than_its_token() {
    let teams = Teams::new();
    let [alice, bob] = ["alice", "bob"].map(|user| Browser::signed_in(&teams, &teams.tokens[user]));
    assert_eq!(alice.asks(&teams, ME), 200);
    // The first is all that another site can have a browser send.
    let forged = [
        teams.anonymous("POST /api/v1/jobs").header("cookie", &alice.cookie).body(r#"{"command": "true"}"#),
        teams.anonymous(ME).header("allot-proof", &alice.proof),
        teams.anonymous(ME).header("cookie", &alice.cookie).header("allot-proof", &bob.proof),
        teams.anonymous(ME).bearer_auth(&alice.proof),
    ];
    assert_eq!(forged.map(status), [401; 4]);
    let preflight = teams.anonymous("OPTIONS /api/v1/jobs").header("origin", "http://other.localhost").send().unwrap();
    assert!(!preflight.headers().contains_key("access-control-allow-origin"));
    let beyond = ["GET /api/v1/users", "POST /api/v1/tokens", "POST /api/v1/tickets", "POST /api/v1/session"];
    assert_eq!(beyond.map(|line| alice.asks(&teams, line)), [403; 4]);
    let page = teams.anonymous("GET /").send().unwrap();
    assert_says(page.headers()["content-security-policy"].to_str().unwrap(), &["default-src 'none'"]);
}

#[test]
fn a_session_outlasts_a_restart_and_ends_with_its_token_or_on_signing_out() {
    let mut teams = Teams::new();
    let token = teams.json("alice", "token create");
    let link = teams.site.command("dashboard").env("ALLOT_TOKEN", token["token"].as_str().unwrap()).output().unwrap();
    let link = String::from_utf8(link.stdout).unwrap();
    let ticket = link.trim().split_once("/#/enter/").unwrap().1;
    assert_eq!(status(teams.anonymous(ME).bearer_auth(ticket)), 401, "a ticket only signs in");
    let [linked, pasted] = [ticket, &teams.tokens["alice"]].map(|secret| Browser::signed_in(&teams, secret));
    assert_eq!(status(teams.anonymous("POST /api/v1/session").bearer_auth(ticket)), 401, "a ticket is good once");

    teams.site.crash();
    teams.site.start();
    let both = || [&linked, &pasted].map(|browser| browser.asks(&teams, ME));
    assert_eq!(both(), [200, 200]);
    teams.allot("alice", &format!("token revoke {}", token["id"].as_str().unwrap()));
    assert_eq!(both(), [401, 200]);
    assert_eq!(pasted.asks(&teams, "DELETE /api/v1/session"), 204);
    assert_eq!(both(), [401, 401]);
}
