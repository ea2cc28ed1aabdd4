//! The Debian package, and launchers that a service manager starts, as its systemd units have it.

use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

use crate::site::{AWAIT_GO, Guard, ONE_NODE, Said, Site, assert_says, eventually};

fn parent_of(pid: u32) -> u32 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(1).unwrap().parse().unwrap()
}

/// Does what systemd does for a socket with `Accept=yes`, and like it keeps the connection open.
fn beside_a_launcher(site: &mut Site, socket: &UnixListener, act: impl FnOnce(&mut Site)) -> (Guard, UnixStream) {
    let mut launcher = site.command("supervise apart");
    std::thread::scope(|scope| {
        let started = scope.spawn(move || {
            let connection = socket.accept().unwrap().0;
            (Guard(launcher.stdin(OwnedFd::from(connection.try_clone().unwrap())).spawn().unwrap()), connection)
        });
        act(site);
        started.join().unwrap()
    })
}

#[test]
fn a_launcher_that_is_apart_outlasts_its_server_for_as_long_as_its_jobs_run() {
    let mut site = Site::without_server();
    site.configure(ONE_NODE);
    site.serve_flags += " --launcher jobs.sock";
    assert_says(
        &site.refusal("serve --listen 127.0.0.1:0 --launcher jobs.sock"),
        &["no launcher answers", "jobs.sock"],
    );
    let socket = UnixListener::bind(site.path("jobs.sock")).unwrap();
    let (systemd, mut notice) = (UnixDatagram::bind(site.path("notify")).unwrap(), [0; 7]);
    site.env = vec![("NOTIFY_SOCKET", site.path("notify").into())];
    let (mut first, _connection) = beside_a_launcher(&mut site, &socket, Site::start);
    systemd.set_nonblocking(true).unwrap();
    eventually("word that it is ready", || systemd.recv(&mut notice).ok());
    assert_eq!(&notice, b"READY=1");
    let id = site.submit("", &format!("echo $PPID > supervisor; {AWAIT_GO}"));
    assert_eq!(parent_of(site.await_pid("supervisor")), first.0.id());

    site.crash();
    let (second, _connection) = beside_a_launcher(&mut site, &socket, Site::start);
    site.submit("", &format!("echo $PPID > later; {AWAIT_GO}"));
    assert_eq!(parent_of(site.await_pid("later")), second.0.id());
    drop(second);
    let _third = beside_a_launcher(&mut site, &socket, |site| _ = site.submit("", "touch relaunched"));
    eventually("a job to run after its launcher was killed", || site.path("relaunched").exists().then_some(()));
    assert!(first.0.try_wait().unwrap().is_none());
    site.write("go", "");
    site.await_state(&id, "succeeded");
    assert_eq!((site.outcomes(&id).len(), first.exit_code()), (1, Some(0)));
    eventually("the other job to end", || site.worker_files().is_empty().then_some(()));
}

#[test]
#[ignore = "needs dpkg-dev"]
fn deb_has_a_binary_that_runs_a_job_with_its_units_its_manual_and_its_completions() {
    let site = Site::without_server();
    let script = r#"dpkg-deb -x "$("$0" "$1" .)" root
        export PATH=$PWD/root/usr/bin:$PATH
        allot run -- echo from the package
        MANWIDTH=200 man -M root/usr/share/man allot-server-backup
        bash -c '. root/usr/share/bash-completion/completions/allot; complete -p allot'
        # The unit's own flags must be known.
        $(sed -n 's|^ExecStart=/usr/bin/\(allot serve.*\) .ALLOT_OPTIONS|\1 --help|p' root/usr/lib/systemd/system/allot.service)"#;
    let mut shell = std::process::Command::new("bash");
    shell.args([
        "-ec",
        script,
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/build-deb"),
        env!("CARGO_BIN_EXE_allot"),
    ]);
    let said = Said::from(shell.current_dir(site.path("")).env("ALLOT_HOME", site.home()).output().unwrap());
    assert_eq!(said.code, 0, "{}", said.err);
    assert_says(&said.out, &["from the package", "SYNOPSIS", "-F _allot allot", "Usage: allot serve"]);
}

#[test]
#[ignore = "needs Python and PyPI"]
fn python_wheel_gives_a_fresh_environment_the_binary_and_the_client() {
    let site = Site::without_server();
    let script = r#"/usr/bin/python3 -m venv venv && venv/bin/pip install -q --no-index "$("$0" "$1" .)"
        venv/bin/allot run -- echo from the wheel
        venv/bin/python -c 'import allot; client = allot.Client(); print(client.wait(client.submit(["true"])).state)'"#;
    let mut shell = std::process::Command::new("bash");
    let builder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/build-wheel");
    shell.args(["-ec", script, builder, env!("CARGO_BIN_EXE_allot")]);
    let said = Said::from(shell.current_dir(site.path("")).env("ALLOT_HOME", site.home()).output().unwrap());
    assert_eq!((said.code, &*said.out), (0, "from the wheel\nsucceeded\n"), "{}", said.err);
}
