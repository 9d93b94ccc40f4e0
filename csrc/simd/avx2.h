// AVX2 with FMA and F16C (Haswell, Zen), and with AVX-VNNI (Alder Lake onwards) where QWENLET_VNNI is set.
#pragma once

#include "simd/x86.h"

namespace qwenlet {
namespace {

constexpr int kLanes = 8, kAccumulators = 12;

struct F {
  __m256 v;
};
struct I {
  __m256i v;
};

inline F splat(float x) { return {_mm256_set1_ps(x)}; }
inline F load(const float* p) { return {_mm256_loadu_ps(p)}; }
inline F load_half(const void* p) { return {_mm256_cvtph_ps(load_128(p))}; }
inline void store(float* p, F x) { _mm256_storeu_ps(p, x.v); }
inline F operator+(F a, F b) { return {_mm256_add_ps(a.v, b.v)}; }
inline F operator-(F a, F b) { return {_mm256_sub_ps(a.v, b.v)}; }
inline F operator*(F a, F b) { return {_mm256_mul_ps(a.v, b.v)}; }
inline F operator/(F a, F b) { return {_mm256_div_ps(a.v, b.v)}; }
inline F mul_add(F a, F b, F c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
inline F fused_mul_add(F a, F b, F c) { return mul_add(a, b, c); }
inline F max(F a, F b) { return {_mm256_max_ps(a.v, b.v)}; }
inline F min(F a, F b) { return {_mm256_min_ps(a.v, b.v)}; }
inline float sum_of(F x) { return sum_of(x.v); }
inline float max_of(F x) { return max_of(x.v); }

inline I splat_word(uint32_t x) { return {_mm256_set1_epi32(static_cast<int>(x))}; }
inline I load_words(const void* p) { return {load_256(p)}; }
inline I widen_u16(const void* p) { return {_mm256_cvtepu16_epi32(load_128(p))}; }
inline I widen_i8(const void* p) { return {_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_as<int64_t>(p)))}; }
inline void store_words(void* p, I x) { _mm256_storeu_si256(static_cast<__m256i*>(p), x.v); }
inline void store_i8(void* p, I x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(x.v), _mm256_extracti128_si256(x.v, 1));
  const int64_t bytes = _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
  std::memcpy(p, &bytes, sizeof bytes);
}
inline I operator+(I a, I b) { return {_mm256_add_epi32(a.v, b.v)}; }
inline I operator*(I a, I b) { return {_mm256_mullo_epi32(a.v, b.v)}; }
inline I operator&(I a, I b) { return {_mm256_and_si256(a.v, b.v)}; }
inline I operator|(I a, I b) { return {_mm256_or_si256(a.v, b.v)}; }
inline I operator^(I a, I b) { return {_mm256_xor_si256(a.v, b.v)}; }
inline I shift_left(I x, int bits) { return {_mm256_slli_epi32(x.v, bits)}; }
inline I shift_right(I x, int bits) { return {_mm256_srli_epi32(x.v, bits)}; }
inline I look_up(const uint8_t* table, I bytes) {
  return {_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), bytes.v)};
}

inline F to_float(I x) { return {_mm256_cvtepi32_ps(x.v)}; }
inline I to_nearest(F x) { return {_mm256_cvtps_epi32(x.v)}; }
inline F as_float(I x) { return {_mm256_castsi256_ps(x.v)}; }
inline I as_words(F x) { return {_mm256_castps_si256(x.v)}; }

#ifdef QWENLET_VNNI

constexpr int kByteOffset = 128;
constexpr bool kFastPairs = true, kFastBytes = true;

inline I add_pair_products(I total, I a, I b) { return {_mm256_dpwssd_avx_epi32(total.v, a.v, b.v)}; }

template <int kBits> struct Dot {
  I total;
  void add(I weights, I activations, int, int) { total.v = _mm256_dpbusd_avx_epi32(total.v, weights.v, activations.v); }
};

#else

#define QWENLET_AVX2_ALONE

constexpr int kByteOffset = 0;
constexpr bool kFastPairs = true, kFastBytes = false;

inline F swap_neighbours(F x) { return {_mm256_permute_ps(x.v, 0xb1)}; }

// Each 16-bit half of x times that of `fraction`, over 2^15, to the nearest.
inline I times_fraction(I x, I fraction) { return {_mm256_mulhrs_epi16(x.v, fraction.v)}; }

// One signed byte of every word, in both of its halves.
inline I byte_in_both_halves(I x, int byte) {
  const __m256i places =
      _mm256_setr_epi32(0, 0x04040404, 0x08080808, 0x0c0c0c0c, 0, 0x04040404, 0x08080808, 0x0c0c0c0c);
  return {_mm256_srai_epi16(_mm256_shuffle_epi8(x.v, (I{places} + splat_word(0x01010101u * byte)).v), 8)};
}

// For each 16-bit half: its low byte moved to the high one, and its high byte moved down with its sign.
inline I raise_low_bytes(I x) { return {_mm256_slli_epi16(x.v, 8)}; }
inline I lower_high_bytes(I x) { return {_mm256_srai_epi16(x.v, 8)}; }

// Stores the lanes in 16 bits, each four in the order 0, 2, 1, 3.
inline void store_crossed_shorts(void* p, I x) {
  const __m256i crossed = _mm256_shuffle_epi32(x.v, 0xd8);
  _mm_storeu_si128(static_cast<__m128i*>(p),
                   _mm_packs_epi32(_mm256_castsi256_si128(crossed), _mm256_extracti128_si256(crossed, 1)));
}

// Integer sums may be reordered, and GCC would do all of a tile's products first and keep them on the stack.
// It takes and returns a value: given a reference to a member, GCC stores and reloads it at every step.
inline __m256i settled(__m256i sum) {
#if defined(__GNUC__) && !defined(QWENLET_EMULATE)
  __asm__ volatile("" : "+x"(sum));
#endif
  return sum;
}

inline I pair_products(I a, I b) { return {settled(_mm256_madd_epi16(a.v, b.v))}; }
inline I add_pair_products(I total, I a, I b) {
  return {settled(_mm256_add_epi32(total.v, _mm256_madd_epi16(a.v, b.v)))};
}

// The sums of two neighbouring products, in 16 bits. The weights are unsigned.
inline __m256i byte_pair_products(I weights, I activations) { return _mm256_maddubs_epi16(weights.v, activations.v); }
inline I add_shorts(I a, I b) { return {settled(_mm256_add_epi16(a.v, b.v))}; }

template <int kBits> struct Dot {
  // Steps whose pair sums fit 16 bits together: 8 x 2 x 15 x 127, 4 x 2 x 31 x 127, 2 x 2 x 63 x 127, 2 x 128 x 127.
  static constexpr int kRun = kBits == 8 ? 1 : 128 >> kBits;
  I total;
  __m256i shorts = _mm256_setzero_si256();

  void add(I weights, I activations, int step, int num_steps) {
    if constexpr (kBits == 8) {  // vpmaddubsw wants one side unsigned, so the signs move to the other
      activations.v = _mm256_sign_epi8(activations.v, weights.v);
      weights.v = _mm256_abs_epi8(weights.v);
    }
    const __m256i pairs = byte_pair_products(weights, activations);
    const __m256i sums = settled(step % kRun == 0 ? pairs : _mm256_add_epi16(shorts, pairs));
    if (step % kRun == kRun - 1 || step == num_steps - 1) {
      total.v = add_pair_products(total, {sums}, splat_word(0x00010001)).v;
    } else {
      shorts = sums;
    }
  }
};

#endif

}  // namespace
}  // namespace qwenlet
