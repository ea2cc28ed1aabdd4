# shellcheck shell=bash disable=SC2016,SC2153,SC2154
# What squeue, sacct and scontrol print.
# Company: small

running() {
  submit R -J a-long-job-name -N2 -t 90 --mem=1G --comment=noted --wrap 'exec sleep 600'
  queued "$R" %T RUNNING
}

held() { submit H -H -J held -c2 -t 2-0 --mem=500M "$@" --wrap true; }

failed() {
  submit F -J failed -w n2 -t 5 --wrap 'srun true; exit 3'
  settled "$F"
}

throttled() {
  submit A -J array -w n1 -a 0-3%1 --wrap 'exec sleep 600'
  queued "$A" '%T %r' 'PENDING JobArrayTaskLimit RUNNING None'
}

case_squeue() {
  running
  held
  table squeue -j "$R,$H" | blank 51 10
  table squeue --long -j "$R,$H" | tail -n 3 | blank 57 10
}

case_squeue_fields() {
  running
  held
  table squeue -j "$R,$H" -S i -o '%i|%P|%j|%u|%t|%T|%D|%C|%m|%l|%N|%r|%R|%k|%Z'
  table squeue -j "$H" -o '%A|%M|%L|%V|%S|%K|%E'
}

case_squeue_widths() {
  held
  table squeue -j "$H" -o '[%3j][%.3j][%9j][%.9j][%.3T] text'
  table squeue -j "$H" -O jobid,name:8,state:.10,numnodes
}

case_squeue_array() {
  throttled
  table squeue -j "$A" | blank 51 10
  table squeue -h -r -j "$A" -o '%i %K %t' | sort
  table squeue -h -j "${A}_2" -o '%i %t'
}

case_squeue_filters() {
  running
  held -J "$UNIQUE"
  table squeue -h -o '%i %t' -t PD | mine
  table squeue -h -o '%i %t' --states=running --me | mine
  table squeue -h -o '%i %t' -n "$UNIQUE" -u "$USER" -p "$PARTITION"
  table squeue -h -o '%i %t' -w n2 | mine
}

case_squeue_ended() {
  failed
  table squeue -j "$F"
  table squeue -h -t all -j "$F" -o '%i %t %T'
  code squeue -j 9999999
  code squeue -t bogus
}

case_sacct() {
  failed
  table sacct -X -j "$F" | blank 36 10
  table sacct -X --brief -j "$F"
  table sacct -X -p -j "$F" -o jobid,state
  table sacct -X -P --delimiter=, -j "$F" -o JOBID,exit
  table sacct -X -j "$F" --format=jobid,jobname%4,nodelist%-8,state%20,nnodes,ncpus,timelimit
}

case_sacct_steps() {
  failed
  table sacct -j "$F" -o jobid,jobname,alloccpus,state,exitcode
  table sacct -nP -j "$F.0" -o jobid,ntasks,nodelist
}

case_sacct_fields() {
  running
  held
  accounted "$R,$H" 'PENDING RUNNING'
  table sacct -XP -j "$R,$H" -o jobidraw,jobname,partition,user,nnodes,reqcpus,nodelist,state,exitcode
  table sacct -XP -j "$R,$H" -o submit,start,end,timelimit,timelimitraw,reqmem,workdir
  table sacct -X -j "$H" -o elapsed,elapsedraw,start,totalcpu,maxrss
}

case_sacct_array() {
  throttled
  accounted "$A" 'PENDING RUNNING'
  table sacct -XP -j "$A" -o jobid,state
  table sacct -XnP -j "${A}_0" -o jobid,state
}

case_sacct_filters() {
  submit J -J "$UNIQUE" --wrap true
  submit K -J "$UNIQUE" --wrap false
  settled "$J" "$K"
  table sacct -XnP -o jobid,state --name "$UNIQUE" -u "$USER"
  table sacct -XnP -o jobid,state --name "$UNIQUE" -s F -S now-1hour -E now
  table sacct -XnP -o jobid,state --name "$UNIQUE" -S 2001-01-01 -E 2001-01-02
  table sacct -j 9999999
  code sacct -o bogus
  code sacct -j x
}

case_show_job() {
  running
  fields "$R" JobId JobName JobState Reason Dependency Restarts BatchFlag ExitCode TimeLimit \
    SubmitTime StartTime EndTime Partition NodeList NumNodes NumCPUs NumTasks CPUs/Task \
    MinMemoryNode WorkDir Comment StdIn StdOut StdErr
  scontrol show job "$R" | sed -n '1p;2s/[^ ].*/.../p'
  scontrol -o show "jobid=$R" | grep -c .
}

case_show_held_job() {
  script job.sh <<<true
  submit H -H -o o -e e -C fast --no-requeue job.sh
  fields "$H" JobState Reason Requeue RunTime StartTime Features Command StdOut StdErr
}

case_show_ended_job() {
  failed
  fields "$F" JobState ExitCode NodeList BatchHost
}

case_show_hostnames() {
  local list
  for list in n1 'n[1-2]' 'gpu[08-10,7],x' 'r[1-2]n[3-4]' b,a,a gpu-a-1.example; do
    scontrol show hostnames "$list" | xargs
  done
  scontrol show hostname 'n[1-2]'
  SLURM_JOB_NODELIST='x[1-2]' scontrol show hostnames
  scontrol show hostlist x1,x2,x3,x5,y,z01,z02
}

case_show_partition() {
  scontrol show partition | grep -oE '\b(PartitionName|Default|Nodes|State|TotalCPUs|TotalNodes|MaxTime)=\S*'
}

case_show_config() {
  scontrol show config | grep -E '^(MinJobAge|MaxArraySize|ClusterName) ' | sed -E 's/= [^ ]+/= VALUE/'
}
