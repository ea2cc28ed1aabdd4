#!/bin/sh
# Stands in for a training run of so many seconds, which goes on from a checkpoint after an eviction.
checkpoint=$ALLOT_JOB_ID.$ALLOT_WORKER.checkpoint
step=0
if [ -f "$checkpoint" ]; then
    read -r step <"$checkpoint"
    rm "$checkpoint"
    echo "resumed from step $step"
fi
trap 'echo "$step" >"$checkpoint"; echo "saved a checkpoint at step $step"; exit 0' TERM

while [ "$step" -lt "$1" ]; do
    step=$((step + 1))
    echo "step $step of $1, loss 0.$((1000 + 80000 / (step + 9)))"
    sleep 1
done
