# shellcheck shell=dash
# Stops, warns or kills a worker from inside its container, with nothing but the image's own sh, sleep, head and tr.
# It follows the local supervisor's `tree.rs` and `stop.rs` step by step, and they give the reasons.
# A set is a string of pids. A function with a result leaves it in `r`, since a subshell would cost a fork.
mode=$1 signal=$2 number=$3 to=$4 grace=$5 shells=$6 launchers=$7 runners=$8 helpers=$9 rank_threads=${10}
ends_at_warning=${11} self=$$
exec 2>/dev/null
set -f

has() {
    case " $1 " in *" $2 "*) ;; *) return 1 ;; esac
}

minus() {
    local x
    r=
    for x in $1; do has "$2 $r" "$x" || r="$r $x"; done
}

both() {
    minus "$1" "$2"
    minus "$1" "$r"
}

get() {
    eval "r=\$$1_$2"
}

is() {
    get "$1" "$2"
    [ "$r" = "$3" ]
}

list() {
    set +f
    # shellcheck disable=SC2086
    set -- $1
    set -f
    r=$*
}

# In hundredths of a second.
tick() {
    read -r now _ </proc/uptime
    now=$((${now%.*} * 100 + 1${now#*.} - 100))
}

# Fails for a process that has exited. Of two that started in one tick, the lower pid has the lower `start`.
stat() {
    read -r r <"/proc/$1/stat" || return
    name=${r#*\(}
    name=${name%\)*}
    start=$1
    # shellcheck disable=SC2086
    set -- ${r##*\) }
    parent=$2 is_exiting=$(($7 & 4)) start=$((${20} << 22 | start)) blocked=${30} ignored=${31} caught=${32}
    # Flag 64 is PF_FORKNOEXEC, and the start of the code is 0 during an exec.
    is_just_forked=$((($7 & 64 || ${24} == 0) && now - ${20} < 100))
    [ "$1" != Z ] || [ "${18}" != 1 ]
}

cgroups() {
    local line
    r=
    while read -r line; do r=$r$line; done <"/proc/$1/cgroup"
}

# Finds the container's processes, less its process 1 and whatever `exec` has started in it.
search() {
    local p found='' oldest='' first='' above
    list '/proc/[0-9]*'
    for p in $r; do
        p=${p#/proc/}
        { cgroups "$p" && [ "$r" = "$own_cgroups" ] && stat "$p"; } || continue
        found="$found $p"
        eval "parent_$p=$parent"
        [ -n "$oldest" ] && [ "$oldest" -le "$start" ] || oldest=$start first=$p
    done
    all=
    for p in $found; do
        above=$p
        while [ "$above" != "$self" ] && get parent "$above" && has "$found" "$r"; do above=$r; done
        [ "$p" = 1 ] || [ "$above" = "$self" ] || { [ "$above" != "$first" ] && is parent "$above" 0; } || all="$all $p"
    done
}

# shellcheck disable=SC2086
send() {
    [ -z "$2" ] || kill -s "$1" $2
}

freeze() {
    frozen=
    for _ in 1 2 3 4 5 6 7 8; do
        search
        minus "$all" "$frozen"
        [ -n "$r" ] || break
        send STOP "$r"
        frozen="$frozen$r"
    done
    describe
}

thaw() {
    minus "$frozen" "$paused"
    send CONT "$r"
}

# shellcheck disable=SC2034
describe() {
    local p word words command program role mask skip bit=$((number - 1)) oldest='' forked='' inheriting=''
    catching='' main=''
    for p in $all; do
        stat "$p" || continue
        [ -n "$oldest" ] && [ "$oldest" -le "$start" ] || oldest=$start main=$p
        # A batch job's agent is its main process, whatever shells we have put around it.
        [ "$name" != allot-agent ] || oldest=0 main=$p
        words='' command='' program='' skip=''
        # shellcheck disable=SC2013
        for word in $(tr '\0' ' ' <"/proc/$p/cmdline"); do
            word=${word##*/}
            words="$words${words:+ }$word"
            [ "$word" = busybox ] || command=${command:-${word#-}}
            case $program,$skip,$word in
            ,,-c) program=- ;;
            ,,-W | ,,-X) skip=1 ;;
            ,,-* | ,,python* | ,,busybox) ;;
            ,,*) has "$shells" "$word" || program=$word ;;
            *) skip= ;;
            esac
        done
        role=other mask=$((caught | blocked))
        ! has "$runners" "$program" || role=runner mask=0
        ! has "$launchers" "$program" || role=launcher mask=0
        ! has "$shells" "$command" || role=shell mask=$caught
        ! has "$helpers" "$name" || role=helper mask=0
        [ $((mask >> bit & 1)) = 0 ] || catching="$catching $p"
        [ "$is_just_forked" = 0 ] || forked="$forked $p"
        eval "role_$p=$role words_$p=\$words program_$p=\${program:--}"
        eval "ignores_$p=$((ignored >> bit & 1)) background_$p=$(((ignored & 6) == 6))"
    done
    for p in $forked; do
        get parent "$p"
        ! { has "$catching" "$r" && is role "$r" shell; } || inheriting="$inheriting $p"
    done
    minus "$catching" "$inheriting"
    catching=$r
}

those() {
    local p found=
    for p in $all; do ! is "$1" "$p" "$2" || found="$found $p"; done
    r=$found
}

# Nearest first.
ancestors() {
    local p found=
    for p in $1; do
        while get parent "$p" && has "$all" "$r" && ! has "$found" "$r"; do p=$r found="$found $r"; done
    done
    r=$found
}

subtrees() {
    local p found=
    for p in $all; do
        ancestors "$p"
        both "$p $r" "$1"
        [ -z "$r" ] || found="$found $p"
    done
    r=$found
}

# Whether a process reads a pipe to which one of a set prints.
is_fed() {
    local writer input="/proc/$1/fd/0"
    [ -p "$input" ] || return
    for writer in $2; do
        # shellcheck disable=SC3013
        if [ "$input" -ef "/proc/$writer/fd/1" ] || [ "$input" -ef "/proc/$writer/fd/2" ]; then return; fi
    done
    return 1
}

filters() {
    local p found='' fresh writers
    ancestors "$1"
    writers="$1$r"
    while [ -n "$writers" ]; do
        fresh=
        for p in $all; do has "$found" "$p" || ! is_fed "$p" "$writers" || fresh="$fresh $p"; done
        writers=$fresh found="$found$fresh"
    done
    r=$found
}

may_serve() {
    local file
    list "/proc/$1/fd/*"
    for file in $r; do
        case $file in */[012]) continue ;; esac
        # shellcheck disable=SC3013
        if [ -p "$file" ] || [ -S "$file" ] || [ "$file" -ef /dev/ptmx ]; then return; fi
    done
    return 1
}

has_null_redirected() {
    local flags
    # shellcheck disable=SC3013
    [ "/proc/$1/fd/0" -ef /dev/null ] && { read -r _ && read -r _ flags; } <"/proc/$1/fdinfo/0" && [ $((flags & 3)) = 0 ]
}

# Descriptor 10 may be a log or a data set instead, so only its start is read.
read_script() {
    local file
    r=
    for file in "/proc/$1/cmdline" "/proc/$1/fd/255" "/proc/$1/fd/10"; do
        [ ! -f "$file" ] || r=$r$(head -c 1048576 <"$file" | tr -d ' \0')
    done
}

is_in_background() {
    if is background "$2" 1; then
        read_script "$2"
        case $r in *trap*) ;; *) return 0 ;; esac
        case $r in *wait*) ;; *) return 1 ;; esac
        case $r in *[!\&\<\>\|]\&[!\&\>]*) return 0 ;; *) return 1 ;; esac
    fi
    ! is background "$1" 1 || return 0
    has_null_redirected "$1" && ! has_null_redirected "$2" || return
    read_script "$2"
    case $r in *'</dev/null'*) return 1 ;; esac
}

