//! Reading batch scripts, by `allot submit` and by `sbatch`.

use serde_json::json;

use super::{run, sbatch, site, try_run};
use crate::site::{ONE_NODE, Site, assert_says};

const SCRIPT: &str = "#!/bin/bash
#SBATCH --job-name=sweep
#SBATCH -p gpu -A default   # as on the old cluster
#SBATCH --gres=gpu:a100:2 -c 4 --mem=8G
#SBATCH --time=1-00:00:00 --array=3-4 --hold
#SBATCH --mail-type=END
words=(task $SLURM_ARRAY_JOB_ID/$SLURM_ARRAY_TASK_ID with $SLURM_CPUS_PER_TASK CPUs)
echo \"${words[@]} $1${SBATCH_SCRIPT_0-}\"
";

#[test]
fn a_script_runs_as_it_was_when_submitted_and_what_is_ignored_is_named() {
    let site = Site::new();
    for text in [SCRIPT.to_owned(), SCRIPT.replace('\n', "\r"), format!("\u{feff}{}", SCRIPT.replace('\n', "\r\n"))] {
        site.write("train.sh", &text);
        let said = site.try_allot("submit --gpus 1 train.sh 'a $word'");
        assert_says(
            &said.err,
            &["train.sh", "ignored", "`--mail-type=END`", "`--partition=gpu` (no queue has that name)"],
        );
        let (id, member) = (said.out.trim(), format!("{}_4", said.out.trim()));
        let it = site.status(&member);
        assert_eq!(
            json!([it["name"], it["gpus"], it["cpus"], it["memory"], it["time_limit"], it["command"]]),
            json!(["sweep", 1.0, 4.0, 8u64 << 30, 86400.0, ["train.sh", "a $word"]])
        );
        site.write("train.sh", "echo edited");
        site.allot(&format!("release {id}"));
        site.allot(&format!("wait {id}"));
        assert_eq!(site.logs(&member), format!("task {id}/4 with 4 CPUs a $word\n"));
    }
}

