# Functions for running the stages of a script side by side. Source this file from Bash.

stage_names=() stage_pids=() stage_logs=()

# Starts a stage in the background, and keeps its output for later. Usage: start_stage NAME COMMAND [ARG ...]
start_stage() {
  local log
  log=$(mktemp)
  set -m # The stage gets a process group, so that it can be ended as a whole.
  (
    began=$SECONDS status=0
    "${@:2}" || status=$?
    echo "That took $((SECONDS - began)) s."
    exit $status
  ) </dev/null &>"$log" &
  set +m
  stage_names+=("$1") stage_pids+=($!) stage_logs+=("$log")
}

# Runs a command, then waits for the stages and prints their output in turn. It fails if the command or a stage did.
# Usage: beside_stages NAME COMMAND [ARG ...]
beside_stages() {
  local status=0 failed= index
  "${@:2}" || { status=$? failed=$1; }
  for index in "${!stage_pids[@]}"; do
    printf '\n== %s\n' "${stage_names[index]}"
    wait "${stage_pids[index]}" || { status=$? failed+="${failed:+, }${stage_names[index]}"; }
    cat "${stage_logs[index]}"
    rm "${stage_logs[index]}"
  done
  stage_names=() stage_pids=() stage_logs=()
  [[ -z $failed ]] || echo "Failed: $failed" >&2
  return $status
}

# An interrupt lets pytest end the processes of its fixtures.
end_stages() {
  local index
  for index in "${!stage_pids[@]}"; do
    kill -INT -- "-${stage_pids[index]}" 2>/dev/null || true
    rm -f "${stage_logs[index]}"
  done
}
trap end_stages EXIT
