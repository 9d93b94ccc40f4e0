// The prefill products for AVX2 without VNNI, where byte products are summed in 16 bits and so must be small.
#pragma once

#include "kernels/prefill_inputs.h"

namespace qwenlet {
namespace {

// One token's activations, with the sums that the weights' minimums multiply.
struct SummedInput {
  int8_t levels[kChunkCols];
  float scale[kChunkRuns];
  float sums[2][2 * kChunkParts];  // of the levels of each part, and of each half of a part
};

// For up to 6 bits. The levels stay as stored, and the instruction that widens a group's sum also scales it.
template <int kBits, int kGroups> struct ScaledSums {
  static constexpr int kKey = 1001, kTokens = 3, kSteps = kPartSteps / kGroups;
  static constexpr float kTopFactor = 2048;  // a run of the largest levels, times this, fits 31 bits
  using Input = SummedInput;

  // A weight is scale * (factor * level + lowest).
  struct alignas(64) Unpacked {
    uint8_t levels[kChunkParts][kPartSteps][kPanelRows][4];
    uint32_t factor[kChunkParts][kGroups][kPanelRows];
    float lowest[kChunkParts * kGroups][kPanelRows];
    float scale[kChunkRuns][kPanelRows];
  };

  static void quantize(const float* x, Input& out) {
    for (int run = 0; run < kChunkRuns; ++run) {
      F sums[2 * kRunParts];
      out.scale[run] = round_run(x + run * kRunCols, out.levels + run * kRunCols, sums);
      UNROLLED(i, kRunParts) {
        const int part = run * kRunParts + i;
        UNROLLED(half, 2) out.sums[1][2 * part + half] = sum_of(sums[2 * i + half]);
        out.sums[0][part] = out.sums[1][2 * part] + out.sums[1][2 * part + 1];
      }
    }
  }

  template <class Source> static void unpack(const Source& chunk, Unpacked& out) {
    UNROLLED(run, kChunkRuns) {
      F largest = splat(1e-20f);
      UNROLLED(i, kRunParts)
        UNROLLED(group, kGroups) largest = max(largest, abs(chunk.scale(run * kRunParts + i, group)));
      const F inverse = splat(kTopFactor) / largest;
      store(out.scale[run] + chunk.lane, largest * splat(1 / kTopFactor));
      UNROLLED(i, kRunParts) {
        const int part = run * kRunParts + i;
        UNROLLED(step, kPartSteps) store_words(out.levels[part][step][chunk.lane], chunk.levels(part, step));
        UNROLLED(group, kGroups) {
          const I factor = to_nearest(chunk.scale(part, group) * inverse);
          store_words(out.factor[part][group] + chunk.lane, in_both_halves(factor & splat_word(0xffff)));
          const F lowest =
              Source::kHasMinimum ? chunk.lowest(part, group) * inverse : to_float(factor) * splat(-Source::kOffset);
          store(out.lowest[part * kGroups + group] + chunk.lane, lowest);
        }
      }
    }
  }

  template <int kCount>
  static void add_part(const Unpacked& weights, int part, int lane, const Input* x, I (&totals)[kCount][kTileVectors]) {
    Dot<kBits> dots[kCount][kTileVectors];
    UNROLLED(t, kCount)
      UNROLLED(v, kTileVectors) dots[t][v].total = totals[t][v];
    const uint8_t* const levels = weights.levels[part][0][lane];
    const uint32_t* const factors = weights.factor[part][0] + lane;
    UNROLLED(step, kPartSteps) {
      I bytes[kTileVectors];
      UNROLLED(v, kTileVectors) bytes[v] = load_words(levels + 4 * (step * kPanelRows + v * kLanes));
      UNROLLED(t, kCount) {
        const I four = splat_bytes(x[t].levels + part * kPartCols + 4 * step);
        UNROLLED(v, kTileVectors) {
          const I factor = load_words(factors + step / kSteps * kPanelRows + v * kLanes);
          dots[t][v].add(bytes[v], four, step % kSteps, kSteps, factor);
        }
      }
    }
    UNROLLED(t, kCount)
      UNROLLED(v, kTileVectors) totals[t][v] = dots[t][v].total;
  }

  template <int kCount> QWENLET_KERNEL static void tile(const Unpacked& weights, const Input* x, float* out) {
    for (int run = 0; run < kChunkRuns; ++run) {
      for (int lane = 0; lane < kPanelRows; lane += kTileVectors * kLanes) {
        I totals[kCount][kTileVectors];
        UNROLLED(t, kCount)
          UNROLLED(v, kTileVectors) totals[t][v] = splat_word(0);
        for (int part = run * kRunParts; part < (run + 1) * kRunParts; ++part) add_part(weights, part, lane, x, totals);
        F sums[kCount][kTileVectors];
        UNROLLED(t, kCount)
          UNROLLED(v, kTileVectors) sums[t][v] = to_float(totals[t][v]);
        for (int group = run * kRunParts * kGroups; group < (run + 1) * kRunParts * kGroups; ++group)
          UNROLLED(t, kCount)
            UNROLLED(v, kTileVectors)
              sums[t][v] = mul_add(load(weights.lowest[group] + lane + v * kLanes),
                                   splat(x[t].sums[kGroups - 1][group]), sums[t][v]);
        UNROLLED(t, kCount)
          UNROLLED(v, kTileVectors) {
            float* const sum = out + t * kPanelRows + lane + v * kLanes;
            const F product = sums[t][v] * load(weights.scale[run] + lane + v * kLanes);
            store(sum, mul_add(product, splat(x[t].scale[run]), load(sum)));
          }
      }
    }
  }
};

// For 8 bits. Both sides go to 16, with one scale for the chunk. That is faster here than bytes, and more exact.
struct WidenedLevels {
  static constexpr int kKey = 1002, kTokens = 6;
  // Activations are scaled to this length, and 256 weights are at most 16 x kTopWeight long, so a sum fits 31 bits.
  static constexpr float kLength = 32700, kTopWeight = 4095;

