//! A script on several nodes, and its steps. The first two run on either executor.

use super::{evict, run, sbatch, site, try_run};
use crate::site::{Site, assert_says};

/// The site must have two nodes or more, with two GPUs each.
pub fn steps_cross_the_nodes_and_outlive_a_server(site: &mut Site) {
    let script = r#"#!/bin/sh
#SBATCH -N2 --ntasks-per-node=2 --gpus-per-task=1
echo "once on $SLURM_NNODES, $RANK$MASTER_ADDR."
srun -l sh -c 'echo "$SLURM_NODEID $ALLOT_WORKER $SLURM_LOCALID"' | sort
srun sh -c 'echo "$SLURM_NODEID $CUDA_VISIBLE_DEVICES"' | sort -u | grep -c '^. [0-9]$'
set -- $(scontrol show hostnames)
# A higher port could be one that the kernel has given to another test's connection.
port=$((PET_MASTER_PORT - 10000))
srun -N1 -n1 -w "$2" sh -c "echo hello | busybox nc -l -p $port >/dev/null" &
srun -N1 -n1 -w "$1" sh -c "until busybox nc $2 $port -e sh -c 'read it; echo \$it >heard' 2>/dev/null; do sleep 0.1; done; cat heard"
wait
srun -n2 sh -c 'echo waiting; until [ -e /tmp/go-$SLURM_JOB_ID-$PET_MASTER_PORT ]; do sleep 0.1; done; echo went'
rm -f /tmp/go-$SLURM_JOB_ID-$PET_MASTER_PORT
squeue -h -j $SLURM_JOB_ID -o '%T %D'
exit 3
"#;
    let id = sbatch(site, "", script);
    site.await_log(&id, "waiting\nwaiting\n");
    let workers = &site.status(&id)["attempts"][0]["workers"];
    assert_ne!(workers[0]["node"], workers[1]["node"]);
    site.crash();
    site.start();
    run(site, &format!("srun --jobid {id} --overlap -n2 sh -c 'touch /tmp/go-$SLURM_JOB_ID-$PET_MASTER_PORT'"));
    assert_eq!(site.await_state(&id, "failed")["exit_code"], 3);
    let expected =
        "once on 2, .\n0: 0 0 0\n1: 0 0 1\n2: 1 1 0\n3: 1 1 1\n4\nhello\nwaiting\nwaiting\nwent\nwent\nRUNNING 2\n";
    assert_eq!(site.logs(&id), expected);
    site.allot(&format!("cp {id}:slurm-{id}.out copy"));
    assert_eq!(site.read("copy"), expected);
}

