# Every job calls a make target, so it can be repeated in a checkout. CONTRIBUTING.md lists them.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
    paths-ignore: ["docs/**", "**.md"]
  pull_request:
    paths-ignore: ["docs/**", "**.md"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11", cache: pip, cache-dependency-path: constraints.txt }
      - run: make check

  cpu:
    name: cpu (${{ matrix.make }})
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { make: test PART=1/2, packages: redis-server }
          - { make: test PART=2/2, packages: redis-server }
          - { make: test-slow PART=1/3, packages: redis-server }
          - { make: test-slow PART=2/3, packages: redis-server }
          - { make: test-slow PART=3/3, packages: redis-server }
          - { make: test-devices DEVICE=cpu DEVICES=2 }
          - { make: test-emulated, packages: libsimde-dev g++-aarch64-linux-gnu qemu-user }
          - { make: sanitize }
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11", cache: pip, cache-dependency-path: constraints.txt }
      # The playground's tests use the Chrome that the runner's image has.
      - if: matrix.packages
        run: sudo apt-get update -qq && sudo apt-get install -qq ${{ matrix.packages }}
      - run: make ${{ matrix.make }}

  # A job for a runner that does not exist would wait for a day, so a variable of the repository
  # turns each kind on. Code from forks never runs on them.
  cuda:
    name: cuda x${{ matrix.devices }} (${{ matrix.make }})
    needs: check
    if: vars.CUDA_RUNNERS == 'true' && !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, "cuda-${{ matrix.devices }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { devices: 1, make: test-gpu PART=1/2 }
          - { devices: 1, make: test-gpu PART=2/2 }
          - { devices: 1, make: test-devices }
          - { devices: 2, make: test-devices }
          - { devices: 4, make: test-devices }
          - { devices: 16, make: test-devices PART=1/2 }
          - { devices: 16, make: test-devices PART=2/2 }
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: make .venv/.dev
      - run: make ${{ matrix.make }} DEVICE=cuda DEVICES=${{ matrix.devices }}

  npu:
    name: npu x${{ matrix.devices }} (${{ matrix.part }})
    needs: check
    if: vars.NPU_RUNNERS == 'true' && !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, "npu-${{ matrix.devices }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { devices: 1, part: 1/1 }
          - { devices: 2, part: 1/1 }
          - { devices: 4, part: 1/1 }
          - { devices: 16, part: 1/2 }
          - { devices: 16, part: 2/2 }
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: make .venv/.dev && .venv/bin/pip install --constraint constraints.txt torch-npu
      - run: make test-devices DEVICE=npu DEVICES=${{ matrix.devices }} PART=${{ matrix.part }}

  wheels:
    needs: cpu
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with: { name: "wheels-${{ matrix.runner }}", path: dist/*.whl }
