# shellcheck shell=bash
# Installs Debian packages for the scripts beside it, which source this file.

# What `cargo build --features rdma` needs. libclang-dev brings the compiler's own headers.
rdma_build_packages() {
    local clang=libclang-dev
    if compgen -G '/usr/lib/llvm-*/lib/libclang*.so*' >/dev/null &&
        compgen -G '/usr/lib/llvm-*/lib/clang/*/include/stddef.h' >/dev/null; then
        clang=
    fi
    need pkg-config libibverbs-dev librdmacm-dev ${clang:+"$clang"}
}

as_root() { if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi; }

refresh() {
    [[ -n ${refreshed-} ]] || as_root apt-get -qq update
    refreshed=1
}

# need PACKAGE...: installs the missing ones on the host; never removes anything.
need() {
    if ! command -v apt-get >/dev/null; then
        echo "${0##*/}: this script needs Debian's apt-get, to install $*" >&2
        return 1
    fi
    [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) != installed ]] || return 0
    echo "${0##*/}: installing what is missing of $*" >&2
    refresh
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq \
        -o APT::Get::Upgrade-By-Source-Package=false \
        install --no-install-recommends --no-upgrade --no-remove "$@" >&2 </dev/null
}

# unpack DIR PACKAGE...: extracts them into DIR without installing them.
unpack() {
    local deb
    mkdir -p "$1"
    (cd "$1" && apt-get -qq -o APT::Sandbox::User=root download "${@:2}")
    for deb in "$1"/*.deb; do dpkg-deb -x "$deb" "$1"; rm "$deb"; done
}

# promtool_in DIR: puts Debian's promtool on the PATH. Its package is only unpacked, into DIR,
# since installing it would start a Prometheus server.
promtool_in() {
    local package=prometheus
    PATH=$PATH:$(realpath -m "$1")/usr/bin
    ! command -v promtool >/dev/null || return 0
    refresh
    # It has a package of its own from Debian 13 on.
    if apt-cache show promtool 2>/dev/null | grep '^Package:' >/dev/null; then package=promtool; fi
    unpack "$1" "$package"
}

# minio_in DIR: puts MinIO's server on the PATH, for the tests of object stores. Debian has no
# package of it, so micromamba installs conda-forge's into DIR. With neither, those tests are skipped.
minio_in() {
    PATH=$PATH:$(realpath -m "$1")/bin
    if ! command -v minio >/dev/null; then
        if ! command -v micromamba >/dev/null; then
            echo "${0##*/}: SKIPPING the tests of object stores; install minio or micromamba" >&2
            return 0
        fi
        micromamba create --yes --quiet --prefix "$(realpath -m "$1")" \
            --override-channels --channel conda-forge minio-server >&2
    fi
    export OUTRIGGER_TEST_NEEDS_MINIO=1
}
