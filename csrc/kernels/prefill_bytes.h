// The prefill product for processors that multiply whole bytes at full speed.
#pragma once

#include "kernels/prefill_inputs.h"

namespace qwenlet {
namespace {

// Rounds a run's weights to bytes under one scale, with their minimums, so that a tile does little but multiply.
struct RoundedBytes {
  static constexpr int kKey = 1000;
  static constexpr int kTokens = kTileTokens;

  struct Input {
    int8_t levels[kChunkCols];
    float scale[kChunkRuns];
    uint32_t start[kChunkRuns];  // kMagicBits - kByteOffset * sum of levels
  };

  // A weight is scale * (byte - kByteOffset). The bias is -kMagic * scale.
  struct alignas(64) Unpacked {
    uint8_t bytes[kChunkCols / 4][kPanelRows][4];
    float scale[kChunkRuns][kPanelRows], bias[kChunkRuns][kPanelRows];
  };

  static void quantize(const float* x, Input& out) {
    for (int run = 0; run < kChunkRuns; ++run) {
      float total;
      out.scale[run] = round_run(x + run * kRunCols, out.levels + run * kRunCols, &total);
      out.start[run] = bits_as<uint32_t>(kMagic - kByteOffset * total);
    }
  }

  // The high byte of level * slope + intercept, for each of a word's four levels.
  static I mapped(I levels, I slope, I intercepts) {
    const I even = splat_word(0x00ff00ff), odd = splat_word(0xff00ff00);
    const I low = (levels & even) * slope + intercepts, high = (shift_right(levels, 8) & even) * slope + intercepts;
    return (shift_right(low, 8) & even) | (high & odd);
  }

  template <class Source> static void unpack(const Source& chunk, Unpacked& out) {
    constexpr float kTopLevel = (1 << Source::kBits) - 1;
    UNROLLED(run, kChunkRuns) {
      F scales[kRunParts][Source::kGroups], lowest[kRunParts][Source::kGroups], largest = splat(1e-30f);
      UNROLLED(i, kRunParts)
        UNROLLED(group, Source::kGroups) {
          scales[i][group] = chunk.scale(run * kRunParts + i, group);
          lowest[i][group] = chunk.lowest(run * kRunParts + i, group);
          const F highest = mul_add(scales[i][group], splat(kTopLevel), lowest[i][group]);
          largest = max(largest, max(abs(lowest[i][group]), abs(highest)));
        }
      // Without its last bits, the scale times kMagic is exact.
      const F scale = as_float(as_words(largest * splat(1.0f / 127)) & splat_word(0xfffffff0));
      const F inverse = splat(256.0f) / scale;
      store(out.scale[run] + chunk.lane, scale);
      store(out.bias[run] + chunk.lane, scale * splat(-kMagic));
      UNROLLED(i, kRunParts)
        UNROLLED(group, Source::kGroups) {
          const F exact_slope = scales[i][group] * inverse;
          const I slope = to_nearest(exact_slope);
          // The line is exact at the middle level. 128.5 more makes every byte positive, and rounds it.
          const F raised = mul_add(exact_slope - to_float(slope), splat(kTopLevel / 2), splat(128.5f * 256));
          const I intercepts = in_both_halves(to_nearest(mul_add(lowest[i][group], inverse, raised)));
          UNROLLED(j, Source::kSteps) {
            const int part = run * kRunParts + i, step = group * Source::kSteps + j;
            const I bytes = mapped(chunk.levels(part, step), slope, intercepts);
            store_words(out.bytes[part * kPartSteps + step][chunk.lane],
                        bytes ^ splat_word((128 - kByteOffset) * 0x01010101u));
          }
        }
    }
  }

  template <int kCount> QWENLET_KERNEL static void tile(const Unpacked& weights, const Input* x, float* out) {
    for (int lane = 0; lane < kPanelRows; lane += kTileVectors * kLanes) {
      for (int run = 0; run < kChunkRuns; ++run) {
        Dot<8> dots[kCount][kTileVectors];
        UNROLLED(t, kCount)
          UNROLLED(v, kTileVectors) dots[t][v].total = splat_word(x[t].start[run]);
        for (int first = run * kRunCols / 4; first < (run + 1) * kRunCols / 4; first += kPartSteps) {
          UNROLLED(step, kPartSteps) {
            I bytes[kTileVectors];
            UNROLLED(v, kTileVectors) bytes[v] = load_words(weights.bytes[first + step][lane + v * kLanes]);
            UNROLLED(t, kCount) {
              const I four = splat_bytes(x[t].levels + 4 * (first + step));
              UNROLLED(v, kTileVectors) dots[t][v].add(bytes[v], four, 0, 1);
            }
          }
        }
        UNROLLED(v, kTileVectors) {
          const int at = lane + v * kLanes;
          const F scale = load(weights.scale[run] + at), bias = load(weights.bias[run] + at);
          UNROLLED(t, kCount) {
            const F product = scaled_total(dots[t][v].total, scale, bias);
            store(out + t * kPanelRows + at, mul_add(product, splat(x[t].scale[run]), load(out + t * kPanelRows + at)));
          }
        }
      }
    }
  }
};

}  // namespace
}  // namespace qwenlet
