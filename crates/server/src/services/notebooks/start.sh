#!/bin/sh
# Starts JupyterLab. The arguments are its port, or nothing for MASTER_PORT, `--` and its command.
port=${1:-$MASTER_PORT}
shift 2
# What is run in a cell needs a port other than Jupyter's.
export MASTER_PORT="$PET_MASTER_PORT"
cd "${ALLOT_STORAGE:-.}" || exit
[ -z "${ALLOT_STORAGE-}" ] || set -- "$@" --ServerApp.root_dir="$PWD"
# A socket's path may have only 107 bytes.
base=${TMPDIR:-/tmp}
[ ${#base} -le 40 ] || base=/tmp
# It holds the token and the kernels' sockets, so it must not be in the storage that a team shares.
JUPYTER_RUNTIME_DIR=$(TMPDIR=$base mktemp -d) || exit
# A user's own configuration would otherwise come before the token, and these messages would make a busy kernel look idle.
cat >"$JUPYTER_RUNTIME_DIR/jupyter_server_config.py" <<'END'
import os
c.IdentityProvider.token = os.environ["JUPYTER_TOKEN"]
c.MappingKernelManager.untracked_message_types.extend(
    ["usage_request", "create_subshell_request", "delete_subshell_request", "list_subshell_request"]
)
END
export JUPYTER_RUNTIME_DIR JUPYTER_CONFIG_PATH="$JUPYTER_RUNTIME_DIR${JUPYTER_CONFIG_PATH:+:$JUPYTER_CONFIG_PATH}"
# On TCP, anyone on the machine could read a kernel's output.
set -- "$@" --no-browser --allow-root --ip=127.0.0.1 --port="$port" --ServerApp.port_retries=0 \
    --ServerApp.base_url=/ --ServerApp.allow_remote_access=True --KernelManager.transport=ipc
trap 'rm -rf "$JUPYTER_RUNTIME_DIR"' EXIT
trap : TERM
"$@"
