# shellcheck shell=bash disable=SC2016,SC2153,SC2154
# Steps, in a job and outside one.
# Company: any

case_layouts() {
  batch -N2 --ntasks-per-node=2 -c2 <<'END'
layout() { echo "srun $*: $(srun -l "$@" printenv SLURM_NODEID | sort | cut -d: -f2 | xargs)"; }
layout
layout -n1
layout -n2
layout -n3
layout -N1 -n2
layout -N2 -n2
layout -n2 --ntasks-per-node=1
layout -n2 -c4
layout -m cyclic
layout -n10 --overcommit
SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=1 layout
END
}

case_fewer_nodes_keep_the_tasks() {
  batch -N2 --ntasks-per-node=1 -c2 <<<'each "NODEID LOCALID" -N1 -c1'
}

case_tasks_on_each_node() {
  batch -N2 -c4 <<'END'
each NODEID -N1
each NODEID --ntasks-per-node=2 -c2
END
}

case_on_named_nodes() {
  batch -N2 <<'END'
layout -N1 -n1 -w n1
layout --nodes=1 --ntasks=1 -w n2
layout -n1 -w n2
layout -N1 -n1 -x n1
[[ $(srun -N1 -n1 -r1 printenv SLURMD_NODENAME) == $(scontrol show hostnames | tail -n 1) ]] && echo second
END
}

case_with_the_id_alone() {
  batch -N2 --gres=gpu:1 <<'END'
for name in ${!SLURM_*}; do [[ $name == SLURM_JOB_ID ]] || unset "$name"; done
each 'NODEID NTASKS'
gpus
END
}

case_too_large() {
  batch -N2 --ntasks-per-node=2 --gres=gpu:1 --mem=1G <<'END'
code srun -N3 true
code srun -n5 true
code srun -c3 true
code srun --gres=gpu:2 true
code srun --mem=2G true
code srun -N1 -n1 -w n9 true
code srun -N1 -n1 -r2 true
code srun
code srun --bogus true
END
}

case_options_without_effect() {
  batch <<'END'
for option in --cpu-bind=none --cpu_bind=cores --mpi=none --unbuffered -Q -Jstep -t5 --mem=0; do
  code srun "$option" true
done
END
}

case_labels() {
  batch -N2 --ntasks-per-node=2 -c3 <<'END'
srun -l printf 'one\ntwo' | sort
srun -n2 --label sh -c 'echo err >&2' 2>&1 >/dev/null | sort
srun -n11 -c1 -l echo wide | sort | sed -n '1p;$p'
srun -n1 printf unended
END
}

case_exit_codes() {
  batch -N2 --ntasks-per-node=2 <<'END'
code srun sh -c 'exit $SLURM_PROCID'
code srun sh -c 'exit $((SLURM_PROCID == 1 ? 9 : 0))'
code srun sh -c 'kill -TERM $$'
code srun sh -c 'kill -KILL $$'
touch plain
code srun none-such
code srun ./plain
END
}

case_others_outlive_a_failure() {
  batch -N2 <<'END'
srun bash -c '. "$HELPERS"; ((SLURM_PROCID)) || { echo $$ >pid; mv pid first; exit 3; }
  await first; while kill -0 "$(<first)"; do sleep 0.05; done; echo outlived'
echo "exit $?"
END
}

case_kill_on_bad_exit() {
  batch -N2 <<'END'
for option in -K --kill-on-bad-exit=1; do
  srun "$option" sh -c '[ $SLURM_PROCID = 0 ] && exit 3; exec sleep 600' || echo "failed at once"
done
END
}

case_wait() {
  batch -N2 <<<'srun --wait=1 sh -c "[ \$SLURM_PROCID = 0 ] || exec sleep 600" || echo "cut short"'
}

