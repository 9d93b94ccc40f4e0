// The prefill products for AVX2 without VNNI, where byte products are summed in 16 bits and so must be small.
#pragma once

#include "kernels/prefill_inputs.h"
#include "kernels/short_sums.h"

namespace qwenlet {
namespace {

// One token's activations, with the sums that the weights' minimums and offsets multiply.
struct SummedInput {
  int8_t levels[kChunkCols];
  float scale[kChunkRuns];
  int16_t part_sums[kChunkParts], half_sums[2 * kChunkParts];
  uint32_t five_bit_starts[kChunkParts], six_bit_starts[2 * kChunkParts];  // ShortHalves::start of each group
};

// For up to 6 bits. The levels stay as stored, and the instruction that widens a group's sum also scales it.
template <int kBits, int kGroups> struct ScaledSums {
  static constexpr int kKey = 1001, kTokens = 3, kVectors = 2, kSteps = kPartSteps / kGroups;
  // A group of 5 or 6 bits fits 16 only if it is summed about its middle level. Q6_K then has no minimum left.
  static constexpr int kMiddle = kBits > 4 ? 1 << (kBits - 1) : 0;
  static constexpr int kRunPairs = kBits == 6 ? 0 : kRunParts * kGroups / 2;  // of groups with minimums
  static constexpr float kTopFactor = 2048, kTopMinimum = 32767;  // a run of the largest weights fits 31 bits
  static_assert(kBits == 4 || kGroups == kBits - 4);
  using Input = SummedInput;

  // A weight is scale * (factor * (level - kMiddle) + minimum).
  struct alignas(64) Unpacked {
    uint8_t levels[kChunkParts][kPartSteps][kPanelRows][4];
    uint32_t factor[kChunkParts][kGroups][kPanelRows];                   // in both halves
    uint32_t minimums[kChunkRuns][kRunParts * kGroups / 2][kPanelRows];  // of two groups
    float scale[kChunkRuns][kPanelRows];
  };

  static void quantize(const float* x, Input& out) {
    for (int run = 0; run < kChunkRuns; ++run)
      out.scale[run] = round_run(x + run * kRunCols, out.levels + run * kRunCols);
    for (int part = 0; part < kChunkParts; ++part) {
      ShortHalves whole{0, 0};
      UNROLLED(i, 2) {
        const ShortHalves half = ShortHalves::of_sixteen(out.levels + part * kPartCols + i * kHalfPartCols);
        out.half_sums[2 * part + i] = static_cast<int16_t>(half.low + half.high);
        out.six_bit_starts[2 * part + i] = half.start(32);
        whole = {whole.low + half.low, whole.high + half.high};
      }
      out.part_sums[part] = static_cast<int16_t>(whole.low + whole.high);
      out.five_bit_starts[part] = whole.start(16);
    }
  }

  template <class Source> static void unpack(const Source& chunk, Unpacked& out) {
    static_assert(kRunPairs > 0 || (!Source::kHasMinimum && Source::kOffset == kMiddle));
    UNROLLED(run, kChunkRuns) {
      F scales[kRunParts * kGroups], minimums[kRunParts * kGroups], unit = splat(1e-24f);
      UNROLLED(i, kRunParts * kGroups) {
        const int part = run * kRunParts + i / kGroups;
        scales[i] = chunk.scale(part, i % kGroups);
        minimums[i] = mul_add(scales[i], splat(kMiddle), chunk.lowest(part, i % kGroups));
        unit = max(unit, abs(scales[i]) * splat(1 / kTopFactor));
        if (kRunPairs > 0) unit = max(unit, abs(minimums[i]) * splat(1 / kTopMinimum));
      }
      store(out.scale[run] + chunk.lane, unit);
      const auto in_units = [inverse = splat(1.0f) / unit](F x) {
        return to_nearest(x * inverse) & splat_word(0xffff);
      };
      UNROLLED(i, kRunParts * kGroups)
        store_words(out.factor[run * kRunParts + i / kGroups][i % kGroups] + chunk.lane,
                    in_both_halves(in_units(scales[i])));
      UNROLLED(i, kRunPairs)
        store_words(out.minimums[run][i] + chunk.lane,
                    in_units(minimums[2 * i]) | shift_left(in_units(minimums[2 * i + 1]), 16));
    }
    UNROLLED(part, kChunkParts)
      UNROLLED(step, kPartSteps) store_words(out.levels[part][step][chunk.lane], chunk.levels(part, step));
  }

  template <int kCount>
  QWENLET_INLINE static void add_part(const Unpacked& weights, ptrdiff_t part, ptrdiff_t lane, const Input* x,
                                      I (&totals)[kCount][kVectors]) {
    const uint8_t* const start = opaque(weights.levels[part][0][lane]);
    UNROLLED(group, kGroups) {
      ShortSums<kCount, kVectors> shorts;
      UNROLLED(i, kSteps) {
        const int step = group * kSteps + i;
        I levels[kVectors];
        UNROLLED(v, kVectors) levels[v] = {settled(load_words(start + 4 * (step * kPanelRows + v * kLanes)).v)};
        UNROLLED(t, kCount) {
          if (i == 0 && kMiddle)
            shorts.start(t, kBits == 5 ? x[t].five_bit_starts[part] : x[t].six_bit_starts[2 * part + group]);
          shorts.add(t, levels, x[t].levels + part * kPartCols + 4 * step, i == 0 && !kMiddle);
        }
      }
      I factors[kVectors];
      UNROLLED(v, kVectors) factors[v] = load_words(weights.factor[part][group] + lane + v * kLanes);
      UNROLLED(t, kCount) {
        I scaled[kVectors];
        UNROLLED(v, kVectors) scaled[v] = shorts.times(t, v, factors[v]);
        UNROLLED(v, kVectors) totals[t][v] = {settled((totals[t][v] + scaled[v]).v)};
      }
    }
  }

  template <int kCount> QWENLET_KERNEL static void tile(const Unpacked& weights, const Input* x, float* out) {
    for (ptrdiff_t run = 0; run < kChunkRuns; ++run) {
      for (ptrdiff_t lane = 0; lane < kPanelRows; lane += kVectors * kLanes) {
        x = opaque(x);
        PairSums<kCount, kVectors> totals{};
        UNROLLED(pair, kRunPairs) {
          I minimums[kVectors];
          UNROLLED(v, kVectors) minimums[v] = load_words(weights.minimums[run][pair] + lane + v * kLanes);
          UNROLLED(t, kCount) {
            const int16_t* const sums = kGroups == 1 ? x[t].part_sums : x[t].half_sums;
            totals.add(t, minimums, sums + 2 * (run * kRunPairs + pair), pair == 0);
          }
        }
        for (ptrdiff_t i = 0; i < kRunParts; ++i) add_part(weights, run * kRunParts + i, lane, x, totals.sums);
        UNROLLED(t, kCount)
          UNROLLED(v, kVectors) {
            float* const sum = out + t * kPanelRows + lane + v * kLanes;
            const F product = to_float(totals.sums[t][v]) * load(weights.scale[run] + lane + v * kLanes);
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
      PairSums<kCount, kTileVectors> totals{};
      for (int first = 0; first < kChunkCols / 2; first += 4) {
        UNROLLED(i, 4) {
          I shorts[kTileVectors];
          UNROLLED(v, kTileVectors) shorts[v] = load_words(pairs[first + i] + v * kLanes);
          UNROLLED(t, kCount) totals.add(t, shorts, x[t].levels + 2 * (first + i), false);
        }
      }
      UNROLLED(t, kCount)
        UNROLLED(v, kTileVectors) {
          float* const sum = out + t * kPanelRows + lane + v * kLanes;
          const F product = to_float(totals.sums[t][v]) * load(weights.scale + lane + v * kLanes);
          store(sum, mul_add(product, splat(x[t].scale), load(sum)));
        }
    }
  }
};

}  // namespace
}  // namespace qwenlet
