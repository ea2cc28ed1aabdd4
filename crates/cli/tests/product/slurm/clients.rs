//! Programs that were written for Slurm, unchanged. Each in `programs` asserts what it should get.

use super::{evict, link, run, sbatch, shell};
use crate::site::{Guard, Site, assert_says, eventually};
use crate::teams::python_folder;
use crate::training::number_after;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/product/slurm/programs");

fn site(python: std::path::PathBuf) -> Site {
    let mut site = Site::with(&format!("{}{}", super::NODES, super::QUEUES));
    link(&mut site, &[python.join("bin")]);
    run(&site, &format!("cp {PROGRAMS}/* ."));
    site
}

#[test]
#[ignore = "needs Python"]
fn python_submitit_runs_an_array_and_a_job_on_two_nodes() {
    assert_eq!(run(&site(python_folder()), "python with_submitit.py plain"), "fine\n");
}

#[test]
#[ignore = "needs Python"]
fn python_submitit_checkpoints_at_an_eviction_and_resumes() {
    let site = site(python_folder());
    let mut client = Guard(shell(&site, "exec python with_submitit.py evicted >said 2>&1").spawn().unwrap());
    eventually("the count", || site.path("counted").exists().then_some(()));
    evict(&site, "--workers 2 --gpus 4");
    assert_eq!((client.exit_code(), &*site.read("said")), (Some(0), "fine\n"));
    // The client has its result before the job has exited.
    site.await_state("1", "succeeded");
    assert_eq!(site.outcomes("1"), ["preempted", "succeeded"]);
}

#[test]
#[ignore = "needs Python"]
fn python_hydra_sweeps() {
    let site = site(python_folder());
    run(&site, "python with_hydra.py --multirun hydra/launcher=submitit_slurm +rate=1,2,3");
    assert_eq!([1, 2, 3].map(|rate| site.read(&format!("rate-{rate}"))), ["1_0", "1_1", "1_2"]);
}

#[test]
#[ignore = "needs Python"]
fn python_dask_scales_up_and_cancels_its_workers() {
    let site = site(python_folder());
    assert_eq!(run(&site, "python with_dask.py"), "['1', '2'] 4950\n");
    eventually("the workers to end", || run(&site, "squeue -h").is_empty().then_some(()));
}

#[test]
#[ignore = "needs Python"]
fn python_snakemake_runs_a_workflow_and_learns_of_a_failure() {
    let site = site(python_folder());
    let snakemake =
        "snakemake --executor slurm --jobs 4 --slurm-init-seconds-before-status-checks 1 --keep-going --latency-wait 5";
    let said = super::try_run(&site, &format!("{snakemake} both broken"));
    assert_eq!(site.read("both"), "a 2 1\nb 2 1\n", "{}", said.err);
    assert_ne!(said.code, 0);
    assert_says(&said.err, &["SLURM status is: 'FAILED'"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_lightning_on_two_nodes_saves_requeues_itself_and_resumes() {
    let site = site(crate::training::environment());
    site.write("job.sh", "#!/bin/bash\n#SBATCH -N2 --ntasks-per-node=1 --gres=gpu:1 --signal=SIGUSR1@90 -t 60\nsrun python with_lightning.py");
    let id = run(&site, "sbatch --parsable job.sh").trim().to_owned();
    let await_training = |attempt: usize| {
        eventually("training", || {
            let status = site.status(&id);
            assert!(status["ended_at"].is_null(), "{}", site.logs(&id));
            let log = site.try_allot(&format!("logs {id} --attempt {attempt}")).out;
            log.contains("is training").then_some(log)
        })
    };
    assert_says(&await_training(1), &["world 2 begins at step 0"]);
    evict(&site, "--workers 2 --gpus 4");
    let after_eviction = number_after(&await_training(2), "begins at step ");
    run(&site, &format!("scancel --signal USR1 {id}"));
    let after_request = number_after(&await_training(3), "begins at step ");
    assert!(20.0 <= after_eviction && after_eviction + 20.0 <= after_request, "{}", site.logs(&id));
    site.write("enough", "");
    site.await_state(&id, "succeeded");
    assert_eq!(site.outcomes(&id), ["preempted", "requeued", "succeeded"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_torchrun_under_srun_joins_the_nodes_with_its_usual_flags_and_with_none() {
    let site = site(crate::training::environment());
    let script = r#"#!/bin/bash
#SBATCH -N2 --ntasks-per-node=1 --gres=gpu:1
cat >sum.py <<'END'
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("sum", int(total))
# Without this, gloo may abort a rank at its exit, and the other node then waits five minutes for it.
dist.destroy_process_group()
END
head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
srun torchrun --nnodes 2 --nproc_per_node 1 --rdzv_id $SLURM_JOB_ID --rdzv_backend c10d --rdzv_endpoint $head:$PET_MASTER_PORT sum.py
srun torchrun sum.py
"#;
    let id = sbatch(&site, "", script);
    // It imports PyTorch four times in a row, which on a busy machine takes longer than a test usually waits.
    site.try_allot(&format!("wait {id} --timeout 2m"));
    site.await_state(&id, "succeeded");
    assert_eq!(site.logs(&id).matches("sum 2\n").count(), 4, "{}", site.logs(&id));
}
