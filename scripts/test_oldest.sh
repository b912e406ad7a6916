#!/usr/bin/env bash
# Runs the quick tests on the oldest versions that pyproject.toml admits, in .venv-oldest. It includes the ipex extra.
# Usage: test_oldest.sh [PYTEST ARGUMENT ...]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ -x .venv-oldest/bin/python ]] || "${PYTHON:-python3}" -m venv .venv-oldest
PATH=$PWD/.venv-oldest/bin:$PATH
python - >.venv-oldest/oldest.txt <<'PYTHON'
import re, tomllib
for requirement in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]:
    print("==".join(re.match(r"([\w-]+).*?>=([\d.]+)", requirement).groups()))
PYTHON
python -m pip install --quiet --constraint .venv-oldest/oldest.txt --editable ".[ipex,tensorboard]" pytest pytest-xdist
exec scripts/loopback.sh python -m pytest -m "not slow" "$@"
