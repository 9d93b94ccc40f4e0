// Included before a kernel table, so that its x86 instructions run through SIMDe on any processor.
#pragma once

#define QWENLET_EMULATE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

// Debian's SIMDe lacks a few 512-bit conversions, so they are made from two 256-bit ones.
template <class Out, class In, class Convert> static inline Out by_halves(In in, Convert convert) {
  struct Halves {
    unsigned char bytes[2][sizeof(Out) / 2];
  } out;
  for (int i = 0; i < 2; ++i) {
    const auto half = convert(reinterpret_cast<const unsigned char*>(&in) + i * sizeof(In) / 2);
    std::memcpy(out.bytes[i], &half, sizeof half);
  }
  Out whole;
  std::memcpy(&whole, &out, sizeof whole);
  return whole;
}

template <class Vector> static inline Vector loaded(const void* from, size_t size = sizeof(Vector)) {
  Vector to{};
  std::memcpy(&to, from, size);
  return to;
}

#define _mm512_cvtepi32_ps(x) by_halves<__m512>(x, [](auto p) { return _mm256_cvtepi32_ps(loaded<__m256i>(p)); })
#define _mm512_cvtps_epi32(x) by_halves<__m512i>(x, [](auto p) { return _mm256_cvtps_epi32(loaded<__m256>(p)); })
#define _mm512_cvtph_ps(x) by_halves<__m512>(x, [](auto p) { return _mm256_cvtph_ps(loaded<__m128i>(p)); })
#define _mm512_cvtepu16_epi32(x) by_halves<__m512i>(x, [](auto p) { return _mm256_cvtepu16_epi32(loaded<__m128i>(p)); })
#define _mm512_cvtepi8_epi32(x) \
  by_halves<__m512i>(x, [](auto p) { return _mm256_cvtepi8_epi32(loaded<__m128i>(p, 8)); })
#define _mm512_extractf32x8_ps(x, half) loaded<__m256>(reinterpret_cast<const char*>(&(x)) + 32 * (half))
#define _mm256_dpwssd_avx_epi32(total, a, b) _mm256_add_epi32(total, _mm256_madd_epi16(a, b))
// Its alias for _mm512_madd_epi16 takes four arguments by mistake.
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32(total, a, b) _mm512_add_epi32(total, simde_mm512_madd_epi16(a, b))
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
