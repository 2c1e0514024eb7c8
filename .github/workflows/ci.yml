name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install nvcc
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends nvidia-cuda-toolkit
      - run: .ci/run
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  # Runs where the repository has a runner labelled "gpu" and sets the variable GPU_RUNNER to true.
  gpu:
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make test TORCH=torch ARGS="-m gpu --require-gpu"
        env:
          TORCH_POC_CUDA: "1"
