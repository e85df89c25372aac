#!/usr/bin/env bash
# Runs a pserver and a trainer on each host of HOSTFILE, under Open MPI. See docs/cluster.md.
#
#     examples/mpirun.sh HOSTFILE --config examples/ctr.toml --train_data clicks.csv --save_dir out
#
# Every host needs `outrigger` on its PATH, and the folder in which you run this script.
# To resume a job, run the same command again.
set -euo pipefail
hostfile=${1:?give a host file, and then the flags of outrigger launch}

# Without --bind-to none, Open MPI could pin all of a host's processes to one core.
exec mpirun --hostfile "$hostfile" --map-by ppr:1:node --bind-to none \
    outrigger launch --hostfile "$hostfile" "${@:2}"
