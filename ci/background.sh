# shellcheck shell=bash
# Runs one job at a time beside the script that sources this file. The job ends when the script does.

background_job=
background_log=$(mktemp)
trap 'stop_background; rm -f "$background_log"' EXIT

# start_background COMMAND...: starts the job, and holds its output back. The job cannot ask for a
# password, so it must install no Debian package.
start_background() {
    : >"$background_log"
    # Job control gives the job a process group of its own, and keeps bash from making it ignore SIGINT.
    set -m
    "$@" >>"$background_log" 2>&1 </dev/null &
    background_job=$!
    set +m
}

# finish_background: shows the job's output from its start, waits for the job, and returns its status.
finish_background() {
    local status=0
    tail --lines=+1 --follow --sleep-interval=0.2 --pid="$background_job" "$background_log"
    wait "$background_job" || status=$?
    background_job=
    return "$status"
}

stop_background() {
    [[ -n $background_job ]] || return 0
    kill -- "-$background_job" 2>/dev/null || :
    wait "$background_job" || :
}
