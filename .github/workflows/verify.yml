# Downloads the real 0.8B and checks it on every system, with the base install. The run's summary has the reports.
name: verify

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  verify:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash  # with pipefail, so a failed check fails the job
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install .
      - run: qwenlet info 0.8b --verify | tee report.txt
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}  # optional: the Hub limits downloads by address, and runners share theirs
      - run: sed 's/^/    /' report.txt >> "$GITHUB_STEP_SUMMARY"
        if: ${{ !cancelled() && hashFiles('report.txt') != '' }}
