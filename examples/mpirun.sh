#!/usr/bin/env bash
# Runs a pserver and a trainer on each host of HOSTFILE, under Open MPI. See docs/cluster.md.
#
#     examples/mpirun.sh HOSTFILE --config examples/ctr.toml --train_data clicks.csv --save_dir out
#
# Every host needs `outrigger` on its PATH, and this folder. Run it again to resume.
set -euo pipefail
hostfile=${1:?give a host file, and then the flags of outrigger launch}

# Without --bind-to none, a host's processes could all be held to one core.
exec mpirun --hostfile "$hostfile" --map-by ppr:1:node --bind-to none \
    outrigger launch --hostfile "$hostfile" "${@:2}"
