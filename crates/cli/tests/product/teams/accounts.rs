//! Unix accounts keep users apart on one machine.

use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use super::{Teams, open_to_all, waiting_notebooks};
use crate::disk::SmallDisk;
use crate::site::{AWAIT_GO, Guard, Said, Site, assert_says, eventually};

/// A copy of the binary, run as another account and with nothing of our environment.
fn as_account(site: &Site, account: &str, words: &str) -> Command {
    if !site.path("allot").exists() {
        // In a process of its own, since a file that one of our threads has open for writing cannot be run.
        assert!(
            Command::new("cp").arg(env!("CARGO_BIN_EXE_allot")).arg(site.path("allot")).status().unwrap().success()
        );
    }
    let mut command = Command::new("setpriv");
    command
        .args(["--reuid", account, "--regid", "nogroup", "--clear-groups", "./allot"])
        .args(shlex::split(words).unwrap());
    command.current_dir(site.path("")).env_clear().env("PATH", "/usr/bin:/bin");
    command
}

fn by_socket(site: &Site, account: &str, words: &str) -> Said {
    let socket = format!("unix://{}", site.path("allot.sock").display());
    as_account(site, account, words).env("ALLOT_URL", socket).output().unwrap().into()
}

#[test]
#[ignore = "needs root"]
fn root_knows_users_by_the_socket_and_runs_their_jobs_as_their_accounts() {
    let teams = Teams::new();
    let site = &teams.site;
    let said = by_socket(
        site,
        "daemon",
        "run -- sh -c 'id -un; id -Gn; touch made; echo out > /dev/stdout; grep CapEff /proc/self/status'",
    );
    assert_eq!(said.out, "daemon\ndaemon\nout\nCapEff:\t0000000000000000\n", "{}", said.err);
    assert_eq!((site.path("made").metadata().unwrap().uid(), &site.status("1")["user"]), (1, &"alice".into()));
    assert_says(&by_socket(site, "root", "whoami").out, &["admin"]);
    assert_says(&by_socket(site, "nobody", "jobs").err, &["`nobody` is no user's"]);
    assert_says(&by_socket(site, "daemon", "user set alice --account bin").err, &["only a server administrator"]);

    assert_says(&site.refusal("user set alice --account root"), &["only `admin`"]);
    assert_says(&site.refusal("user set alice --account bin"), &["mapped to user `amir`"]);
    let held = teams.submit("alice", "--hold", "touch ran");
    site.allot("user set alice --account '' --admin");
    assert_says(&teams.refusal("alice", "submit -- true"), &["no Unix account"]);
    site.allot(&format!("release {held}"));
    site.await_state(&held, "failed");
    assert!(!site.path("ran").exists());
}

#[test]
#[ignore = "needs root"]
fn root_keeps_its_own_things_and_each_users_from_a_job() {
    let mut site = Site::without_server();
    site.env = vec![("SERVER_SECRET", "x".into())];
    let mut teams = Teams::on(site, "");
    teams.site.env.clear();
    let site = &teams.site;
    let other = teams.submit("bob", "--env OWN=hush", &format!("echo $$ > pid; echo hush; {AWAIT_GO}"));
    site.await_log(&other, "hush");
    let processes = [site.server_pid(), site.await_pid("pid")].map(|pid| format!("/proc/{pid}/environ"));
    let files = site.files_in_home().into_iter().map(|path| path.display().to_string()).chain(processes);
    let files: Vec<String> = files.chain(["/proc/$PPID/environ".to_owned()]).collect();
    assert!(["allot.db", "admin.token", "/logs/"].iter().all(|name| files.iter().any(|path| path.contains(name))));

    let script = format!(
        "for file in {}; do head -c 1 $file; done 2>&1; env | grep -e SECRET -e ALLOT_TOKEN; ls /proc/$$/fd",
        files.join(" ")
    );
    let log = teams.allot("alice", &format!("run -- sh -c '{script}'"));
    let (denied, rest): (Vec<&str>, Vec<&str>) = log.lines().partition(|line| line.ends_with("Permission denied"));
    assert_eq!((denied.len(), rest), (files.len(), vec!["0", "1", "2"]));

    // Root could see these, and its answer would tell what is there.
    open_to_all(&site.path("private/folder"), 0o777);
    open_to_all(&site.path("private"), 0o700);
    std::fs::copy("/bin/true", site.path("private/true")).unwrap();
    assert_says(&teams.refusal("alice", "submit --workdir private/folder -- true"), &["no folder"]);
    assert_says(&teams.attempt("alice", "submit -- private/true").err, &["no program"]);

    // Had anything privileged run under the job's environment, the loader would have left a file of root's.
    teams.allot(
        "alice",
        &format!("run --env LD_DEBUG=libs --env LD_DEBUG_OUTPUT={:?} -- /bin/true", site.path("vision/loader")),
    );
    let owners = std::fs::read_dir(site.path("vision")).unwrap().map(|file| file.unwrap().metadata().unwrap().uid());
    assert_eq!(owners.collect::<Vec<_>>(), [1]);
}

