# shellcheck shell=bash disable=SC2016,SC2153,SC2154
# Signals, dependencies, arrays, and changes to jobs.
# Company: small

# Starts job J, whose script and two tasks listen for USR1 and TERM.
listeners() {
  script job.sh <<'END'
srun bash -c '. "$HELPERS"; listen task$SLURM_PROCID USR1 TERM' &
listen script USR1 TERM
wait
END
  submit J -N2 "$@" job.sh
  await ready.script ready.task0 ready.task1
}

# heard FILE...: lists every signal that was noted by the time that those were.
heard() {
  await "$@"
  touch go
  outcome "$J" state
  ls got.*
}

# The signal comes after 30 s, so that a busy machine has its listeners ready by then.
case_signal_before_the_limit() {
  listeners -t 3 --signal=USR1@150
  heard got.task0.USR1 got.task1.USR1
}

case_signal_to_the_script_before_the_limit() {
  listeners -t 3 --signal=B:SIGUSR1@150
  heard got.script.USR1
}

case_requeue_itself() {
  batch --open-mode=append <<'END'
show JOB_ID RESTART_COUNT
[[ $SLURM_RESTART_COUNT ]] && exit
scontrol requeue "$SLURM_JOB_ID"
sleep 600
END
  outcome "$J"
  fields "$J" Restarts
}

case_requeue_then_fail() {
  batch -a 4 <<'END'
trap '' TERM
show ARRAY_TASK_ID RESTART_COUNT
[[ $SLURM_RESTART_COUNT ]] && exit
scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
exit 255
END
  outcome "$J"
}

case_begin() {
  local before
  before=$(date +%s)
  batch --begin=now+3 <<<'date +%s >began'
  (($(<began) >= before + 3)) && echo "not early"
  submit K --begin=now+1hour --wrap true
  submit L --begin=2099-01-02T03:04:05 --wrap true
  queued "$K,$L" '%T %r' 'PENDING BeginTime PENDING BeginTime'
}

case_scancel_signal() {
  listeners
  scancel --signal=USR1 "$J"
  heard got.task0.USR1 got.task1.USR1
}

case_scancel_signal_batch() {
  listeners
  scancel -b -s SIGUSR1 "$J"
  heard got.script.USR1
}

case_scancel_signal_full() {
  listeners
  scancel "$J" -f --signal 10
  heard got.script.USR1 got.task0.USR1 got.task1.USR1
}

case_scancel() {
  listeners
  scancel "$J"
  heard got.script.TERM got.task0.TERM got.task1.TERM
}

case_scancel_by_name_and_state() {
  submit J -J "$UNIQUE" --wrap 'exec sleep 600'
  submit K -J "$UNIQUE" -H --wrap true
  submit L -H --wrap true
  queued "$J" %T RUNNING
  scancel -n "$UNIQUE" -t PENDING
  outcome "$K" state
  squeue -h -j "$J" -o %T
  scancel --name "$UNIQUE" -u "$USER"
  outcome "$J" state
  squeue -h -j "$L" -o %T
}

case_scancel_members() {
  submit J -H -a 0-5 --wrap true
  scancel "${J}_1" "${J}_[3-4]"
  table squeue -h -r -j "$J" -o %i | sort
}

case_refusals() {
  submit J --wrap true
  ended "$J"
  scancel "$J"
  echo "scancel of an ended job: exit $?"
  scontrol hold "$J"
  echo "hold of an ended job: exit $?"
  code scancel 9999999
  code scancel
  code scancel x
  code scancel -s BOGUS 9999999
  code scancel -s USR1 9999999
  code scontrol hold 9999999
  code scontrol release 9999999
  code scontrol requeue 9999999
  code scontrol update jobid=9999999 timelimit=1
  code scontrol show job 9999999
  code scontrol show partition nowhere
  code scontrol bogus
}

