//! The ways in which people start a program, and what each must do when it is stopped. Every executor runs them all.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::site::{Site, assert_says, eventually};

const SAVED: &str = "saving\nsaved after SIGTERM\n";
const SAVED_THEN_TRAP: &str = "saving\nsaved after SIGTERM\ntrap\n";

/// A job's flags, its script, and the events that it must have written when it has ended. In a script, `PROGRAM` is
/// `program.py`, `NEXT` a step that must not run, and `READY` says that it may be stopped.
const SHAPES: [(&str, &str, &str); 30] = [
    ("", "exec PROGRAM", SAVED),
    ("", "PROGRAM; NEXT", SAVED),
    ("", "for run in 1 2; do PROGRAM && NEXT; done", SAVED),
    ("", r#"sh -c 'PROGRAM; NEXT'; NEXT"#, SAVED),
    ("", "PROGRAM --only-print 2>&1 | tee events; NEXT", SAVED),
    ("", "PROGRAM --only-print | gzip | gunzip >events; NEXT", SAVED),
    ("", r#"(PROGRAM --only-print; NEXT) | while read -r line; do echo "$line" >>events; done"#, SAVED),
    ("", "yes | PROGRAM; NEXT", SAVED),
    ("", "timeout 1000 PROGRAM; NEXT", SAVED),
    ("", "/usr/bin/python3 ../wrapper.py PROGRAM; NEXT", SAVED),
    ("", "(setsid PROGRAM &); sleep 1000; NEXT", SAVED),
    ("", "while :; do sleep 1000; NEXT; done & PROGRAM; NEXT", SAVED),
    ("", "trap 'kill $!; echo trap >>events; exit' TERM; PROGRAM & wait; NEXT", SAVED_THEN_TRAP),
    ("", "trap 'echo trap >>events; exit' TERM; PROGRAM; NEXT", SAVED_THEN_TRAP),
    ("", "trap 'sleep 1 && echo trap >>events; exit' TERM; sh -c 'READY; sleep 1000'; NEXT", "trap\n"),
    ("", "trap 'sleep 1; kill -0 $! && echo trap >>events; exit' TERM; (READY; exec sleep 1000) & wait", "trap\n"),
    (
        "",
        "trap 'kill -USR1 $!; wait; exit' TERM; cd . && exec PROGRAM --no-term & wait",
        "saving\nsaved after SIGUSR1\n",
    ),
    ("", "trap 'kill -INT $!; wait; exit' TERM; PROGRAM --no-term & wait", "saving\nsaved after SIGINT\n"),
    ("", "trap 'echo trap >>events; exit' TERM; PROGRAM --no-term; NEXT", "trap\n"),
    ("", "trap 'echo trap >>events; exit' TERM; PROGRAM --no-term < /dev/null; NEXT", "trap\n"),
    (
        "",
        r#"echo "trap 'echo trap >>events; exit' TERM; READY; sleep 1000 2>&1 && NEXT # wait" >run; sh run & wait"#,
        "trap\n",
    ),
    (
        "",
        r#"echo 'trap "kill -USR1 \$!; wait; exit" TERM; PROGRAM --no-term & wait' >run; sh run & wait"#,
        "saving\nsaved after SIGUSR1\n",
    ),
    (
        "",
        r#"sh -c 'trap "(sleep 1; echo late >>events) & exit" TERM; (READY; exec sleep 1000) & wait'; NEXT"#,
        "late\n",
    ),
    ("", "READY; sleep 1000; NEXT", ""),
    ("", "READY; exec sleep 1000", ""),
    ("--stop-signal INT", "PROGRAM; NEXT", "saving\nsaved after SIGINT\n"),
    ("--stop-signal SIGUSR1", "PROGRAM; NEXT", "saving\nsaved after SIGUSR1\n"),
    (
        "--signal-to main",
        "trap 'echo trap >>events; kill $!; wait; exit' TERM; PROGRAM & wait",
        "trap\nsaving\nsaved after SIGTERM\n",
    ),
    (
        "--signal-to main",
        r#"sh -c 'kill -STOP $$' & paused() { grep -q stopped /proc/$!/status; }; until paused; do sleep 0.1; done
            trap 'sleep 1; paused && echo still paused >>events; exit' TERM; READY; wait"#,
        "still paused\n",
    ),
    ("--signal-to all", "exec PROGRAM", "saving\nlost its worker\n"),
];

/// `folder` has the same path inside the jobs, and `flags` must make `sh` the shell to be tried.
pub struct Bench<'a> {
    pub site: &'a Site,
    pub folder: &'a Path,
    pub flags: &'a str,
}

impl Bench<'_> {
    fn submit(&self, name: &str, flags: &str, script: &str) -> String {
        for (file, text) in [("program.py", include_str!("program.py")), ("wrapper.py", include_str!("wrapper.py"))] {
            // An earlier job may be reading it.
            if !self.folder.join(file).exists() {
                fs::write(self.folder.join(file), text).unwrap();
            }
        }
        fs::create_dir(self.folder.join(name)).unwrap();
        [self.folder, &self.folder.join(name)].into_iter().for_each(open_to_all);
        let script = script.replace("PROGRAM", "/usr/bin/python3 ../program.py").replace("NEXT", "echo next >>events");
        let flags = format!("--cpus 0.01 --workdir {}/{name} {} {flags}", self.folder.display(), self.flags);
        self.site.submit(&flags, &script.replace("READY", "echo ready >>ready"))
    }

    fn read(&self, name: &str, file: &str) -> String {
        fs::read_to_string(self.folder.join(name).join(file)).unwrap_or_default()
    }

    fn await_ready(&self, name: &str) {
        eventually(&format!("job {name} to be ready"), || self.read(name, "ready").contains("ready").then_some(()));
    }

    /// The grace is longer than a test waits, so none may use it up.
    pub fn stop_every_shape(&self) {
        self.stop_every_shape_within("4m");
    }

    pub fn stop_every_shape_within(&self, grace: &str) {
        let shapes = || SHAPES.iter().enumerate().map(|(number, shape)| (number.to_string(), shape));
        let submit = |(name, (flags, script, _)): (String, &(&str, &str, &str))| {
            self.submit(&name, &format!("--grace {grace} {flags}"), script)
        };
        let ids = Vec::from_iter(shapes().map(submit));
        shapes().for_each(|(name, _)| self.await_ready(&name));
        self.site.allot(&format!("cancel {}", ids.join(" ")));
        for ((name, (flags, script, events)), id) in shapes().zip(&ids) {
            let what = format!("{flags} `{script}` to end, whose events began as {:?}", self.read(&name, "events"));
            eventually(&what, || (self.site.status(id)["state"] == "cancelled").then_some(()));
            assert_eq!(
                [self.read(&name, "events"), self.read(&name, "ready")],
                [events, "ready\n"],
                "{flags} `{script}`"
            );
        }
    }

    pub fn kill_one_that_outstays_its_grace(&self) {
        let stubborn = r#"trap 'echo trap >>events' TERM; sh -c 'trap : TERM; READY; while :; do sleep 0.1; done' & while :; do wait; done"#;
        let id = self.submit("stubborn", "--grace 3s", stubborn);
        self.await_ready("stubborn");
        self.site.allot(&format!("cancel {id}"));
        assert_eq!(self.site.await_state(&id, "cancelled")["exit_code"], 137);
        assert_says(&self.site.allot(&format!("status {id}")), &["killed at the end of its grace of 3s"]);
    }

    /// Each is in the middle of a fork for about a fifth of its time.
    pub fn warn_shells_that_keep_forking(&self) {
        let script = "trap 'echo warned >>events; exit 0' USR1; READY; until [ -e ../fork ]; do sleep 0.1; done
            while :; do /bin/true; done";
        let names = Vec::from_iter((0..12).map(|number| format!("forks{number}")));
        let flags = "--time-limit 2h --warn-before 1h --stop-signal USR1";
        let ids = Vec::from_iter(names.iter().map(|name| self.submit(name, flags, script)));
        names.iter().for_each(|name| self.await_ready(name));
        fs::write(self.folder.join("fork"), "").unwrap();
        self.site.allot(&format!("update {} --time-limit 3601s", ids.join(" ")));
        for (name, id) in names.iter().zip(&ids) {
            self.site.await_state(id, "succeeded");
            assert_eq!(self.read(name, "events"), "warned\n");
        }
    }

    pub fn warn_before_the_time_limit(&self) {
        let flags = "--time-limit 20s --warn-before 15s --stop-signal USR1";
        let leaves =
            self.submit("leaves", &format!("{flags} --on-time-limit requeue --max-requeues 1"), "PROGRAM; NEXT");
        let deaf = self.submit("deaf", flags, "READY; sleep 1000; NEXT");
        self.site.await_state(&leaves, "timed_out");
        assert_eq!(self.read("leaves", "events"), "saving\nsaved after SIGUSR1\n".repeat(2));
        assert_eq!(self.site.outcomes(&leaves), ["timed_out"; 2]);
        assert_says(
            &self.site.allot(&format!("status {leaves}")),
            &["exited when it was warned", "allows only 1 requeue"],
        );
        assert_says(&self.site.await_state(&deaf, "timed_out")["reason"].to_string(), &["reached its time limit"]);
        assert_eq!(self.read("deaf", "events"), "");
    }
}

pub fn open_to_all(folder: &Path) {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
}

/// Makes a folder in which `sh` is this shell, and returns the flag that puts it first on a job's PATH.
pub fn path_with(shell: &str, folder: &Path) -> String {
    fs::create_dir(folder.join("bin")).unwrap();
    std::os::unix::fs::symlink(shell, folder.join("bin/sh")).unwrap();
    format!("--env PATH={}/bin:/bin:/usr/bin", folder.display())
}
