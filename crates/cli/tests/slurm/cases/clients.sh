# shellcheck shell=bash disable=SC2016,SC2153,SC2154
# The command lines and headers that other tools send.
# Company: small

# Makes jobs that are running (R), held (H), failed (F) and cancelled (C), and waits for sacct.
one_of_each() {
  submit R -J "$UNIQUE" -w n1 --wrap 'exec sleep 600'
  submit H -J "$UNIQUE" -H --wrap true
  submit F -J "$UNIQUE" -w n2 --wrap 'exit 3'
  submit C -J "$UNIQUE" -H --wrap true
  scancel "$C"
  accounted "$R,$H,$F,$C" 'CANCELLED FAILED PENDING RUNNING'
  ended "$F"
}

# said LETTER COMMAND...: takes the id from sbatch's sentence, as most of the tools do.
said() {
  local sentence
  sentence=$("${@:2}") || { echo "sbatch: exit $?"; exit; }
  name "$1" "${sentence##* }"
  echo "$sentence"
}

case_nextflow_submit() {
  cat >.command.run <<END
#!/bin/bash
#SBATCH -J nf-align_(1)
#SBATCH -o $PWD/.command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t 01:00:00
#SBATCH --mem 100M
#SBATCH -p $PARTITION
echo "\$SLURM_JOB_NAME \$SLURM_CPUS_PER_TASK \$SLURM_MEM_PER_NODE"
END
  said J sbatch .command.run
  ended "$J"
  cat .command.log
  said K sbatch <<<$'#!/bin/bash\n#SBATCH --array 0-1\n#SBATCH -o /dev/null\ntouch $SLURM_ARRAY_TASK_ID'
  ended "$K"
  ls
}

case_nextflow_status() {
  one_of_each
  table squeue --noheader -o '%i %t' -t all -p "$PARTITION" -u "$USER" | mine | sort -k2
  table squeue --noheader -o '%i %t' -t all -u "$USER" | mine | sort -k2
  scancel "$R" "$H" "$F"
  echo "exit $?"
  ended "$R" "$H"
}

case_parsl_submit() {
  echo 'echo "$SLURM_JOB_NAME on $SLURM_JOB_NUM_NODES"' >worker
  cat >job <<END
#!/bin/bash

#SBATCH --job-name=parsl.block-0
#SBATCH --output=$PWD/job.stdout
#SBATCH --error=$PWD/job.stderr
#SBATCH --nodes=2
#SBATCH --time=10
#SBATCH --ntasks-per-node=1
#SBATCH --mem=1g
#SBATCH --cpus-per-task=1

echo "\$SLURM_CPUS_ON_NODE"
srun --ntasks 2 -l bash worker
srun --exclusive --nodes 2 -l echo again
END
  said J sbatch job
  ended "$J"
  sort job.stdout
}

case_parsl_status() {
  one_of_each
  sacct -X >/dev/null
  echo "exit $?"
  table sacct -X --noheader --format=jobid,state%20 --job "$R,$H,$F"
  table squeue --noheader --format='%i %t' --job "$R,$H,$F,$C" | sort -k2
}

case_snakemake_submit() {
  submit J --job-name "$UNIQUE" --output "$PWD/@%j.log" --export=ALL --comment rule_a -p "$PARTITION" \
    -t 10 --mem 1000 --nodes=1 --no-requeue --ntasks=1 --cpus-per-task=2 -D "$PWD" \
    --wrap="srun -n1 --cpu-bind=q --cpus-per-task=2 --nodes=1 printenv SLURM_CPUS_PER_TASK"
  submit K --job-name "$UNIQUE" --output "$PWD/@%A_%a.log" --export=ALL --array=1-2 /dev/stdin <<'END'
#!/bin/sh
echo 'echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_MIN' | srun -n1 --cpu-bind=q --cpus-per-task=1 --nodes=1 sh -s
END
  ended "$J" "$K"
  sed -i /^srun:/d @*
  files "@$J.log" "@$K"_*
}

