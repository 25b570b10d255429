#!/usr/bin/env bash
# Runs ruff, mypy and every test that is not marked slow.
# With pytest options, such as `-m slow` or `-k gate`, it runs only the tests that they select.
# It sets up and uses .venv, unless TEST_VENV names another environment that has the project's dev extra.
set -euo pipefail
[ -z "${TEST_VENV:-}" ] || TEST_VENV=$(cd "$TEST_VENV" && pwd)
cd "$(dirname "${BASH_SOURCE[0]}")/.."

[ -n "${TEST_VENV:-}" ] || scripts/setup.sh dev
PATH=${TEST_VENV:-$PWD/.venv}/bin:$PATH

mypy_process=
if [ $# -eq 0 ]; then
  ruff check .
  ruff format --check .
  mypy & # it uses one core, so the tests start beside it
  mypy_process=$!
fi

export OMP_NUM_THREADS=1
options=(--quiet -m "not slow")
# Tests that share a GPU would disturb each other's times and memory, so only CPU runs are parallel.
nvidia-smi --list-gpus >/dev/null 2>&1 || options+=(--numprocesses auto --maxprocesses 8 --dist worksteal)

# Triton chooses its interpreter when it is imported, so the interpreted tests need a pytest run of their own.
compiled=0 interpreted=0
env -u TRITON_INTERPRET pytest "${options[@]}" "$@" || compiled=$?
echo "Under Triton's interpreter:"
TRITON_INTERPRET=1 pytest "${options[@]}" "$@" tests/kernels \
  tests/compatibility/test_modules.py::test_pickled_modules_load || interpreted=$?

if [ -n "$mypy_process" ] && ! wait "$mypy_process"; then
  echo "Error: mypy failed. Its messages are above." >&2
  exit 1
fi

# pytest exits with 5 when it selects no test. That is fine for one of the two runs.
case "$compiled,$interpreted" in
  0,0 | 0,5 | 5,0) exit 0 ;;
  *) exit 1 ;;
esac
