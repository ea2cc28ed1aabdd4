#!/bin/sh
# Runs a command several times in one worker, each with its rank, in the workspace's storage. The arguments are how many
# times, a flag that takes the local rank or nothing, `--` and the command. 0 times leaves the ranks to the command.
count=$1 flag=$2
shift 3
cd "${ALLOT_STORAGE:-.}" || exit
[ "$count" != 0 ] || exec "$@"

run() {
    export RANK=$((ALLOT_WORKER * count + rank)) WORLD_SIZE=$((ALLOT_WORKERS * count))
    export LOCAL_RANK="$rank" LOCAL_WORLD_SIZE="$count" NODE_RANK="$ALLOT_WORKER" GROUP_RANK="$ALLOT_WORKER"
    export OMPI_COMM_WORLD_RANK="$RANK" OMPI_COMM_WORLD_SIZE="$WORLD_SIZE" OMPI_COMM_WORLD_LOCAL_RANK="$rank"
    export OMPI_COMM_WORLD_LOCAL_SIZE="$count"
    exec "$@" ${flag:+"$flag=$rank"}
}

rank=0
[ "$count" != 1 ] || run "$@"

# The first failure ends the worker.
exec 3>&1
while [ "$rank" -lt "$count" ]; do
    (
        (run "$@") >&3 3>&-
        echo "$?"
    ) &
    rank=$((rank + 1))
done | while read -r code; do
    [ "$code" = 0 ] || exit "$code"
done