is_a_rank() {
    local file thread
    list "/proc/$1/task/*/comm"
    for file in $r; do ! { read -r thread <"$file" && has "$rank_threads" "$thread"; } || return 0; done
    return 1
}

launches() {
    local arguments theirs
    get words "$1"
    arguments=${r#* }
    [ "$arguments" != "$r" ] || arguments=
    get program "$2"
    theirs=$r
    if ! is program "$1" "$theirs"; then
        get words "$2"
        if has "$arguments" "${r%% *}" || { [ "$theirs" != - ] && has "$arguments" "$theirs"; }; then return; fi
    fi
    is_a_rank "$2" && ! is_a_rank "$1"
}

choose() {
    local p due programs above below path
    filters "$1"
    minus "$1" "$r"
    due=$r programs=$r targets=
    for p in $due; do
        path=$p
        ancestors "$p"
        for above in $r; do
            has "$programs" "$above" && for below in $path; do
                if is role "$above" shell || has "$wrappers" "$above" || launches "$above" "$below"; then
                    minus "$programs" "$above"
                    programs=$r
                    break
                fi
            done
            path="$path $above"
        done
    done
    for p in $programs; do
        ancestors "$p"
        both "$r" "$programs"
        [ -n "$r" ] || targets="$targets $p"
    done
}

first_targets() {
    case $to in
    auto) choose "$catching" ;;
    main) targets=$main ;;
    all) targets=$all ;;
    esac
}

tell() {
    local p
    for p in $1; do
        if is ignores "$p" 1 || { [ "$signal" = INT ] && is role "$p" shell && has "$paused" "$p"; }; then
            send TERM "$p"
        else
            send "$signal" "$p"
        fi
    done
    minus "$unsignalled" "$1"
    unsignalled=$r
    minus "$paused" "$1"
    paused=$r
}

