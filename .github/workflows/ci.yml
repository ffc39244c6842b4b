name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # .ci/run takes the guest's kernel and Chromium from Debian, under names that Ubuntu lacks.
    container:
      image: debian:12
      options: --init # reaps the processes that the tests orphan
    steps:
      - name: Install Python and a C compiler
        run: |
          apt-get update -qq
          DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
            ca-certificates e2fsprogs gcc git libc6-dev python3-dev python3-venv xz-utils
      - uses: actions/checkout@v4
      - name: Install micromamba, which fetches llama.cpp's tools
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - name: Keep SmolLM2 between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: smollm2-135m
      - run: .ci/run
