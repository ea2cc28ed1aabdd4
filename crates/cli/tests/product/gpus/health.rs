//! Faults that a GPU reports, and GPUs that only fail jobs.

use serde_json::{Value, json};

use super::{a100s, hold, machine_with, node, node_name, site_with, site_with_gpus};
use crate::site::{Site, assert_says, each, eventually};

fn quarantines(site: &Site) -> Vec<String> {
    let all = node(site)["quarantines"].take();
    each(&all, "gpu").iter().zip(each(&all, "state")).map(|(gpu, state)| format!("{gpu} {state}")).collect()
}

#[track_caller]
fn await_quarantines(site: &Site, expected: &[&str]) {
    eventually(&format!("{expected:?}"), || (quarantines(site) == expected).then_some(()));
}

#[test]
fn a_job_that_dies_of_a_hardware_fault_starts_again_elsewhere_and_spends_no_retry() {
    let faults = [
        ("0 79 >>events", "Xid 79 (it fell off the bus)"),
        ("0 lost >state", "NVML cannot reach it"),
        ("0 reset >state", "NVML cannot reach it"),
        ("0 unknown >state", "is quarantined"),
        ("0 remap >state", "waits to be remapped"),
        ("0 ecc >state", "uncorrectable memory errors"),
        ("0 recover >state", "asks for a reset"),
    ];
    for (fault, cause) in faults {
        let site = site_with_gpus();
        let id = site.submit("--gpus 1", &format!("[ $ALLOT_GPUS = 1 ] || {{ echo {fault}; exit 1; }}"));
        assert_says(site.await_state(&id, "succeeded")["attempts"][0]["cause"].as_str().unwrap(), &["GPU 0", cause]);
        assert_eq!(site.outcomes(&id), ["lost", "succeeded"]);
        assert_eq!(quarantines(&site), ["0 quarantined"]);
    }
}

#[test]
fn a_job_that_hangs_on_a_faulty_gpu_is_moved_and_the_gpu_is_on_probation_once_it_is_sound() {
    let site = site_with_gpus();
    let (id, _) = hold(&site, "--gpus 1");
    site.write("state", "0 reset\n");
    eventually("its second attempt", || (site.outcomes(&id) == ["lost", "running"]).then_some(()));
    site.write("go", "");
    let both = site.submit("--gpus 2", "true");
    assert_says(&site.allot(&format!("why {both}")), &["nodes_down", "GPU 0", "quarantined: NVML cannot reach it"]);
    assert_says(&site.try_allot("doctor").out, &["GPU 0 cannot be used", "allot node release"]);
    site.write("state", "");
    site.await_state(&both, "succeeded");
    assert_says(&site.allot("node list"), &["ready, GPU 0 on probation"]);
}

#[test]
fn an_xid_of_the_program_is_named_in_its_status_and_closes_nothing() {
    let site = site_with_gpus();
    let said = site.try_allot("run --gpus 1 -- sh -c 'echo 0 31 >>events; exit 3'");
    assert_eq!((said.code, site.outcomes("1")), (3, vec!["failed".to_owned()]));
    assert_says(&said.err, &["Xid 31 (a page fault"]);
    assert_says(&site.allot("status 1"), &["Xid 31"]);
    site.allot("run --gpus 1 -- sh -c '[ $ALLOT_ATTEMPT = 2 ] || { echo $ALLOT_GPUS 94 >>events; exit 1; }'");
    assert_eq!(quarantines(&site), [""; 0]);
}

#[test]
fn a_gpu_that_is_lost_or_in_mig_mode_at_the_start_is_not_handed_out_and_the_other_is() {
    for (state, cause) in [("0 lost", "NVML cannot reach it"), ("0 mig", "MIG mode")] {
        let mut site = machine_with(&a100s(2));
        site.write("state", state);
        site.start();
        assert_eq!(site.allot("run --gpus 1 -- printenv ALLOT_GPUS"), "1\n");
        let both = site.submit("--gpus 2", "true");
        assert_says(&site.allot(&format!("why {both}")), &["GPU 0", cause]);
        assert_says(&site.try_allot("doctor").out, &["GPU 0", cause]);
        assert_says(&site.allot(&format!("node release {}", node_name(&site))), &["GPU 0 quarantined"]);
    }
}

fn sweep(site: &Site, retries: u32, script: &str) -> Value {
    let id = site.submit(&format!("--array 1-40 --gpus 1 --cpus 0.1 --retries {retries}"), script);
    site.try_allot(&format!("wait {id}"));
    site.status(&id)["array"]["states"].take()
}

#[test]
fn one_bad_gpu_costs_a_sweep_no_job_that_may_retry_and_three_that_may_not() {
    for (retries, states) in [(1, json!({"succeeded": 40})), (0, json!({"succeeded": 37, "failed": 3}))] {
        let mut site = site_with(&a100s(4));
        assert_eq!(sweep(&site, retries, "[ $ALLOT_GPUS != 2 ] && sleep 0.5"), states);
        if retries == 0 {
            assert_says(&site.allot("status 1_3"), &["it failed on GPU 2", "allot resubmit"]);
        }
        site.crash();
        site.start();
        assert_says(&site.allot("node list"), &["ready, GPU 2 quarantined"]);
        assert_says(
            &site.allot("events --after 0"),
            &["GPU 2 of node", "quarantined, since 3 attempts in a row failed"],
        );
        let runs = site.get("/map")["groups"][0]["nodes"][0]["gpus"].take();
        assert_eq!(each(&runs, "state"), ["free", "quarantined", "free"]);
        assert_eq!(site.get("/overview")["allocations"][0]["figures"]["gpus_quarantined"], 1.0);
        site.allot(&format!("node release {} --gpu 2", node_name(&site)));
        site.allot("run --gpus 4 -- true");
    }
}

#[test]
fn a_sweep_that_fails_everywhere_closes_nothing() {
    let site = site_with(&a100s(4));
    assert_eq!(sweep(&site, 1, "exit 1"), json!({"failed": 40}));
    site.allot("run --gpus 4 -- true");
    assert!(!site.allot("events --after 0").contains("quarantined"));
}

#[test]
fn an_administrator_quarantines_a_node_or_a_gpu_and_what_runs_there_goes_on() {
    let site = site_with_gpus();
    let name = node_name(&site);
    let (running, _) = hold(&site, "--gpus 1");
    site.allot(&format!("node quarantine {name} --reason 'a <loud> fan'"));
    site.allot(&format!("node quarantine {name} --gpu 1"));
    assert_eq!((&node(&site)["state"], &site.status(&running)["state"]), (&json!("quarantined"), &json!("running")));
    let waiting = site.submit("--cpus 0.1", "true");
    assert_says(&site.allot(&format!("why {waiting}")), &["a <loud> fan"]);
    assert_says(&site.refusal(&format!("node quarantine {name} --gpu 2")), &["no GPU 2"]);
    assert_says(&site.refusal(&format!("node release {name} --gpu 0")), &["whole node"]);
    site.allot(&format!("node release {name}"));
    site.await_state(&waiting, "succeeded");
    await_quarantines(&site, &[]);
    assert_says(&site.allot("audit"), &["quarantined GPU 1", "released node"]);
}
