export SLURM_JOB_ID="$ALLOT_JOB_ID" SLURM_NODEID="$ALLOT_WORKER" SLURM_NNODES="$ALLOT_WORKERS" SLURM_JOB_NUM_NODES="$ALLOT_WORKERS"
if [ -n "$ALLOT_ARRAY_INDEX" ]; then
    export SLURM_ARRAY_JOB_ID="${ALLOT_JOB_ID%_*}" SLURM_ARRAY_TASK_ID="$ALLOT_ARRAY_INDEX"
    SLURM_JOB_ID=$((SLURM_ARRAY_JOB_ID * 100000000 + SLURM_ARRAY_TASK_ID))
fi
copy=$(mktemp) && printf %b "$SBATCH_SCRIPT" >"$copy" && exec 9<"$copy" && rm "$copy" && unset SBATCH_SCRIPT || exit
# By this name its children find the copy too.
for word; do shift; [ "$word" != /dev/fd/9 ] || word=/proc/$$/fd/9; set -- "$@" "$word"; done
exec "$@"
