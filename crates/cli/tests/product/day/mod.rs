//! A researcher's day, told once for both executors. `kube::real` runs these on kubelets.
//!
//! Each story takes a site whose queue `default` has priorities, and uses only what BusyBox has.

mod local;

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use crate::events::Receiver;
use crate::site::{Guard, Said, Site, assert_says, eventually, signal};
use crate::terminal::Terminal;

/// Debian 12's containerd drops output that it has not yet read when a container exits.
const LINGER: &str = "sleep 1";

/// Runs a command in the folder `project`.
fn in_project(site: &Site, words: &str) -> Said {
    site.command(words).current_dir(site.path("project")).output().unwrap().into()
}

fn all_bytes(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8).collect()
}

/// `rival` has the flags of a job that needs all of the cluster's GPUs.
pub fn code_is_submitted_entered_reached_extended_evicted_told_of_and_fetched(site: &mut Site, rival: &str) {
    let receiver = Receiver::new();
    let hook = format!("{}/hook", receiver.url("http"));
    site.write("notify.yaml", &format!("notify: {{webhooks: ['{hook}']}}"));
    site.allot("apply -f notify.yaml");
    fs::create_dir_all(site.path("project/data")).unwrap();
    site.write("project/.gitignore", "data/\n");
    site.write("project/data/large", "ignored");
    let train = "trap 'sleep 0.5; echo saved $ALLOT_ATTEMPT >checkpoint$RANK; exit 0' TERM\n\
         if [ -e checkpoint0 ]; then mkdir -p out; echo old $(cat checkpoint0) $(ls data 2>&- || echo no data) >out/result$RANK; exit; fi\n\
         echo ready; while :; do sleep 0.1; done";
    site.write("project/train.sh", train);
    let flags = format!(
        "--snapshot --hold --workers 2 --gpus 4 --cpus 0.1 -p low --time-limit 1h --notify {hook} --notify evict,end"
    );
    let said = in_project(site, &format!("submit {flags} -- sh train.sh"));
    assert_says(&said.err, &["job 1 runs in"]);
    site.write("project/train.sh", "echo new");
    site.allot("release 1");
    site.await_log("1", "[0] ready");
    site.await_log("1", "[1] ready");
    site.await_state("1", "running");

    let said = site.try_allot("exec 1 --worker 1 -- sh -c 'echo $RANK $(head -c 4 train.sh); echo bad >&2; exit 7'");
    assert_eq!((said.code, &*said.out, &*said.err), (7, "1 trap\n", "bad\n"));
    assert_eq!(site.try_allot("exec 1 -- no-such-program").code, 127);
    assert_says(&site.refusal("exec 1 --worker 2 -- true"), &["no worker 2"]);
    assert_says(&site.allot("audit"), &["ran `sh` beside worker 1 of job 1"]);

    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let _web = site.spawn(&format!("exec 1 --worker 1 -- busybox httpd -f -p 127.0.0.1:{port}"), "web");
    let _forward = site.spawn(&format!("port-forward 1 --worker 1 :{port}"), "forward");
    let address = site.await_text("forward.out", " to port ").split(' ').nth(1).unwrap().to_owned();
    let page = || crate::teams::http().get(format!("http://{address}/train.sh")).send().ok()?.text().ok();
    assert_eq!(eventually("the page", page), train);

    site.allot("update 1 --time-limit 2h");
    assert_eq!(site.status("1")["time_limit"], 7200.0);
    site.submit(&format!("{rival} --cpus 0.1 -p high"), "true");
    assert_eq!(receiver.webhook(200).field("event"), "evict");
    site.await_state("1", "succeeded");
    assert_eq!(receiver.webhook(200).field("event"), "end");
    assert_eq!(site.outcomes("1"), ["preempted", "succeeded"]);

    site.allot("cp 1:out/result1 . --worker 1");
    assert_eq!(site.read("result1"), "old saved 1 no data\n");
    site.allot("cp 1:out fetched");
    assert_eq!(site.read("fetched/result0"), "old saved 1 no data\n");
    assert_says(&site.refusal("cp 1:absent ."), &["absent"]);
    assert_says(&site.refusal("exec 1 -- true"), &["not running", "succeeded"]);
    assert!(!site.path("project/out").exists());

    site.allot("resubmit 1 --workers 1");
    site.await_log("3", "ready");
}

