//! Connections that say nothing, a server that says nothing, and replies that would be huge.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::{Value, json};

use crate::site::{Site, assert_says, signal};
use crate::teams::{answer, http};

fn connect(site: &Site, sent: &str) -> TcpStream {
    let mut stream = TcpStream::connect(site.info().unwrap().url.trim_start_matches("http://")).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(sent.as_bytes()).unwrap();
    stream
}

#[test]
fn idle_and_half_sent_connections_are_dropped() {
    let site = Site::new();
    let token = site.info().unwrap().token;
    let half_a_body =
        format!("POST /api/v1/jobs HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: 9\r\n\r\n{{");
    let streams = ["", "GET /hea", "GET /healthz HTTP/1.1\r\n\r\n", &half_a_body].map(|sent| connect(&site, sent));
    let heard = streams.map(|mut stream| {
        let mut heard = String::new();
        stream.read_to_string(&mut heard).expect("the server closes it");
        heard
    });
    assert_says(&heard[2], &["200 OK"]);
    assert_says(&heard[3], &["408", "too_slow"]);
}

#[test]
fn silent_connections_make_way_before_they_use_up_the_descriptors() {
    let site = Site::new();
    let few = Rlimit { current: Some(128), maximum: Some(128) };
    prlimit(Pid::from_raw(site.server_pid() as i32), Resource::Nofile, few).unwrap();
    let silent = Vec::from_iter((0..200).map(|_| connect(&site, "")));
    assert_eq!(site.allot("run -- echo served"), "served\n");
    drop(silent);
}

/// Returns what a command says when it gives up on a paused server.
#[track_caller]
fn error_while_paused(site: &Site, words: &str) -> String {
    signal(site.server_pid(), Signal::STOP);
    let code = site.spawn(words, "client").exit_code();
    signal(site.server_pid(), Signal::CONT);
    assert_eq!(code, Some(1));
    let error = site.read("client.err");
    assert_says(&error, &["does not answer"]);
    error
}

#[test]
fn a_submission_to_a_paused_server_gives_up_and_says_what_it_knows() {
    assert_says(&error_while_paused(&Site::new(), "submit -- true"), &["may or may not have been accepted"]);
}

#[test]
fn only_a_change_whose_answer_is_lost_is_said_to_be_in_doubt() {
    let site = Site::new();
    assert_says(&error_while_paused(&site, "node drain n1"), &["may have taken effect, wholly or in part"]);
    assert!(!error_while_paused(&site, "node list").contains("may have taken effect"));

    site.allot("server stop");
    assert!(!site.refusal("node drain n1").contains("may have taken effect"));
}

#[test]
fn a_list_is_bounded_in_bytes_however_long_its_commands_are() {
    let site = Site::new();
    let info = site.info().unwrap();
    let url = format!("{}/api/v1/jobs", info.url);
    let command =
        Vec::from_iter(["true".to_owned()].into_iter().chain((0..20_000).map(|n| format!("data/file-{n}.bin"))));
    for array in std::iter::once(json!("0-999")).chain(vec![Value::Null; 14]) {
        let job = json!({"command": command, "array": array, "hold": true});
        assert_eq!(answer(http().post(&url).bearer_auth(&info.token).json(&job)).0, 200);
    }
    for query in ["limit=1000", "limit=1000&newest_first=true"] {
        let page = http().get(format!("{url}?{query}")).bearer_auth(&info.token).send().unwrap();
        assert!(page.headers().contains_key("link") && page.bytes().unwrap().len() < 5 << 20);
    }
    assert_eq!(site.column("jobs", "command_truncated"), ["true"; 1014]);
    assert_eq!(site.status("2")["command"], json!(command));
}
