// What the tiles of integer_product.h read: 8-bit activations, and how sums of their products become floats.
#pragma once

#include "kernels/read_ahead.h"
#include "quant/blocks.h"

namespace qwenlet {
namespace {

constexpr int kChunkParts = 8, kChunkCols = kChunkParts * kPartCols;

// 32 columns of one token. Stored [chunk of 256 columns][token][part], so a tile reads consecutive memory.
struct Activations {
  int8_t levels[kPartCols];
  float scale;
  // For each group. With minimums: the sum of the values, as a float. Otherwise kMagicBits - kOffset * sum of levels.
  // With whole scales: ShortHalves::start.
  uint32_t correction[2];
};

// Whether a format takes the tiles of integer_avx2.h, and whether those apply its groups' scales as integers.
#ifdef QWENLET_AVX2_ALONE
template <class Format> constexpr bool kTakesChunkTiles = !Format::kPaired;
#else
template <class Format> constexpr bool kTakesChunkTiles = false;
#endif
template <class Format> constexpr bool kTakesWholeScales = kTakesChunkTiles<Format> && std::is_base_of_v<Q6_K, Format>;

// The sums of the levels that each half of a word meets in short_sums.h: columns 0 and 1 of every four, and 2 and 3.
struct ShortHalves {
  int low, high;

  static ShortHalves of_sixteen(const int8_t* levels) {
    constexpr uint64_t kEven = 0x00ff00ff00ff00ff;
    uint64_t pairs = 0;  // four sums of 16 bits, of levels that are raised by 128
    UNROLLED(i, 2) {
      const uint64_t raised = read_as<uint64_t>(levels + 8 * i) ^ 0x8080808080808080;
      pairs += (raised & kEven) + (raised >> 8 & kEven);
    }
    const auto word = static_cast<uint32_t>(pairs + (pairs >> 32));
    return {static_cast<int>(word & 0xffff) - 8 * 128, static_cast<int>(word >> 16) - 8 * 128};
  }

  // The word from which to sum, so that every weight counts as `offset` less. A 16-bit sum may wrap on its way from
  // there, as long as it ends within range.
  uint32_t start(int offset) const {
    return static_cast<uint16_t>(-offset * low) | static_cast<uint32_t>(-offset * high) << 16;
  }
};

// Formats with equal keys read the same activations.
template <class Format>
constexpr int kActivationKey =
    Format::kHasMinimum ? -Format::kGroups : (Format::kOffset * 2 + Format::kGroups) * 2 + Format::kPaired;

template <class Format> inline void quantize_part(const float* x, Activations& out) {
  const float largest = Format::activation_range(x);
  const F inverse = splat(largest > 1e-30f ? 127.0f / largest : 0.0f);
  out.scale = largest * (1.0f / 127);
  constexpr int kGroupCols = kPartCols / Format::kGroups;
  for (int group = 0; group < Format::kGroups; ++group) {
    F sums = splat(0.0f);
    for (int col = group * kGroupCols; col < (group + 1) * kGroupCols; col += kLanes) {
      const I levels = to_nearest(load(x + col) * inverse);
      store_i8(out.levels + col, levels);
      sums = sums + to_float(levels);
    }
    const float sum = sum_of(sums);
    out.correction[group] = bits_as<uint32_t>(Format::kHasMinimum ? sum * out.scale : kMagic - Format::kOffset * sum);
    if constexpr (kTakesWholeScales<Format>)
      out.correction[group] = ShortHalves::of_sixteen(out.levels + group * kGroupCols).start(Format::kOffset);
  }
}

struct ActivationRows {
  Activations* data;
  int64_t num_tokens;

  Activations* at(int64_t part, int64_t token) const {
    return data + (part / kChunkParts * num_tokens + token) * kChunkParts + part % kChunkParts;
  }
  static size_t size_bytes(int64_t num_tokens, int64_t cols) {
    return static_cast<size_t>(
        round_up(divide_up(cols, kChunkCols) * kChunkParts * num_tokens * int64_t{sizeof(Activations)}, 64));
  }
};

template <class Format> inline Dot<Format::kBits> start_dot(const Activations& x, int group) {
  return {splat_word(Format::kHasMinimum ? kMagicBits : x.correction[group])};
}

// `bias` is -kMagic * scale, which is exact: a scale has at most 19 significant bits.
template <class Format>
inline F add_group(F sum, I total, F scale, F bias, F minimum, const Activations& x, int group) {
  sum = mul_add(scaled_total(total, scale, bias), splat(x.scale), sum);
  if constexpr (Format::kHasMinimum) sum = mul_add(minimum, splat(bits_as<float>(x.correction[group])), sum);
  return sum;
}

// Some tokens times some panels of one matrix. out is [panels, tokens, kPanelRows].
struct PanelProduct {
  const uint8_t* panels;
  int64_t panel_bytes, num_panels, cols, first_token, num_tokens;
  ReadAhead* stream;
  float* out;

  const uint8_t* panel(int64_t index) const { return panels + index * panel_bytes; }
};

}  // namespace
}  // namespace qwenlet
