#!/usr/bin/env bash
# Tests the project on the versions of torch and Triton that it supports, each in a temporary environment.
# Usage: scripts/ci.sh [STACK]...   The default is `workflows newest oldest`. PYTHON picks the interpreter.
#
#   workflows    actionlint on the workflows, also that in the docs, and shellcheck. It needs micromamba or conda
#   newest       the pinned newest versions: scripts/test.sh, and then the slow tests
#   oldest       the oldest versions that pyproject.toml allows: mypy and a quick subset of the tests
#   latest       as newest, on whatever has been released by now
#   every-torch  each minor release of torch from the oldest to the newest: the tests of capture and its guards
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

newest=(torch==2.16.0 triton==3.9.0)
oldest=(torch==2.11.0 triton==3.6.0 "numpy<2.4") # the interpreter of this Triton fails on a newer NumPy
every_torch=(2.11 2.12 2.13 2.14 2.15 2.16)

[ $# -gt 0 ] || set -- workflows newest oldest
for stack in "$@"; do
  if [[ ! $stack =~ ^(workflows|newest|oldest|latest|every-torch)$ ]]; then
    echo "Error: unknown stack '$stack'. Choose from workflows, newest, oldest, latest and every-torch." >&2
    exit 2
  fi
done

python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export TEST_VENV=$scratch/venv OMP_NUM_THREADS=1

# An environment takes about 6 GB, and a GitHub runner has 14 GB free, so each one replaces the one before.
install() {
  if ! command -v uv >/dev/null; then
    "$python" -m venv "$scratch/uv"
    "$scratch/uv/bin/pip" install --quiet --disable-pip-version-check uv
    PATH=$PATH:$scratch/uv/bin
  fi
  rm -rf "$TEST_VENV"
  uv venv --quiet --python "$python" "$TEST_VENV"
  uv pip install --quiet --compile-bytecode --python "$TEST_VENV" --editable ".[dev]" "$@"
  uv pip freeze --quiet --python "$TEST_VENV" | grep -E '^(torch|triton)=='
}

# actionlint passes each step's commands to shellcheck, if that is on the path.
lint_workflows() {
  local conda tools=$scratch/linters
  if ! conda=$(command -v micromamba || command -v conda); then
    echo "Error: the stack workflows needs micromamba or conda, to install actionlint. Or name only other stacks." >&2
    exit 2
  fi
  "$conda" create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge actionlint shellcheck
  awk '/^```/ { inside = ($0 == "```yaml"); next } inside' docs/regressions.md >"$scratch/documented.yml"
  PATH=$tools/bin:$PATH actionlint -config-file .github/actionlint.yaml .github/workflows/*.yml "$scratch/documented.yml"
  "$tools/bin/shellcheck" scripts/*.sh
}

test_everything() {
  scripts/test.sh
  scripts/test.sh -m slow
}

# Runs every fifth test that is not slow, of those that the arguments select.
test_a_sample() {
  "$TEST_VENV/bin/pytest" --collect-only --quiet -m "not slow" "$@" | grep :: | awk 'NR % 5 == 0' >"$scratch/sample"
  "$TEST_VENV/bin/pytest" --quiet --numprocesses 2 "@$scratch/sample"
}

# The tests of stored files, of private torch and Triton names, and of compilation depend most on the versions.
test_a_subset() {
  local version_dependent="compat or compilation"
  "$TEST_VENV/bin/mypy"
  scripts/test.sh -k "$version_dependent"
  test_a_sample -k "not ($version_dependent)"
  TRITON_INTERPRET=1 test_a_sample -k "not ($version_dependent)" tests/kernels
}

# Capture relies on Dynamo's private names, so a release between two that work can still be wrong.
test_capture_on_every_torch() {
  local version failed=()
  for version in "${every_torch[@]}"; do
    install "torch==$version.*" "numpy<2.4"
    "$TEST_VENV/bin/pytest" --quiet --numprocesses 2 tests/kernels/compiler/frontend/test_{capture,refusals}.py ||
      failed+=("$version")
  done
  if [ ${#failed[@]} -gt 0 ]; then
    echo "Error: the tests of capture fail on torch ${failed[*]}" >&2
    exit 1
  fi
}

for stack in "$@"; do
  echo "Testing on the $stack stack, at $((SECONDS / 60)) min"
  case $stack in
    workflows)
      lint_workflows
      ;;
    newest)
      install "${newest[@]}"
      test_everything
      ;;
    oldest)
      install "${oldest[@]}"
      test_a_subset
      ;;
    latest)
      install --upgrade
      test_everything
      ;;
    every-torch)
      test_capture_on_every_torch
      ;;
  esac
done
echo "Passed in $((SECONDS / 60)) min"
