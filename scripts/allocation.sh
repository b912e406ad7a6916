# What slurm.sh and pbs.sh share: starting Ray on a job's nodes, running Windlass on it, and stopping in time.
# They source this file on the job's first node and call `run_windlass "$@"`, having defined:
#   root              the clone
#   nodes             an array of the job's hosts, this one first
#   job               a name for the job that ends in its number, and stays the same if it is requeued
#   end_time          when the scheduler will end the job, in seconds since 1970, or nothing if that is unknown
#   on_node HOST ...  a function that replaces its process with a launcher of a command on that host
#   go_on             a function that queues the job again

margin_s=180 # of the job's time are kept for the driver's imports and for shutting down

run_windlass() {
  python=$root/.venv/bin/python
  [[ -x $python ]] || { echo "Error: there is no $python. Run scripts/setup.sh, or set WINDLASS_ROOT." >&2; exit 2; }
  split_arguments "$@"
  launchers=() driver='' stop=''
  trap 'kill "${launchers[@]}" 2>/dev/null || true; wait' EXIT
  trap 'stop_driver cancelled' TERM
  trap 'is_training && stop_driver paused || true' USR1
  start_ray
  [[ -z $stop ]] || exit 143

  add_default run.dir "outputs/$job"
  add_default cluster.nodes "${#nodes[@]}"
  if [[ -n $end_time ]] && is_training; then
    local left_s=$((end_time - $(date +%s) - margin_s))
    add_default run.time_limit_s $((left_s > 1 ? left_s : 1))
  fi
  local saved_before status=0
  saved_before=$(checkpoints)
  "$python" -m trainer "${arguments[@]}" & # it waits for the other nodes to join
  driver=$!
  [[ -z $stop ]] || kill -TERM $driver # the signal came just before there was a driver
  while kill -0 $driver 2>/dev/null; do
    wait $driver || true # a signal ends the wait early
  done
  wait $driver || status=$?
  driver=''

  if [[ $stop == cancelled ]] || ((status == 0)); then
    exit $status
  elif ((status == 75)); then # run.time_limit_s stopped it, which happens only after a step
    go_on
  elif [[ $stop == paused && $status == 143 ]] || has_lost_a_node; then
    if [[ $(checkpoints) != "$saved_before" ]]; then
      go_on
    else
      echo "The job saved no new checkpoint. It is not queued again, since it might never get further." >&2
    fi
  fi
  exit $status
}

# Arguments before a `--` are for start_node.py, and the others are Windlass's.
split_arguments() {
  node_options=() arguments=()
  local argument
  for argument; do
    if [[ $argument == -- ]]; then
      node_options+=("${arguments[@]}") arguments=()
    else
      arguments+=("$argument")
    fi
  done
}

is_training() {
  [[ ! ${arguments[0]:-} =~ ^[a-z]+$ ]] # any other command is a plain word that comes first
}

# Prints the value that the arguments give a setting, or fails if they give none.
value_of() {
  local index
  for ((index = ${#arguments[@]} - 1; index >= 0; index--)); do
    if [[ ${arguments[index]} =~ ^\+*"$1"=[\'\"]?(.*[^\'\"]) ]]; then
      printf '%s\n' "${BASH_REMATCH[1]}"
      return 0
    fi
  done
  return 1
}

add_default() {
  value_of "$1" >/dev/null || arguments+=("$1=$2")
}

checkpoints() {
  local folder
  folder=$(value_of run.dir)
  printf '%s\n' "${folder/#\~/${HOME:-}}"/checkpoints/step_*[0-9]
}

start_ray() {
  local port=$((6400 + ${job##*_} % 1000)) node
  export RAY_ADDRESS=${nodes[0]}:$port RAY_AUTH_MODE=token HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
  RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
  export RAY_AUTH_TOKEN
  start_node "${nodes[0]}" --head --port="$port" --include-dashboard=false
  until "$python" -m ray.scripts.scripts health-check --address="$RAY_ADDRESS" &>/dev/null; do
    if has_lost_a_node || ((SECONDS > 300)); then
      echo "Error: Ray's head did not start on ${nodes[0]}." >&2
      exit 1
    fi
    sleep 2
  done
  for node in "${nodes[@]:1}"; do
    start_node "$node" --address="$RAY_ADDRESS"
  done
}

start_node() {
  on_node "$1" "$python" "$root/scripts/start_node.py" "${@:2}" "${node_options[@]}" &
  launchers+=($!)
}

has_lost_a_node() {
  local launcher
  for launcher in "${launchers[@]}"; do
    kill -0 "$launcher" 2>/dev/null || return 0
  done
  return 1
}

# Ray stays up while the driver saves. The driver gets one signal only, since a second would end it without a save.
stop_driver() {
  [[ -n $stop || -z $driver ]] || kill -TERM "$driver" 2>/dev/null || true
  [[ $stop == cancelled ]] || stop=$1
}
