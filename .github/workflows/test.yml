name: Test

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { stack: newest, python: "3.12" }
          - { stack: oldest, python: "3.11" }
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/ci.sh ${{ matrix.stack }}
        env:
          UV_NO_CACHE: "1" # a second copy of torch's CUDA libraries would fill the runner's disk

  workflows:
    runs-on: ubuntu-latest # it has conda
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
      - run: scripts/ci.sh workflows
