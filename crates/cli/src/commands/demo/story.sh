#!/bin/sh
# Stands in for a training run: it counts steps until the demo lets it finish, and checkpoints on SIGTERM.
name=$1
step=0
if [ -f "$name.checkpoint" ]; then
    read -r step <"$name.checkpoint"
    echo "attempt $ALLOT_ATTEMPT resumed from step $step"
fi
trap 'echo "$step" >"$name.checkpoint"; echo "got SIGTERM and saved a checkpoint at step $step"; exit 0' TERM

if [ "$ALLOT_WORKERS" -gt 1 ]; then
    touch "$name.$ALLOT_WORKER.here"
    until [ -f "$name.$((1 - ALLOT_WORKER)).here" ]; do sleep 0.05; done
    echo "worker $ALLOT_WORKER of $ALLOT_WORKERS met its peer, on GPUs $CUDA_VISIBLE_DEVICES"
fi

# Bounded, so that it ends by itself even if the demo is killed.
while [ ! -f "$name.finish" ] && [ "$step" -lt 6000 ]; do
    step=$((step + 1))
    echo "step $step"
    sleep 0.1
done
