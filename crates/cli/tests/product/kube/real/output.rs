//! Files and logs that exist only on a node, until the server has them.

use serde_json::{Value, json};

use super::Real;
use crate::disk::SmallDisk;
use crate::kube::await_reason;
use crate::site::{assert_says, eventually};

/// Its lines fill more than one of a kubelet's files.
const BURST: usize = 110_000;

#[test]
#[ignore = "needs kubelets"]
fn all_of_a_pods_outputs_are_kept_whatever_their_size_names_and_modes_and_through_a_crash() {
    let mut real = Real::with("", "pod_template: {spec: {securityContext: {runAsUser: 1234}}}");
    real.site.write("odd.sh", "mkdir odd; echo a >'odd/two\nlines'; echo b >odd/closed; chmod 0 odd/closed odd");
    real.site.allot("run --cpus 0.1 -- sh odd.sh");
    real.site.allot("cp 1:odd .");
    assert_eq!([real.site.read("odd/two\nlines"), real.site.read("odd/closed")], ["a\n", "b\n"]);

    real.site.allot("submit --cpus 0.1 --snapshot -- truncate -s 1025M large");
    eventually("a part of it", || (real.site.sql("SELECT 1 FROM archive_pieces WHERE number = 5") > 0).then_some(()));
    real.site.crash();
    real.site.start();
    real.site.allot("wait 2");
    assert_eq!(real.site.allot("why 2"), "job 2 ended as succeeded\n");
    let pieces = "SELECT 1 FROM archive_pieces JOIN archives ON id = archive WHERE name = 'outputs/2/0' \
        GROUP BY id HAVING sum(length(data)) > 1025 * 1048576";
    assert_eq!(real.site.sql(pieces), 1);
}

#[test]
#[ignore = "needs kubelets"]
fn a_pod_whose_outputs_find_no_room_is_kept_through_a_stop_and_an_outage_until_they_do() {
    let mut real = Real::without_server("", "");
    let disk = SmallDisk::at(real.site.home(), "-t tmpfs -o size=48m none");
    real.site.start();
    real.site.write("train.sh", "truncate -s 40M large; echo result >small; [ $1 = 0 ] || { echo ready; sleep 600; }");
    let mut run = real.site.spawn("run --cpus 0.1 -- sh train.sh 0", "run");
    assert_says(&real.site.await_text("run.err", "is kept"), &["disk is nearly full", "allot cp 1:PATH"]);
    real.site.allot("cp 1:small .");
    assert_eq!(real.site.read("small"), "result\n");
    // The worker may go before the command is seen to exit.
    real.site.try_allot("exec 1 -- rm large");
    assert_eq!(run.exit_code(), Some(0));

    real.site.allot("submit --cpus 0.1 --grace 1s -- sh train.sh 1");
    real.site.await_log("2", "ready");
    real.site.allot("cancel 2");
    await_reason(&real.site, "2", "outputs cannot be stored yet");
    real.site.crash();
    disk.mount("-o remount,size=400m");
    real.site.start();
    real.site.await_state("2", "cancelled");
    real.space.await_none("pods");
    real.site.allot("cp 2:large .");
    assert_eq!(real.site.path("large").metadata().unwrap().len(), 40 << 20);
    real.site.allot("server stop");
}

impl Real {
    /// Submits a job that prints a burst of numbered lines at each of so many signs, and then exits at a last one.
    fn submit_bursts(&self, bursts: usize) -> String {
        let script = format!(
            "sign() {{ until rm /tmp/go 2>/dev/null; do sleep 0.1; done; }}; echo ready; \
             for n in $(seq {bursts}); do sign; numbers $((n * {BURST} - {BURST})) $((n * {BURST} - 1)); done; sign; echo end"
        );
        let numbers = r#"numbers() { awk "BEGIN { for (n = $1; n <= $2; n++) printf \"%099d\\n\", n }"; }"#;
        let id = self.submit("", &format!("{numbers}; {script}"));
        self.site.await_log(&id, "ready");
        id
    }

