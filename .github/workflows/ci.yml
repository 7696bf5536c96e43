name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: sudo apt-get update && sudo apt-get install --yes clang qemu-user gcc-aarch64-linux-gnu
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
  # The common path alone: the sandbox needs Linux.
  elsewhere:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install --editable . pytest hypothesis
      - run: python -m pytest -q tests/engine tests/cli/test_portable.py tests/data/test_row_cache.py tests/arena/test_one_load.py
      - run: tiltyard demo
