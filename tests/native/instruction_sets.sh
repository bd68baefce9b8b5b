#!/usr/bin/env bash
# From an x86-64 machine: AVX-512 and AVX-VNNI through SIMDe, and NEON and i8mm under qemu, from
# GCC and from Clang, which is what Apple's processors get. All must agree.
set -euo pipefail
cd "$(dirname "$0")/../.."

build() { # folder, options
  cmake -S . -B "$1" -DSHUNTER_WERROR=ON "${@:2}" >/dev/null
  cmake --build "$1" --target test_kernels --parallel 2 >/dev/null
}

build build/emulated -DSHUNTER_EMULATED=ON -DCMAKE_CXX_FLAGS=-Og
arm64=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_BUILD_TYPE=Release
  -DCMAKE_EXE_LINKER_FLAGS=-static)
build build/arm64 "${arm64[@]}" -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
build build/arm64-clang "${arm64[@]}" -DCMAKE_CXX_COMPILER=clang++ \
  -DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu
{
  build/emulated/test_kernels
  qemu-aarch64 -cpu max build/arm64/test_kernels
  qemu-aarch64 -cpu max build/arm64-clang/test_kernels
} | tee build/digests
test "$(wc -l <build/digests)" = 10
test "$(cut -d' ' -f1 build/digests | sort -u | wc -l)" = 1
echo "All instruction sets give the same bits."
