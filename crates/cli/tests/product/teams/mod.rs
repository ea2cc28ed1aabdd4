//! Several teams on one server.

mod access;
mod accounts;
mod bills;
mod budgets;
pub mod dashboard;
pub mod matrix;
mod mls;
mod mlspace;
pub mod notebooks;
mod overview;
pub mod python;
mod revocation;
mod sessions;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

use crate::site::{AWAIT_GO, Said, Site, each};

const CLUSTER: &str = "
nodes: [{name: n, count: 3, gpus: 2, gpu_model: a100, cpus: 64, memory: 1Ti}]
instance_types:
  a100.1gpu.8C.243G: {gpus: 1, gpu_model: a100, cpus: 8, memory: 243Gi}
  a100.2gpu: {gpus: 2}
  free.0gpu: {cpus: 1}
allocations:
  - name: main
    nodes: [n-1, n-2]
    project: research
    owner: olga
    price: {currency: EUR, gpu_hour: 2}
    workspaces: [vision, speech]
    queues: [{name: production-pipeline, nodes: [n-2], workspaces: [speech]}]
  - {name: other, nodes: [n-3], project: sales, workspaces: [ads], queues: []}
";

/// Each with their roles, and a Unix account that every Debian has, for a server that is root.
const USERS: [(&str, &str, &str); 7] = [
    ("alice", "-w vision", "daemon"),
    ("amir", "-w vision", "bin"),
    ("bob", "-w speech", "games"),
    ("carol", "-w ads", "sys"),
    ("pat", "--projects research", ""),
    ("quinn", "--projects sales", ""),
    ("olga", "", ""),
];

/// A virtual environment with JupyterLab, `mls` and our client, which every account can read.
pub fn python_folder() -> PathBuf {
    std::env::var_os("ALLOT_TEST_PYTHON").expect("scripts/test sets ALLOT_TEST_PYTHON").into()
}

fn open_to_all(path: &Path, mode: u32) {
    fs::create_dir_all(path).unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

pub fn http() -> Client {
    Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

pub fn answer(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().unwrap();
    (response.status().as_u16(), response.json().unwrap_or_default())
}

struct Teams {
    site: Site,
    tokens: BTreeMap<&'static str, String>,
    http: Client,
}

impl Teams {
    fn new() -> Teams {
        Teams::on(Site::without_server(), "")
    }

    /// `more` goes at the end of the cluster file, and `local` has workspace `vision`'s storage.
    fn on(mut site: Site, more: &str) -> Teams {
        open_to_all(site.home().parent().unwrap(), 0o755);
        ["", "vision"].into_iter().for_each(|name| open_to_all(&site.path(name), 0o777));
        let flags = std::mem::take(&mut site.serve_flags);
        site.configure(&format!("{CLUSTER}local: {{storage: {{vision: {:?}}}}}\n{more}", site.path("vision")));
        site.serve_flags += &format!(" --socket allot.sock{flags}");
        site.start();
        let mut tokens = BTreeMap::from([("admin", site.info().unwrap().token)]);
        for (name, roles, account) in USERS {
            let account = if rustix::process::geteuid().is_root() { account } else { "" };
            site.allot(&format!("user create {name} {roles} --account '{account}' --shared-account"));
            tokens.insert(name, site.allot(&format!("token create --user {name}")).trim().to_owned());
        }
        Teams { site, tokens, http: http() }
    }

    fn attempt(&self, user: &str, words: &str) -> Said {
        self.site.command(words).env("ALLOT_TOKEN", &self.tokens[user]).output().unwrap().into()
    }

    #[track_caller]
    fn allot(&self, user: &str, words: &str) -> String {
        let said = self.attempt(user, words);
        assert_eq!(said.code, 0, "{user}: allot {words}: {}{}", said.out, said.err);
        said.out.trim_end().to_owned()
    }

    #[track_caller]
    fn refusal(&self, user: &str, words: &str) -> String {
        let said = self.attempt(user, words);
        assert_eq!((said.code, &*said.out), (1, ""), "{user}: allot {words}: {}", said.err);
        said.err
    }

    #[track_caller]
    fn json(&self, user: &str, words: &str) -> Value {
        serde_json::from_str(&self.allot(user, &format!("--json {words}"))).unwrap()
    }

    #[track_caller]
    fn submit(&self, user: &str, flags: &str, script: &str) -> String {
        self.allot(user, &format!("submit {flags} -- sh -c {}", shlex::try_quote(script).unwrap()))
    }

    #[track_caller]
    fn get(&self, user: &str, path: &str) -> Value {
        let (status, reply) = answer(self.anonymous(&format!("GET /api/v1{path}")).bearer_auth(&self.tokens[user]));
        assert_eq!(status, 200, "{user}: {path}: {reply}");
        reply
    }

    /// `line` is a method and a path.
    fn anonymous(&self, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        self.http.request(method.parse().unwrap(), format!("{}{path}", self.site.info().unwrap().url))
    }
}

/// The cluster file's line for notebooks that run `first` in place of Jupyter, and then wait.
fn waiting_notebooks(site: &Site, first: &str) -> String {
    format!("notebooks: {{command: [sh, -c, 'cd {:?}; {first} {AWAIT_GO}']}}", site.path(""))
}
