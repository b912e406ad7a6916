#!/usr/bin/env bash
# Makes .venv with Windlass and known-good versions of what it needs. Does nothing if that is up to date.
# Usage: setup.sh [EXTRA]     EXTRA names optional dependencies in pyproject.toml; PYTHON picks the interpreter.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
extra=${1:-}
stamp=$root/.venv/.installed-$extra
wanted="$root $(cat "$root/pyproject.toml" "$root/scripts/constraints.txt" | cksum)"
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

if ! "$root/.venv/bin/python" -m pip --version &>/dev/null; then
  python=
  for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      python=$candidate
      break
    fi
  done
  if [[ -z $python ]]; then
    echo "Error: Windlass needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
    exit 2
  fi
  "$python" -m venv "$root/.venv"
fi

echo "Installing Windlass into $root/.venv. The first time takes a few minutes." >&2
cd "$root"
index=$(scripts/torch_index.sh)
if [[ -n $index ]]; then
  echo "Taking torch from $index. For PyPI's build instead, set WINDLASS_TORCH=default." >&2
  .venv/bin/python -m pip install --quiet --index-url "$index" "$(grep ^torch== scripts/constraints.txt)"
fi
.venv/bin/python -m pip install --quiet --constraint scripts/constraints.txt --editable ".${extra:+[$extra]}"
echo "$wanted" >"$stamp"
