name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept whatever fails in this run, for this reason
        required: false
      only:
        description: Accept only the failures that match this pattern, such as "triton, phase=train"
        required: false

permissions:
  contents: write # for the branch bench-history

concurrency: nightly # one at a time, for the card and for the history

jobs:
  gate:
    if: github.ref_name == github.event.repository.default_branch || github.event_name == 'schedule'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # the gate measures the last good commit, and lists those since
      - name: Measure and gate
        run: scripts/nightly.sh --device cuda --branch bench-history --summary "$GITHUB_STEP_SUMMARY"
        env:
          NIGHTLY_OUT: ${{ runner.temp }}/nightly
          NIGHTLY_ACCEPT: ${{ inputs.accept }}
          NIGHTLY_ACCEPT_ONLY: ${{ inputs.only }}
      - name: Upload the report and the run
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: nightly-report
          path: |
            ${{ runner.temp }}/nightly/report.html
            ${{ runner.temp }}/nightly/runs/

  gpu-tests:
    needs: gate # the tests must not share the GPU with the measurements
    if: ${{ !cancelled() }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
      - run: scripts/setup.sh dev
      - name: Check that torch sees the GPU, since every test would be skipped without one
        run: .venv/bin/python -c 'import torch; print(torch.cuda.get_device_name())'
      - name: Run the tests that need a GPU
        run: .venv/bin/pytest --quiet -m gpu
      - name: Run the other tests of the kernels on the GPU
        if: ${{ !cancelled() }}
        run: .venv/bin/pytest --quiet -m "not gpu" tests/kernels
