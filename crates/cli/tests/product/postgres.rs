//! A PostgreSQL server that goes when the test ends.

use std::process::Command;

use crate::site::{Guard, Site, assert_says, eventually};

pub struct Postgres(tempfile::TempDir);

impl Postgres {
    /// With its URL.
    pub fn up() -> (Postgres, String) {
        let postgres = Postgres(tempfile::tempdir().unwrap());
        let url = postgres.run("up");
        (postgres, url)
    }

    pub fn run(&self, verb: &str) -> String {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/test-postgres");
        let output = Command::new(script).arg(verb).arg(self.0.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.run("stop");
    }
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer"]
fn postgres_behind_pgbouncer_works_with_sessions_and_says_so_without() {
    for mode in ["session", "transaction"] {
        let ((postgres, _), mut site) = (Postgres::up(), Site::without_server());
        let folder = postgres.0.path().display();
        let config = postgres.0.path().join("pgbouncer.ini");
        let settings = format!("listen_port = 6432\nunix_socket_dir = {folder}\nauth_type = any\npool_mode = {mode}");
        std::fs::write(&config, format!("[databases]\n* = host={folder} user=allot\n[pgbouncer]\n{settings}\n"))
            .unwrap();
        let mut command = Command::new("/usr/sbin/pgbouncer");
        // It will not run as root.
        command.arg("-q").args(rustix::process::getuid().is_root().then_some("--user=postgres"));
        let _pooler = Guard(command.arg(config).spawn().unwrap());
        eventually("PgBouncer", || postgres.0.path().join(".s.PGSQL.6432").exists().then_some(()));
        site.env = vec![("ALLOT_DATABASE", format!("postgres://allot@localhost:6432/postgres?host={folder}").into())];
        if mode == "session" {
            site.start();
            assert_eq!(site.allot("run -- echo pooled"), "pooled\n");
        } else {
            assert_says(&site.refusal("serve --listen 127.0.0.1:0"), &["pool_mode = session"]);
        }
    }
}