  struct Input {
    int16_t levels[kChunkCols];
    float scale;
  };

  // A word has columns 0 and 2 of four, or 1 and 3.
  struct alignas(64) Unpacked {
    uint32_t pairs[kPanelRows / (kTileVectors * kLanes)][kChunkCols / 2][kTileVectors * kLanes];
    float scale[kPanelRows];
  };

  static void quantize(const float* x, Input& out) {
    const float largest = largest_magnitude(x, kChunkCols);
    float unit[kChunkCols];  // whose squares cannot overflow
    scale(unit, x, largest > 1e-30f ? 1 / largest : 0.0f, kChunkCols);
    const float length = sqrtf(dot(unit, unit, kChunkCols)) + 1e-10f;
    out.scale = largest * length * (1 / kLength);
    for (int col = 0; col < kChunkCols; col += kLanes)
      store_crossed_shorts(out.levels + col, to_nearest(load(unit + col) * splat(kLength / length)));
  }

  template <class Source> static void unpack(const Source& chunk, Unpacked& out) {
    F largest = splat(1e-20f);
    UNROLLED(part, kChunkParts) largest = max(largest, abs(chunk.scale(part, 0)));
    // A level is moved to the high byte, and then multiplied by a factor over 2^15.
    const F inverse = splat(kTopWeight) / largest;
    store(out.scale + chunk.lane, largest * splat(128 / kTopWeight));
    constexpr int kWidth = kTileVectors * kLanes;
    UNROLLED(part, kChunkParts) {
      const I factor = in_both_halves(to_nearest(chunk.scale(part, 0) * inverse) & splat_word(0xffff));
      UNROLLED(step, kPartSteps) {
        const I levels = chunk.levels(part, step) ^ splat_word(0x80808080u), odd = splat_word(0xff00ff00);
        uint32_t* const pairs = out.pairs[chunk.lane / kWidth][2 * (part * kPartSteps + step)] + chunk.lane % kWidth;
        store_words(pairs, times_fraction(shift_left(levels, 8) & odd, factor));
        store_words(pairs + kWidth, times_fraction(levels & odd, factor));
      }
    }
  }

  template <int kCount> QWENLET_KERNEL static void tile(const Unpacked& weights, const Input* x, float* out) {
    for (int lane = 0; lane < kPanelRows; lane += kTileVectors * kLanes) {
      const auto& pairs = weights.pairs[lane / (kTileVectors * kLanes)];
      I totals[kCount][kTileVectors];
      UNROLLED(t, kCount)
        UNROLLED(v, kTileVectors) totals[t][v] = splat_word(0);
      for (int first = 0; first < kChunkCols / 2; first += 4) {
        UNROLLED(i, 4) {
          I shorts[kTileVectors];
          UNROLLED(v, kTileVectors) shorts[v] = load_words(pairs[first + i] + v * kLanes);
          UNROLLED(t, kCount) {
            const I two = splat_bytes(reinterpret_cast<const int8_t*>(x[t].levels + 2 * (first + i)));
            UNROLLED(v, kTileVectors) totals[t][v] = add_pair_products(totals[t][v], shorts[v], two);
          }
        }
      }
      UNROLLED(t, kCount)
        UNROLLED(v, kTileVectors) {
          float* const sum = out + t * kPanelRows + lane + v * kLanes;
          const F product = to_float(totals[t][v]) * load(weights.scale + lane + v * kLanes);
          store(sum, mul_add(product, splat(x[t].scale), load(sum)));
        }
    }
  }
};

}  // namespace
}  // namespace qwenlet