pub fn files_and_streams_go_in_and_come_out_whole(site: &mut Site) {
    let id = site.submit("--cpus 0.1 --grace 1s", "cd /; echo first; sleep 1; echo second; exec sleep 600");
    site.await_log(&id, "second");
    let data = all_bytes(5 << 20);
    fs::create_dir_all(site.path("tree/a b")).unwrap();
    fs::write(site.path("tree/a b/-data"), &data).unwrap();
    std::os::unix::fs::symlink("/etc", site.path("tree/link")).unwrap();
    let inside = site.allot(&format!("exec {id} -- sh -c 'mktemp -d $PWD/.inside.XXXXXX'")).trim_end().to_owned();
    site.allot(&format!("cp tree {id}:{inside}"));
    site.allot(&format!("cp 'tree/a b/-data' {id}:{inside}/new/name"));
    site.allot(&format!("cp {id}:{inside} back"));
    site.allot(&format!("cp {id}:'{inside}/tree/a b/-data' one"));
    for copy in ["back/tree/a b/-data", "back/new/name", "one"] {
        assert!(fs::read(site.path(copy)).unwrap() == data, "{copy}");
    }
    assert_eq!(fs::read_link(site.path("back/tree/link")).unwrap().to_str(), Some("/etc"));

    // An upload that ends between two files, as if it were whole, replaces nothing.
    let allot_api::admin::ServerInfo { url, token, .. } = site.info().unwrap();
    let mut part = tar::Builder::new(Vec::new());
    part.append_dir("part", site.path("tree")).unwrap();
    let mut broken = std::net::TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    let head = format!(
        "PUT /api/v1/jobs/{id}/files?path={inside} HTTP/1.1\r\nauthorization: Bearer {token}\r\ncontent-length: 9999999\r\n\r\n"
    );
    broken.write_all(&[head.as_bytes(), &part.get_ref().repeat(1000)].concat()).unwrap();
    let listing = || site.allot(&format!("exec {id} -- ls -A {inside}"));
    eventually("the upload to begin", || listing().contains(".allot.").then_some(()));
    drop(broken);
    eventually("the upload to be dropped", || (listing() == "new\ntree\n").then_some(()));

    // A link that an earlier copy left must not lead a later one out of its target.
    fs::create_dir_all(site.path("outside")).unwrap();
    fs::create_dir(site.path("target")).unwrap();
    std::os::unix::fs::symlink(site.path("outside"), site.path("target/new")).unwrap();
    site.allot(&format!("cp {id}:{inside}/. target"));
    assert!(site.path("target/new/name").exists() && !site.path("outside/name").exists());

    let with_input = |words: &str| site.command(words).stdin(File::open(site.path("one")).unwrap()).output().unwrap();
    assert!(with_input(&format!("exec {id} -- cat")).stdout == data);
    with_input(&format!("exec {id} -- sh -c 'exec cat >{inside}/saved'"));
    assert_eq!(site.allot(&format!("exec {id} -- cmp {inside}/saved {inside}/new/name")), "");

    let unread = with_input(&format!("exec {id} -- head -c 3"));
    assert_eq!((unread.status.code(), &unread.stdout[..], &unread.stderr[..]), (Some(0), &data[..3], &b""[..]));

    let stamped = site.allot(&format!("logs {id} --timestamps"));
    let lines: Vec<_> = stamped.lines().map(|line| line.split_once(' ').unwrap()).collect();
    let [first, second] = [0, 1].map(|at| lines[at].0.parse::<jiff::Timestamp>().unwrap());
    assert_eq!([lines[0].1, lines[1].1], ["first", "second"]);
    assert!(first < second && second <= jiff::Timestamp::now(), "{stamped}");

    // A command beside a worker ends with it, and does not hold up its end.
    let mut beside = site.spawn(&format!("exec {id} -- sh -c 'trap \"\" TERM; echo in; sleep 600'"), "beside");
    site.await_text("beside.out", "in");
    site.allot(&format!("cancel {id}"));
    site.await_state(&id, "cancelled");
    assert_ne!(beside.exit_code(), Some(0));

    let count =
        format!("run --stdin --cpus 0.1 -- sh -c 'echo noise >&2; md5sum /dev/stdin; echo end >&2; {LINGER}; exit 4'");
    let said = Said::from(with_input(&count));
    let expected = Said::from(std::process::Command::new("md5sum").arg(site.path("one")).output().unwrap()).out;
    assert_eq!((said.code, said.out), (4, format!("{}  /dev/stdin\n", &expected[..32])), "{}", said.err);
    assert_says(&said.err, &["noise\nend"]);
    assert_eq!(with_input("run --stdin --cpus 0.1 -- true").status.code(), Some(0));
}

