//! How a batch job is warned and stopped.

use super::{evict, run, sbatch, site};
use crate::site::{Guard, assert_says, signal};

const EVERYTHING: &str = "--workers 2 --gpus 4";
const LOOP: &str = "echo ready; while :; do sleep 0.05 & wait $!; done";

#[test]
fn a_script_that_takes_the_signal_has_its_steps_until_it_has_saved() {
    let site = site();
    let script = format!(
        "#!/bin/bash
#SBATCH -N2 --gres=gpu:1 --signal=B:USR1
[ -z $SLURM_RESTART_COUNT ] || exit 0
trap 'sleep 1; kill -USR1 $step; wait $step; echo done; exit' USR1
srun bash -c 'trap \"echo saved; exit\" USR1; {LOOP}' 2>/dev/null & step=$!
wait"
    );
    let id = sbatch(&site, "", &script);
    site.await_log(&id, "ready\nready\n");
    evict(&site, EVERYTHING);
    site.await_state(&id, "succeeded");
    assert_eq!(site.read("slurm-1.out"), "ready\nready\nsaved\nsaved\ndone\n");
}

#[test]
fn a_signal_that_nobody_catches_is_not_sent_at_an_eviction_and_the_stop_is_as_for_any_job() {
    let site = site();
    for signal in ["USR1", "B:USR1"] {
        let script = format!(
            "#!/bin/bash
#SBATCH -N2 --gres=gpu:1 --signal={signal}
[ -z $SLURM_RESTART_COUNT ] || exit 0
srun bash -c 'trap \"sleep 1; echo saved; exit\" TERM; {LOOP}' | cat
echo went on"
        );
        let id = sbatch(&site, "", &script);
        site.await_log(&id, "ready\nready\n");
        evict(&site, EVERYTHING);
        let attempts = &site.await_state(&id, "succeeded")["attempts"];
        assert_eq!(site.read(&format!("slurm-{id}.out")), "ready\nready\nsaved\nsaved\n");
        assert_ne!(attempts[0]["exit_code"], 137);
    }
}

#[test]
fn allots_own_keys_hold_for_a_script_and_its_steps() {
    let site = site();
    let script =
        format!("#!/bin/bash\n#SBATCH -N2\nsrun bash -c 'trap \"echo saved; exit\" USR1; {LOOP}'\necho went on");
    site.write("job.sh", &script);
    let id = site.allot("submit --time-limit 1h --warn-before 50m --stop-signal USR1 job.sh").trim().to_owned();
    site.await_log(&id, "ready\nready\n");
    site.allot(&format!("update {id} --time-limit 3001s"));
    site.await_state(&id, "succeeded");
    assert_eq!(site.logs(&id), "ready\nready\nsaved\nsaved\nwent on\n");

    site.write("job.sh", &format!("#!/bin/bash\n#SBATCH -N2\nsrun bash -c 'trap \"\" TERM; {LOOP}'"));
    let before = site.processes();
    let id = site.allot("submit --grace 1s job.sh").trim().to_owned();
    site.await_log(&id, "ready\nready\n");
    run(&site, &format!("scancel {id}"));
    assert_says(
        site.await_state(&id, "cancelled")["reason"]["message"].as_str().unwrap(),
        &["killed at the end of its grace"],
    );
    assert_eq!(site.processes(), before);
}

#[test]
fn a_job_at_its_limit_is_timed_out_unless_it_requeues_itself() {
    let site = site();
    site.write("job.sh", &format!("#!/bin/bash\n#SBATCH -J limited\n{LOOP}"));
    site.allot("submit --time-limit 1s job.sh");
    site.await_state("1", "timed_out");
    assert_eq!(run(&site, "sacct -XnP -o state,exitcode --name limited"), "TIMEOUT|0:0\n");
    let trap = "[ -z $SLURM_RESTART_COUNT ] || exit 0; trap 'scontrol requeue $SLURM_JOB_ID; exit 9' TERM";
    site.write("job.sh", &format!("#!/bin/bash\n#SBATCH -J again\n{trap}; {LOOP}"));
    site.allot("submit --time-limit 5s job.sh");
    site.await_state("2", "succeeded");
    assert_eq!(site.outcomes("2"), ["requeued", "succeeded"]);

    let plain = site.submit("", "[ $ALLOT_ATTEMPT = 2 ] || exec sleep 600");
    site.await_state(&plain, "running");
    site.allot(&format!("requeue {plain}"));
    site.await_state(&plain, "succeeded");
    assert_says(&site.refusal(&format!("requeue {plain}")), &["not running", "resubmit"]);
}

#[test]
fn a_requeue_from_outside_lets_the_job_save_and_its_own_sends_no_second_signal() {
    let site = site();
    let script = format!(
        "#!/bin/bash
#SBATCH --signal=B:USR1
[ ${{SLURM_RESTART_COUNT-0}} = 2 ] && exit 0
trap 'echo saved; exit' USR1
[ -z $SLURM_RESTART_COUNT ] || {{ scontrol requeue $SLURM_JOB_ID; exit 0; }}
{LOOP}"
    );
    let id = sbatch(&site, "", &script);
    site.await_log(&id, "ready\n");
    run(&site, &format!("scontrol requeue {id}"));
    site.await_state(&id, "succeeded");
    assert_eq!(site.outcomes(&id), ["requeued", "requeued", "succeeded"]);
    assert_eq!(site.read("slurm-1.out"), "ready\nsaved\n");
}

#[test]
fn a_script_that_submits_itself_at_an_eviction_does_not_double() {
    let site = site();
    let script = format!(
        "#!/bin/bash
#SBATCH --gres=gpu:1 --signal=B:USR1
[ -e saved ] && exec echo resumed
trap 'touch saved; sbatch job.sh; exit' USR1
{LOOP}"
    );
    let id = sbatch(&site, "-o all.out --open-mode append", &script);
    site.await_log(&id, "ready\n");
    evict(&site, EVERYTHING);
    site.await_state(&id, "cancelled");
    site.await_state("3", "succeeded");
    assert_eq!((site.outcomes(&id).len(), site.logs("3")), (1, "resumed\n".to_owned()));
}

#[test]
fn a_trap_on_exit_waits_until_the_step_has_saved() {
    let site = site();
    let script = format!(
        "#!/bin/bash\ntrap 'echo copied' EXIT\nsrun bash -c 'trap \"sleep 1; echo saved; exit\" TERM; {LOOP}' 2>/dev/null"
    );
    let id = sbatch(&site, "", &script);
    site.await_log(&id, "ready\n");
    run(&site, &format!("scancel {id}"));
    site.await_state(&id, "cancelled");
    assert_says(&site.read("slurm-1.out"), &["ready\nsaved\n", "copied\n"]);
}

#[test]
fn a_closed_terminal_ends_the_job_of_srun() {
    let site = site();
    // The tests themselves may be running under `nohup`.
    let line = "exec env --default-signal=HUP srun sh -c 'echo ready; exec sleep 600' >out";
    let srun = Guard(super::shell(&site, line).spawn().unwrap());
    site.await_text("out", "ready");
    signal(srun.0.id(), rustix::process::Signal::HUP);
    site.await_state("1", "cancelled");
}
