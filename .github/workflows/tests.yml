# Runs every check on Linux. On Windows and macOS it runs the tests of what differs between systems, and the engine's:
# the rest need Debian's tools, Triton or a terminal.
name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:  # as root on Debian, scripts/test installs Chromium, qemu and the compilers by itself
      image: python:3.11-bookworm
      options: --init --shm-size 4g
    env:
      PIP_NO_CACHE_DIR: "1"  # PyTorch would take its space twice
    steps:
      - uses: actions/checkout@v6
      - run: scripts/test

  others:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - run: git config --global core.autocrlf false  # the tests' files must keep their bytes
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install . pytest hypothesis
      - run: python -m pytest tests/platforms/test_anywhere.py
      - run: python -m pytest tests/engine tests/cache -k "not torch and not mlx and not attention"
      - run: python -m pytest tests/backends/test_mlx_backend.py
        if: runner.os == 'macOS'
