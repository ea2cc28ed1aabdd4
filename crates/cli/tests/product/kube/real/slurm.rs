//! Batch scripts in pods, whose image has nothing of allot's.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::Real;
use crate::slurm::{self, steps};

/// Its pods have no route to its server.
fn linked() -> Real {
    let mut real = Real::with("", "");
    slurm::link(&mut real.site, &[]);
    real
}

#[test]
#[ignore = "needs kubelets"]
fn steps_cross_the_pods_and_outlive_a_server() {
    steps::steps_cross_the_nodes_and_outlive_a_server(&mut linked().site);
}

#[test]
#[ignore = "needs kubelets"]
fn an_eviction_sends_the_signal_to_save_first() {
    let real = linked();
    steps::an_eviction_sends_the_signal_to_save_first_and_a_cancel_does_not(
        &real.site,
        "--workers 3 --gpus 8 --cpus 0.1",
    );
}

#[test]
#[ignore = "needs kubelets"]
fn in_a_shared_folder_a_user_has_their_files_and_the_pods_names_and_a_drain_lets_every_task_save() {
    let real = linked();
    let site = &real.site;
    let shared = site.path("shared");
    fs::create_dir(&shared).unwrap();
    fs::set_permissions(&shared, PermissionsExt::from_mode(0o777)).unwrap();
    site.write("shared.yaml", &format!("kubernetes: {{shared_folders: ['{}']}}", shared.display()));
    site.allot("apply -f shared.yaml");
    site.allot("user create alice -w default --account 4321:4000");
    let token = site.json("token create --user alice")["token"].as_str().unwrap().to_owned();
    let script = r#"#!/bin/sh
#SBATCH -N2 --signal=USR1 -o out
[ -z $SLURM_RESTART_COUNT ] || exit 0
srun -N1 -n1 -r1 sh -c "id -u; grep -c ' $(hostname)\$' /etc/hosts"
tr '\0' '\n' </proc/$$/environ | grep -c '^BASH_FUNC_module'
srun sh -c 'trap "sleep 1; echo saved; exit" USR1; echo ready; while :; do sleep 0.1 & wait; done' 2>/dev/null
"#;
    site.write("shared/job.sh", script);
    slurm::run(site, &format!("module() {{ :; }}; export -f module; cd shared; ALLOT_TOKEN={token} sbatch job.sh"));
    site.await_text("shared/out", "ready\nready\n");
    real.space.kubectl("delete pod -l allot/worker=1.1.1 --wait=false");
    site.await_state("1", "succeeded");
    assert_eq!(site.read("shared/out"), "4321\n1\n1\nready\nready\nsaved\nsaved\n");
    assert_eq!(site.outcomes("1"), ["lost", "succeeded"]);
    assert_eq!(slurm::run(site, "echo in | srun -N2 -l cat | sort"), "0: in\n1: in\n");
}
