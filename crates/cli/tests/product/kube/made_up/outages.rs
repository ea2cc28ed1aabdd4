//! An API server that is away, and watches that break. A relay of our own stands before it, so that it can be cut.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::{Lab, pod};
use crate::kube::{await_node, gpus, job_of};
use crate::site::{Guard, assert_says, eventually};

#[derive(Default)]
struct Switches {
    is_cut: bool,
    /// The next watch on pods is answered with 410 Gone.
    expires_pods: bool,
    open: Vec<TcpStream>,
}

struct Relay {
    switches: Arc<Mutex<Switches>>,
    _proxy: Guard,
}

fn pass_requests(mut client: TcpStream, mut server: TcpStream, switches: &Mutex<Switches>) -> io::Result<()> {
    let mut buffer = [0; 1 << 16];
    while let count @ 1.. = client.read(&mut buffer)? {
        let text = String::from_utf8_lossy(&buffer[..count]);
        if text.starts_with("GET /api/v1/pods?")
            && text.contains("watch=true")
            && std::mem::take(&mut switches.lock().unwrap().expires_pods)
        {
            let event = json!({"type": "ERROR", "object": {"kind": "Status", "status": "Failure", "reason": "Expired", "code": 410}}).to_string();
            write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{event}\n", event.len() + 1)?;
        } else {
            server.write_all(&buffer[..count])?;
        }
    }
    server.shutdown(Shutdown::Both)
}

impl Relay {
    /// Starts the lab's server behind it.
    fn before(lab: &mut Lab) -> Relay {
        let said = std::fs::File::create(lab.site.path("proxy")).unwrap();
        let _proxy = Guard(lab.space.command("kubectl", "proxy --port 0").stdout(said).spawn().unwrap());
        let upstream = lab.site.await_text("proxy", "\n").split_whitespace().last().unwrap().to_owned();
        let (listener, switches) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Switches>>::default());
        let cluster =
            json!({"name": "it", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}});
        let config = json!({"current-context": "it", "contexts": [{"name": "it", "context": {"cluster": "it"}}], "clusters": [cluster]});
        lab.site.write("kubeconfig", &config.to_string());
        lab.site.env = vec![("KUBECONFIG", lab.site.path("kubeconfig").into())];
        let shared = switches.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().filter(|_| !shared.lock().unwrap().is_cut) {
                let Ok(server) = TcpStream::connect(&upstream) else { return };
                let (mut to_client, mut from_server, switches) =
                    (client.try_clone().unwrap(), server.try_clone().unwrap(), shared.clone());
                shared.lock().unwrap().open.push(client.try_clone().unwrap());
                std::thread::spawn(move || pass_requests(client, server, &switches));
                std::thread::spawn(move || {
                    io::copy(&mut from_server, &mut to_client).and_then(|_| to_client.shutdown(Shutdown::Both))
                });
            }
        });
        lab.site.start();
        Relay { switches, _proxy }
    }

    fn cut(&self, is_cut: bool) {
        let mut switches = self.switches.lock().unwrap();
        switches.is_cut = is_cut;
        switches.open.drain(..).for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    }
}

/// Case 19.
#[test]
#[ignore = "needs a control plane"]
fn a_relist_forgets_a_pod_whose_deletion_was_missed_and_tells_it_from_its_namesake() {
    let mut lab = Lab::without_server(&[("a", json!({})), ("b", json!({})), ("c", json!({}))], "");
    let relay = Relay::before(&mut lab);
    lab.space.create([
        lab.foreign("p", "a", gpus(8), json!({})),
        lab.foreign("q", "c", gpus(4), json!({})),
        pod("ours", gpus(4), json!({}), json!({})),
    ]);
    lab.await_binding("ours");
    let first = job_of(&lab.site, "ours");

    relay.cut(true);
    lab.remove("p q ours");
    lab.space.create([lab.foreign("p", "b", gpus(8), json!({})), pod("ours", gpus(4), json!({}), json!({}))]);
    relay.switches.lock().unwrap().expires_pods = true;
    relay.cut(false);
    for (node, used) in [("b", 8.0), ("a", 0.0), ("c", 0.0)] {
        await_node(&lab.site, &lab.named(node), "/used_by_others/gpus", json!(used));
    }
    lab.site.await_state(&first, "cancelled");
    lab.await_binding("ours");
    assert!(!relay.switches.lock().unwrap().expires_pods);
}

#[test]
#[ignore = "needs a control plane"]
fn while_the_api_server_is_away_jobs_stay_submissions_fail_clearly_and_then_all_recovers() {
    let mut lab = Lab::without_server(&[("a", json!({}))], "");
    let relay = Relay::before(&mut lab);
    let (running, waiting) = (lab.site.submit("--gpus 8", "true"), lab.site.submit("--gpus 8", "true"));
    let pod = eventually("a pod", || lab.space.list("pods").pop())["metadata"]["name"].as_str().unwrap().to_owned();
    lab.await_binding(&pod);

    relay.cut(true);
    eventually("the outage to show", || {
        lab.site.allot("server status").contains("its API server is away").then_some(())
    });
    assert_says(&lab.site.refusal("submit -- true"), &["its API server is away", "running jobs go on"]);
    assert_eq!(lab.site.column("jobs", "state"), ["starting", "pending"]);
    lab.site.allot(&format!("cancel {running}"));

    relay.cut(false);
    lab.await_deletion(&pod);
    lab.remove(&pod);
    lab.site.await_state(&waiting, "starting");
    lab.site.submit("", "true");
}