/// As submitit's do, the tasks ignore SIGTERM, and the first of them asks for the requeue once it has saved.
pub fn an_eviction_sends_the_signal_to_save_first_and_a_cancel_does_not(site: &Site, everything: &str) {
    let script = r#"#!/bin/sh
#SBATCH -N2 --gres=gpu:1 --signal=USR2@30
cat >task <<'END'
trap 'echo "term $SLURM_PROCID"; exit 1' TERM
trap 'sleep 1; echo "saved $SLURM_PROCID"; [ $SLURM_PROCID = 1 ] || { sleep 1; scontrol requeue $SLURM_JOB_ID; }' USR2
echo "ready $SLURM_PROCID ${SLURM_RESTART_COUNT-0}"
while :; do sleep 0.1 & wait; done
END
srun sh -c "$(cat task)" 2>/dev/null
echo went on
"#;
    let id = sbatch(site, "", script);
    let await_ready = |restarts| (0..2).for_each(|task| site.await_log(&id, &format!("ready {task} {restarts}")));
    await_ready(0);
    evict(site, everything);
    await_ready(1);
    run(site, &format!("scancel {id}"));
    site.await_state(&id, "cancelled");
    assert_eq!(site.outcomes(&id), ["preempted", "cancelled"]);
    let words = |attempt| {
        let log = site.allot(&format!("logs {id} --attempt {attempt}"));
        log.lines().map(|line| line.split(' ').next().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!([words(1), words(2)], ["ready ready saved saved term term", "ready ready term term"]);
}

#[test]
#[ignore = "needs BusyBox"]
fn busybox_steps_cross_the_nodes_and_outlive_a_server() {
    steps_cross_the_nodes_and_outlive_a_server(&mut site());
}

#[test]
fn an_eviction_sends_the_signal_to_save_first() {
    an_eviction_sends_the_signal_to_save_first_and_a_cancel_does_not(&site(), "--workers 2 --gpus 4");
}

#[test]
fn more_nodes_than_the_queue_has_share_those_and_have_names_that_resolve() {
    let site = site();
    let names = "for name in $(scontrol show hostnames); do getent ahostsv4 $name >/dev/null && echo $name; done";
    assert_eq!(run(&site, &format!("salloc -N3 sh -c '{names}' | sort -u | wc -l")), "3\n");
    let said = try_run(&site, "sbatch -H -N2 --wrap 'python train.py'");
    assert_says(&said.err, &["only on the first of its 2 nodes", "srun"]);
}

#[test]
fn steps_wait_for_each_others_gpus_and_end_with_their_srun() {
    let site = site();
    let script = r#"#!/bin/bash
#SBATCH -n4 --gres=gpu:2
for it in 1 2 3 4 5 6; do
    srun -n1 --gpus=1 sh -c 'mkdir gpu$CUDA_VISIBLE_DEVICES && sleep 0.2 && rmdir gpu$CUDA_VISIBLE_DEVICES && echo alone' &
done 2>/dev/null
wait
srun -n1 sh -c 'setsid sleep 600 & echo $! >pid; wait' &
disown
until [ -s pid ]; do sleep 0.02; done
kill -KILL $!
srun -n1 sh -c 'while [ -e /proc/$(cat pid)/exe ]; do sleep 0.02; done; echo gone' 2>/dev/null
head -c 3000000 /dev/zero | srun -n2 sh -c '[ $SLURM_PROCID = 1 ] && wc -c || until [ -e read ]; do sleep 0.02; done; touch read'
"#;
    let id = sbatch(&site, "-W", script);
    assert_eq!(site.logs(&id), format!("{}gone\n3000000\n", "alone\n".repeat(6)));
}

#[test]
fn a_member_has_a_small_number_that_commands_take_and_a_nested_job_has_only_its_own_variables() {
    let site = site();
    let script = r#"#!/bin/bash
#SBATCH --array=7,9000000 -n2
env | grep -c allot_batch_
[ $SLURM_ARRAY_TASK_ID = 7 ] && exit 0
squeue -h -j $SLURM_JOB_ID -o "$SLURM_JOB_ID %i"
sbatch -Q -d afterok:$SLURM_JOB_ID --wrap 'echo "$SLURM_JOB_ID $SLURM_NTASKS$SLURM_ARRAY_TASK_ID."'
"#;
    assert_eq!(sbatch(&site, "-W", script), "1");
    assert_eq!(site.read("slurm-1_9000000.out"), "0\n3 1_9000000\n");
    assert_eq!(site.status("3")["id"], "1_9000000");
    assert_eq!(site.await_text("slurm-4.out", "\n"), "4 .\n");
}

#[test]
fn a_jobs_token_serves_only_slurms_commands_and_only_while_it_runs() {
    let site = site();
    let id =
        sbatch(&site, "", "#!/bin/sh\ncp $ALLOT_AGENT_FOLDER/job.json .; echo $ALLOT_AGENT_FOLDER; exec sleep 600");
    let folder = site.await_text("slurm-1.out", "\n");
    let job: serde_json::Value = serde_json::from_str(&site.read("job.json")).unwrap();
    let as_job = |words: &str| -> crate::site::Said {
        site.command(words).env("ALLOT_TOKEN", job["assignment"]["token"].as_str().unwrap()).output().unwrap().into()
    };
    assert_eq!(as_job("jobs").code, 0);
    for words in ["token create", "user list", "node drain n1", "server stop"] {
        assert_says(&as_job(words).err, &["only Slurm's commands"]);
    }
    run(&site, &format!("scancel {id}"));
    site.await_state(&id, "cancelled");
    assert_says(&as_job("jobs").err, &["has ended"]);
    assert!(!std::path::Path::new(folder.trim()).exists());
}

#[test]
fn a_step_from_outside_has_its_callers_folder_and_variables() {
    let site = site();
    let id = sbatch(&site, "-w n1,n1", "#!/bin/sh\nexec sleep 600");
    let said = run(
        &site,
        &format!("mkdir sub; cd sub; WORD=mine srun --jobid {id} sh -c 'echo $WORD ${{PWD##*/}} $SLURM_NNODES'"),
    );
    assert_eq!(said, "mine sub 1\n");
}
