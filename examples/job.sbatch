#!/usr/bin/env bash
# Runs a pserver and a trainer on each node, under Slurm. See docs/cluster.md.
#
#     sbatch examples/job.sbatch --config examples/ctr.toml --train_data clicks.csv --save_dir out
#
# Every node needs `outrigger` on its PATH, and the folder from which you submit.
# To resume a job, submit the same command again.
#SBATCH --job-name=outrigger
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# srun does not inherit --cpus-per-task in every release.
exec srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" outrigger launch "$@"
