//! A home, a working folder and usually a server, all of which go when the test ends.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use allot_api::admin::ServerInfo;
use allot_server::Home;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use sqlx::{Connection, Executor, SqliteConnection};

use crate::teams::{answer, http};

/// How long any wait may take. It must stay below the default `max_grace`, since tests of stopping count on giving up
/// before a job's grace has run out.
pub const TIMEOUT: Duration = Duration::from_secs(90);

pub const ONE_NODE: &str = "nodes: [{name: n1, gpus: 8, gpu_model: a100, cpus: 16, memory: 64Gi}]\n";

/// A shell line that blocks until the test creates `go`.
pub const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.02; done";

#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    eventually_or(what, || probe().ok_or("it did not come"))
}

/// A probe that fails says what it saw instead.
#[track_caller]
fn eventually_or<T, Seen: Display>(what: &str, mut probe: impl FnMut() -> Result<T, Seen>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let began = Instant::now();
        match probe() {
            Ok(found) => return found,
            Err(seen) => assert!(Instant::now() < deadline, "gave up waiting for {what}: {seen}"),
        }
        // Most probes start a program, and would otherwise take a core from what they wait for.
        std::thread::sleep((2 * began.elapsed()).clamp(Duration::from_millis(15), Duration::from_millis(300)));
    }
}

#[track_caller]
fn await_in(place: &str, text: &str, read: impl Fn() -> String) -> String {
    eventually_or(&format!("{text:?} in {place}"), || match read() {
        content if content.contains(text) => Ok(content),
        content => {
            Err(format!("it ends in {:?}", &content[content.floor_char_boundary(content.len().saturating_sub(200))..]))
        }
    })
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A zombie that nobody has collected yet is dead too.
pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat"))
        .is_ok_and(|stat| !stat.rsplit_once(") ").unwrap().1.starts_with('Z'))
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in: {text}");
    }
}

/// One field of each item of a list.
#[track_caller]
pub fn each(list: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let items = list.as_array().unwrap_or_else(|| panic!("{list} is no list"));
    items.iter().map(|item| text(item.pointer(&format!("/{field}")).unwrap())).collect()
}

pub struct Said {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl From<Output> for Said {
    fn from(output: Output) -> Said {
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Said { code: output.status.code().unwrap_or(-1), out, err }
    }
}

/// A process that is killed if the test ends first.
pub struct Guard(pub Child);

impl Guard {
    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("a process to exit", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Site {
    folder: tempfile::TempDir,
    server: Option<Guard>,
    /// For every command, servers included.
    pub env: Vec<(&'static str, OsString)>,
    pub serve_flags: String,
}

impl Site {
    pub fn without_server() -> Site {
        allot_server::set_up_tls();
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("work")).unwrap();
        Site { folder, server: None, env: Vec::new(), serve_flags: String::new() }
    }

    pub fn new() -> Site {
        Site::with(ONE_NODE)
    }

    pub fn with(cluster: &str) -> Site {
        let mut site = Site::without_server();
        site.configure(cluster);
        site.start();
        site
    }

    pub fn configure(&mut self, cluster: &str) {
        self.write("cluster.yaml", cluster);
        self.serve_flags = "--config cluster.yaml".to_owned();
    }

    pub fn home(&self) -> PathBuf {
        self.folder.path().join("home")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("work").join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_text(&self, name: &str, text: &str) -> String {
        await_in(name, text, || self.read(name))
    }

    /// A pid that a job writes.
    pub fn await_pid(&self, name: &str) -> u32 {
        self.await_text(name, "\n").lines().next().unwrap().parse().unwrap()
    }

    pub fn info(&self) -> Option<ServerInfo> {
        Home::at(&self.home()).unwrap().running_server()
    }

    pub fn start(&mut self) {
        let mut server = self.spawn(&format!("serve --listen 127.0.0.1:0 {}", self.serve_flags), "server");
        eventually("the server", || {
            assert!(server.0.try_wait().unwrap().is_none(), "the server left: {}", self.read("server.err"));
            self.info()
        });
        self.server = Some(server);
    }

    /// Its wall clock follows the file `clock`. `preload` is a library to load before libfaketime.
    pub fn start_with_faketime(&mut self, preload: &str) {
        self.env = vec![
            ("LD_PRELOAD", format!("{preload} /usr/$LIB/faketime/libfaketimeMT.so.1").into()),
            ("FAKETIME_TIMESTAMP_FILE", self.path("clock").into()),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
            ("FAKETIME_DISABLE_SHM", "1".into()),
            ("NO_FAKE_STAT", "1".into()),
            ("TZ", "UTC".into()),
        ];
        self.start();
        self.env.clear();
    }

    pub fn server_pid(&self) -> u32 {
        self.server.as_ref().unwrap().0.id()
    }

    /// `kill -9`.
    pub fn crash(&mut self) {
        self.server = None;
    }

    /// `words` are split as a shell would.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_allot"));
        command.args(shlex::split(words).unwrap()).current_dir(self.path("")).stdin(Stdio::null());
        for name in
            ["ALLOT_URL", "ALLOT_TOKEN", "ALLOT_DATABASE", "ALLOT_WORKSPACE", "PYTHONUNBUFFERED", "OMP_NUM_THREADS"]
        {
            command.env_remove(name);
        }
        command.env("LD_LIBRARY_PATH", crate::gpus::library_path());
        command.env("ALLOT_HOME", self.home()).envs(self.env.iter().cloned());
        command
    }

    /// Its output goes to `NAME.out` and `NAME.err`.
    pub fn spawn(&self, words: &str, name: &str) -> Guard {
        let [out, err] = ["out", "err"].map(|kind| fs::File::create(self.path(&format!("{name}.{kind}"))).unwrap());
        Guard(self.command(words).stdout(out).stderr(err).spawn().unwrap())
    }

    pub fn try_allot(&self, words: &str) -> Said {
        self.command(words).output().unwrap().into()
    }

    #[track_caller]
    pub fn allot(&self, words: &str) -> String {
        let said = self.try_allot(words);
        assert_eq!(said.code, 0, "allot {words}: {}{}", said.out, said.err);
        said.out
    }

    /// What a command that must fail says.
    #[track_caller]
    pub fn refusal(&self, words: &str) -> String {
        let said = self.try_allot(words);
        assert!(
            said.code > 0 && said.out.is_empty() && !said.err.contains("panicked"),
            "allot {words}: {}{}",
            said.out,
            said.err
        );
        said.err
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.allot(&format!("--json {words}"))).unwrap()
    }

    #[track_caller]
    pub fn column(&self, words: &str, field: &str) -> Vec<String> {
        each(&self.json(words), field)
    }

    /// Submits a shell script.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> String {
        self.allot(&format!("submit {flags} -- sh -c {}", shlex::try_quote(script).unwrap())).trim_end().to_owned()
    }

