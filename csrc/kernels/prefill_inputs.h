// What the methods of prefill_product.h share.
//
// A method works on chunks of 256 columns. It has
//   Input, quantize(x, input)          one token's activations
//   Unpacked, unpack(chunk, to)        one panel's weights
//   tile<tokens>(unpacked, x, out)     adds the products of up to kTokens tokens to out, which is [tokens, kPanelRows]
#pragma once

#include "kernels/integer_product.h"

namespace qwenlet {
namespace {

// The columns over which 8-bit activations have one scale, and sums stay in integers.
constexpr int kRunCols = 128, kRunParts = kRunCols / kPartCols, kChunkRuns = kChunkCols / kRunCols;
constexpr int kHalfPartCols = kPartCols / 2;

// A chunk of a panel, for kLanes of its rows, however many blocks that is. Its levels are never negative.
template <class Format> struct Chunk {
  static constexpr int kGroups = Format::kGroups, kSteps = kPartSteps / kGroups, kBits = Format::kBits;
  static constexpr int kRaised = kBits == 8 ? 128 - Format::kOffset : 0, kOffset = Format::kOffset + kRaised;
  static constexpr bool kHasMinimum = Format::kHasMinimum;
  static constexpr int64_t kBytes = Format::kPanelBytes * kChunkParts / Format::kParts;
  const uint8_t* data;
  int lane;

  Format block(int part) const { return Format(data + part / Format::kParts * Format::kPanelBytes, lane); }
  I levels(int part, int step) const {
    return block(part).levels(part % Format::kParts, step) ^ splat_word(kRaised * 0x01010101u);
  }
  F scale(int part, int group) const { return block(part).scale(part % Format::kParts, group); }
  // The weight that level 0 stands for.
  F lowest(int part, int group) const {
    return kHasMinimum ? block(part).minimum(part % Format::kParts, group) : scale(part, group) * splat(-kOffset);
  }
};

// Rounds a run to bytes and returns their scale. `total` gets the sum of the levels, if it is given.
inline float round_run(const float* x, int8_t* levels, float* total = nullptr) {
  const float largest = largest_magnitude(x, kRunCols);
  const F inverse = splat(largest > 1e-30f ? 127.0f / largest : 0.0f);
  I sums = splat_word(0);
  UNROLLED(v, kRunCols / kLanes) {
    const I rounded = to_nearest(load(x + v * kLanes) * inverse);
    store_i8(levels + v * kLanes, rounded);
    sums = sums + rounded;
  }
  if (total) *total = sum_of(to_float(sums));
  return largest * (1.0f / 127);
}

inline I in_both_halves(I x) { return x + shift_left(x, 16); }

}  // namespace
}  // namespace qwenlet
