# shellcheck shell=bash disable=SC2016,SC2153,SC2154
# What a script and its tasks find in their environment.
# Company: any

case_plain() {
  batch -w n2 <<'END'
show JOB_ID JOBID JOB_NAME JOB_NODELIST NODELIST JOB_NUM_NODES NNODES JOB_PARTITION SUBMIT_DIR \
  CPUS_ON_NODE JOB_CPUS_PER_NODE TASKS_PER_NODE PROCID LOCALID NODEID GTIDS
show NTASKS NPROCS NTASKS_PER_NODE CPUS_PER_TASK GPUS GPUS_ON_NODE JOB_GPUS RESTART_COUNT \
  ARRAY_JOB_ID ARRAY_TASK_ID STEP_ID STEP_NODELIST
echo "$SLURMD_NODENAME in $PWD"
END
}

case_of_the_site() {
  batch <<'END'
for name in CLUSTER_NAME SUBMIT_HOST JOB_ACCOUNT JOB_QOS JOB_USER JOB_UID JOB_GID; do
  printenv "SLURM_$name" >/dev/null && echo "$name is set"
done
END
}

case_none_of_torch() {
  unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT
  batch -N2 <<'END'
{ env; srun env; } | grep -cE '^((LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT))='
END
}

case_two_nodes() {
  batch -N2 --ntasks-per-node=2 -c2 --gpus-per-node=2 --mem=1G <<'END'
show JOB_NUM_NODES NNODES NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE CPUS_PER_TASK CPUS_ON_NODE \
  JOB_CPUS_PER_NODE GPUS_PER_NODE GPUS_ON_NODE MEM_PER_NODE MEM_PER_CPU PROCID NODEID
scontrol show hostnames "$SLURM_JOB_NODELIST" | sort
[[ $(scontrol show hostnames | head -n 1) == "$SLURMD_NODENAME" ]] && echo "on the first node"
[[ $SLURM_JOB_GPUS =~ ^[0-9]+,[0-9]+$ ]] && echo "two GPUs are listed"
END
}

case_in_a_step() {
  batch -N2 --ntasks-per-node=2 -c2 --gres=gpu:1 -J named <<'END'
each 'PROCID LOCALID NODEID GTIDS'
each 'JOB_ID JOB_NAME NTASKS NPROCS NNODES JOB_NUM_NODES NTASKS_PER_NODE TASKS_PER_NODE'
each 'STEP_ID STEPID STEP_NODELIST STEP_NUM_NODES STEP_NUM_TASKS STEP_TASKS_PER_NODE'
each 'CPUS_PER_TASK CPUS_ON_NODE GPUS_ON_NODE'
srun printenv SLURM_LAUNCH_NODE_IPADDR SLURM_STEP_GPUS | wc -l
srun sh -c '[ "$SLURM_TASK_PID" = $$ ] && echo "its own pid"'
END
}

case_in_a_smaller_step() {
  batch -N2 --ntasks-per-node=2 <<'END'
each 'PROCID NODEID NTASKS NNODES JOB_NUM_NODES TASKS_PER_NODE' -N1 -n1 -w n2
each 'JOB_NODELIST NODELIST STEP_NODELIST STEP_NUM_NODES STEP_NUM_TASKS' -N1 -n1 -w n2
each 'CPUS_PER_TASK' -N1 -n1 -c2
END
}

case_tasks_unasked() {
  batch -N2 <<'END'
show NTASKS
each 'NTASKS NTASKS_PER_NODE LOCALID'
END
}

case_functions_and_odd_values() {
  # shellcheck disable=SC2317
  module() { echo "module $*"; }
  export -f module
  export ODD=$'two\nlines = "quoted" $x' EMPTY=
  batch <<'END'
module load cuda
srun bash -c 'module list'
LATER=later srun printenv ODD EMPTY LATER
END
}

exported() {
  export ONE=1 TWO=2
  batch "--export=$1" <<'END'
echo "ONE=${ONE-} TWO=${TWO-} NEW=${NEW-} HOME=${HOME:+set} PATH=${PATH:+set}"
show JOB_ID EXPORT_ENV
END
}

case_export_none() {
  exported NONE
}

case_export_some() {
  exported ONE,NEW=a=b
}

case_export_all_and_more() {
  exported ALL,TWO=3,NEW=4
}

case_export_in_a_step() {
  batch <<'END'
export ONE=1 TWO=2
for what in ALL NONE ONE,NEW=3 ALL,NEW=4; do
  srun "--export=$what" /bin/sh -c 'echo "ONE=$ONE TWO=$TWO NEW=$NEW JOB_ID=$SLURM_JOB_ID"'
done
END
}

case_nested_job() {
  batch -N2 -J outer <<'END'
sbatch --parsable -J inner -o inner --wrap 'echo $SLURM_JOB_NAME $SLURM_JOB_NUM_NODES $SLURM_NNODES' >id
END
  name K "$(<id)"
  ended "$K"
  cat inner
}
