#!/bin/sh
# Starts JupyterLab. The arguments are its port, or nothing for MASTER_PORT, `--` and its command.
port=${1:-$MASTER_PORT}
shift 2
cd "${ALLOT_STORAGE:-.}" || exit
# It holds the token and the kernels' sockets, so it must not be in the storage that a team shares.
JUPYTER_RUNTIME_DIR=$(mktemp -d) || exit
export JUPYTER_RUNTIME_DIR
# On TCP, anyone on the machine could read a kernel's output.
set -- "$@" --no-browser --allow-root --ip=127.0.0.1 --port="$port" --ServerApp.port_retries=0 \
    --ServerApp.allow_remote_access=True --KernelManager.transport=ipc
[ $$ != 1 ] || exec "$@"
trap 'rm -rf "$JUPYTER_RUNTIME_DIR"' EXIT
trap : TERM
"$@"
