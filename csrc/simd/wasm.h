// WebAssembly's SIMD, which a browser translates for its processor. It is built in three ways:
//   plain    for any current browser
//   relaxed  with relaxed SIMD, whose sums of two byte products are one instruction on x86
//   dotprod  with its sums of four, where QWENLET_DOTPROD is set: one instruction on Arm, and on x86 with VNNI
// A relaxed byte product is defined only where one side has 7 bits, so wider weights go in two halves.
#pragma once

#include <wasm_simd128.h>

#include "simd/halves.h"
#include "wasm/heap.h"
#include "wasm/host.h"

namespace qwenlet {
namespace {

constexpr int kLanes = 4, kAccumulators = 12, kByteOffset = 128;
constexpr bool kFastPairs = true, kFastBytes = false;

struct F {
  v128_t v;
};
struct I {
  v128_t v;
};

// There is no such instruction. But reading ahead in order sets the processor's own prefetcher going, which the strides
// within a panel do not. Decode on a Zen 3 is 40% faster for it.
inline void prefetch(uintptr_t address) {
  if (address < heap_end) static_cast<void>(*reinterpret_cast<const volatile uint8_t*>(address));
}

inline F splat(float x) { return {wasm_f32x4_splat(x)}; }
inline F load(const float* p) { return {wasm_v128_load(p)}; }
inline void store(float* p, F x) { wasm_v128_store(p, x.v); }
inline F operator+(F a, F b) { return {wasm_f32x4_add(a.v, b.v)}; }
inline F operator-(F a, F b) { return {wasm_f32x4_sub(a.v, b.v)}; }
inline F operator*(F a, F b) { return {wasm_f32x4_mul(a.v, b.v)}; }
inline F operator/(F a, F b) { return {wasm_f32x4_div(a.v, b.v)}; }
inline F max(F a, F b) { return {wasm_f32x4_pmax(b.v, a.v)}; }
inline F min(F a, F b) { return {wasm_f32x4_pmin(b.v, a.v)}; }
inline F swap_halves(F x) { return {wasm_i32x4_shuffle(x.v, x.v, 2, 3, 0, 1)}; }
inline F swap_neighbours(F x) { return {wasm_i32x4_shuffle(x.v, x.v, 1, 0, 3, 2)}; }
inline float sum_of(F x) {
  const F pairs = x + swap_neighbours(x);
  return wasm_f32x4_extract_lane((pairs + swap_halves(pairs)).v, 0);
}
inline float max_of(F x) {
  const F pairs = max(x, swap_neighbours(x));
  return wasm_f32x4_extract_lane(max(pairs, swap_halves(pairs)).v, 0);
}

inline I splat_word(uint32_t x) { return {wasm_u32x4_splat(x)}; }
inline I load_words(const void* p) { return {wasm_v128_load(p)}; }
inline I widen_u16(const void* p) { return {wasm_u32x4_load16x4(p)}; }
inline I widen_i8(const void* p) {
  return {wasm_i32x4_extend_low_i16x8(wasm_i16x8_extend_low_i8x16(wasm_v128_load32_zero(p)))};
}
inline void store_words(void* p, I x) { wasm_v128_store(p, x.v); }
inline void store_i8(void* p, I x) {
  const v128_t shorts = wasm_i16x8_narrow_i32x4(x.v, x.v);
  wasm_v128_store32_lane(p, wasm_i8x16_narrow_i16x8(shorts, shorts), 0);
}
// Stores the lanes in 16 bits, in the order 0, 2, 1, 3.
inline void store_crossed_shorts(void* p, I x) {
  const v128_t crossed = wasm_i32x4_shuffle(x.v, x.v, 0, 2, 1, 3);
  wasm_v128_store64_lane(p, wasm_i16x8_narrow_i32x4(crossed, crossed), 0);
}
inline I operator+(I a, I b) { return {wasm_i32x4_add(a.v, b.v)}; }
inline I operator*(I a, I b) { return {wasm_i32x4_mul(a.v, b.v)}; }
inline I operator&(I a, I b) { return {wasm_v128_and(a.v, b.v)}; }
inline I operator|(I a, I b) { return {wasm_v128_or(a.v, b.v)}; }
inline I operator^(I a, I b) { return {wasm_v128_xor(a.v, b.v)}; }
inline I shift_left(I x, int bits) { return {wasm_i32x4_shl(x.v, static_cast<uint32_t>(bits))}; }
inline I shift_right(I x, int bits) { return {wasm_u32x4_shr(x.v, static_cast<uint32_t>(bits))}; }
inline I look_up(const uint8_t* table, I bytes) { return {wasm_i8x16_swizzle(wasm_v128_load(table), bytes.v)}; }
// Each 16-bit half of x times that of `fraction`, over 2^15, to the nearest.
inline I times_fraction(I x, I fraction) { return {wasm_i16x8_q15mulr_sat(x.v, fraction.v)}; }

inline F to_float(I x) { return {wasm_f32x4_convert_i32x4(x.v)}; }
inline F as_float(I x) { return {x.v}; }
inline I as_words(F x) { return {x.v}; }

// There is no conversion of halves. Moved into a float's places, their bits are too small by this factor, unless they
// are subnormal, and arithmetic on subnormal floats is slow on x86. So those are read on top of the least normal half.
inline F from_halves(I halves) {
  const I bits = shift_left(halves, 17), sign = shift_left(shift_right(halves, 15), 31);
  const I exponent = shift_right(bits, 27), rebased = shift_right(bits, 4) + splat_word(112u << 23);
  const I not_finite = I{wasm_i32x4_eq(exponent.v, wasm_i32x4_splat(31))} & splat_word(255u << 23);
  const F subnormal = as_float(rebased) + as_float(rebased) - splat(0x1p-14f);
  return as_float(as_words(min(as_float(rebased), subnormal)) | not_finite | sign);
}
inline F load_half(const void* p) { return from_halves(widen_u16(p)); }

// Integer sums may be reordered, and the compiler would do all of a tile's loads first, which a browser then spills.
inline v128_t settled(v128_t sum) {
  __asm__ volatile("" : "+r"(sum));
  return sum;
}

#ifdef __wasm_relaxed_simd__

inline F mul_add(F a, F b, F c) { return {wasm_f32x4_relaxed_madd(a.v, b.v, c.v)}; }
inline I to_nearest(F x) { return {wasm_i32x4_relaxed_trunc_f32x4(wasm_f32x4_nearest(x.v))}; }

// The sums of two neighbouring products, in 16 bits. The weights have at most 7 bits.
inline v128_t byte_pair_products(I weights, I activations) {
  return wasm_i16x8_relaxed_dot_i8x16_i7x16(activations.v, weights.v);
}

#else

inline F mul_add(F a, F b, F c) { return a * b + c; }
inline I to_nearest(F x) { return {wasm_i32x4_trunc_sat_f32x4(wasm_f32x4_nearest(x.v))}; }

inline v128_t byte_pair_products(I weights, I activations) {
  const v128_t even = wasm_i16x8_shr(wasm_i16x8_shl(activations.v, 8), 8), odd = wasm_i16x8_shr(activations.v, 8);
  return wasm_i16x8_add(wasm_i16x8_mul((weights & splat_word(0x00ff00ff)).v, even),
                        wasm_i16x8_mul(wasm_u16x8_shr(weights.v, 8), odd));
}

#endif

inline I add_shorts(I a, I b) { return {settled(wasm_i16x8_add(a.v, b.v))}; }
inline I pair_products(I a, I b) { return {settled(wasm_i32x4_dot_i16x8(a.v, b.v))}; }
inline I add_pair_products(I total, I a, I b) { return {settled((total + I{wasm_i32x4_dot_i16x8(a.v, b.v)}).v)}; }

#ifdef QWENLET_DOTPROD

template <int kBits> struct Dot {
  I total;
  v128_t words = {};

  // The products are multiplied by `factor`, which has the same number in both halves of a word.
  void add(I weights, I activations, int step, int num_steps, I factor) {
    words = settled(wasm_i32x4_relaxed_dot_i8x16_i7x16_add(activations.v, weights.v, step ? words : v128_t{}));
    if (step == num_steps - 1) total = total + I{words} * I{wasm_i32x4_shr(factor.v, 16)};
  }
  void add(I weights, I activations, int, int) {
    total.v = settled(wasm_i32x4_relaxed_dot_i8x16_i7x16_add(activations.v, weights.v, total.v));
  }
};

#else

template <int kBits> struct Dot {
  static constexpr int kRun = 128 >> kBits;  // steps whose pair sums fit 16 bits together, as in avx2.h
  I total;
  v128_t shorts = {};

  // The products are multiplied by `factor`, which has the same number in both halves of a word.
  void add(I weights, I activations, int step, int num_steps, I factor = splat_word(0x00010001)) {
    const v128_t pairs = byte_pair_products(weights, activations);
    shorts = settled(step % kRun == 0 ? pairs : wasm_i16x8_add(shorts, pairs));
    if (step % kRun == kRun - 1 || step == num_steps - 1) total = add_pair_products(total, {shorts}, factor);
  }
};

#endif

template <> struct Dot<8> {
  I total;
  Dot<4> low{}, high{};

  void add(I weights, I activations, int step, int num_steps) {
    const I nibbles = splat_word(0x0f0f0f0f);
    low.total = total;
    low.add(weights & nibbles, activations, step, num_steps);
    high.total = low.total;
    high.add(shift_right(weights, 4) & nibbles, activations, step, num_steps, splat_word(0x00100010));
    total = high.total;
  }
};

// Whether this build is the fastest here. x86 without VNNI gives itself away by saturating sums that are out of range.
QWENLET_EXPORT(suits_processor) bool suits_processor() {
#ifdef QWENLET_DOTPROD
  const v128_t signed_side = settled(wasm_i8x16_splat(127)), other_side = settled(wasm_u8x16_splat(255));
  return wasm_i32x4_extract_lane(wasm_i32x4_relaxed_dot_i8x16_i7x16_add(signed_side, other_side, v128_t{}), 0) != 65534;
#else
  return true;
#endif
}

}  // namespace
}  // namespace qwenlet
