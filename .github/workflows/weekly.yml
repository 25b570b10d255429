# `latest` tries the latest releases of torch, Triton and every other dependency, as a new user would get them. Once it
# passes on a new torch or Triton, raise the pins in scripts/ci.sh, and add that torch to `every_torch` there.
# `every-torch` tests capture on each minor release of torch that we support.
name: Weekly

on:
  schedule:
    - cron: "43 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        stack: [latest, every-torch]
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: scripts/ci.sh ${{ matrix.stack }}
        env:
          UV_NO_CACHE: "1" # a second copy of torch's CUDA libraries would fill the runner's disk
