# shellcheck shell=dash disable=SC2086
# Runs a job's command with the streams that a kubelet does not give it: a standard input that outlasts a server, a copy
# of its output in a file, and a standard error that can be told apart in the log. It needs only sh, and cat for input.
# It also counts the lines, since a kubelet silently drops those that it rotates away before they are read.
# Its variables start with ALLOT_, since any other name might be one of the job's own.
ALLOT_TAG=$1 ALLOT_FILE=$2 ALLOT_PIPES=$3 ALLOT_SIGNALS=$4 ALLOT_REPORT=$5 ALLOT_END=$1end ALLOT_LINES=0
shift 5
# Only the command is stopped, so that its last lines and its exit code are passed on.
trap '' $ALLOT_SIGNALS
exec 3>&1 4>&2

# It stops at the command's last line and not at the pipe's end, which a process in the background may put off for ever.
relay() {
    while IFS= read -r ALLOT_LINE; do
        case $ALLOT_LINE in *"$ALLOT_END"*)
            ALLOT_CODE=${ALLOT_LINE##*"$ALLOT_END"} ALLOT_LINE=${ALLOT_LINE%"$ALLOT_END"*}
            [ -n "$ALLOT_LINE" ] || break
            ;;
        esac
        printf '%s%s\n' "$1" "$ALLOT_LINE"
        ALLOT_LINES=$((ALLOT_LINES + 1))
        [ -z "$ALLOT_FILE" ] || printf '%s\n' "$ALLOT_LINE" >&5
        [ -z "$ALLOT_CODE" ] || break
    done
    {
        echo "allot-lines $ALLOT_LINES" >>"$ALLOT_REPORT"
        # Some container runtimes drop what they have not yet read when a container exits.
        [ "$ALLOT_LINES" = 0 ] || sleep 0.3
    } 2>/dev/null
    return "${ALLOT_CODE:-137}"
}

start() {
    trap - $ALLOT_SIGNALS
    exec "$@" 2>&6 3>&- 4>&- 5>&- 6>&-
}

run() {
    # The shell's own report of a signal is no part of the job's output.
    exec 6>&2 2>/dev/null
    if [ -n "$ALLOT_PIPES" ]; then
        # The second cat holds the pipe open between the server's writes, until the server opens and closes `end`.
        { cat "$ALLOT_PIPES/input" & cat "$ALLOT_PIPES/end" >"$ALLOT_PIPES/input" & } | start "$@"
    else
        (start "$@")
    fi
    ALLOT_CODE=$?
    echo "$ALLOT_END$ALLOT_CODE"
    echo "$ALLOT_END$ALLOT_CODE" >&6
}

[ -z "$ALLOT_PIPES" ] || mkfifo "$ALLOT_PIPES/end" "$ALLOT_PIPES/input" || exit 126
if [ -n "$ALLOT_FILE" ]; then
    mkdir -p -- "$(dirname -- "$ALLOT_FILE")" || exit 126
    exec 5>>"$ALLOT_FILE"
fi
{ run "$@" | relay '' >&3; } 2>&1 | relay "$ALLOT_TAG" >&4
