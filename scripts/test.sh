#!/usr/bin/env bash
# Installs Windlass into .venv, downloads three small models, and runs the tests with no network but loopback.
# Usage: test.sh [--quick | --all] [PYTEST ARGUMENT ...]
# --quick leaves out the tests that are marked slow or long, and needs no models. --all adds the thorough ones.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/stages.sh
scripts/setup.sh dev

is_quick=false
case ${1:-} in
  --quick) chosen="not (slow or long or thorough)" is_quick=true && shift ;;
  --all) chosen="not vllm" && shift ;;
  *) chosen="not (vllm or thorough)" ;;
esac
# Threads that spin while they wait would take a core from the other tests.
export OMP_WAIT_POLICY=passive PATH=$PWD/.venv/bin:$PATH
if ! $is_quick; then
  if [[ $# == 0 ]]; then
    start_stage "vLLM's tests" scripts/test_vllm.sh -p no:cacheprovider
  fi
  windlass prepare recipe=quickstart
  windlass prepare recipe=sentiment
fi
# tests/conftest.py makes the groups and puts them in order.
parallel=(--numprocesses=2 --dist=loadgroup --no-loadscope-reorder)
beside_stages pytest scripts/loopback.sh python -m pytest "${parallel[@]}" -m "$chosen" "$@"
