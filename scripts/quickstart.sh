#!/usr/bin/env bash
# Installs Windlass into .venv and teaches a small model to answer sums.   Usage: quickstart.sh [key=value ...]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/windlass" recipe=quickstart "$@"
