# shellcheck shell=bash
# A cluster on one machine, for the scripts beside it, which source this file. It needs root or sudo.
#
# node1 to node4 are namespaces. Their names lead to eth0 (192.0.2.N), and fast0 (198.51.100.N) is a
# second network. Every process, device and file lives in namespaces that end with the script.

PATH=$PATH:/usr/sbin:/sbin
root=$(realpath "$(dirname "$0")/..")
work=/run/work
nodes=(node1 node2 node3 node4)
patience=600
# 6,000 steps on four trainers.
training=(--config "$root/examples/ctr.toml" --train_data "$work/clicks.csv" --num_passes 2
    --batch_size 4 --saving_period_by_batches 50 --log_period 10 --json)
# shellcheck source=ci/packages.sh
source "$root/ci/packages.sh"

# check WHAT COMMAND...
check() {
    if "${@:2}" >/dev/null; then
        echo "ok: $1"
    else
        fail "it is not so that $1"
    fi
}

fail() {
    tail -n 15 "$work"/*.log >&2 || true
    echo "${0##*/}: FAILED: $1" >&2
    exit 1
}

# await WHAT COMMAND...
await() {
    local deadline=$((SECONDS + patience))
    until "${@:2}" >/dev/null 2>&1; do
        if grep -qs '^error: ' "$work"/job*.log; then fail "the job ended before $1"; fi
        ((SECONDS < deadline)) || fail "gave up waiting for $1"
        sleep 0.02
    done
}

# on NODE COMMAND...
on() { nsenter --net="/run/netns/$1" --uts="/run/uts/$1" "${@:2}"; }

# enter_cluster INSTALL ARGUMENT...: calls INSTALL, and runs the script again inside the cluster.
enter_cluster() {
    if [[ ${2-} != --inside ]]; then
        [[ $# == 2 && -x $2 ]] || { echo "usage: $0 OUTRIGGER" >&2; exit 2; }
        need iproute2 jq
        "$1"
        as_root unshare --net --uts --mount --pid --fork --kill-child --mount-proc \
            env -i PATH="$PATH" "$0" --inside "$(realpath "$2")"
        echo "${0##*/}: passed in $SECONDS s"
        exit
    fi
    mount -t tmpfs -o mode=755 none /run
    mkdir -p /run/uts "$work"/{bin,tmp}
    cd "$work" || exit
    ln -s "$3" bin/outrigger
    export PATH=$work/bin:$PATH TMPDIR=$work/tmp HOME=$work
    make_nodes
    awk 'BEGIN {
        print "age,user,item,label"
        for (n = 0; n < 48000; n++) print n % 17 ",u" n * 7 % 1009 ",i" n % 31 "," (n % 31 + n % 3) % 2
    }' >clicks.csv
    outrigger launch --num_trainers 4 "${training[@]}" --save_dir undisturbed >/dev/null 2>undisturbed.log ||
        fail "the undisturbed run"
}

make_nodes() {
    local node number device network
    hostname login
    printf '%s\n' "127.0.0.1 localhost" "192.0.2.254 login" >/run/hosts
    mount --bind /run/hosts /etc/hosts
    ip link set lo up
    ip link add eth0 up type bridge
    ip link add fast0 up type bridge
    ip address add 192.0.2.254/24 dev eth0
    for node in "${nodes[@]}"; do
        number=${node#node}
        ip netns add "$node"
        touch "/run/uts/$node"
        unshare --uts="/run/uts/$node" hostname "$node"
        ip -n "$node" link set lo up
        for network in eth0:192.0.2 fast0:198.51.100; do
            device=${network%:*}
            ip link add "$device-$number" master "$device" up type veth peer name "$device" netns "$node"
            ip -n "$node" address add "${network#*:}.$number/24" dev "$device"
            ip -n "$node" link set "$device" up
        done
        echo "192.0.2.$number $node" >>/run/hosts
    done
    printf '%s\n' "${nodes[@]}" >hosts
}

# The newest step in the job's logs, which are job*.log.
step() { cat "$work"/job*.log | grep -oP 'training step=\K\d+' | sort -n | tail -n 1; }
has_reached() { (($(step) >= $1)); }
await_step() { await "step $1" has_reached "$1"; }

# kill_process "trainer 1": by the id that its launch has logged.
kill_process() {
    kill -KILL "$(grep -hoP "started $1 pid=\K\d+" "$work"/job*.log | tail -n 1)"
    await "the restart of $1" grep -q "$1 on node.: killed by SIGKILL.*restart 1" "$work"/job*.log
    echo "ok: $1 was killed, and restarted after step $(step)"
}

check_placement() {
    local node
    for node in "${nodes[@]}"; do
        check "$node is placed by $1, and runs a pserver and a trainer" \
            grep -q "on $node\] node . of 4 by $1 runs pserver ., trainer .;" "$work"/job*.log
    done
}

check_same_bits() {
    check "the model has an undisturbed run's bits" cmp {"$work/undisturbed","$1"}/model.safetensors
}

is_idle() { ! grep -qsx outrigger /proc/[0-9]*/comm; }