case_stdin() {
  batch -N2 <<'END'
echo all | srun -l cat | sort
echo first | srun -l -n1 -i0 cat
echo none | srun -l -i none cat
echo file >in
srun -l -i in cat | sort
srun -l wc -c | sort
seq 100000 | srun -l cksum | sort
END
}

case_folder_and_program() {
  batch -N2 <<'END'
mkdir sub
printf '#!/bin/sh\nprintf "<%%s>" "$@"; echo\n' >sub/here
chmod +x sub/here
srun -D "$PWD/sub" pwd
cd sub
srun pwd
srun -n1 here -n 'a b' ''
END
}

case_gpus_shared() {
  batch -N2 --ntasks-per-node=2 --gres=gpu:2 <<'END'
gpus
gpus --gpus-per-task=1
gpus --gres=gpu:1
gpus --gres=none
gpus -N1 -n1 --gpus=1
gpus --gpu-bind=closest
gpus --gpu-bind=single:1
END
}

case_gpus_of_each_task() {
  batch -N1 -n2 --gpus-per-task=2 <<'END'
gpus
gpus -n1
gpus -n1 --gpus-per-task=1
END
}

case_side_by_side_on_nodes() {
  batch -N2 <<'END'
for i in 1 2; do
  srun -N1 -n1 bash -c '. "$HELPERS"; echo $SLURMD_NODENAME >on.$0; await on.1 on.2' $i &
done
wait
sort on.*
END
}

case_side_by_side_on_gpus() {
  batch -N1 -n2 --gres=gpu:2 --mem=1G <<'END'
for i in 1 2; do
  srun -n1 --exact --gres=gpu:1 --mem=100 \
    bash -c '. "$HELPERS"; echo $CUDA_VISIBLE_DEVICES >on.$0; await on.1 on.2' $i &
done
wait
cat on.* | tr , '\n' | sort | uniq -c | awk '{ print "a GPU of", $1, "step" }'
END
}

case_overlap() {
  batch --mem=1G <<'END'
srun bash -c '. "$HELPERS"; touch first; await second' &
await first
code srun --overlap touch second
wait
END
}

case_take_turns() {
  batch <<'END'
for i in 1 2 3; do
  srun --exclusive -n1 sh -c 'echo in >>log; sleep 0.2; echo out >>log' &
done
wait
xargs <log
END
}

case_end_with_the_script() {
  batch -N2 <<'END'
srun -N1 -n1 -r1 sh -c 'touch started; exec sleep 600' &
await started
END
  outcome "$J"
}

case_passes_on_a_signal() {
  batch -N2 <<'END'
srun bash -c '. "$HELPERS"; listen $SLURM_PROCID USR1' &
await ready.0 ready.1
kill -USR1 $!
await got.0.USR1 got.1.USR1
touch go
wait $!
echo "exit $?"
END
}

case_outside() {
  each 'PROCID LOCALID NODEID NTASKS JOB_NUM_NODES JOB_NAME STEP_ID CPUS_PER_TASK' -N2 --ntasks-per-node=2 -c2
  gpus -N1 -n2 --gpus-per-task=1
  echo piped | srun cat
  srun sh -c 'echo out; echo err >&2' 2>err
  grep -x err err
  code srun sh -c 'exit 5'
}

case_outside_refused() {
  code srun -p nowhere true
  code srun -c17 true
  code env SLURM_JOB_ID=9999999 srun true
}

case_salloc() {
  script inside.sh <<'END'
name J "$SLURM_JOB_ID"
show JOB_NAME JOB_NUM_NODES NNODES NTASKS CPUS_PER_TASK JOB_CPUS_PER_NODE TASKS_PER_NODE PROCID
each 'JOB_ID NODEID LOCALID'
END
  salloc -N2 --ntasks-per-node=2 -c2 bash inside.sh
  outcome "$(cut -c3- .ids)" state
}

case_salloc_exit_codes() {
  code salloc sh -c 'exit 4'
  code salloc none-such
  code salloc -p nowhere true
  code salloc --bogus true
}
