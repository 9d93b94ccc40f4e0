// The instruction set that this translation unit is built for, and the functions written once on top of it.
#pragma once

#if defined(QWENLET_AVX512)
#include "simd/avx512.h"
#elif defined(QWENLET_AVX2)
#include "simd/avx2.h"
#elif defined(QWENLET_NEON)
#include "simd/neon.h"
#elif defined(__wasm_simd128__)
#include "simd/wasm.h"
#else
#include "simd/portable.h"
#endif

#if defined(QWENLET_AVX2_ALONE) || defined(__wasm_simd128__)
#define QWENLET_SHORT_SUMS  // byte products are summed in 16 bits, as in kernels/short_sums.h
#endif

namespace qwenlet {
namespace {

// 1.5 x 2^23. Adding a small integer to these bits gives the float kMagic + integer, with no conversion.
constexpr float kMagic = 12582912.0f;
constexpr uint32_t kMagicBits = 0x4b400000;

// The integer that was summed on top of kMagicBits, times a scale, rounded once. `bias` is -kMagic * scale.
inline F scaled_total(I total, F scale, [[maybe_unused]] F bias) {
#ifdef __wasm_simd128__  // which need not fuse
  return (as_float(total) - splat(kMagic)) * scale;
#else
  return fused_mul_add(as_float(total), scale, bias);
#endif
}

// Four bytes in every lane.
inline I splat_bytes(const int8_t* bytes) {
#if defined(QWENLET_AVX2) && defined(__GNUC__) && !defined(QWENLET_EMULATE)
  I out;  // the integer broadcast, which a compiler would pick, also takes an arithmetic port on Zen
  __asm__ volatile("vbroadcastss %1, %0" : "=x"(out.v) : "m"(*reinterpret_cast<const int8_t (*)[4]>(bytes)));
  return out;
#else
  return splat_word(read_as<uint32_t>(bytes));
#endif
}

// Dot::add for four activations that are used only this once.
template <int kBits>
inline void add_once(Dot<kBits>& dot, I weights, const int8_t* activations, [[maybe_unused]] int step,
                     [[maybe_unused]] int num_steps) {
#if defined(QWENLET_AVX512) && defined(__GNUC__) && !defined(QWENLET_EMULATE)
  // The instruction can broadcast its operand from memory, but GCC spends another one on that.
  __asm__("vpdpbusd %2%{1to16%}, %1, %0"
          : "+v"(dot.total.v)
          : "v"(weights.v), "m"(*reinterpret_cast<const int8_t (*)[4]>(activations)));
#else
  dot.add(weights, splat_bytes(activations), step, num_steps);
#endif
}

inline F abs(F x) { return as_float(as_words(x) & splat_word(0x7fffffff)); }
inline F nearest(F x) { return to_float(to_nearest(x)); }

// Within 3e-7 of e^x for x from -87 to 87, and clamped there, so it is never 0 or infinite.
inline F exp(F x) {
  x = min(splat(87.0f), max(splat(-87.0f), x));
  const F shifted = mul_add(x, splat(1.44269504f), splat(kMagic + 127));  // the low bits are the biased exponent
  const F n = shifted - splat(kMagic + 127);
  const F r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));  // x - n ln 2, in two parts
  F series = splat(1.0f / 720);
  series = mul_add(series, r, splat(1.0f / 120));
  series = mul_add(series, r, splat(1.0f / 24));
  series = mul_add(series, r, splat(1.0f / 6));
  series = mul_add(series, r, splat(0.5f));
  series = mul_add(series, r, splat(1.0f));
  series = mul_add(series, r, splat(1.0f));
  return series * as_float(shift_left(as_words(shifted), 23));
}

inline F times_sigmoid(F x, F gate) { return x / (splat(1.0f) + exp(splat(0.0f) - gate)); }
inline F silu(F x) { return times_sigmoid(x, x); }
inline F gelu_tanh(F x) { return times_sigmoid(x, x * mul_add(x * x, splat(0.0713548163f), splat(1.59576912f))); }

// With erfc from Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
inline F gelu(F x) {
  const F z = abs(x) * splat(0.707106781f), t = splat(1.0f) / mul_add(z, splat(0.3275911f), splat(1.0f));
  F series = mul_add(t, splat(1.061405429f), splat(-1.453152027f));
  series = mul_add(series, t, splat(1.421413741f));
  series = mul_add(series, t, splat(-0.284496736f));
  series = mul_add(series, t, splat(0.254829592f));
  return max(x, splat(0.0f)) - abs(x) * splat(0.5f) * series * t * exp(splat(0.0f) - z * z);
}

// In the functions below, n is a multiple of kLanes.

inline float dot(const float* a, const float* b, int64_t n) {
  F sum = splat(0.0f);
  for (int64_t i = 0; i < n; i += kLanes) sum = mul_add(load(a + i), load(b + i), sum);
  return sum_of(sum);
}

inline void scale(float* out, const float* x, float factor, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) store(out + i, load(x + i) * splat(factor));
}

inline void add_scaled(float* out, const float* x, float factor, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) store(out + i, mul_add(load(x + i), splat(factor), load(out + i)));
}

inline float largest_magnitude(const float* x, int64_t n) {
  F largest = abs(load(x));
  for (int64_t i = kLanes; i < n; i += kLanes) largest = max(largest, abs(load(x + i)));
  return max_of(largest);
}

inline void rms_norm(float* out, const float* x, const float* weight, float epsilon, int64_t n) {
  const F factor = splat(1.0f / sqrtf(dot(x, x, n) / static_cast<float>(n) + epsilon));
  for (int64_t i = 0; i < n; i += kLanes) store(out + i, load(x + i) * factor * load(weight + i));
}

// The address may lie outside any object: a prefetch never faults.
inline void prefetch_bytes(const void* base, int64_t offset, int64_t num_bytes) {
  for (int64_t i = 0; i < num_bytes; i += 64)
    prefetch(reinterpret_cast<uintptr_t>(base) + static_cast<uintptr_t>(offset + i));
}

}  // namespace
}  // namespace qwenlet
