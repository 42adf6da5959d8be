name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # weekly, on the newest pi
  workflow_dispatch:
    inputs:
      pi:
        description: The version or npm tag of pi to test
        default: latest

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # a test runs an earlier pmd from the history
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.9
            3.15
      - uses: actions/setup-node@v5
        with:
          node-version-file: .node-version
          check-latest: true
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y ripgrep fd-find
      - if: runner.os == 'macOS'
        run: brew install ripgrep fd
      - run: make test-all
        env:
          PMD_TEST_PI: ${{ github.event_name == 'schedule' && 'latest' || inputs.pi }}
