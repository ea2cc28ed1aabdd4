//! A disk that fills up.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use crate::site::{AWAIT_GO, ONE_NODE, Site, assert_says, eventually, is_alive};

pub struct SmallDisk(PathBuf);

impl SmallDisk {
    /// `source` has the words that `mount` takes before the folder.
    pub fn at(folder: PathBuf, source: &str) -> SmallDisk {
        fs::create_dir_all(&folder).unwrap();
        let disk = SmallDisk(folder);
        disk.mount(source);
        disk
    }

    pub fn mount(&self, words: &str) {
        assert!(Command::new("mount").args(words.split(' ')).arg(&self.0).status().unwrap().success());
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

fn site_on_a_small_disk() -> (Site, SmallDisk) {
    let mut site = Site::without_server();
    let disk = SmallDisk::at(site.path("../home"), "-t tmpfs -o size=48m none");
    site.configure(ONE_NODE);
    site.start();
    (site, disk)
}

fn fill(disk: &SmallDisk) {
    let mut ballast = fs::File::options().create(true).append(true).open(disk.0.join("ballast")).unwrap();
    while ballast.write_all(&[0; 4096]).is_ok() {}
}

#[test]
#[ignore = "needs root"]
fn root_full_disk_refuses_new_work_loses_none_and_recovers() {
    let (site, disk) = site_on_a_small_disk();
    let running = site.submit("", &format!("echo $$ > pid; {AWAIT_GO}; echo last words; exit 3"));
    let next = site.submit(&format!("--after-any {running}"), "echo next");
    let pid = site.await_pid("pid");
    // The database's log may have room left inside it for a few commits.
    let mut accepted = vec![next.clone()];
    let refusal = eventually("a refusal", || {
        fill(&disk);
        let said = site.try_allot("submit -- true");
        accepted.extend((said.code == 0).then(|| said.out.trim().to_owned()));
        (said.code != 0).then_some(said.err)
    });
    assert_says(&refusal, &["its disk is full", "make room"]);
    assert_says(&site.try_allot("doctor").out, &["failed", "is full", "retention"]);
    site.write("go", "");
    eventually("the job to end", || (!is_alive(pid)).then_some(()));
    assert_eq!(site.status(&next)["state"], "pending");

    fs::remove_file(disk.0.join("ballast")).unwrap();
    assert_eq!(site.await_state(&running, "failed")["exit_code"], 3);
    site.allot(&format!("wait {}", accepted.join(" ")));
    assert!(accepted.iter().all(|id| site.outcomes(id) == ["succeeded"]));
    assert_eq!(site.column("jobs --all", "id").len(), accepted.len() + 1);
    assert_eq!(site.allot("run -- echo again"), "again\n");
    site.allot("server stop");
}

#[test]
#[ignore = "needs root"]
fn root_job_that_floods_its_log_leaves_the_disk_to_the_others() {
    let (site, _disk) = site_on_a_small_disk();
    let flood = site.submit("", &format!("yes | head -c 200000000; touch flooded; {AWAIT_GO}; echo the end"));
    eventually("the flood", || site.path("flooded").exists().then_some(()));
    assert_eq!(site.allot("run -- seq 20000").lines().count(), 20000);
    site.write("go", "");
    site.await_state(&flood, "succeeded");
    let log = site.logs(&flood);
    assert!(log.contains("disk is nearly full") && log.ends_with("y\nthe end\n"));
    site.allot("server stop");
}