#[test]
fn a_partition_is_a_queue_and_after_two_dashes_a_script_is_any_program() {
    let site = Site::with(&format!("{ONE_NODE}allocations: [{{name: main, queues: []}}]"));
    site.write("s.sh", "#!/bin/sh\n#SBATCH -p shared\necho $0; exit 3\n");
    assert_eq!(site.json("submit s.sh")["queue"], "shared");
    assert_eq!(site.try_allot("run s.sh").code, 3);
    std::fs::set_permissions(site.path("s.sh"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    assert_eq!(site.json("submit -- ./s.sh")["queue"], "default");
    site.write("plain.sh", "#!/bin/sh\nprintf '%s\\n' 'a\\tb' $SLURM_JOB_ID; sh -c \"head -1 $0\"\n");
    assert_eq!(site.allot("run --array 7 plain.sh").replace("[4_7] ", ""), "a\\tb\n5\n#!/bin/sh\n");
    site.write("s.sh", "#!/bin/sh\n#SBATCH --time=soon\n");
    assert_says(&site.refusal("submit s.sh"), &["s.sh, line 2", "`soon`", "H:MM:SS"]);
}

#[test]
fn a_script_keeps_its_bytes_its_name_its_functions_and_its_srun() {
    let site = site();
    let script = [
        &b"#!/bin/bash -l\n# caf\xe9\n#SBATCH--gres=gpu:2\nmodule $SLURM_GPUS_ON_NODE $MASTER_PORT\nsrun bash -c 'module step'\n"[..],
        b"PATH=/usr/bin:/bin\nsrun echo found\necho caf\xe9 | wc -c\nnone-such\n",
        &[b'#'; 400_000],
    ];
    std::fs::write(site.path("train.sh"), script.concat()).unwrap();
    let said = try_run(&site, "module() { echo loaded $@; }; export -f module; MASTER_PORT=77 sbatch -W train.sh");
    assert_eq!(said.code, 127, "{}", said.err);
    let words = ["loaded 2 77\nloaded step\nfound\n5\n", "/train.sh: line 9: none-such: command not found"];
    assert_says(&site.read("slurm-1.out"), &words);
    site.write("long.sh", &"#!/bin/sh\n".repeat(60_000));
    assert_says(&try_run(&site, "sbatch long.sh").err, &["over 512Ki"]);
}

#[test]
fn what_would_change_the_result_is_refused_and_submits_nothing() {
    let site = site();
    let table = [
        ("--licenses=matlab", "line 2, --licenses"),
        ("-c2\n#SBATCH hetjob", "heterogeneous"),
        ("-p gpu", "use default or shared"),
        ("-C 'fast*2'", "no counts"),
        ("-C ib", "sinfo"),
        ("-d after:1", "afterok"),
        ("--gres=fpga:1", "fpga"),
        ("-m plane=2", "block or cyclic"),
        ("--export=CUDA_VISIBLE_DEVICES=1", "allot sets"),
    ];
    for (options, cause) in table {
        site.write("job.sh", &format!("#!/bin/sh\n#SBATCH {options}\n"));
        let said = try_run(&site, "sbatch job.sh");
        assert!(said.code != 0 && said.out.is_empty() && said.err.contains(cause), "{options}: {}", said.err);
    }
    assert_says(&try_run(&site, "srun --mpi=pmix true").err, &["mpirun"]);
    assert_eq!(run(&site, "squeue -h -t all"), "");
    let id = sbatch(&site, "-o /proc/none/x", "#!/bin/sh\ntouch ran");
    site.await_state(&id, "failed");
    assert_says(&site.logs(&id), &["/proc/none/x cannot be written"]);
    assert!(!site.path("ran").exists());
}

#[test]
fn a_copy_keeps_its_arrays_shape_and_its_empty_environment_and_cannot_be_resized() {
    let site = site();
    let script = "#!/bin/bash -u\n#SBATCH -a 0-3 -n1 -c2 --export=NONE\n\
                  echo $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MAX ${SECRET-none}";
    let id = sbatch(&site, "-W", script);
    let copy = run(&site, &format!("SECRET=1 {} resubmit {id}_2", env!("CARGO_BIN_EXE_allot"))).trim().to_owned();
    site.allot(&format!("wait {copy}"));
    assert_eq!(site.logs(&format!("{}_2", copy.split('_').next().unwrap())), "4 3 none\n");
    assert_says(&site.refusal(&format!("resubmit {id} --cpus 4")), &["Slurm options", "sbatch"]);
    let held = sbatch(&site, "-H -t 10", script);
    assert_says(&site.refusal(&format!("update {held} --workers 2")), &["Slurm options"]);
    assert_says(&try_run(&site, &format!("scontrol update JobId={held}_[1-2] TimeLimit=5")).err, &["whole array"]);
    assert_eq!(run(&site, &format!("squeue -hr -j {held} -o %l")), "10:00\n".repeat(4));
}

#[test]
fn exported_values_stay_out_of_a_jobs_command_and_a_query_leaves_a_stopped_server_alone() {
    let site = site();
    assert_eq!(run(&site, "srun --export=ALL,KEY=hush printenv KEY"), "hush\n");
    assert!(!site.status("1")["command"].to_string().contains("hush"));
    let id = sbatch(&site, "-W -c4", "#!/bin/sh\nsbatch -Q -c2 --wrap 'echo $OMP_NUM_THREADS'");
    assert_eq!((id.as_str(), site.await_text("slurm-3.out", "\n").as_str()), ("2", "2\n"));
    site.await_state("3", "succeeded");
    site.allot("server stop");
    site.allot("server start");
    site.allot("server stop");
    assert_ne!(try_run(&site, "squeue").code, 0);
    assert!(site.info().is_none());
}

#[test]
fn unlike_scripts_of_one_name_are_no_evidence_against_a_node() {
    let site = site();
    let held = |node: &str, line: &str| sbatch(&site, &format!("-H -w {node}"), &format!("#!/bin/sh\n{line}\n"));
    let failing = ["false", "! true", "[ a = b ]"].map(|line| (held("n2", line), "failed"));
    for (id, state) in failing.into_iter().chain([(held("n1", "true"), "succeeded")]) {
        site.allot(&format!("release {id}"));
        site.await_state(&id, state);
    }
    assert_eq!(run(&site, "sinfo -h -N -o %T").lines().find(|state| *state != "idle"), None);
}
