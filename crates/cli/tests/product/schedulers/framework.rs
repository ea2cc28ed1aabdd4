//! A framework that says just what a test tells it to.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use serde_json::{Value, json};

use crate::site::{Site, TIMEOUT};
use crate::teams::{answer, http};

pub struct Framework {
    pub id: String,
    url: String,
    stream_id: String,
    stream: BufReader<TcpStream>,
    /// Those that came while another kind was awaited.
    early: VecDeque<Value>,
}

pub fn url(site: &Site) -> String {
    site.json("server status")["mesos_url"].as_str().unwrap().to_owned()
}

pub fn subscription(workspace: &str, token: &str, mut info: Value) -> Value {
    (info["user"], info["name"]) = (json!("nobody"), json!("naïve ☃"));
    json!({"type": "SUBSCRIBE", "subscribe": {"framework_info": info, "credentials": [{"principal": workspace, "secret": token}]}})
}

pub fn task(id: &str, cpus: f64, mem: u32, command: &str) -> Value {
    let resources = [("cpus", cpus), ("mem", mem.into())]
        .map(|(name, value)| json!({"name": name, "type": "SCALAR", "scalar": {"value": value}}));
    json!({"name": id, "task_id": {"value": id}, "resources": resources, "command": {"value": command}})
}

impl Framework {
    /// On a socket of its own, so that dropping it breaks the stream at once. HTTP/1.0 spares it the chunks.
    pub fn subscribe(url: &str, workspace: &str, token: &str, info: Value) -> Framework {
        let (mut socket, body) =
            (TcpStream::connect(&url["http://".len()..]).unwrap(), subscription(workspace, token, info).to_string());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        write!(
            socket,
            "POST /api/v1/scheduler HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        let mut stream = BufReader::new(socket);
        let head = Vec::from_iter((&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
        let stream_id =
            head.iter().find_map(|line| line.strip_prefix("mesos-stream-id: ")).unwrap_or_else(|| panic!("{head:?}"));
        Framework {
            id: String::new(),
            url: format!("{url}/api/v1/scheduler"),
            stream_id: stream_id.to_owned(),
            stream,
            early: VecDeque::new(),
        }
    }

    pub fn new(site: &Site, workspace: &str, info: Value) -> Framework {
        Framework::at(&url(site), workspace, &site.info().unwrap().token, info)
    }

    pub fn at(url: &str, workspace: &str, token: &str, info: Value) -> Framework {
        let mut framework = Framework::subscribe(url, workspace, token, info);
        framework.id = framework.next("SUBSCRIBED")["framework_id"]["value"].as_str().unwrap().to_owned();
        framework
    }

    /// The payload of the next event of a kind.
    #[track_caller]
    pub fn next(&mut self, kind: &str) -> Value {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            if let Some(at) = self.early.iter().position(|event| event["type"] == kind) {
                return self.early.remove(at).unwrap()[kind.to_lowercase()].take();
            }
            let mut length = String::new();
            assert!(
                self.stream.read_line(&mut length).unwrap() > 0 && Instant::now() < deadline,
                "no {kind} in {:?}",
                self.early
            );
            let mut record = vec![0; length.trim().parse().unwrap()];
            self.stream.read_exact(&mut record).unwrap();
            assert!(record.is_ascii());
            self.early.push_back(serde_json::from_slice(&record).unwrap());
        }
    }

    pub fn call(&self, kind: &str, payload: Value) -> u16 {
        let call = json!({"type": kind, "framework_id": {"value": self.id}, kind.to_lowercase(): payload});
        answer(http().post(&self.url).header("Mesos-Stream-Id", &self.stream_id).json(&call)).0
    }

    #[track_caller]
    pub fn offer(&mut self) -> Value {
        self.next("OFFERS")["offers"][0].take()
    }

    #[track_caller]
    pub fn launch(&self, offer: &Value, tasks: &[Value], refuse_seconds: u32) {
        let operations = [json!({"type": "LAUNCH", "launch": {"task_infos": tasks}})];
        let accept = json!({"offer_ids": [offer["id"]], "operations": operations, "filters": {"refuse_seconds": refuse_seconds}});
        assert_eq!(self.call("ACCEPT", accept), 202);
    }

    /// The next update, acknowledged, as `task STATE REASON`.
    #[track_caller]
    pub fn update(&mut self) -> String {
        let status = self.next("UPDATE")["status"].take();
        if status.get("uuid").is_some() {
            assert_eq!(self.call("ACKNOWLEDGE", status.clone()), 202);
        }
        Vec::from_iter(
            [&status["task_id"]["value"], &status["state"], &status["reason"]].into_iter().filter_map(Value::as_str),
        )
        .join(" ")
    }
}
