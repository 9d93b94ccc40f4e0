// Q12: 12-bit weights, for a model that 8 bits are too coarse for. It is made at loading, and is in no file.
//
// A block is a BF16 scale and 128 levels, and a weight is scale * (level - 2048). Columns c and c + 64 are a pair, in
// the two halves of a word. Pairs 0 to 47 are the low 12 bits of the halves of 48 words. Pair 48 + i is their high 4
// bits in words i, 16 + i and 32 + i, from its lowest bits up.
#pragma once

#include "quant/types.h"
#include "simd/simd.h"

namespace qwenlet {
namespace {

// One block of a panel, for kLanes of its rows.
struct Q12 {
  static constexpr int kCols = layout_of(Type::Q12).values, kPairs = kCols / 2, kQuarter = kPairs / 4;
  static constexpr int kPanelBytes = layout_of(Type::Q12).bytes * kPanelRows;
  static constexpr int kOffset = 2048;
  static constexpr uint32_t kLowBits = 0x0fff0fff, kHighBits = 0xf000f000;

  const uint8_t* block;
  int lane;

  F scale() const { return as_float(shift_left(widen_u16(block + 2 * lane), 16)); }

  // Calls body(index, levels) for every pair.
  template <class Body> void each_pair(const Body& body) const {
    const uint8_t* const words = block + 2 * kPanelRows + 4 * lane;
    for (int i = 0; i < kQuarter; ++i) {
      I scattered = splat_word(0);
      UNROLLED(quarter, 3) {
        const int index = quarter * kQuarter + i;
        const I word = load_words(words + 4 * kPanelRows * index);
        body(index, word & splat_word(kLowBits));
        scattered = scattered | shift_right(word & splat_word(kHighBits), 12 - 4 * quarter);
      }
      body(3 * kQuarter + i, scattered);
    }
  }
};

// Rounds kLanes values, and those Q12::kPairs after them, to the low and the high halves of words.
inline I round_pairs(const float* x, float factor, int offset) {
  const auto rounded = [&](const float* values) {
    return to_nearest(load(values) * splat(factor)) + splat_word(static_cast<uint32_t>(offset));
  };
  return (rounded(x) & splat_word(0xffff)) | shift_left(rounded(x + Q12::kPairs), 16);
}

inline void encode_q12(const float* x, const float*, uint8_t* out) {
  const float least_scale = largest_magnitude(x, Q12::kCols) / (Q12::kOffset - 1);
  const uint32_t scale_bits = (bits_as<uint32_t>(least_scale) + 0xffff) & 0xffff0000;  // rounded up
  const auto half = static_cast<uint16_t>(scale_bits >> 16);
  std::memcpy(out, &half, 2);
  const float factor = least_scale > 1e-30f ? 1 / bits_as<float>(scale_bits) : 0.0f;
  for (int i = 0; i < Q12::kQuarter; i += kLanes) {
    const I scattered = round_pairs(x + 3 * Q12::kQuarter + i, factor, Q12::kOffset);
    UNROLLED(quarter, 3) {
      const int index = quarter * Q12::kQuarter + i;
      const I high = shift_left(scattered, 12 - 4 * quarter) & splat_word(Q12::kHighBits);
      store_words(out + 2 + 4 * index, round_pairs(x + index, factor, Q12::kOffset) | high);
    }
  }
}

}  // namespace
}  // namespace qwenlet
