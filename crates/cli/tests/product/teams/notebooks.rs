//! Real JupyterLab, behind the proxy.

use std::process::Command;

use reqwest::blocking::RequestBuilder;
use reqwest::{Method, Url};
use serde_json::Value;

use super::{Teams, http, open_to_all, python_folder, waiting_notebooks};
use crate::site::{AWAIT_GO, Guard, Said, Site, assert_says, eventually};

/// A browser that has been let into a notebook.
pub struct Visitor {
    host: String,
    cookie: String,
}

fn at(host: &str, method: Method, path: &str) -> RequestBuilder {
    http().request(method, format!("http://127.0.0.1:{}{path}", host.split_once(':').unwrap().1)).header("host", host)
}

fn status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

impl Visitor {
    pub fn by(ticket: &str) -> Visitor {
        let url = Url::parse(ticket.trim()).unwrap();
        let entered = at(url.authority(), Method::GET, url.path()).send().unwrap();
        let cookie = entered.headers()["set-cookie"].to_str().unwrap();
        assert!(cookie.contains("HttpOnly") && !cookie.contains("Domain"), "{cookie}");
        assert_eq!(status(at(url.authority(), Method::GET, url.path())), 403, "a ticket is good once");
        Visitor { host: url.authority().to_owned(), cookie: cookie.split(';').next().unwrap().to_owned() }
    }

    fn get(&self, path: &str) -> RequestBuilder {
        at(&self.host, Method::GET, path).header("cookie", &self.cookie)
    }

    fn cell(&self, code: &str) -> Command {
        let mut python = Command::new(python_folder().join("bin/python"));
        python.args(["-c", include_str!("cell.py"), &self.host, &self.cookie, code]);
        python
    }

    #[track_caller]
    pub fn run(&self, code: &str) -> String {
        let said = Said::from(self.cell(code).output().unwrap());
        assert_eq!(said.code, 0, "{}", said.err);
        said.out
    }
}

/// The accounts that the tests borrow have no homes of their own. Those that they get have settings that must not count.
pub(super) fn teams_with_jupyter() -> Teams {
    with_jupyter(Site::without_server())
}

pub(super) fn with_jupyter(site: Site) -> Teams {
    open_to_all(&site.path("homes"), 0o777);
    let settings = "c.IdentityProvider.token = ''\nc.ServerApp.base_url = '/mine/'\nc.ServerApp.root_dir = '/'\n";
    site.write("homes/jupyter_server_config.py", settings);
    let start = format!(
        "export HOME={:?}/$(id -u); mkdir -p $HOME/.jupyter; cp $HOME/../*.py $HOME/.jupyter; exec {:?} \"$@\"",
        site.path("homes"),
        python_folder().join("bin/jupyter-lab")
    );
    Teams::on(site, &format!("notebooks: {{command: [sh, -c, '{start}', jupyter]}}"))
}

#[track_caller]
fn await_paused(site: &Site, id: &str) -> Value {
    eventually("a pause", || Some(site.json(&format!("notebook show {id}"))).filter(|it| it["state"] == "paused"))["reason"]["code"].clone()
}

