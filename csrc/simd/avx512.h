// AVX-512 with VNNI: Intel Ice Lake and AMD Zen 4 onwards.
#pragma once

#include "simd/x86.h"

namespace qwenlet {
namespace {

constexpr int kLanes = 16, kAccumulators = 24, kByteOffset = 128;

struct F {
  __m512 v;
};
struct I {
  __m512i v;
};

inline F splat(float x) { return {_mm512_set1_ps(x)}; }
inline F load(const float* p) { return {_mm512_loadu_ps(p)}; }
inline F load_half(const void* p) { return {_mm512_cvtph_ps(load_256(p))}; }
inline void store(float* p, F x) { _mm512_storeu_ps(p, x.v); }
inline F operator+(F a, F b) { return {_mm512_add_ps(a.v, b.v)}; }
inline F operator-(F a, F b) { return {_mm512_sub_ps(a.v, b.v)}; }
inline F operator*(F a, F b) { return {_mm512_mul_ps(a.v, b.v)}; }
inline F operator/(F a, F b) { return {_mm512_div_ps(a.v, b.v)}; }
inline F mul_add(F a, F b, F c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
inline F fused_mul_add(F a, F b, F c) { return mul_add(a, b, c); }
inline F max(F a, F b) { return {_mm512_max_ps(a.v, b.v)}; }
inline F min(F a, F b) { return {_mm512_min_ps(a.v, b.v)}; }
inline float sum_of(F x) { return sum_of(_mm256_add_ps(_mm512_castps512_ps256(x.v), _mm512_extractf32x8_ps(x.v, 1))); }
inline float max_of(F x) { return max_of(_mm256_max_ps(_mm512_castps512_ps256(x.v), _mm512_extractf32x8_ps(x.v, 1))); }

inline I splat_word(uint32_t x) { return {_mm512_set1_epi32(static_cast<int>(x))}; }
inline I load_words(const void* p) { return {_mm512_loadu_si512(p)}; }
inline I widen_u16(const void* p) { return {_mm512_cvtepu16_epi32(load_256(p))}; }
inline I widen_i8(const void* p) { return {_mm512_cvtepi8_epi32(load_128(p))}; }
inline void store_words(void* p, I x) { _mm512_storeu_si512(p, x.v); }
inline void store_i8(void* p, I x) { _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(x.v)); }
inline I operator+(I a, I b) { return {_mm512_add_epi32(a.v, b.v)}; }
inline I operator*(I a, I b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
inline I operator&(I a, I b) { return {_mm512_and_si512(a.v, b.v)}; }
inline I operator|(I a, I b) { return {_mm512_or_si512(a.v, b.v)}; }
inline I operator^(I a, I b) { return {_mm512_xor_si512(a.v, b.v)}; }
inline I shift_left(I x, int bits) { return {_mm512_sllv_epi32(x.v, _mm512_set1_epi32(bits))}; }
inline I shift_right(I x, int bits) { return {_mm512_srlv_epi32(x.v, _mm512_set1_epi32(bits))}; }
inline I look_up(const uint8_t* table, I bytes) {
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), bytes.v)};
}

inline F to_float(I x) { return {_mm512_cvtepi32_ps(x.v)}; }
inline I to_nearest(F x) { return {_mm512_cvtps_epi32(x.v)}; }
inline F as_float(I x) { return {_mm512_castsi512_ps(x.v)}; }
inline I as_words(F x) { return {_mm512_castps_si512(x.v)}; }

constexpr bool kFastPairs = true, kFastBytes = true;

// Given the intrinsics, GCC copies a tile's sums from register to register, and then runs out of them.
#if defined(__GNUC__) && !defined(__clang__) && !defined(QWENLET_EMULATE)
inline __m512i add_dots_of_pairs(__m512i total, __m512i a, __m512i b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}
inline __m512i add_dots_of_bytes(__m512i total, __m512i a, __m512i b) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}
#else
inline __m512i add_dots_of_pairs(__m512i total, __m512i a, __m512i b) { return _mm512_dpwssd_epi32(total, a, b); }
inline __m512i add_dots_of_bytes(__m512i total, __m512i a, __m512i b) { return _mm512_dpbusd_epi32(total, a, b); }
#endif

inline I add_pair_products(I total, I a, I b) { return {add_dots_of_pairs(total.v, a.v, b.v)}; }

template <int kBits> struct Dot {
  I total;
  void add(I weights, I activations, int, int) { total.v = add_dots_of_bytes(total.v, weights.v, activations.v); }
};

}  // namespace
}  // namespace qwenlet
