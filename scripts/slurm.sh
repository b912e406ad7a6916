#!/usr/bin/env bash
# Starts Ray on a Slurm allocation, runs Windlass on all its nodes, and ends with Windlass's status.
# From the clone:   sbatch --nodes=2 [--gpus-per-node=4 ...] scripts/slurm.sh [COMMAND] key=value ...
#SBATCH --job-name=windlass
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
root=${WINDLASS_ROOT:-$SLURM_SUBMIT_DIR} # Slurm runs a copy of this file, so its own path says nothing
python=$root/.venv/bin/python
[[ -x $python ]] || { echo "Error: there is no $python. Run scripts/setup.sh, or set WINDLASS_ROOT." >&2; exit 2; }

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((6400 + SLURM_JOB_ID % 1000))
export RAY_ADDRESS=${nodes[0]}:$port RAY_AUTH_MODE=token HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT
start() {
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --nodelist="$1" \
    "$python" "$root/scripts/start_node.py" "${@:2}" &
  steps+=($!)
}

start "${nodes[0]}" --head --port="$port" --include-dashboard=false
until "$python" -m ray.scripts.scripts health-check --address="$RAY_ADDRESS" &>/dev/null; do
  if ! kill -0 "${steps[0]}" 2>/dev/null || ((SECONDS > 300)); then
    echo "Error: Ray's head did not start on ${nodes[0]}." >&2
    exit 1
  fi
  sleep 2
done
for node in "${nodes[@]:1}"; do
  start "$node" --address="$RAY_ADDRESS"
done

# This script runs on the first node. Windlass waits for the others to join.
[[ " $*" == *" run.dir="* ]] || set -- "$@" "run.dir=outputs/slurm_$SLURM_JOB_ID" # a requeued job keeps its id
[[ " $*" == *" cluster.nodes="* ]] || set -- "$@" "cluster.nodes=${#nodes[@]}"
"$python" -m trainer "$@" &
driver=$!
trap 'kill -TERM $driver 2>/dev/null || true' TERM # Ray stays up while the driver saves
while kill -0 $driver 2>/dev/null; do
  wait $driver || true
done
status=0
wait $driver || status=$?
if ((status == 75)); then # run.time_limit_s stopped it, and the same command resumes
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
