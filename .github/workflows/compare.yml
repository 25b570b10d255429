# Measures a pull request against its base, and posts the comparison as the job's summary. Slower rows do not fail it.
name: Compare

on:
  pull_request:
    paths: [kernels/**, fastrnn_bench/**, configs/nightly.toml]

permissions:
  contents: read

concurrency:
  group: compare-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    # This runs the pull request's code on a self-hosted runner, so forks are left out.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2 # HEAD is the pull request merged into its base, which is the first parent
          persist-credentials: false
      - name: Measure both commits in turn
        run: >-
          scripts/bench.sh compare --commits HEAD^ HEAD --config configs/nightly.toml --device cuda
          --summary "$GITHUB_STEP_SUMMARY"
