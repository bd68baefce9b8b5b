#include "kernels/dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace shunter {

namespace tables {
extern const Kernels portable, avx2, avxvnni, avx512vnni, neon, i8mm;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the registers, but not every compiler's knows
  // every feature.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avxvnni = avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1u << 4);
  bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#ifdef SHUNTER_EMULATED
  avxvnni = avx512 = avx2;
#endif
  if (avx512) found.push_back(&tables::avx512vnni);
  if (avxvnni) found.push_back(&tables::avxvnni);
  if (avx2) found.push_back(&tables::avx2);
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDotProduct = 1ul << 20;  // HWCAP_ASIMDDP, which old headers lack.
  constexpr unsigned long kI8mm = 1ul << 13;        // HWCAP2_I8MM
  const bool neon = getauxval(AT_HWCAP) & kDotProduct;
  if (neon && getauxval(AT_HWCAP2) & kI8mm) found.push_back(&tables::i8mm);
  if (neon) found.push_back(&tables::neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&tables::neon);
#endif
  found.push_back(&tables::portable);
  return found;
}

}  // namespace shunter
