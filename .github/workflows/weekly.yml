# Tries the latest releases of torch, Triton and every other dependency, as a new user would get them.
# Once it passes on a new torch or Triton, raise the pins in scripts/ci.sh.
name: Weekly

on:
  schedule:
    - cron: "43 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  latest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: scripts/ci.sh latest
        env:
          UV_NO_CACHE: "1" # a second copy of torch's CUDA libraries would fill the runner's disk
