#!/usr/bin/env bash
# Measures configs/nightly.toml, gates it against the history, adds it there and writes the report.
# Arguments go to `bench run`. docs/regressions.md describes the variables. The exit status is the gate's.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

out=${NIGHTLY_OUT:-$root/nightly}
history=${NIGHTLY_HISTORY:-$out/history}
policy=(--threshold "${NIGHTLY_THRESHOLD:-5%}")
[ -z "${NIGHTLY_RULES:-}" ] || policy+=(--rules "$NIGHTLY_RULES")
name=$(date -u +%Y%m%d-%H%M%S)-$$
run=$out/runs/$name

bench() {
  if [ -n "${NIGHTLY_PYTHON:-}" ]; then
    "$NIGHTLY_PYTHON" -m fastrnn_bench "$@"
  else
    "$root/scripts/bench.sh" "$@"
  fi
}

mkdir -p "$out"
rm -f "$out/report.html"
echo "## ERROR: the nightly job stopped before its verdict. See its log." >"$out/summary.md"
bench --version >&2 # any installing happens here, in plain view

options=(--config "${NIGHTLY_CONFIG:-$root/configs/nightly.toml}")
if ! bench list --device cuda >/dev/null 2>&1; then
  if grep -rqs --include=results.csv ',graph,' "$history"; then
    echo "## ERROR: no GPU was found, but the history is of a GPU." | tee "$out/summary.md" >&2
    exit 3
  fi
  echo "No GPU found: measuring eager times on the CPU." >&2
  options+=(--launch eager --precision fp32)
  [ -n "${NIGHTLY_CONFIG:-}" ] || options+=(--seq-len 20 --batch 8 --input-size 64 --hidden-size 64)
fi

# A run with faulty rows exits with 1, and those are for the gate to judge. An unfinished one is no night at all.
status=0
bench run "${options[@]}" "$@" --out "$run" || status=$?
grep -qs '"complete": true' "$run/run.json" || exit "$((status ? status : 2))"

options=("${policy[@]}" --confirm --allow-empty-history --summary "$out/summary.md")
[ -z "${NIGHTLY_ACCEPT:-}" ] || options+=(--accept "$NIGHTLY_ACCEPT")
[ -z "${NIGHTLY_ACCEPT_ONLY:-}" ] || options+=(--only "$NIGHTLY_ACCEPT_ONLY")
status=0
bench gate "$run" --history "$history" "${options[@]}" || status=$?

# A failing night joins the history too: the gate does not let it become the norm. It arrives whole or not at all.
mkdir -p "$history/.$name"
for file in results.csv run.json confirmations.csv comparisons.csv; do
  [ ! -e "$run/$file" ] || cp "$run/$file" "$history/.$name/"
done
mv "$history/.$name" "$history/$name"

bench report "$history" "${policy[@]}" --out "$out/report.html"
exit "$status"