    /// Has a pod print a burst, and waits until its kubelet has rotated that away.
    fn burst_and_rotate(&self, pod: &str, rotations: usize) {
        self.go(pod);
        let found = self.space.get(&format!("pod {pod}"));
        let [node, uid] = [&found["spec"]["nodeName"], &found["metadata"]["uid"]].map(|text| text.as_str().unwrap());
        let folder = format!("/api/v1/nodes/{node}/proxy/logs/pods/{}_{pod}_{uid}/main/", self.space.name);
        eventually("a rotation", || {
            let listing = self.space.kubectl(&format!("get --raw {folder}"));
            (listing.matches("href=\"0.log.").count() >= rotations && !listing.contains(".tmp")).then_some(())
        });
    }
}

#[test]
#[ignore = "needs kubelets"]
fn a_log_is_whole_after_rotations_with_and_without_a_server() {
    let mut real = Real::with("", "");
    let id = real.submit_bursts(3);
    let pod = real.pod(&id);
    real.burst_and_rotate(&pod, 1);
    real.site.crash();
    real.burst_and_rotate(&pod, 2);
    real.burst_and_rotate(&pod, 3);
    real.site.start();
    real.site.await_log(&format!("{id} --tail 1"), &(3 * BURST - 1).to_string());
    real.go(&pod);
    real.site.await_state(&id, "succeeded");
    let numbers: String = (0..3 * BURST).map(|number| format!("{number:099}\n")).collect();
    let (log, expected) = (real.site.logs(&id), format!("ready\n{numbers}end\n"));
    assert_eq!(log.lines().zip(expected.lines()).find(|(found, wanted)| found != wanted), None);
    assert_eq!(log.len(), expected.len());
}

#[test]
#[ignore = "needs kubelets"]
fn a_server_that_may_not_read_rotated_files_says_where_lines_may_be_missing() {
    let mut real = Real::without_server("", "");
    let name = real.space.name.clone();
    let resources = "nodes,namespaces,events,secrets,resourcequotas,leases,pv,pvc,storageclasses,csinodes,\
        csistoragecapacities,pods,pods/binding,pods/status,pods/log,pods/exec";
    real.space.kubectl(&format!("create clusterrole {name} --verb * --resource {resources}"));
    real.space.kubectl(&format!("create clusterrolebinding {name} --clusterrole {name} --user {name}"));
    let mut config: Value = serde_json::from_str(&real.space.kubectl("config view --flatten -o json")).unwrap();
    config["users"][0]["user"]["as"] = json!(name);
    real.site.write("kubeconfig", &config.to_string());
    real.site.env = vec![("KUBECONFIG", real.site.path("kubeconfig").into())];
    real.site.start();

    let id = real.submit_bursts(1);
    let pod = real.pod(&id);
    real.site.crash();
    real.burst_and_rotate(&pod, 1);
    real.site.start();
    real.go(&pod);
    real.site.await_state(&id, "succeeded");
    let log = real.site.logs(&id);
    real.space.kubectl(&format!("delete clusterrole,clusterrolebinding {name}"));
    assert!(log.starts_with("ready\nallot: lines may be missing here") && log.ends_with("\nend\n"), "{log:.500}");
    assert_says(log.lines().nth(1).unwrap(), &["nodes/proxy"]);
    assert_eq!(log.matches("allot:").count(), 1);
}

#[test]
#[ignore = "needs kubelets"]
fn the_last_words_of_a_job_that_is_stopped_after_a_burst_are_kept_or_said_to_be_missing() {
    let mut real = Real::with("", "");
    let script = "exec 2>/dev/null; trap 'echo last; exit' TERM; seq 100000; while :; do sleep 0.1; done";
    let id = real.submit("", script);
    real.site.await_log(&id, "\n100000\n");
    real.site.allot(&format!("cancel {id}"));
    real.site.await_state(&id, "cancelled");
    assert_eq!(real.site.allot(&format!("logs {id} --tail 1")), "last\n");

    let id = real.submit("", script);
    real.site.await_log(&id, "\n100000\n");
    let pod = real.pod(&id);
    real.site.crash();
    real.space.kubectl(&format!("delete pod {pod} --wait=false"));
    eventually("the log to go", || {
        (!real.space.run("kubectl", &format!("logs {pod}"), "").out.starts_with("1\n")).then_some(())
    });
    real.site.start();
    real.site.await_log(&format!("{id} --attempt 1"), "100000\nallot: lines may be missing here");
}