case_snakemake_status() {
  one_of_each
  # Slurm leaves a held job out of any span of time, which nothing relies on.
  table sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State \
    --starttime "$(date -d '2 days ago' +%Y-%m-%dT%H:00)" --endtime now --name "$UNIQUE" | grep -v PENDING
  table squeue '--format=%i|%T' --states=all --noheader --name "$UNIQUE" | sort -t'|' -k3
  table sacct -j "$F" -n -X -o nodelist%-256 | awk '{ print $1, length }'
  sacct -j "$F.0" --format=Reason --noheader
  echo "exit $?"
  scancel "$R" "$H" --clusters=all
  ended "$R" "$H"
}

case_snakemake_site() {
  table sinfo -o %P
  code sacct -nu "$USER" -o Account%256 '|' tail -1 | cut -d: -f1
  sacctmgr -n -s list user "$USER" format=account%256 | awk '{ print NF, length }' | sort -u
}

case_snakemake_efficiency() {
  submit J -J "$UNIQUE" --comment rule_a --mem 1000 --wrap true
  settled "$J"
  table sacct "--name=$UNIQUE" --parsable2 --noheader \
    --format=JobID,JobName,Comment,Elapsed,TotalCPU,NNodes,NCPUS,MaxRSS,ReqMem | head -n 1 |
    awk -F'|' -v OFS='|' '{ gsub(/[0-9]/, "0", $5); $6 = $9 = "?"; print }'
}

case_submitit_submit() {
  cat >job <<END
#!/bin/bash

# Parameters
#SBATCH --array=0-1%2
#SBATCH --error=$PWD/@%A_%a_0_log.err
#SBATCH --job-name=submitit
#SBATCH --mem=1GB
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --open-mode=append
#SBATCH --output=$PWD/@%A_%a_0_log.out
#SBATCH --signal=USR2@90
#SBATCH --time=5
#SBATCH --wckey=submitit

echo script
srun --unbuffered --output $PWD/@%A_%a_%t_log.out --error $PWD/@%A_%a_%t_log.err printenv SLURM_PROCID
END
  said J sbatch job
  accounted "$J" 'COMPLETED COMPLETED'
  files @*
  table sacct -o JobID,State --parsable2 -j "$J" | grep -v '\.' | sort
}

case_submitit_status() {
  one_of_each
  table sacct -o JobID,State,NodeList --parsable2 -j "$R" -j "$H" -j "$F" -j "$C" | grep -v '\.'
}

case_submitit_interrupt() {
  batch <<'END'
srun bash -c '. "$HELPERS"; listen task TERM USR2' &
await ready.task
scancel "$SLURM_JOB_ID" --signal SIGTERM
await got.task.TERM
scancel "$SLURM_JOB_ID" --signal USR2
await got.task.USR2
touch go
wait $!
echo "exit $?"
END
  outcome "$J"
}

case_dask() {
  cat >job <<END
#!/usr/bin/env bash

#SBATCH -J dask-worker
#SBATCH -e $PWD/dask-worker-@%J.err
#SBATCH -o $PWD/dask-worker-@%J.out
#SBATCH -p $PARTITION
#SBATCH -n 1
#SBATCH --cpus-per-task=2
#SBATCH --mem=954M
#SBATCH -t 00:30:00

echo "\$SLURM_NTASKS \$SLURM_PROCID \$SLURM_MEM_PER_NODE"
touch started
exec sleep 600
END
  said J sbatch job
  await started
  ls dask-*
  cat dask-*.out
  scancel "$J"
  outcome "$J" state
}

case_torchx() {
  table sinfo --format %P,%m --noconvert
  cat >job <<'END'
#!/bin/bash
#SBATCH --job-name=app-0 --requeue --ntasks-per-node=1 --cpus-per-task=2 --mem=1024
srun --output=out --error=err --wait=60 --kill-on-bad-exit=1 --export=ALL,K=V printenv K
END
  submit J "--chdir=$PWD" job
  settled "$J"
  cat out
  table sacct --parsable2 -j "$J" | head -n 2 | cut -d'|' -f1-3,7-
}
