#!/usr/bin/env bash
# Runs `bench nightly` on configs/nightly.toml, with the given arguments. docs/regressions.md describes the variables.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bench=$root/scripts/bench.sh
out=${NIGHTLY_OUT:-$root/nightly}

# If the installation fails, the last night's verdict must not stand.
mkdir -p "$out"
rm -f "$out/report.html"
echo "## ERROR: the nightly job did not start. See its log." >"$out/summary.md"
"$bench" --version >&2 # any installing happens here, in plain view

options=(--config "${NIGHTLY_CONFIG:-$root/configs/nightly.toml}" --out "$out")
[ -z "${NIGHTLY_HISTORY:-}" ] || options+=(--history "$NIGHTLY_HISTORY")
[ -z "${NIGHTLY_THRESHOLD:-}" ] || options+=(--threshold "$NIGHTLY_THRESHOLD")
[ -z "${NIGHTLY_RULES:-}" ] || options+=(--rules "$NIGHTLY_RULES")
[ -z "${NIGHTLY_ACCEPT:-}" ] || options+=(--accept "$NIGHTLY_ACCEPT")
[ -z "${NIGHTLY_ACCEPT_ONLY:-}" ] || options+=(--only "$NIGHTLY_ACCEPT_ONLY")

if ! "$bench" list --device cuda >/dev/null 2>&1; then
  echo "No GPU found: measuring eager times on the CPU." >&2
  options+=(--launch eager --precision fp32)
  [ -n "${NIGHTLY_CONFIG:-}" ] || options+=(--seq-len 20 --batch 8 --input-size 64 --hidden-size 64)
fi

exec "$bench" nightly "${options[@]}" "$@"
