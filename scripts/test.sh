#!/usr/bin/env bash
# Installs Windlass into .venv, downloads three small models, and runs the tests with no network but loopback.
# Usage: test.sh [--quick] [PYTEST ARGUMENT ...]     --quick leaves out the slow tests, and needs no models.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
if [[ ${1:-} == --quick ]]; then
  set -- -m "not slow" "${@:2}"
else
  .venv/bin/windlass prepare recipe=quickstart
  .venv/bin/windlass prepare recipe=sentiment
fi
# Two files at a time, in order, so that the long cluster tests begin first. Threads that spin while they wait would
# take the other file's core.
export OMP_WAIT_POLICY=passive PATH=$PWD/.venv/bin:$PATH
parallel=(--numprocesses=2 --dist=loadgroup --no-loadscope-reorder)
if (($#)); then
  exec scripts/loopback.sh python -m pytest "${parallel[@]}" "$@"
fi
scripts/loopback.sh python -m pytest "${parallel[@]}" -m "not vllm" --durations=40
scripts/test_vllm.sh "${parallel[@]}"
