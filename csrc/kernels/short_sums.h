// The inner loops of tiles where no instruction sums byte products in 32 bits. In both, a token's products all come
// before its sums: Zen 3 is a twentieth slower if they alternate.
#pragma once

#include "simd/simd.h"

namespace qwenlet {
namespace {

// The same address, of which the compiler knows nothing. GCC would otherwise keep each offset from it in a register.
template <class T> inline T* opaque(T* address) {
#ifdef __GNUC__
  __asm__("" : "+r"(address));
#endif
  return address;
}

#ifndef QWENLET_DOTPROD

// Products of small weights and bytes, summed in 16 bits.
template <int kTokens, int kVectors> struct ShortSums {
  I sums[kTokens][kVectors];

  // From a word of ShortHalves::start.
  QWENLET_INLINE void start(int token, const uint32_t& word) {
    const I halves = splat_bytes(reinterpret_cast<const int8_t*>(&word));
    UNROLLED(v, kVectors) sums[token][v] = halves;
  }

  // Four columns of one token.
  QWENLET_INLINE void add(int token, const I (&levels)[kVectors], const int8_t* activations, bool afresh) {
    const I four = splat_bytes(activations);
    I products[kVectors];
    UNROLLED(v, kVectors) products[v] = {settled(byte_pair_products(levels[v], four))};
    UNROLLED(v, kVectors) sums[token][v] = afresh ? products[v] : add_shorts(sums[token][v], products[v]);
  }

  // In 32 bits, and times a factor that is in both halves of a word.
  QWENLET_INLINE I times(int token, int v, I factor) const { return pair_products(sums[token][v], factor); }
};

#else

// The same for WebAssembly on a processor that does sum them in 32 bits.
template <int kTokens, int kVectors> struct ShortSums {
  Dot<4> dots[kTokens][kVectors];

  QWENLET_INLINE void start(int token, const uint32_t& word) {
    UNROLLED(v, kVectors) dots[token][v].total = pair_products(splat_word(word), splat_word(0x00010001));
  }

  QWENLET_INLINE void add(int token, const I (&levels)[kVectors], const int8_t* activations, bool afresh) {
    const I four = splat_bytes(activations);
    UNROLLED(v, kVectors) {
      if (afresh) dots[token][v].total = splat_word(0);
      dots[token][v].add(levels[v], four, 0, 1);
    }
  }

  QWENLET_INLINE I times(int token, int v, I factor) const {
    return dots[token][v].total * pair_products(factor, splat_word(1));
  }
};

#endif

// Products of 16-bit weights and activations, summed in 32 bits.
template <int kTokens, int kVectors> struct PairSums {
  I sums[kTokens][kVectors];

  // Two columns of one token.
  QWENLET_INLINE void add(int token, const I (&levels)[kVectors], const void* activations, bool afresh) {
    const I two = splat_bytes(static_cast<const int8_t*>(activations));
    I products[kVectors];
    UNROLLED(v, kVectors) products[v] = pair_products(levels[v], two);
    UNROLLED(v, kVectors) sums[token][v] = afresh ? products[v] : I{settled((sums[token][v] + products[v]).v)};
  }
};

}  // namespace
}  // namespace qwenlet
