#!/usr/bin/env bash
# Starts Ray on a Slurm allocation, runs Windlass on all its nodes, and ends with Windlass's status.
# A run that is out of time, preempted or short of a node is requeued. docs/clusters.md has the details.
# From the clone:   sbatch --nodes=2 [--gpus-per-node=4 ...] scripts/slurm.sh [NODE OPTION ... --] [COMMAND] key=value ...
#SBATCH --job-name=windlass
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail
root=${WINDLASS_ROOT:-$SLURM_SUBMIT_DIR} # Slurm runs a copy of this file, so its own path says nothing
shared=$root/scripts/allocation.sh
[[ -f $shared ]] || { echo "Error: there is no $shared. Submit from the clone, or set WINDLASS_ROOT." >&2; exit 2; }
source "$shared"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
job=slurm_$SLURM_JOB_ID
end_time=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e || true)}
[[ $end_time =~ ^[0-9]+$ ]] || end_time='' # a job without a time limit has a word there

on_node() {
  exec srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" "${@:2}"
}

go_on() {
  scontrol requeue "$SLURM_JOB_ID"
}

run_windlass "$@"