    /// What the administrator gets from a path under `/api/v1`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let ServerInfo { url, token, .. } = self.info().unwrap();
        let (status, reply) = answer(http().get(format!("{url}/api/v1{path}")).bearer_auth(token));
        assert_eq!(status, 200, "{path}: {reply}");
        reply
    }

    pub fn status(&self, id: &str) -> Value {
        self.json(&format!("status {id}"))
    }

    #[track_caller]
    pub fn await_state(&self, id: &str, state: &str) -> Value {
        eventually_or(&format!("job {id} to be {state}"), || {
            let status = self.status(id);
            assert!(status["state"] == state || status["ended_at"].is_null(), "job {id} is not {state}: {status}");
            if status["state"] == state {
                return Ok(status);
            }
            // The log is fetched only if the wait is given up.
            Err(std::fmt::from_fn(move |to| {
                let log = self.try_allot(&format!("logs {id} --tail 15")).out;
                write!(to, "{} {}, and its log ends in:\n{log}", status["state"], status["reason"])
            }))
        })
    }

    pub fn outcomes(&self, id: &str) -> Vec<String> {
        let attempts = self.status(id)["attempts"].as_array().unwrap().clone();
        attempts.iter().map(|attempt| attempt["outcome"].as_str().unwrap_or("running").to_owned()).collect()
    }

    pub fn logs(&self, id: &str) -> String {
        self.allot(&format!("logs {id}"))
    }

    #[track_caller]
    pub fn await_log(&self, id: &str, text: &str) {
        await_in(&format!("the log of job {id}"), text, || self.logs(id));
    }

    /// What Chromium makes of a file or an address.
    pub fn page(&self, place: impl AsRef<std::ffi::OsStr>) -> String {
        let mut browser = Command::new("chromium");
        browser.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
        browser.args([
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--dump-dom",
        ]);
        browser.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        browser.arg(format!("--user-data-dir={}", self.path("profile").display())).arg(place);
        Said::from(browser.env("HOME", self.path("")).output().unwrap()).out
    }

    /// Runs a statement on the server's database, and returns how many rows it gave.
    pub fn sql(&self, statement: &'static str) -> usize {
        let fetch = async {
            SqliteConnection::connect(self.home().join("allot.db").to_str().unwrap()).await?.fetch_all(statement).await
        };
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(fetch).unwrap().len()
    }

    /// How many work in its folder, or below it.
    pub fn processes(&self) -> usize {
        let folders =
            fs::read_dir("/proc").unwrap().flatten().filter_map(|it| fs::read_link(it.path().join("cwd")).ok());
        folders.filter(|folder| folder.starts_with(self.path(""))).count()
    }

    pub fn files_in_home(&self) -> Vec<PathBuf> {
        fn walk(folder: &Path) -> Vec<PathBuf> {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
            entries.flat_map(|path| if path.is_dir() { walk(&path) } else { vec![path] }).collect()
        }
        walk(&self.home())
    }

    /// Each supervisor's files, until its worker's end is stored.
    pub fn worker_files(&self) -> Vec<PathBuf> {
        self.files_in_home().into_iter().filter(|path| path.starts_with(self.home().join("workers"))).collect()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the server said:\n{}", self.read("server.err"));
        }
        self.write("go", "");
        if !self.worker_files().is_empty() {
            self.try_allot("server start");
            self.try_allot("cancel --all");
            let deadline = Instant::now() + TIMEOUT;
            while !self.worker_files().is_empty() && self.info().is_some() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(15));
            }
        }
        self.try_allot("server stop");
    }
}
