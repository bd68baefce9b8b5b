#!/usr/bin/env bash
# Builds with each compiler named, or with GCC and Clang. None may warn, and all must agree.
set -euo pipefail
cd "$(dirname "$0")/../.."

[ $# -gt 0 ] || set -- g++ clang++
mkdir -p build
for compiler in "$@"; do
  folder=build/compiler-$(basename "$compiler")
  cmake -S . -B "$folder" -DSHUNTER_WERROR=ON -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_COMPILER="$compiler" >/dev/null
  cmake --build "$folder" --parallel 2 >/dev/null
  "$folder/test_pool" >&2
  "$folder/test_kernels" | sed "s|\$| $compiler|"
done | tee build/compiler-digests
test "$(cut -d' ' -f1 build/compiler-digests | sort -u | wc -l)" -eq 1
echo "All compilers give the same bits."
