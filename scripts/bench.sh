#!/usr/bin/env bash
# Runs `bench` with the given arguments, after setting up .venv if need be. NIGHTLY_PYTHON can replace .venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

[ -z "${NIGHTLY_PYTHON:-}" ] || exec "$NIGHTLY_PYTHON" -m fastrnn_bench "$@"
"$root/scripts/setup.sh"
exec "$root/.venv/bin/bench" "$@"
