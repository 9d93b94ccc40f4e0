// What every instruction set's header builds on.
//
// A header in this folder defines, in an unnamed namespace:
//   F, I           kLanes floats, and kLanes 32-bit words
//   kAccumulators  how many vectors a tile may keep in registers
//   Dot<bits>      sums of four byte products per lane, over weights of that many bits
//   kByteOffset    what Dot<8> wants added to signed 8-bit weights (128 where it multiplies unsigned bytes)
//   add_pair_products  sums of two 16-bit products per lane
//   kFastPairs, kFastBytes  whether those beat floats, and whether Dot<8> beats those
// Everything has internal linkage, because the same names are compiled once per instruction set.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __GNUC__
#define QWENLET_KERNEL __attribute__((flatten, noinline))
// For what a kernel calls through a lambda or a helper: clang's flatten reaches only its direct calls.
#define QWENLET_INLINE __attribute__((always_inline)) inline
#define QWENLET_UNROLL _Pragma("GCC unroll 16")
#else
#define QWENLET_KERNEL __declspec(noinline)
#define QWENLET_INLINE __forceinline
#define QWENLET_UNROLL
#endif

// A loop that is unrolled whole, so that its index is a constant and the arrays it indexes live in registers.
#define UNROLLED(index, count) QWENLET_UNROLL for (int index = 0; index < (count); ++index)

namespace qwenlet {
namespace {

template <int kValue> using Int = std::integral_constant<int, kValue>;

// Calls body(Int<count>) for a count from 1 to kMost.
template <int kMost, class Body> inline void with_constant(int64_t count, const Body& body) {
  if (count == kMost) return body(Int<kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

template <class To, class From> inline To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T> inline T read_as(const void* from) {
  T to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace
}  // namespace qwenlet
