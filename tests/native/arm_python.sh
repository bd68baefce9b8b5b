#!/usr/bin/env bash
# From an x86-64 machine: all of Shunter for ARM64, with its own Python and NumPy, under qemu.
# It must give the recorded bits, and continue prompts from a cache folder that this machine wrote.
set -euo pipefail
cd "$(dirname "$0")/../.."
arm=$PWD/build/arm64-python

[ -d "$arm/env" ] ||
  micromamba create --yes --quiet --prefix "$arm/env" --platform linux-aarch64 -c conda-forge python=3.11
if [ ! -d "$arm/packages" ]; then
  .venv/bin/python -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' >"$arm/requirements"
  .venv/bin/python -m pip install --quiet --target "$arm/packages" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --requirement "$arm/requirements" nanobind pytest hypothesis
fi
cat >"$arm/python" <<END
#!/bin/sh
PYTHONPATH="$arm/src:$arm/packages" exec qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu \\
  "$arm/env/bin/python" "\$@"
END
chmod +x "$arm/python"

cmake -S . -B "$arm/native" -DSKBUILD=2 -DCMAKE_CXX_FLAGS=-Og -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CROSSCOMPILING_EMULATOR=env -DPython_EXECUTABLE="$arm/python" \
  -DPython_INCLUDE_DIR="$arm/env/include/python3.11" -Dnanobind_DIR="$arm/packages/nanobind/cmake" >/dev/null
cmake --build "$arm/native" --parallel 2 >/dev/null
rm -rf "$arm/src"
cp -r src "$arm/src"
cmake --install "$arm/native" --prefix "$arm/src" >/dev/null

"$arm/python" -m pytest --quiet tests/test_arithmetic.py
OTHER_PYTHON=$arm/python OTHER_ISA=neon .venv/bin/pytest --quiet tests/disk/test_portability.py