#[test]
#[ignore = "needs the Python packages"]
fn python_notebook_evicts_a_job_serves_only_its_owner_and_gives_its_gpus_back_when_idle() {
    let mut teams = teams_with_jupyter();
    let low = teams.submit("bob", "--gpus 2 -p low", AWAIT_GO);
    teams.site.await_state(&low, "running");
    let id = teams.allot("alice", "notebook start lab --gpus 1");
    let alice = Visitor::by(&teams.allot("alice", "notebook open lab"));
    assert!(alice.host.starts_with(&format!("{id}-")) && alice.host.contains(".localhost:"));
    let secret = alice.host.split_once('.').unwrap().0.rsplit_once('-').unwrap().1;
    assert!(!teams.allot("amir", "--json notebook list").contains(secret));
    let listed = alice.host.replace(&format!("-{secret}"), "");
    assert_eq!(status(at(&listed, Method::GET, "/api/kernels").header("cookie", &alice.cookie)), 403);
    assert_eq!(teams.site.outcomes(&low), ["preempted"]);
    let code = "import os, socket, jupyter_server.serverapp as app; open('kept', 'w').write('6'); \
        [socket.create_server(('', int(os.environ[name]))).close() for name in ['MASTER_PORT', 'PET_MASTER_PORT']]; \
        print(6 * 7, os.environ['CUDA_VISIBLE_DEVICES'], next(app.list_running_servers())['port'])";
    let printed = alice.run(code);
    let port = printed.strip_prefix("42 0 ").expect(&printed).trim();

    assert_says(&teams.refusal("bob", &format!("notebook open {id}")), &["no notebook"]);
    ["amir", "admin"]
        .into_iter()
        .for_each(|user| assert_says(&teams.refusal(user, &format!("notebook open {id}")), &["only its owner"]));
    teams.allot("bob", "notebook start own");
    let bob = Visitor::by(&teams.allot("bob", "notebook open own"));
    let kernels = || at(&alice.host, Method::GET, "/api/kernels");
    let strangers = [
        kernels(),
        kernels().header("cookie", &bob.cookie),
        kernels().bearer_auth(&teams.tokens["bob"]),
        alice.get("/api/kernels").header("origin", format!("http://{}", bob.host)),
        alice.get("/api/kernels").header("sec-fetch-site", "same-site"),
        http().get(format!("http://127.0.0.1:{port}/api/kernels")),
    ];
    assert_eq!(strangers.map(status), [403; 6]);
    assert_eq!(status(alice.get("/api/v1/me").bearer_auth(&teams.tokens["alice"])), 404, "its pages reach no API");
    assert_eq!(status(teams.anonymous("GET /api/v1/me").header("cookie", &alice.cookie)), 401);
    teams.allot("bob", "notebook delete own");

    // The same kernel and the same cookie serve after a crash.
    teams.site.crash();
    teams.site.start();
    assert_eq!(alice.get("/api/kernels").send().unwrap().json::<Vec<Value>>().unwrap().len(), 1);

    // The cell is silent for several times the limit, and would not end if that were taken for idleness.
    let code = "import os, time\nopen('busy', 'w').write('yes')\nwhile not os.path.exists('ruled'): time.sleep(0.05)\ntime.sleep(6)";
    let mut busy = Guard(alice.cell(code).spawn().unwrap());
    teams.site.await_text("vision/busy", "yes");
    teams.allot("alice", "notebook rules lab --pause-idle 2s");
    teams.site.write("vision/ruled", "");
    assert_eq!(busy.exit_code(), Some(0));
    assert_eq!(await_paused(&teams.site, &id), "idle");
    teams.site.await_state(&low, "running");
    assert_eq!(status(alice.get("/api/kernels")), 503);

    teams.allot("alice", "notebook rules lab --clear");
    teams.allot("alice", "notebook resume lab");
    let alice = Visitor::by(&teams.allot("alice", "notebook open lab"));
    assert_eq!(alice.run("print(open('kept').read())"), "6\n");
    assert_eq!(teams.allot("amir", "run -- sh -c 'cat \"$ALLOT_STORAGE/kept\"'"), "6");
    teams.site.allot("user set alice -w speech");
    assert_eq!(status(alice.get("/api/kernels")), 403);
}

#[test]
#[ignore = "needs Chromium and the Python packages"]
fn python_notebook_opens_in_chromium_by_its_ticket_alone() {
    let teams = teams_with_jupyter();
    teams.allot("alice", "notebook start lab");
    let ticket = teams.allot("alice", "notebook open lab");
    // Later tickets leave it good.
    for _ in 0..25 {
        let later = teams.anonymous("POST /api/v1/notebooks/lab/ticket").bearer_auth(&teams.tokens["alice"]);
        assert_eq!(status(later), 200);
    }
    assert_says(&teams.site.page(&ticket), &["jupyter-config-data", "JupyterLab"]);
    assert_says(&teams.site.page(&ticket), &["open only to its owner"]);
}

#[test]
fn a_notebook_is_paused_when_its_own_gpus_have_little_load() {
    let site = crate::gpus::site_with_gpus();
    site.write("load", "0 90\n1 3\n");
    site.write("c.yaml", &waiting_notebooks(&site, ""));
    site.allot("apply -f c.yaml");
    let start =
        |name| site.allot(&format!("notebook start {name} --gpus 1 --cpus 0.1 --pause-below 10 --pause-below-for 1s"));
    _ = ["loaded", "unused"].map(start);
    assert_eq!(await_paused(&site, "unused"), "low_gpu");
    assert_eq!(site.json("notebook show loaded")["state"], "starting");
    assert_says(&site.refusal("notebook start -q shared"), &["cannot run in queue `shared`"]);
    assert_says(&Site::new().refusal("notebook start --pause-below 10 --pause-below-for 1h"), &["cannot measure"]);
}

#[test]
#[ignore = "needs libfaketime"]
fn faketime_notebook_is_paused_by_its_workspaces_schedule() {
    let mut site = Site::without_server();
    site.configure(&waiting_notebooks(&site, ""));
    super::bills::set_clock(&site, "03-02 18:00:00");
    super::bills::start(&mut site);
    site.allot("notebook rules -w default --pause-at '0 19 * * 1-5'");
    site.allot("notebook start lab");
    // Whenever it is first looked at, an evening follows.
    let mut days = 3..=28;
    eventually("a pause", || {
        super::bills::set_clock(&site, &format!("03-{:02} 18:00:00", days.next().unwrap()));
        site.try_allot("wait 1 --timeout 1s");
        site.allot("why 1").contains("paused by its schedule").then_some(())
    });
    assert_eq!(await_paused(&site, "lab"), "schedule");
}
