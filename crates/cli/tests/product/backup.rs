//! Damaged databases, backups and restoring them.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

use crate::postgres::Postgres;
use crate::site::{AWAIT_GO, ONE_NODE, Site, assert_says, is_alive};

const SERVE: &str = "serve --listen 127.0.0.1:0";

#[test]
fn a_backup_made_under_load_brings_back_a_database_that_is_damaged_in_any_way() {
    let mut site = Site::new();
    site.allot("run -- echo first");
    let held = site.submit("--hold --env KEY=kept", "echo $KEY");
    let busy = site.submit("--array 0-199", "true");
    site.allot("server backup saved.db");
    assert_eq!(fs::metadata(site.path("saved.db")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_says(&site.refusal("server backup saved.db"), &["exists already"]);
    assert_says(&site.refusal("server restore saved.db"), &["already running", "allot server stop"]);
    site.allot(&format!("wait {busy}"));
    site.allot("run -- echo after the backup");
    site.allot("server stop");
    site.write("notes.txt", &"no database ".repeat(100));
    assert_says(&site.refusal("server restore notes.txt"), &["notes.txt is no usable backup"]);

    let database = site.home().join("allot.db");
    let harms: [fn(&fs::File); 4] = [
        |file| file.set_len(0).unwrap(),
        |file| file.set_len(file.metadata().unwrap().len() / 2).unwrap(),
        |file| file.write_all_at(b"not a database", 0).unwrap(),
        |file| file.write_all_at(&vec![0xff; file.metadata().unwrap().len() as usize - 4096], 4096).unwrap(),
    ];
    for harm in harms {
        harm(&fs::File::options().write(true).open(&database).unwrap());
        let damaged = fs::read(&database).unwrap();
        assert_says(&site.refusal(SERVE), &["allot.db", "damaged", "restore a backup"]);
        assert_says(&site.try_allot("doctor").out, &["failed", "allot.db", "restore a backup"]);
        assert!(fs::read(&database).unwrap() == damaged, "the damaged file was changed");
        site.allot("server restore saved.db");
    }
    site.start();
    assert_eq!(site.logs("1"), "first\n");
    site.allot(&format!("release {held}"));
    site.allot(&format!("wait {held} {busy}"));
    assert_eq!(site.logs(&held), "kept\n");
    // Job 4 came after the backup, and its log must not pass for a new job's.
    assert_eq!(site.submit("", "true"), "5");
}

#[test]
fn damage_to_old_jobs_is_reported_by_whatever_meets_it() {
    let mut site = Site::new();
    site.submit("--array 0-999 --hold", "true");
    site.allot("cancel 1");
    site.allot("server stop");
    let database = site.home().join("allot.db");
    let mut content = fs::read(&database).unwrap();
    // A table's leaf page begins with this byte.
    let is_of_jobs = |page: &&mut [u8]| page[0] == 0x0d && page.windows(11).any(|bytes| bytes == b"\"waits_for\"");
    content.chunks_mut(4096).filter(is_of_jobs).nth(5).unwrap().fill(0xff);
    fs::write(&database, content).unwrap();
    site.start();
    assert_says(&site.refusal("jobs --all"), &["damaged", "restore a backup"]);
    assert_says(&site.try_allot("doctor").out, &["failed", "damaged"]);
}

#[test]
fn a_restore_adopts_what_still_runs_stops_what_it_does_not_know_and_bills_nothing_since_the_backup() {
    let mut site = Site::new();
    let known = site.submit("", AWAIT_GO);
    let ends = site.submit("--gpus 8", "until [ -e end ]; do sleep 0.02; done");
    let waits = site.submit("--gpus 8", &format!("echo $$ >> waiter; {AWAIT_GO}"));
    [&known, &ends].into_iter().for_each(|id| _ = site.await_state(id, "running"));
    site.allot("server backup saved.db");
    let backed_up = jiff::Timestamp::now();
    site.write("end", "");
    site.submit("", "echo $$ > stranger; exec sleep 600");
    let strangers = ["waiter", "stranger"].map(|name| site.await_pid(name));
    site.crash();
    let replaced = site.json("server restore saved.db")["replaced"].take();
    // The log goes along with its database. It is empty if the server had just folded it in.
    let log = format!("{}-wal", replaced.as_str().unwrap());
    fs::File::options().append(true).open(log).unwrap().write_all(b"a commit").unwrap();
    assert_says(&site.refusal(&format!("server restore {replaced}")), &["last commits", "-wal"]);

    site.start();
    assert_eq!(strangers.map(is_alive), [false; 2]);
    site.write("go", "");
    site.allot(&format!("wait {known} {ends} {waits}"));
    assert_eq!([site.outcomes(&known), site.outcomes(&waits)], [["succeeded"]; 2]);
    assert_eq!(site.outcomes(&ends), ["lost", "succeeded"]);
    assert!(
        site.status(&ends)["attempts"][0]["ended_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() < backed_up
    );
}

#[test]
fn a_database_that_has_been_deleted_is_missed() {
    let site = Site::new();
    site.allot("server stop");
    fs::remove_file(site.home().join("allot.db")).unwrap();
    assert_says(&site.allot("doctor"), &["has gone", "allot server restore"]);
    assert_says(&site.try_allot("run -- true").err, &["has gone"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_is_backed_up_with_its_own_tools() {
    let ([(_first, from), (_second, to)], mut site) = ([Postgres::up(), Postgres::up()], Site::without_server());
    site.env = vec![("ALLOT_DATABASE", from.clone().into())];
    site.configure(ONE_NODE);
    site.start();
    let held = site.submit("--hold", "echo restored");
    assert_says(&site.refusal("server backup saved.db"), &["pg_dump"]);
    assert_says(&site.allot("doctor"), &["PostgreSQL"]);
    let copy = Command::new("sh").args(["-c", r#"pg_dump -Fc "$0" | pg_restore -d "$1""#, &from, &to]).status();
    assert!(copy.unwrap().success());
    site.crash();
    site.env = vec![("ALLOT_DATABASE", to.into())];
    site.start();
    site.allot(&format!("release {held}"));
    site.await_log(&held, "restored");
}
