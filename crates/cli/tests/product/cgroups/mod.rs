//! Cgroups. These tests run on the machine's own version, and again on v2 in `scripts/test-guest`.

mod fence;
mod guest;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::site::{Guard, ONE_NODE, Site, assert_says, eventually, is_alive, signal};

const EAT_100_MIB: &str = "dd if=/dev/zero of=/dev/null bs=100M count=1";

/// A cgroup of a test's own. It must outlive the site whose server is in it.
struct Group(PathBuf);

impl Group {
    fn new(name: &str) -> Group {
        let parent = std::env::var_os("ALLOT_TEST_CGROUP").expect("`scripts/test-cgroup make` gives ALLOT_TEST_CGROUP");
        Group::at(Path::new(&parent).join(name))
    }

    fn at(path: PathBuf) -> Group {
        fs::create_dir(&path).unwrap();
        Group(path)
    }

    fn limit(&self, bytes: u64) {
        let is_v2 = self.0.join("memory.max").exists();
        fs::write(self.0.join(if is_v2 { "memory.max" } else { "memory.limit_in_bytes" }), bytes.to_string()).unwrap();
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        fn remove(group: &Path) -> Option<()> {
            children(group).iter().try_for_each(|child| remove(child))?;
            let pids = members(group).into_iter().filter_map(|pid| Pid::from_raw(pid as i32));
            pids.for_each(|pid| _ = kill_process(pid, Signal::KILL));
            fs::remove_dir(group).ok()
        }
        eventually("a test's cgroup to go", || remove(&self.0));
    }
}

fn children(group: &Path) -> Vec<PathBuf> {
    fs::read_dir(group).into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
}

fn members(group: &Path) -> Vec<u32> {
    let pids = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    pids.lines().map(|pid| pid.parse().unwrap()).collect()
}

/// The same command, which joins the group before it starts.
fn within(group: &Path, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-ec", r#"echo $$ > "$0/cgroup.procs"; exec "$@""#]).arg(group);
    shell.arg(command.get_program()).args(command.get_args()).current_dir(command.get_current_dir().unwrap());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell
}

fn start(site: &Site, mut serve: Command) -> Guard {
    let mut server = Guard(serve.stderr(fs::File::create(site.path("server.err")).unwrap()).spawn().unwrap());
    eventually("the server", || {
        assert!(server.0.try_wait().unwrap().is_none(), "the server left");
        site.info()
    });
    server
}

fn serve_in(group: &Path, site: &Site) -> Guard {
    start(site, within(group, &site.command(&format!("serve --listen 127.0.0.1:0 {}", site.serve_flags))))
}

fn site_with_one_node() -> Site {
    let mut site = Site::without_server();
    site.configure(ONE_NODE);
    site
}

/// The child of `parent` that holds the process.
#[track_caller]
fn group_of(pid: u32, parent: &Path) -> PathBuf {
    let found = children(parent).into_iter().find(|child| members(child).contains(&pid));
    found.unwrap_or_else(|| {
        panic!("{pid} is not below {parent:?}: {:?}", fs::read_to_string(format!("/proc/{pid}/cgroup")))
    })
}

#[track_caller]
fn assert_enforces(site: &Site) {
    let said = site.try_allot(&format!("run --memory 20Mi -- {EAT_100_MIB}"));
    assert_eq!(said.code, 137, "{}", said.err);
    assert_says(&said.err, &["ran out of the 20Mi of memory"]);
}

#[test]
#[ignore = "needs a cgroup that it may divide"]
fn cgroup_enforces_a_stated_memory_request() {
    let (group, site) = (Group::new("request"), site_with_one_node());
    let _server = serve_in(&group.0, &site);
    assert_eq!(site.json("server status")["enforces_memory"], true);
    assert_enforces(&site);

    let id = site.submit("--memory 200Mi", &format!("{EAT_100_MIB} && echo $$ > main && exec sleep 600"));
    let workers = group_of(site.await_pid("main"), &group.0);
    site.allot(&format!("cancel {id}"));
    site.await_state(&id, "cancelled");
    assert!(!workers.exists());
}

#[test]
#[ignore = "needs a cgroup that it may divide"]
fn cgroup_enforces_the_end_of_a_process_that_nothing_else_ties_to_its_job() {
    let (group, site) = (Group::new("escape"), site_with_one_node());
    let _server = serve_in(&group.0, &site);
    let escape = "(env -i PATH=\"$PATH\" setsid sh -c 'echo $$ > escaped; exec sleep 600' &)";
    let first = format!("{escape}; echo $PPID > supervisor; exec sleep 600");
    let id = site.submit("--memory 200Mi", &format!("if [ $ALLOT_ATTEMPT = 1 ]; then {first}; fi"));
    let escaped = site.await_pid("escaped");
    let workers = group_of(escaped, &group.0);
    signal(site.await_pid("supervisor"), Signal::KILL);
    site.await_state(&id, "succeeded");
    assert!(!is_alive(escaped) && !workers.exists());
}

#[test]
#[ignore = "needs a cgroup that it may divide"]
fn cgroup_enforces_a_limit_above_the_server_so_no_more_is_offered() {
    let (group, site) = (Group::new("offer"), Site::without_server());
    group.limit(1 << 30);
    let inner = Group::at(group.0.join("inner"));
    let _server = serve_in(&inner.0, &site);
    assert_eq!(site.json("node list")[0]["memory"], 1 << 30);
}