pub fn input_outlasts_a_server_and_never_ends_when_its_client_is_lost(site: &mut Site) {
    let words = "run --stdin --detach-timeout 12s --grace 1s --cpus 0.1 -- sh -c 'cat; echo whole'";
    let mut client =
        Guard(site.command(words).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let mut input = client.0.stdin.take().unwrap();
    // A write that the restart cuts off would cancel the job, and the second is sent only once the first is answered.
    input.write_all(b"one\n").unwrap();
    eventually("the first line", || site.try_allot("logs 1").out.contains("one").then_some(()));
    site.allot("exec 1 -- true");
    site.crash();
    site.start();
    input.write_all(b"two\n").unwrap();
    site.await_log("1", "two");
    drop(client);
    let status = site.await_state("1", "cancelled");
    assert_says(&status["reason"].to_string(), &["connection was lost", "12s"]);
    assert_eq!(site.logs("1"), "one\ntwo\n");
}

pub fn a_terminal_outlives_a_restart_and_a_lost_client_until_its_timeout(site: &mut Site) {
    let mut terminal = Terminal::open(33);
    let run = terminal.run(site, "run --pty --cpus 0.1 --env 'PS1=prompt> ' -- busybox sh");
    terminal.type_and_expect("", "prompt> ");
    eventually("raw mode", || terminal.is_raw().then_some(()));
    terminal.type_and_expect("stty size; tty\r", "33 100\r\n/dev/pts/");
    terminal.resize(44);
    signal(run.0.id(), Signal::WINCH);
    terminal.type_and_expect("until [ \"$(stty size)\" = '44 100' ]; do sleep 0.02; done; echo $((6 * 7))\r", "42\r\n");
    terminal.type_and_expect("sh -c 'echo $((7 * 8)); exec sleep 600'\r", "56\r\n");
    terminal.type_and_expect("\x03", "^C");
    terminal.type_and_expect("echo status $?; kept=memory\r", "status 130");

    site.crash();
    eventually("Ctrl-C to be the client's again", || (!terminal.is_raw()).then_some(()));
    site.start();
    eventually("raw mode", || terminal.is_raw().then_some(()));
    terminal.type_and_expect("echo $((8 * 9))\r", "72\r\n");

    let mut second = Terminal::open(20);
    let mut beside = second.run(site, "exec 1");
    eventually("raw mode", || second.is_raw().then_some(()));
    second.type_and_expect(
        "until [ \"$(stty size)\" = '20 100' ]; do sleep 0.02; done; echo job $ALLOT_JOB_ID\r",
        "job 1",
    );
    second.type_and_expect("exit 3\r", "");
    assert_eq!((beside.exit_code(), second.is_raw()), (Some(3), false));

    signal(run.0.id(), Signal::HUP);
    let mut again = second.run(site, "attach 1");
    eventually("raw mode", || second.is_raw().then_some(()));
    second.type_and_expect("echo $kept kept\r", "memory kept");
    second.type_and_expect("exit 9\r", "");
    assert_eq!((again.exit_code(), second.is_raw()), (Some(9), false));
    assert_says(&site.refusal("attach 1"), &["ended"]);

    let mut third = Terminal::open(20);
    let killed = third.run(site, "run --pty --cpus 0.1 --grace 1s --detach-timeout 6s -- sh -c 'echo here; sleep 600'");
    third.type_and_expect("", "here");
    drop(killed);
    assert_says(&site.await_state("2", "cancelled")["reason"].to_string(), &["nobody attached to it within 6s"]);
}
