# shellcheck shell=bash disable=SC2016,SC2153,SC2154
# What takes whole nodes, or depends on the state of them all.
# Company: none

is_idle() { [[ $(sinfo -h -o %t) == idle ]]; }

case_sinfo_idle() {
  until_true is_idle
  table sinfo
  table sinfo -N
  table sinfo -s
  table sinfo -o '%P|%R|%a|%l|%D|%t|%T|%N|%c|%m|%G|%C|%F'
  table sinfo -h -N -o '%N %f'
  table sinfo -h -n n2 -o '%n [%5c][%.5c]'
  table sinfo -p nowhere
  sinfo --version | grep -cE '^[^ ]+ [0-9]+\.[0-9]+\.[0-9]+'
}

case_sinfo_busy() {
  submit J -w n1 --exclusive --wrap 'exec sleep 600'
  submit K -w n2 -c4 --wrap 'exec sleep 600'
  queued "$J,$K" %T 'RUNNING RUNNING'
  table sinfo -h -N -o '%N %t %T %C'
  submit L -w n1 --wrap true
  queued "$L" '%T %r' 'PENDING Resources'
  scancel "$J" "$K"
  ended "$J" "$K" "$L"
}

case_exclusive() {
  batch --exclusive <<<'show CPUS_ON_NODE JOB_CPUS_PER_NODE GPUS_ON_NODE NTASKS; srun echo task'
  batch --exclusive -N2 --ntasks-per-node=1 -c4 --gpus-per-task=1 <<'END'
show CPUS_ON_NODE JOB_CPUS_PER_NODE CPUS_PER_TASK NTASKS
gpus
END
}

case_all_memory() {
  batch --mem=0 <<<'scontrol show job "$SLURM_JOB_ID" | grep -o "mem=[0-9]*." | tail -n 1'
}
