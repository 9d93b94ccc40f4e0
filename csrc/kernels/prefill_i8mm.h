// The product of prefill_bytes.h on Arm's matrix instruction, with results that are equal to the bit.
#pragma once

#include "kernels/prefill_bytes.h"

namespace qwenlet {
namespace {

struct RoundedMatrices : RoundedBytes {
  static constexpr int kTokens = 4, kRows = 16;  // with six tokens, GCC runs out of registers
  static_assert(kByteOffset == 0);               // so every sum starts at kMagicBits

  // Two steps of four rows become eight columns of the first two rows, and of the other two.
  template <class Source> static void unpack(const Source& chunk, Unpacked& out) {
    RoundedBytes::unpack(chunk, out);
    for (int step = 0; step < kChunkCols / 4; step += 2) {
      const I left = load_words(out.bytes[step][chunk.lane]), right = load_words(out.bytes[step + 1][chunk.lane]);
      store_words(out.bytes[step][chunk.lane], first_rows(left, right));
      store_words(out.bytes[step + 1][chunk.lane], second_rows(left, right));
    }
  }

  // An odd last token is paired with itself.
  template <int kCount> QWENLET_KERNEL static void tile(const Unpacked& weights, const Input* x, float* out) {
    constexpr int kPairs = (kCount + 1) / 2, kVectors = kRows / kLanes;
    for (int lane = 0; lane < kPanelRows; lane += kRows) {
      for (int run = 0; run < kChunkRuns; ++run) {
        I totals[kPairs][kVectors][2];
        UNROLLED(pair, kPairs)
          UNROLLED(i, 2 * kVectors) totals[pair][i / 2][i % 2] = splat_word(kMagicBits);
        for (int step = run * kRunCols / 4; step < (run + 1) * kRunCols / 4; step += 2) {
          I eights[kPairs];
          UNROLLED(pair, kPairs)
            eights[pair] =
                load_eights(x[2 * pair].levels + 4 * step, x[lesser(2 * pair + 1, kCount - 1)].levels + 4 * step);
          UNROLLED(half, 2)
            UNROLLED(v, kVectors) {
              const I rows = load_words(weights.bytes[step + half][lane + v * kLanes]);
              UNROLLED(pair, kPairs)
                totals[pair][v][half] = add_matrix_product(totals[pair][v][half], eights[pair], rows);
            }
        }
        UNROLLED(v, kVectors) {
          const int at = lane + v * kLanes;
          const F scale = load(weights.scale[run] + at), bias = load(weights.bias[run] + at);
          UNROLLED(t, kCount) {
            const I(&both)[2] = totals[t / 2][v];
            const I total = t % 2 ? second_halves(both[0], both[1]) : first_halves(both[0], both[1]);
            float* const sum = out + t * kPanelRows + at;
            store(sum, mul_add(scaled_total(total, scale, bias), splat(x[t].scale[run]), load(sum)));
          }
        }
      }
    }
  }
};

}  // namespace
}  // namespace qwenlet
