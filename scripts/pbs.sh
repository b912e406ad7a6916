#!/usr/bin/env bash
# Starts Ray on a PBS job's nodes, runs Windlass on all of them, and ends with Windlass's status.
# In your job script:   scripts/pbs.sh [--resubmit=JOB_SCRIPT] [NODE OPTION ... --] [COMMAND] key=value ...
# PBS lets only operators requeue a job, so a run that is out of time goes on by submitting JOB_SCRIPT again.
# WINDLASS_MPIEXEC is the command that starts one unbound process on the host whose name follows it. The default is for
# the mpiexec of HPE's PALS, which Aurora has. docs/clusters.md has an example.
set -euo pipefail
root=${WINDLASS_ROOT:-$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)}
shared=$root/scripts/allocation.sh
if [[ -z ${PBS_JOBID:-} || ! -f $shared ]]; then
  echo "Error: call scripts/pbs.sh from a job script that you submit with qsub. See docs/clusters.md." >&2
  exit 2
fi
source "$shared"

job_script=''
if [[ ${1:-} == --resubmit=* ]]; then
  job_script=${1#*=}
  shift
  split_arguments "$@"
  if [[ ! -f $job_script ]] || ! value_of run.dir >/dev/null; then
    echo "Error: --resubmit needs a job script that exists, and a run.dir in which the next job finds this run." >&2
    exit 2
  fi
fi

mapfile -t nodes < <(awk '!seen[$0]++' "$PBS_NODEFILE") # a host has a line for each of its MPI ranks
job=pbs_$(sed 's/\..*//; s/\[/_/; s/\]//' <<<"$PBS_JOBID") # 7.server, or 7[2].server in an array
read -ra mpiexec <<<"${WINDLASS_MPIEXEC:-mpiexec -n 1 --cpu-bind none --hosts}"

attributes=$(qstat -f "$PBS_JOBID" || true)
started=$(sed -n 's/^ *stime = //p' <<<"$attributes")
walltime=$(sed -n 's/^ *Resource_List\.walltime = //p' <<<"$attributes")
if [[ -n $started && $walltime =~ ^([0-9]+):([0-9]+):([0-9]+)$ ]] && end_time=$(date --date="$started" +%s); then
  end_time=$((end_time + 10#${BASH_REMATCH[1]} * 3600 + 10#${BASH_REMATCH[2]} * 60 + 10#${BASH_REMATCH[3]}))
else
  end_time=''
  echo "Warning: qstat did not give the job's start and walltime. Set run.time_limit_s to save before its end." >&2
fi

on_node() {
  exec "${mpiexec[@]}" "$1" env "${@:2}" # given python itself, PALS may run a copy of it outside its environment
}

go_on() {
  if [[ -n $job_script ]]; then
    qsub -W "depend=afterany:$PBS_JOBID" "$job_script"
  else
    echo "The run is not finished. To go on, submit it again with run.dir=$(value_of run.dir)." >&2
  fi
}

run_windlass "$@"