#[test]
#[ignore = "needs root"]
fn root_is_not_needed_but_a_server_without_it_says_that_its_users_share_an_account() {
    let site = Site::without_server();
    open_to_all(site.home().parent().unwrap(), 0o755);
    open_to_all(&site.path(""), 0o777);
    let mut serve = as_account(&site, "daemon", "serve --listen 127.0.0.1:0 --socket allot.sock");
    let _server = Guard(serve.env("ALLOT_HOME", site.path("state")).stderr(Stdio::null()).spawn().unwrap());
    let status =
        eventually("the server", || Some(by_socket(&site, "daemon", "server status")).filter(|said| said.code == 0));
    assert_says(&status.out, &["all users' jobs share Unix account daemon"]);
    assert_says(
        &by_socket(&site, "daemon", "user create amir -w default").err,
        &["could read the", "--shared-account"],
    );
    assert_eq!(by_socket(&site, "daemon", "user create first --shared-account").code, 0);
    assert_says(
        &by_socket(&site, "daemon", "user create amir -w default --account bin").err,
        &["not root", "each other's"],
    );
    assert_eq!(by_socket(&site, "bin", "run -- id -un").out, "daemon\n");
}

/// In mounts of its own, it lends account `games` a home with an image in it, and then becomes the server.
const SERVE_WITH_PODMAN: &str = r#"
mkdir -p games/.config/containers games/root/bin && cp "$(command -v busybox)" games/root/bin/
for applet in sh cat touch sleep; do ln -s busybox games/root/bin/$applet; done
printf '[storage]\ndriver="vfs"\nrunroot="/usr/games/run"\n' > games/.config/containers/storage.conf
printf '[containers]\ndefault_ulimits=[]\n[engine]\ncgroup_manager="cgroupfs"\nevents_logger="none"\nlock_type="file"\n' \
    > games/.config/containers/containers.conf
chown -R games games && mount --bind games /usr/games
mount -t tmpfs none /run && install -d -o games -m 700 /run/user/5
# Rootless Podman wants a /dev/mqueue, which some containers lack.
mkdir dev && mount -t tmpfs none dev && cp -ax /dev/. dev && mkdir -p dev/mqueue && mount --bind /dev/pts dev/pts
mount --rbind dev /dev && mount -t mqueue none /dev/mqueue
umount /sys/fs/cgroup/unified 2>/dev/null || true
tar -C games/root --owner 0 --group 0 -c . | setpriv --reuid games --regid games --clear-groups \
    env -i PATH=/usr/bin HOME=/usr/games XDG_RUNTIME_DIR=/run/user/5 podman import --quiet - localhost/busybox
trap 'kill $server; wait $server; kill "$(cat /run/user/5/libpod/tmp/pause.pid)"' EXIT
"$0" serve --listen 127.0.0.1:0 --config cluster.yaml & server=$!
read -r _
"#;

