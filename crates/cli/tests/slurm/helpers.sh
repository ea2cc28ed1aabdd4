# shellcheck shell=bash
# What the cases, and the scripts that they submit, may call.

# Waiting has no limit here, since the runner ends a case that is stuck.
until_true() { until "$@"; do sleep 0.1; done; }
await() { local file; for file; do until [[ -e $file ]]; do sleep 0.05; done; done; }

# name LETTER ID: sets the variable LETTER. The id is printed as LETTER, and cancelled at the end.
name() {
  printf -v "$1" %s "$2"
  echo "$1 $2" >>.ids
}

# submit LETTER SBATCH-ARGUMENT...: a refusal ends the case.
submit() {
  local id
  id=$(sbatch --parsable "${@:2}") || { echo "sbatch: exit $?"; exit; }
  name "$1" "$id"
}

# script FILE: makes a batch script of standard input, with these helpers.
script() { { printf '#!/bin/bash\n. %q\n' "$HELPERS"; cat; } >"$1"; }

# batch SBATCH-OPTION...: runs standard input as job J, and prints what it printed.
batch() {
  script job.sh
  submit J -o .out -e .err "$@" job.sh
  ended "$J"
  cat .out
  cat .err >&2
}

is_gone() { [[ -z $(squeue -h -j "$1" -o %i) ]]; }
ended() { local id; for id; do until_true is_gone "$id"; done; }

# queued ID FORMAT TEXT: waits until squeue prints TEXT, in any order.
queued() { until_true is_queued "$@"; }
is_queued() { [[ $(squeue -h -j "$1" -o "$2" | sort | xargs) == "$3" ]]; }

# accounted ID STATES: waits for sacct, which in Slurm lags by seconds.
accounted() { until_true is_accounted "$@"; }
is_accounted() {
  [[ $(sacct -XnP -j "$1" -o state | cut -d' ' -f1 | sort | xargs) == "$2" ]] && is_named "$1"
}

# Slurm's first record of a short job is a stub of this name, with most fields empty.
is_named() { ! sacct -XnP -j "$1" -o jobname | grep -qx allocation; }

is_settled() {
  local states
  states=$(sacct -nP -j "$1" -o state)
  [[ $states && ! $states =~ PENDING|RUNNING|REQUEUED|COMPLETING ]] && is_named "$1"
}
settled() { local id; for id; do ended "$id"; until_true is_settled "$id"; done; }

# outcome ID [FIELDS]: how a job ended.
outcome() {
  settled "$1"
  sacct -XnP -j "$1" -o "${2:-state,exitcode}"
}

# code COMMAND...: prints the exit code alone, since the wording of errors is each system's own.
code() {
  "$@" >&2
  echo "exit $?: $*"
}

# table COMMAND...: prints rows between bars, so that spaces show and columns are kept.
table() {
  "$@" | sed 's/.*/|&|/'
  local status=${PIPESTATUS[0]}
  ((status == 0)) || echo "exit $status"
}

# blank FROM COUNT: hides columns of a table, below its header, that depend on the site or the clock.
blank() { sed -E "/JOBID|JobID|^.---/!s/^(.{$1}).{$2}/\1$(printf "%$2s" | tr ' ' '?')/"; }

# mine: keeps the rows that begin with an id of this case.
mine() { grep -E "^\| *($(cut -c3- .ids | paste -sd'|'))[^0-9]" | sort; }

# fields ID NAME...: prints those fields of `scontrol show job`.
fields() {
  local shown field
  shown=$(scontrol show job "$1")
  for field in "${@:2}"; do grep -oE "(^| )$field=[^ ]*" <<<"$shown" | tr -d ' '; done
}

# show NAME...: prints variables, with SLURM_ left off.
show() {
  local name variable
  for name; do
    variable=SLURM_$name
    echo "$name=${!variable-(unset)}"
  done
}

# each VARIABLES SRUN-OPTION...: prints a line of those variables for each task of a step.
each() {
  # shellcheck disable=SC2016
  srun -l "${@:2}" bash -c '. "$HELPERS"; echo $(show $0)' "$1" | sort
}

# layout SRUN-OPTION...: prints the node of each task, in the order of their ranks.
layout() { echo "srun $*: $(srun -l "$@" printenv SLURMD_NODENAME | sort | cut -d: -f2 | xargs)"; }

# gpus SRUN-OPTION...: prints how many GPUs each task sees, and how many they see together.
gpus() {
  # shellcheck disable=SC2016
  srun "$@" sh -c 'echo "$SLURM_PROCID,$SLURM_NODEID,$CUDA_VISIBLE_DEVICES"' | sort |
    awk -F, -v options="$*" '{ n = 0; for (i = 3; i <= NF; i++) if ($i != "") { n++; all += !seen[$2, $i]++ }
      row = row " " n } END { print "srun " options ":" row " of " all + 0 }'
}

# files FILE...: prints each with its lines sorted, since tasks write in any order.
files() { local file; for file; do echo "$file: $(sort "$file" | paste -sd/)"; done; }

# listen WHO SIGNAL...: notes signals as files, until there is a file `go`.
listen() {
  local signal
  # shellcheck disable=SC2064
  for signal in "${@:2}"; do trap ": >got.$1.$signal" "$signal"; done
  : >"ready.$1"
  await go
}
