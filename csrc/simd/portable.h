// Plain C++ for any little-endian processor: the slow, obvious twin of the other headers.
#pragma once

#include "simd/halves.h"

namespace qwenlet {
namespace {

constexpr int kLanes = 4, kAccumulators = 4, kByteOffset = 0;

struct F {
  float v[kLanes];
};
struct I {
  uint32_t v[kLanes];
};

template <class Vector, class Lane> inline Vector lanes(const Lane& lane) {
  return {{lane(0), lane(1), lane(2), lane(3)}};
}

inline void prefetch(uintptr_t) {}

inline F splat(float x) { return {{x, x, x, x}}; }
inline F load(const float* p) { return read_as<F>(p); }
inline void store(float* p, F x) { std::memcpy(p, &x, sizeof x); }
inline F operator+(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] + b.v[i]; });
}
inline F operator-(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] - b.v[i]; });
}
inline F operator*(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] * b.v[i]; });
}
inline F operator/(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] / b.v[i]; });
}
inline F mul_add(F a, F b, F c) { return a * b + c; }
// The product is not rounded: a double holds all of its 48 bits.
inline F fused_mul_add(F a, F b, F c) {
  return lanes<F>([&](int i) { return static_cast<float>(double{a.v[i]} * b.v[i] + c.v[i]); });
}
inline F max(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] > b.v[i] ? a.v[i] : b.v[i]; });
}
inline F min(F a, F b) {
  return lanes<F>([&](int i) { return a.v[i] < b.v[i] ? a.v[i] : b.v[i]; });
}
inline float sum_of(F x) { return (x.v[0] + x.v[1]) + (x.v[2] + x.v[3]); }
inline float max_of(F x) { return std::fmax(std::fmax(x.v[0], x.v[1]), std::fmax(x.v[2], x.v[3])); }

inline I splat_word(uint32_t x) { return {{x, x, x, x}}; }
inline I load_words(const void* p) { return read_as<I>(p); }
inline I widen_u16(const void* p) {
  return lanes<I>([&](int i) { return uint32_t{read_as<uint16_t>(static_cast<const uint8_t*>(p) + 2 * i)}; });
}
inline I widen_i8(const void* p) {
  return lanes<I>([&](int i) { return static_cast<uint32_t>(static_cast<const int8_t*>(p)[i]); });
}
inline F load_half(const void* p) {
  return lanes<F>([x = widen_u16(p)](int i) { return from_half(static_cast<uint16_t>(x.v[i])); });
}
inline void store_words(void* p, I x) { std::memcpy(p, &x, sizeof x); }
inline void store_i8(void* p, I x) {
  for (int i = 0; i < kLanes; ++i) static_cast<int8_t*>(p)[i] = static_cast<int8_t>(x.v[i]);
}
inline I operator+(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] + b.v[i]; });
}
inline I operator*(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] * b.v[i]; });
}
inline I operator&(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] & b.v[i]; });
}
inline I operator|(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] | b.v[i]; });
}
inline I operator^(I a, I b) {
  return lanes<I>([&](int i) { return a.v[i] ^ b.v[i]; });
}
inline I shift_left(I x, int bits) {
  return lanes<I>([&](int i) { return x.v[i] << bits; });
}
inline I shift_right(I x, int bits) {
  return lanes<I>([&](int i) { return x.v[i] >> bits; });
}
inline I look_up(const uint8_t* table, I bytes) {
  uint8_t found[sizeof bytes];
  std::memcpy(found, &bytes, sizeof bytes);
  for (uint8_t& byte : found) byte = table[byte];
  return load_words(found);
}

inline F to_float(I x) {
  return lanes<F>([&](int i) { return static_cast<float>(static_cast<int32_t>(x.v[i])); });
}
inline I to_nearest(F x) {
  return lanes<I>([&](int i) { return static_cast<uint32_t>(std::lrint(x.v[i])); });
}
inline F as_float(I x) { return bits_as<F>(x); }
inline I as_words(F x) { return bits_as<I>(x); }

constexpr bool kFastPairs = false, kFastBytes = false;

inline I add_pair_products(I total, I a, I b) {
  const auto product = [&](int lane, int shift) {
    return static_cast<uint32_t>(static_cast<int16_t>(a.v[lane] >> shift) * static_cast<int16_t>(b.v[lane] >> shift));
  };
  return lanes<I>([&](int i) { return total.v[i] + product(i, 0) + product(i, 16); });
}

QWENLET_KERNEL I add_byte_products(I total, I a, I b) {
  for (int lane = 0; lane < kLanes; ++lane)
    for (int shift = 0; shift < 32; shift += 8)
      total.v[lane] +=
          static_cast<uint32_t>(static_cast<int8_t>(a.v[lane] >> shift) * static_cast<int8_t>(b.v[lane] >> shift));
  return total;
}

template <int kBits> struct Dot {
  I total;
  void add(I weights, I activations, int, int) { total = add_byte_products(total, weights, activations); }
};

}  // namespace
}  // namespace qwenlet
