//! A PostgreSQL server that goes when the test ends.

use std::process::Command;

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
