# shellcheck shell=bash disable=SC2016,SC2153,SC2154
# Ways to hand sbatch a job, and where the job runs.
# Company: any

case_says() {
  local said
  said=$(sbatch --wrap true)
  name J "${said##* }"
  echo "$said"
  [[ $(sbatch --parsable -o /dev/null --wrap true) =~ ^[0-9]+$ ]] && echo "a bare number"
  sbatch --quiet -o /dev/null --wrap true
}

case_runs_once() {
  batch -N2 --ntasks-per-node=2 <<<'echo ran >>count'
  cat count
}

case_wrap() {
  submit J -o out --wrap 'echo "$SLURM_JOB_NAME" | tr a-z A-Z; echo $#'
  ended "$J"
  cat out
}

case_arguments() {
  mkdir sub
  script sub/run.sh <<<'show JOB_NAME NNODES; printf "<%s>\n" "$@"; pwd'
  submit J -o out sub/run.sh one 'two words' -N2 ''
  ended "$J"
  cat out
}

case_from_stdin() {
  submit J -o out <<<$'#!/bin/sh\n#SBATCH -c2\necho $SLURM_CPUS_PER_TASK'
  ended "$J"
  cat out
}

case_interpreter() {
  printf '#!/usr/bin/awk -f\n#SBATCH -o out\nBEGIN { print "awk" }\n' >job
  submit J job
  ended "$J"
  cat out
  printf '#!/bin/bash -e\n#SBATCH -o out\nfalse\necho reached\n' >job
  submit K job
  outcome "$K"
  cat out
}

case_script_is_copied() {
  script job.sh <<<'echo "as it was"'
  submit J -H -o out job.sh
  rm job.sh
  scontrol release "$J"
  ended "$J"
  cat out
}

case_chdir() {
  mkdir there
  submit J -D there -o out --wrap 'pwd; echo "$SLURM_SUBMIT_DIR"'
  ended "$J"
  cat there/out
}

case_input() {
  echo fed >in
  batch <<<'wc -c'
  batch -i in <<<'cat'
}

case_wait() {
  code sbatch --wait --wrap 'echo done >made; exit 7'
  cat made
  code sbatch -W --wrap true
}

case_wait_for_a_signal() {
  code sbatch -W --wrap 'kill -TERM $$'
}

case_wait_for_an_array() {
  code sbatch -W -a 1-3 --wrap 'exit $((SLURM_ARRAY_TASK_ID % 3))'
}

case_outcomes() {
  submit J --wrap 'exit 3'
  submit K --wrap 'kill -KILL $$'
  submit L --wrap 'srun false; true'
  outcome "$J"
  outcome "$K"
  outcome "$L"
}

case_test_only() {
  code sbatch --test-only -J "$UNIQUE" --wrap true
  squeue -h -t all -n "$UNIQUE" | wc -l
}

case_placed() {
  local option
  for option in -wn1 --nodelist=n2 -xn1 --exclude='n[2-2]' -Cfast --constraint=slow; do
    batch "$option" <<<"echo '$option:' \$SLURMD_NODENAME \$SLURM_JOB_NODELIST"
  done
}

case_either_feature() {
  batch -N2 -C 'fast|slow' <<<'show JOB_NUM_NODES'
}

case_refusals() {
  local option
  : >empty
  code sbatch missing.sh
  code sbatch empty
  code sbatch --wrap true empty
  for option in --bogus -pnowhere -wn9 -Cbogus '-Cfast&slow' -a3-1 -ax -a1-3:0 -dbogus:1 -dafterok: \
    --signal=BOGUS --signal=USR1@x --open-mode=x --mail-type=bogus --begin=x --exclusive=yes \
    --reservation=none-such -Lnone-such; do
    code sbatch "$option" --wrap true
  done
  code sbatch -wn1 -xn1 --wrap true
}
