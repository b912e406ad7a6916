#!/usr/bin/env bash
# Installs Windlass into .venv, downloads three small models, and runs the tests with no network but loopback.
# Usage: test.sh [--quick | --all] [PYTEST ARGUMENT ...]
# --quick leaves out the slow tests and the longer files, and needs no models. --all adds the thorough ones.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
left_out=()
case ${1:-} in
  --quick)
    chosen="not slow" && shift
    left_out=(--ignore-glob=*/test_{at_scale,decoding,devices,hardware_check,kernels,lora,offline,overlap,pipeline}.py)
    left_out+=(--ignore-glob=*/test_{plan,probe,report,reward_processes,watching,wrappers}.py)
    ;;
  --all) chosen="not vllm" && shift ;;
  *) chosen="not vllm and not thorough" ;;
esac
if [[ $chosen != "not slow" ]]; then
  .venv/bin/windlass prepare recipe=quickstart
  .venv/bin/windlass prepare recipe=sentiment
fi
# Two files at a time, in order, so that the long cluster tests begin first. Threads that spin while they wait would
# take the other file's core.
export OMP_WAIT_POLICY=passive PATH=$PWD/.venv/bin:$PATH
parallel=(--numprocesses=2 --dist=loadgroup --no-loadscope-reorder)
scripts/loopback.sh python -m pytest "${parallel[@]}" "${left_out[@]}" -m "$chosen" "$@"
if [[ $chosen != "not slow" && $# == 0 ]]; then
  scripts/test_vllm.sh "${parallel[@]}"
fi
