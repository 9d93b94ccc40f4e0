// 64-bit Arm, with the dot-product instructions (Raspberry Pi 5, Apple) where QWENLET_DOTPROD is set,
// and also with the matrix instruction (Apple M2, Cortex-X2, Graviton 3 onwards) where QWENLET_I8MM is.
#pragma once

#include <arm_neon.h>

#include "simd/base.h"

namespace qwenlet {
namespace {

constexpr int kLanes = 4, kAccumulators = 24, kByteOffset = 0;

struct F {
  float32x4_t v;
};
struct I {
  int32x4_t v;
};

inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

inline float from_half(uint16_t half) {
  return vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(half))), 0);
}
inline uint16_t to_half(float x) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0); }
inline uint16x4_t load_64(const void* p) { return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(p))); }

inline F splat(float x) { return {vdupq_n_f32(x)}; }
inline F load(const float* p) { return {vld1q_f32(p)}; }
inline F load_half(const void* p) { return {vcvt_f32_f16(vreinterpret_f16_u16(load_64(p)))}; }
inline void store(float* p, F x) { vst1q_f32(p, x.v); }
inline F operator+(F a, F b) { return {vaddq_f32(a.v, b.v)}; }
inline F operator-(F a, F b) { return {vsubq_f32(a.v, b.v)}; }
inline F operator*(F a, F b) { return {vmulq_f32(a.v, b.v)}; }
inline F operator/(F a, F b) { return {vdivq_f32(a.v, b.v)}; }
inline F mul_add(F a, F b, F c) { return {vfmaq_f32(c.v, a.v, b.v)}; }
inline F fused_mul_add(F a, F b, F c) { return mul_add(a, b, c); }
inline F max(F a, F b) { return {vmaxq_f32(a.v, b.v)}; }
inline F min(F a, F b) { return {vminq_f32(a.v, b.v)}; }
inline float sum_of(F x) { return vaddvq_f32(x.v); }
inline float max_of(F x) { return vmaxvq_f32(x.v); }

inline I splat_word(uint32_t x) { return {vreinterpretq_s32_u32(vdupq_n_u32(x))}; }
inline I load_words(const void* p) { return {vreinterpretq_s32_u8(vld1q_u8(static_cast<const uint8_t*>(p)))}; }
inline I widen_u16(const void* p) { return {vreinterpretq_s32_u32(vmovl_u16(load_64(p)))}; }
inline I widen_i8(const void* p) {
  return {vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(read_as<uint32_t>(p))))))};
}
inline void store_words(void* p, I x) { vst1q_u8(static_cast<uint8_t*>(p), vreinterpretq_u8_s32(x.v)); }
inline void store_i8(void* p, I x) {
  const int16x4_t shorts = vqmovn_s32(x.v);
  const uint32_t bytes = vget_lane_u32(vreinterpret_u32_s8(vqmovn_s16(vcombine_s16(shorts, shorts))), 0);
  std::memcpy(p, &bytes, sizeof bytes);
}
inline I operator+(I a, I b) {  // as unsigned words, which may wrap
  return {vreinterpretq_s32_u32(vaddq_u32(vreinterpretq_u32_s32(a.v), vreinterpretq_u32_s32(b.v)))};
}
inline I operator*(I a, I b) {
  return {vreinterpretq_s32_u32(vmulq_u32(vreinterpretq_u32_s32(a.v), vreinterpretq_u32_s32(b.v)))};
}
inline I operator&(I a, I b) { return {vandq_s32(a.v, b.v)}; }
inline I operator|(I a, I b) { return {vorrq_s32(a.v, b.v)}; }
inline I operator^(I a, I b) { return {veorq_s32(a.v, b.v)}; }
inline I shift_left(I x, int bits) { return {vshlq_s32(x.v, vdupq_n_s32(bits))}; }
inline I shift_right(I x, int bits) {
  return {vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(x.v), vdupq_n_s32(-bits)))};
}
inline I look_up(const uint8_t* table, I bytes) {
  return {vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(bytes.v)))};
}

inline F to_float(I x) { return {vcvtq_f32_s32(x.v)}; }
inline I to_nearest(F x) { return {vcvtnq_s32_f32(x.v)}; }
inline F as_float(I x) { return {vreinterpretq_f32_s32(x.v)}; }
inline I as_words(F x) { return {vreinterpretq_s32_f32(x.v)}; }

constexpr bool kFastPairs = false;  // an instruction does four such products, as it does with floats

inline I add_pair_products(I total, I a, I b) {
  const int16x8_t left = vreinterpretq_s16_s32(a.v), right = vreinterpretq_s16_s32(b.v);
  const int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
  return {vaddq_s32(total.v, vpaddq_s32(low, vmull_high_s16(left, right)))};
}

#ifdef QWENLET_DOTPROD

constexpr bool kFastBytes = true;

template <int kBits> struct Dot {
  I total;
  void add(I weights, I activations, int, int) {
    total.v = vdotq_s32(total.v, vreinterpretq_s8_s32(weights.v), vreinterpretq_s8_s32(activations.v));
  }
};

#else

constexpr bool kFastBytes = false;

template <int kBits> struct Dot {
  // Steps whose products fit 16 bits, with room to add neighbours: see the same bound in avx2.h.
  static constexpr int kRun = kBits == 8 ? 1 : 128 >> kBits;
  I total;
  int16x8_t low = vdupq_n_s16(0), high = vdupq_n_s16(0);

  void add(I weights, I activations, int step, int num_steps) {
    const int8x16_t w = vreinterpretq_s8_s32(weights.v), a = vreinterpretq_s8_s32(activations.v);
    low = step % kRun == 0 ? vmull_s8(vget_low_s8(w), vget_low_s8(a)) : vmlal_s8(low, vget_low_s8(w), vget_low_s8(a));
    high = step % kRun == 0 ? vmull_high_s8(w, a) : vmlal_high_s8(high, w, a);
    if (step % kRun == kRun - 1 || step == num_steps - 1) total.v = vpadalq_s16(total.v, vpaddq_s16(low, high));
  }
};

#endif

#ifdef QWENLET_I8MM

// Each side has two vectors of eight bytes. Adds their four dot products: the first of `left` with both of `right`,
// and then its second with both.
inline I add_matrix_product(I total, I left, I right) {
  return {vmmlaq_s32(total.v, vreinterpretq_s8_s32(left.v), vreinterpretq_s8_s32(right.v))};
}

inline I load_eights(const int8_t* first, const int8_t* second) {
  return {vreinterpretq_s32_s8(vcombine_s8(vld1_s8(first), vld1_s8(second)))};
}

// Words of a and b in turn: those of lanes 0 and 1, or of 2 and 3.
inline I first_rows(I a, I b) { return {vzip1q_s32(a.v, b.v)}; }
inline I second_rows(I a, I b) { return {vzip2q_s32(a.v, b.v)}; }

// A half of a, and then the same half of b.
inline I first_halves(I a, I b) {
  return {vreinterpretq_s32_s64(vzip1q_s64(vreinterpretq_s64_s32(a.v), vreinterpretq_s64_s32(b.v)))};
}
inline I second_halves(I a, I b) {
  return {vreinterpretq_s32_s64(vzip2q_s64(vreinterpretq_s64_s32(a.v), vreinterpretq_s64_s32(b.v)))};
}

#endif

}  // namespace
}  // namespace qwenlet
