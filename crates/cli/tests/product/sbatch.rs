//! Slurm's batch scripts.

use serde_json::json;

use crate::site::{ONE_NODE, Site, assert_says};

const SCRIPT: &str = "#!/bin/bash
#SBATCH --job-name=sweep
#SBATCH -p gpu -A default   # as on the old cluster
#SBATCH --gres=gpu:a100:2 -c 4 --mem=8G
#SBATCH --time=1-00:00:00 --array=3-4 --hold
#SBATCH --mail-type=END
words=(task $SLURM_ARRAY_JOB_ID/$SLURM_ARRAY_TASK_ID with $SLURM_CPUS_PER_TASK CPUs)
echo \"${words[@]} $1${SBATCH_SCRIPT-}\"
";

#[test]
fn a_script_runs_as_it_was_when_submitted_and_what_is_ignored_is_named() {
    let site = Site::new();
    for text in [SCRIPT.to_owned(), SCRIPT.replace('\n', "\r"), format!("\u{feff}{}", SCRIPT.replace('\n', "\r\n"))] {
        site.write("train.sh", &text);
        let said = site.try_allot("submit --gpus 1 train.sh 'a $word'");
        assert_says(&said.err, &["train.sh", "ignored", "`--mail-type`", "`--partition=gpu` (no queue has that name)"]);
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
    site.write(
        "plain.sh",
        "#!/bin/sh\nprintf '%s\\n' 'a\\tb' $((SLURM_JOB_ID % 1000)); sh -c \"exec 9<&-; head -1 $0\"\n",
    );
    assert_eq!(site.allot("run --array 7 plain.sh").replace("[4_7] ", ""), "a\\tb\n7\n#!/bin/sh\n");
    site.write("s.sh", "#!/bin/sh\n#SBATCH --time=soon\n");
    assert_says(&site.refusal("submit s.sh"), &["s.sh, line 2", "`soon`", "H:MM:SS"]);
}