hold_wrappers() {
    local p held=$1
    ancestors "$targets"
    both "$r" "$unsignalled"
    held="$held$r" serving=
    for p in $r; do is role "$p" shell || ! may_serve "$p" || serving="$serving $p"; done
    wrappers="$wrappers$held"
    minus "$paused$held" "$serving"
    paused=$r
    filters "$targets"
    drains="$drains$r"
}

signal_round() {
    local p above readers held children=
    [ -n "$targets" ] || { tell "$unsignalled"; return; }
    filters "$targets"
    readers=$r
    those role shell
    both "$r" "$unsignalled"
    held=$r
    subtrees "$targets"
    minus "$held" "$r$readers"
    hold_wrappers "$r"
    for p in $all; do
        get parent "$p"
        above=$r
        has "$targets" "$above" || continue
        if ! has "$catching" "$above" || { is role "$above" shell && ! is_in_background "$p" "$above"; }; then
            children="$children $p"
        fi
    done
    subtrees "$children"
    minus "$r" "$readers"
    both "$targets$r" "$unsignalled"
    tell "$r"
    awaited=$targets
}

later_round() {
    local p finishing=
    next_round='' awaited=''
    for p in $all; do
        ! has "$seen" "$p" || continue
        ancestors "$p"
        [ -n "$r" ] || is role "$p" helper || { awaited="$awaited $p" && continue; }
        ancestors "$p"
        both "$r" "$seen"
        r=${r# }
        ! { has "$unsignalled" "${r%% *}" || is role "$p" helper; } || seen="$seen $p" unsignalled="$unsignalled $p"
    done
    both "$all" "$unsignalled"
    unsignalled=$r
    [ -z "$awaited" ] || return
    both "$unsignalled" "$catching$wrappers"
    choose "$r"
    minus "$targets" "$main"
    [ -z "$r" ] || ! has "$wrappers" "$main" || targets=$r
    for p in $all; do
        if { has "$drains" "$p" && ! is_fed "$p" "$all"; } || { has "$targets" "$p" && is role "$p" launcher; }; then
            finishing="$finishing $p"
        fi
    done
    minus "$finishing" "$had_time_to_finish"
    awaited=$r
    [ -n "$awaited" ] || { signal_round; return; }
    had_time_to_finish="$had_time_to_finish$awaited" next_round=$((now + 200))
    minus "$paused" "$awaited"
    paused=$r
}

advance() {
    local p left=
    for p in $awaited; do
        if stat "$p"; then left="$left $p"; else is_exiting=1; fi
        [ "$is_exiting" = 0 ] || { send STOP "$serving"; paused="$paused$serving" serving=; }
    done
    awaited=$left
    if [ -n "$traps_due" ] && [ "$now" -ge "$traps_due" ]; then
        traps_due=
        those role shell
        both "$r" "$paused"
        both "$r" "$catching"
        left=$r
        tell "$left"
        send CONT "$left"
    fi
    if [ -n "$unsignalled" ] && { [ -z "$awaited" ] || [ "$now" -ge "${next_round:-$kill_at}" ]; }; then
        freeze
        later_round
        thaw
    fi
}

wrappers='' paused='' serving='' drains='' had_time_to_finish='' awaited='' next_round=''
tick
kill_at=$((now + grace)) traps_due=$((now + grace - (grace < 2000 ? grace / 10 : 200)))
cgroups $$
own_cgroups=$r

if [ "$to" = main ] && [ "$mode" != kill ]; then
    search
    describe
    frozen=$main
else
    freeze
fi
[ "$mode" != kill ] || { send KILL "$all"; exit 0; }
seen=$all unsignalled=$all leader=$main
first_targets

if [ "$mode" = warn ]; then
    [ -n "$targets" ] || echo nobody
    if [ -n "$targets" ] && [ "$to,$ends_at_warning" = auto,true ]; then
        hold_wrappers ''
        minus "$all" "$targets"
        unsignalled=$r awaited=$targets traps_due='' kill_at=$((1 << 60))
    fi
    send "$signal" "$targets"
    thaw
    # A stop that comes meanwhile takes this for one more shell of the job's, and pauses it.
    [ -n "$awaited" ] || exit 0
    {
        read -r self _ </proc/self/stat
        while [ -n "$unsignalled" ] && tick; do
            advance
            sleep 0.05 || sleep 1
        done
    } >/dev/null </dev/null &
    exit 0
fi

if [ "$to" = auto ]; then
    signal_round
else
    tell "$targets"
    awaited=$targets
fi
thaw
# The kubelet would signal the main process as soon as this ended, so it lasts as long as that does.
while stat "$leader" && tick && [ "$now" -lt "$kill_at" ]; do
    advance
    sleep "0.0$((${#serving} > 0 ? 1 : 3))" || sleep 1
done
stat "$leader" || exit 0
freeze
send KILL "$all"
