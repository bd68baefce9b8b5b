#!/usr/bin/env bash
# From an x86-64 machine: AVX-512 and AVX-VNNI through SIMDe, and NEON under qemu. All must agree.
set -euo pipefail
cd "$(dirname "$0")/../.."

build() { # folder, options
  cmake -S . -B "$1" -DSHUNTER_WERROR=ON "${@:2}" >/dev/null
  cmake --build "$1" --target test_kernels --parallel 2 >/dev/null
}

build build/emulated -DSHUNTER_EMULATED=ON -DCMAKE_CXX_FLAGS=-Og
build build/arm64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
{
  build/emulated/test_kernels
  qemu-aarch64 -cpu max build/arm64/test_kernels
} | tee build/digests
test "$(wc -l <build/digests)" = 6
test "$(cut -d' ' -f1 build/digests | sort -u | wc -l)" = 1
echo "All instruction sets give the same bits."