case_hold_and_release() {
  submit J --hold --wrap true
  squeue -h -j "$J" -o '%T %r'
  submit K -d "afterok:$J" --wrap true
  scontrol hold "$K"
  scontrol release "$J"
  outcome "$J"
  squeue -h -j "$K" -o %T
  scontrol release "$K"
  outcome "$K"
}

case_update() {
  submit J -H -t 5 --wrap true
  scontrol update "JobId=$J" TimeLimit=1:30:00
  fields "$J" TimeLimit
  scontrol update job "$J" timelimit=+5
  fields "$J" TimeLimit
  scontrol update "jobid=$J" Bogus=1
  echo "exit $?"
}

case_update_name_and_comment() {
  submit J -H --wrap true
  scontrol update "JobId=$J" JobName=renamed Comment=noted
  squeue -h -j "$J" -o '%j %k'
}

# after EXIT-CODE KIND: whether a job runs that depends on one that ends so.
after() {
  submit J -H --wrap "touch first; exit $1"
  submit K -d "$2:$J" --kill-on-invalid-dep=yes -o out --wrap 'ls first'
  queued "$K" '%T %r' 'PENDING Dependency'
  scontrol release "$J"
  outcome "$K" state
  cat out
}

case_afterok() {
  after 0 afterok
}

case_afterok_of_a_failure() {
  after 1 afterok
}

case_afterany() {
  after 1 afterany
}

case_afternotok() {
  after 1 afternotok
}

case_afternotok_of_a_success() {
  after 0 afternotok
}

case_after_several() {
  submit J -H --wrap 'echo J >>log'
  submit K -H --wrap 'echo K >>log'
  submit L -d "afterok:$J:$K" --wrap 'echo both >>log'
  submit M -d "afterok:$J,afterany:$K" --wrap 'echo both >>log'
  scontrol release "$J"
  ended "$J"
  scontrol release "$K"
  ended "$L" "$M"
  xargs <log
}

case_after_either() {
  submit J -H --wrap true
  submit K -H --wrap true
  submit L -d "afterok:$J?afterok:$K" --wrap true
  scontrol release "$K"
  outcome "$L"
}

case_after_an_array() {
  submit J -a 0-2%1 --wrap 'echo member >>log'
  submit K -d "afterok:$J" --wrap 'echo after >>log'
  ended "$K"
  xargs <log
}

case_aftercorr() {
  script first.sh <<<'((SLURM_ARRAY_TASK_ID == 1)) || await second.1; echo "first $SLURM_ARRAY_TASK_ID" >>log'
  submit J -a 0-1 first.sh
  submit K -a 0-1 -d "aftercorr:$J" --wrap 'echo "second $SLURM_ARRAY_TASK_ID" >>log; touch second.$SLURM_ARRAY_TASK_ID'
  ended "$K"
  cat log
}

case_singleton() {
  script job.sh <<<'echo "in $1" >>log; await go; echo "out $1" >>log'
  submit J -J "$UNIQUE" -d singleton job.sh 1
  submit K -J "$UNIQUE" -d singleton job.sh 2
  submit L -J "other-$UNIQUE" -d singleton --wrap true
  queued "$K" '%T %r' 'PENDING Dependency'
  ended "$L"
  touch go
  ended "$K"
  cat log
}

case_array() {
  script job.sh <<'END'
echo $(show ARRAY_JOB_ID ARRAY_TASK_{ID,MIN,MAX,COUNT,STEP}) >"v$SLURM_ARRAY_TASK_ID"
echo "$SLURM_JOB_ID" >>own
scontrol show job "$SLURM_JOB_ID" | grep -c " ArrayTaskId=$SLURM_ARRAY_TASK_ID " >>"v$SLURM_ARRAY_TASK_ID"
END
  submit J --array=1-7:3 job.sh
  ended "$J"
  cat v?
  sort -u own | awk '/^[0-9]+$/ && $1 < 2 ^ 32 { n++ } END { print n, "ids of their own" }'
}

case_array_list() {
  submit J -a 8,2,4-5%2 --wrap 'echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_COUNT >>log'
  ended "$J"
  sort log
}
