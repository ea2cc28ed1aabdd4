//! Events, and the webhooks and mail that they lead to. The receivers are the tests' own, on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use rustix::process::Signal;
use serde_json::Value;

use crate::site::{Site, assert_says, eventually, signal};

const WAIT: &str = "until [ -e go ]; do sleep 0.02; done";

pub struct Receiver(TcpListener);

pub struct Webhook {
    headers: BTreeMap<String, String>,
    body: String,
}

impl Receiver {
    pub fn new() -> Receiver {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Receiver(listener)
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.0.local_addr().unwrap())
    }

    fn accept(&self) -> BufReader<TcpStream> {
        let (stream, _) = eventually("a notification", || self.0.accept().ok());
        stream.set_nonblocking(false).unwrap();
        BufReader::new(stream)
    }

    pub fn webhook(&self, answer: u16) -> Webhook {
        let mut stream = self.accept();
        let head = (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let headers: BTreeMap<String, String> =
            head.filter_map(|line| line.split_once(": ").map(|(name, value)| (name.into(), value.into()))).collect();
        let mut body = String::new();
        (&mut stream).take(headers["content-length"].parse().unwrap()).read_to_string(&mut body).unwrap();
        write!(stream.get_mut(), "HTTP/1.1 {answer} X\r\nlocation: /elsewhere\r\ncontent-length: 0\r\n\r\n").unwrap();
        Webhook { headers, body }
    }

    /// Answers a request as the API would refuse it, and returns its first line.
    pub fn refuse(&self, code: &str, message: &str) -> String {
        let mut stream = self.accept();
        let head: Vec<_> = (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        stream.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
        let body = serde_json::json!({"error": {"code": code, "message": message}}).to_string();
        let headers = format!("content-type: application/json\r\ncontent-length: {}\r\nconnection: close", body.len());
        write!(stream.get_mut(), "HTTP/1.1 400 X\r\n{headers}\r\n\r\n{body}").unwrap();
        head[0].clone()
    }

    /// Returns all that the client said.
    fn mail(&self) -> String {
        let mut stream = self.accept();
        let (mut said, mut is_in_data) = (String::new(), false);
        stream.get_mut().write_all(b"220 here\r\n").unwrap();
        loop {
            let mut line = String::new();
            if stream.read_line(&mut line).unwrap() == 0 {
                return said;
            }
            said += &line;
            let answer = match (is_in_data, line.trim_end()) {
                (false, "DATA") => "354 go on",
                (false, "QUIT") => "221 bye",
                (false, _) | (true, ".") => "250 ok",
                (true, _) => continue,
            };
            is_in_data = answer.starts_with("354");
            write!(stream.get_mut(), "{answer}\r\n").unwrap();
        }
    }
}

impl Webhook {
    pub fn field(&self, name: &str) -> Value {
        serde_json::from_str::<Value>(&self.body).unwrap()[name].clone()
    }
}

fn site_that_may_tell(receiver: &Receiver) -> Site {
    let url = receiver.url("http");
    Site::with(&format!("nodes: [{{name: n, gpus: 1, cpus: 4}}]\nnotify: {{webhooks: ['{url}/hooks']}}"))
}

#[test]
fn events_are_followed_through_a_restart_and_resumed_from_any_id() {
    let mut site = Site::with("nodes: [{name: n, gpus: 1}]");
    let guest = site.submit("--gpus 1 --priority low", WAIT);
    site.await_state(&guest, "running");
    let mut follower = site.spawn(&format!("events -f --json --job {guest}"), "events");
    site.await_text("events.out", "running");
    site.crash();
    site.start();
    site.await_state(&site.submit("--gpus 1 --priority high", "true"), "succeeded");
    site.await_state(&guest, "running");
    site.write("go", "");
    assert_eq!(follower.exit_code(), Some(0));

    let parse = |text: String| -> Vec<Value> { text.lines().map(|line| serde_json::from_str(line).unwrap()).collect() };
    let events = parse(site.read("events.out"));
    let states: Vec<&str> = events.iter().map(|event| event["state"].as_str().unwrap()).collect();
    assert_eq!(states, ["pending", "starting", "running", "stopping", "pending", "starting", "running", "succeeded"]);
    assert_eq!(events[4]["outcome"], "preempted");
    assert_eq!(parse(site.allot(&format!("events --json --job {guest} --after {}", events[3]["id"]))), events[4..]);
    assert_eq!(site.allot("events").lines().count(), 12);
    assert_says(&site.refusal("events --after 99"), &["no event has had that id"]);
}

/// A process that is stopped for as long as this lives.
struct Paused(u32);

impl Paused {
    fn new(pid: u32) -> Paused {
        signal(pid, Signal::STOP);
        Paused(pid)
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

#[test]
fn a_slow_start_is_told_though_nothing_else_happens() {
    let receiver = Receiver::new();
    let site = site_that_may_tell(&receiver);
    let notify = format!("--notify {}/hooks --notify start,end", receiver.url("http"));
    site.allot("run -- sh -c \"cut -d' ' -f4 /proc/\\$PPID/stat > launcher\"");
    let launcher = Paused::new(site.await_pid("launcher"));
    let slow = site.submit(&notify, WAIT);
    site.await_state(&slow, "starting");
    let after = site.get("/events")["next"].take();

    // Another job's message is tried again after a pause, by when all that waits for a change has come to rest.
    let other = site.submit(&format!("--hold {notify}"), "true");
    site.allot(&format!("cancel {other}"));
    std::thread::scope(|scope| {
        let polled = scope.spawn(|| site.get(&format!("/events?job={slow}&after={after}&timeout=60")));
        assert_eq!([503, 200].map(|answer| receiver.webhook(answer).field("job")), [&*other; 2]);
        drop(launcher);
        assert_eq!(polled.join().unwrap()["events"][0]["state"], "running");
    });
    assert_eq!(receiver.webhook(200).field("event"), "start");
}

#[test]
fn a_signed_webhook_tells_of_each_occasion_in_order_and_survives_a_failure_and_a_restart() {
    let receiver = Receiver::new();
    let mut site = site_that_may_tell(&receiver);
    let url = receiver.url("http");
    assert_says(&site.refusal(&format!("submit --notify {url}/other -- true")), &["not allowed"]);
    assert_says(&site.refusal("submit --notify a@example.org -- true"), &["sends no mail"]);
    let flags = format!("--name '<!channel>' --gpus 1 -p low --notify {url}/hooks/hush --notify start,evict,fail");
    let id = site.submit(&flags, &format!("{WAIT}; exit 3"));
    assert!(!site.status(&id).to_string().contains("hush"));

    let first = receiver.webhook(503);
    assert_eq!(receiver.webhook(503).headers["webhook-id"], first.headers["webhook-id"]);
    site.crash();
    while receiver.0.accept().is_ok() {}
    site.start();
    site.await_state(&site.submit("--gpus 1 -p high", "touch go"), "succeeded");
    let [start, evict, fail] = [(); 3].map(|()| receiver.webhook(200));
    assert_eq!((&start.headers["webhook-id"], &start.body), (&first.headers["webhook-id"], &first.body));
    assert_eq!([&start, &evict, &fail].map(|webhook| webhook.field("event")), ["start", "evict", "fail"]);
    assert_eq!(fail.field("text"), "Job 1 (&lt;!channel&gt;) has ended as failed: it exited with code 3");

    let secret = BASE64_STANDARD.decode(site.allot("whoami --webhook-secret").trim().strip_prefix("whsec_").unwrap());
    let signed = format!("{}.{}.{}", fail.headers["webhook-id"], fail.headers["webhook-timestamp"], fail.body);
    let mac = Hmac::<sha2::Sha256>::new_from_slice(&secret.unwrap()).unwrap().chain_update(signed).finalize();
    assert_eq!(fail.headers["webhook-signature"], format!("v1,{}", BASE64_STANDARD.encode(mac.into_bytes())));
}

#[test]
fn an_array_sends_one_message_and_a_redirect_is_not_followed() {
    let receiver = Receiver::new();
    let site = site_that_may_tell(&receiver);
    let notify = format!("--notify {}/hooks", receiver.url("http"));
    site.submit(&format!("--array 0-19 {notify}"), "[ $ALLOT_ARRAY_INDEX != 7 ]");
    assert_eq!(receiver.webhook(302).field("text"), "Array 1 (sh) has ended with 1 failed, 19 succeeded");
    // One destination's messages come in order, so any other of these jobs would come before the last job's.
    site.await_state(&site.submit(&format!("{notify} --notify fail"), "true"), "succeeded");
    let last = site.submit(&notify, "true");
    assert_eq!(receiver.webhook(200).field("job"), last);
    assert_says(&site.allot("audit"), &["a notification of job 1 was given up", "302"]);
}

#[test]
fn mail_goes_through_the_administrators_server() {
    let receiver = Receiver::new();
    let site = Site::with(&format!("notify: {{smtp: {{url: '{}', from: allot@example.org}}}}", receiver.url("smtp")));
    site.submit("--name fit --notify ann@example.org", "true");
    assert_says(
        &receiver.mail(),
        &["RCPT TO:<ann@example.org>", "Subject: [allot] Job 1 (fit) has ended as succeeded"],
    );
    assert_says(&site.allot("export"), &["allot@example.org"]);
}
