# Builds a wheel for each Python and major version of CUDA, tries it, and keeps it with the run.
# It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        # The oldest toolkit of each major version that knows every supported architecture.
        cuda:
          - { toolkit: 12.8.1, torch: cu128 }
          - { toolkit: 13.0.2, torch: cu130 }
    # Its glibc is 2.28, which PyTorch's own wheels ask for.
    container: nvidia/cuda:${{ matrix.cuda.toolkit }}-devel-rockylinux8
    env:
      UV_PYTHON: ${{ matrix.python }}
      UV_TORCH_BACKEND: ${{ matrix.cuda.torch }}
    steps:
      - name: Install GCC
        run: |
          dnf install --assumeyes gcc-toolset-13-gcc-c++ git
          echo /opt/rh/gcc-toolset-13/root/usr/bin >>"$GITHUB_PATH"
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v6

      - name: Build the wheel, with the binding for the newest PyTorch
        run: |
          uv venv /tmp/newest
          uv pip install --python /tmp/newest torch
          PYTHON=/tmp/newest/bin/python scripts/wheel
          rm -rf /tmp/newest build

      - name: Run it in a new environment with no toolkit, before and after an upgrade of PyTorch
        run: |
          rm -rf /usr/local/cuda*
          uv venv /tmp/user
          uv pip install --python /tmp/user 'torch==2.11.*' dist/*.whl
          /tmp/user/bin/python -m tileformer
          uv pip install --python /tmp/user --upgrade-package torch torch
          /tmp/user/bin/python -m tileformer

      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.cuda.torch }}
          path: dist/*.whl
          if-no-files-found: error
