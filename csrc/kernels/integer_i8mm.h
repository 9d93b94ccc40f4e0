// The tiles of integer_product.h for Arm's matrix instruction, which does the work of two dot products.
//
// A vector of sums holds two rows of one token, and then the same two of the next. The integers and every float
// operation are those of the other tiles, so the results are equal to the bit.
#pragma once

#include "kernels/integer_inputs.h"

namespace qwenlet {
namespace {

struct MatrixTiles {
  static constexpr int kTokens = 2, kRows = kPanelRows, kRowPairs = kPanelRows / 2;

  struct Part {
    I levels[kRowPairs][kPartSteps / 2];  // eight columns of two rows
    F scale[2][kRowPairs], bias[2][kRowPairs], minimum[2][kRowPairs];
  };

  // Four rows' values as two vectors, in the order of the sums.
  static void spread(F* to, F values) {
    to[0] = as_float(first_halves(as_words(values), as_words(values)));
    to[1] = as_float(second_halves(as_words(values), as_words(values)));
  }

  template <class Format> QWENLET_KERNEL static void unpack(const uint8_t* blocks, int64_t num_parts, Part* out) {
    for (int64_t first = 0; first < num_parts; first += Format::kParts, blocks += Format::kPanelBytes) {
      for (int pair = 0; pair < kRowPairs; pair += 2) {
        const Format block(blocks, 2 * pair);
        UNROLLED(part, Format::kParts) {
          Part& to = out[first + part];
          UNROLLED(i, kPartSteps / 2) {
            const I left = block.levels(part, 2 * i), right = block.levels(part, 2 * i + 1);
            to.levels[pair][i] = first_rows(left, right);
            to.levels[pair + 1][i] = second_rows(left, right);
          }
          UNROLLED(group, Format::kGroups) {
            spread(to.scale[group] + pair, block.scale(part, group));
            spread(to.bias[group] + pair, block.scale(part, group) * splat(-kMagic));
            if constexpr (Format::kHasMinimum) spread(to.minimum[group] + pair, block.minimum(part, group));
          }
        }
      }
    }
  }

  // Adds to out, which is [kCount, kPanelRows]. A token that is alone is paired with itself.
  template <class Format, int kCount>
  QWENLET_KERNEL static void add(const Part* weights, int64_t num_parts, int, const Activations* x, float* out,
                                 const uint8_t* ahead, int64_t ahead_bytes) {
    constexpr int kEights = kPartSteps / 2 / Format::kGroups;
    float* const next_out = out + (kCount - 1) * kPanelRows;
    F sums[kRowPairs];
    UNROLLED(v, kRowPairs / 2) {
      const I first = load_words(out + v * kLanes), second = load_words(next_out + v * kLanes);
      sums[2 * v] = as_float(first_halves(first, second));
      sums[2 * v + 1] = as_float(second_halves(first, second));
    }
    for (int64_t part = 0; part < num_parts; ++part, ++weights, ++x) {
      prefetch_bytes(ahead, part * ahead_bytes, ahead_bytes);
      const Activations& next = x[(kCount - 1) * kChunkParts];
      const F scales = as_float(first_halves(as_words(splat(x->scale)), as_words(splat(next.scale))));
      UNROLLED(group, Format::kGroups) {
        const I corrections = first_halves(splat_word(x->correction[group]), splat_word(next.correction[group]));
        I eights[kEights];
        UNROLLED(i, kEights)
          eights[i] = load_eights(x->levels + 8 * (group * kEights + i), next.levels + 8 * (group * kEights + i));
        UNROLLED(pair, kRowPairs) {
          I total = Format::kHasMinimum ? splat_word(kMagicBits) : corrections;
          UNROLLED(i, kEights) total = add_matrix_product(total, eights[i], weights->levels[pair][group * kEights + i]);
          const F product = scaled_total(total, weights->scale[group][pair], weights->bias[group][pair]);
          sums[pair] = mul_add(product, scales, sums[pair]);
          if constexpr (Format::kHasMinimum)
            sums[pair] = mul_add(weights->minimum[group][pair], as_float(corrections), sums[pair]);
        }
      }
    }
    UNROLLED(v, kRowPairs / 2) {
      store_words(out + v * kLanes, first_halves(as_words(sums[2 * v]), as_words(sums[2 * v + 1])));
      store_words(next_out + v * kLanes, second_halves(as_words(sums[2 * v]), as_words(sums[2 * v + 1])));
    }
  }
};

}  // namespace
}  // namespace qwenlet