#[test]
#[ignore = "needs root and Podman"]
fn podman_runs_a_users_image_with_no_more_rights_than_their_account() {
    let site = Site::without_server();
    open_to_all(site.home().parent().unwrap(), 0o755);
    ["", "team"].into_iter().for_each(|name| open_to_all(&site.path(name), 0o777));
    site.write(
        "cluster.yaml",
        &format!("local: {{container_runtime: podman, storage: {{default: {:?}}}}}", site.path("team")),
    );
    site.write("private", "");
    std::fs::set_permissions(site.path("private"), std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    let mut serve = Command::new("unshare");
    serve.args(["--mount", "sh", "-ec", SERVE_WITH_PODMAN, env!("CARGO_BIN_EXE_allot")]).current_dir(site.path(""));
    let log = std::fs::File::create(site.path("server.err")).unwrap();
    serve.env("ALLOT_HOME", site.home()).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(log);
    let mut server = serve.spawn().unwrap();
    eventually("the server", || {
        assert!(server.try_wait().unwrap().is_none());
        site.info()
    });
    site.allot("user create bob -w default --account games");
    let mut run =
        site.command("run --image localhost/busybox -e A=b -- sh -c 'touch /home/jovyan/made; echo $A; cat private'");
    let said = Said::from(run.env("ALLOT_TOKEN", site.allot("token create --user bob")).output().unwrap());
    assert_says(&(said.out + &said.err), &["b\n", "'private': Permission denied"]);
    assert_eq!(site.path("team/made").metadata().unwrap().uid(), 5);
    // It closes the script's input.
    server.wait().unwrap();
}

#[test]
#[ignore = "needs root"]
fn root_sends_nothing_to_another_account_that_has_taken_a_notebooks_port() {
    let site = Site::without_server();
    let command = waiting_notebooks(&site, "for flag; do case $flag in --port=*) echo ${flag#*=} > port; esac; done;");
    let teams = Teams::on(site, &command);
    teams.allot("alice", "notebook start lab");
    let squatter =
        std::net::TcpListener::bind(format!("127.0.0.1:{}", teams.site.await_text("port", "\n").trim())).unwrap();
    teams.site.await_state("1", "running");
    assert_eq!(teams.json("alice", "notebook show lab")["state"], "starting");
    let mut heard = String::new();
    std::io::Read::read_to_string(&mut squatter.accept().unwrap().0, &mut heard).unwrap();
    assert_eq!(heard, "");
}

#[test]
#[ignore = "needs root"]
fn root_lets_a_group_take_snapshots_of_the_folder_that_it_shares() {
    let teams = Teams::new();
    let site = &teams.site;
    // Debian's `sync` and `_apt` both have the group `nogroup`.
    site.allot("user set alice --account sync");
    site.allot("user set amir --account _apt");
    open_to_all(&site.path("group"), 0o2770);
    std::os::unix::fs::chown(site.path("group"), None, Some(65534)).unwrap();
    site.write("group/train.sh", "id -un >made");
    for (id, user, account) in [("1", "alice", "sync\n"), ("2", "amir", "_apt\n")] {
        teams.allot(user, "run --snapshot --workdir group -- sh train.sh");
        let copy = site.status(id)["workdir"].as_str().unwrap().to_owned();
        assert_says(&copy, &["group/.allot/runs/"]);
        assert_eq!(site.read(&format!("{copy}/made")), account);
    }
    assert_eq!(site.path("group/.allot/runs").metadata().unwrap().mode() & 0o7777, 0o2770);
}

/// A disk's reserve stands in for a quota. Root is excused from both, and not every kernel has quotas.
#[test]
#[ignore = "needs root"]
fn root_writes_an_output_file_only_as_far_as_its_users_account_may() {
    let teams = Teams::new();
    let site = &teams.site;
    let image = site.path("image");
    assert!(
        Command::new("mkfs.ext4").args(["-q", "-m", "50"]).arg(&image).arg("16M").output().unwrap().status.success()
    );
    let _disk = SmallDisk::at(site.path("disk"), &format!("-o loop {}", image.display()));
    open_to_all(&site.path("disk"), 0o777);
    teams.allot("alice", "run --output disk/log -- seq 1300000");
    let log = site.logs("1");
    assert!(log.contains("the `output` file lacks its end") && log.contains("\n1300000"));
    assert!(site.path("disk/log").metadata().unwrap().len() < 8 << 20);
    std::fs::write(site.path("disk/of-root"), vec![1; 5 << 20]).unwrap();
}
