#!/usr/bin/env bash
# Tries Windlass on one device within 8 minutes, with no Ray, network, data or download, and writes one JSON file.
# Usage: hardware_check.sh [--device NAME] [--output FILE] [--wheels FOLDER] [PART ...]     See --help.
# It takes the Python that PYTHON names, or else that of .venv, or else python3. Windlass need not be installed.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python
[[ -x $python ]] || python=python3
exec "${PYTHON:-$python}" "$root/scripts/hardware_check.py" "$@"
