// Asks the processor which tables of kernels it can run.
#include <vector>

#include "kernels/kernels.h"

#if defined(__x86_64__) || defined(_M_X64)
#define QWENLET_X86
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace qwenlet {

extern const Kernels kernels_portable, kernels_avx2, kernels_avxvnni, kernels_avx512;
extern const Kernels kernels_neon, kernels_dotprod, kernels_i8mm;

namespace {

#ifdef QWENLET_X86

struct Registers {
  unsigned eax, ebx, ecx, edx;
};

#ifdef _MSC_VER
Registers cpuid(int leaf, int subleaf) {
  int r[4];
  __cpuidex(r, leaf, subleaf);
  return {unsigned(r[0]), unsigned(r[1]), unsigned(r[2]), unsigned(r[3])};
}
unsigned saved_by_system() { return static_cast<unsigned>(_xgetbv(0)); }
#else
Registers cpuid(int leaf, int subleaf) {
  Registers r;
  __cpuid_count(leaf, subleaf, r.eax, r.ebx, r.ecx, r.edx);
  return r;
}
unsigned saved_by_system() {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

bool has(unsigned value, unsigned bits) { return (value & bits) == bits; }

std::vector<const Kernels*> detect_simd() {
  constexpr unsigned kFmaXsaveAvxF16c = 1u << 12 | 1u << 27 | 1u << 28 | 1u << 29;
  constexpr unsigned kAvx512FDqBwVl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
  if (cpuid(0, 0).eax < 7 || !has(cpuid(1, 0).ecx, kFmaXsaveAvxF16c)) return {};
  const Registers features = cpuid(7, 0);
  if (!has(saved_by_system(), 0x6) || !has(features.ebx, 1u << 5)) return {};
  std::vector<const Kernels*> found;
  if (has(saved_by_system(), 0xe6) && has(features.ebx, kAvx512FDqBwVl) && has(features.ecx, 1u << 11))
    found.push_back(&kernels_avx512);
#ifdef QWENLET_HAS_AVXVNNI
  if (features.eax >= 1 && has(cpuid(7, 1).eax, 1u << 4)) found.push_back(&kernels_avxvnni);
#endif
  found.push_back(&kernels_avx2);
  return found;
}

#elif defined(__aarch64__)

#if defined(__linux__)  // Android too
bool has_dotprod() { return getauxval(AT_HWCAP) & 1u << 20; }
bool has_i8mm() { return getauxval(AT_HWCAP2) & 1u << 13; }
#elif defined(__APPLE__)
bool has_dotprod() { return true; }
bool has_i8mm() {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present;
}
#else
bool has_dotprod() { return false; }
bool has_i8mm() { return false; }
#endif

std::vector<const Kernels*> detect_simd() {
  if (!has_dotprod()) return {&kernels_neon};
  if (!has_i8mm()) return {&kernels_dotprod, &kernels_neon};
  return {&kernels_i8mm, &kernels_dotprod, &kernels_neon};
}

#else

std::vector<const Kernels*> detect_simd() { return {}; }

#endif

}  // namespace

const Kernels* supported_kernels(int index) {
  static const std::vector<const Kernels*> simd = detect_simd();
  const auto position = static_cast<size_t>(index);
  if (position < simd.size()) return simd[position];
  return position == simd.size() ? &kernels_portable : nullptr;
}

}  // namespace qwenlet
