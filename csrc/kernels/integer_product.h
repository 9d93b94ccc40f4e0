// Quantized weights times 8-bit activations: the product of decode, and of prefill where that has none of its own.
//
// The weights are used exactly as stored. Activations have a scale for every 32 columns. A group's byte
// products are summed on top of kMagicBits, so the sum can be read as a float and one fused multiply-add
// removes the constant and applies the weights' scale. Both paths below do the same arithmetic in the same
// order, so a token's result does not depend on what else is in the batch.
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
  uint32_t correction[2];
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

// ---- A few tokens: bound by memory, so weights go from the stream straight to registers. ----

constexpr int kFewTokens = kLanes == 16 ? 8 : kAccumulators > 4 ? 4 : 1;

template <class Format, int kTokens>
QWENLET_INLINE void stream_part(const Format& block, int part, const Activations* x, F (&sums)[kTokens]) {
  constexpr int kSteps = kPartSteps / Format::kGroups;
  UNROLLED(group, Format::kGroups) {
    Dot<Format::kBits> dots[kTokens];
    UNROLLED(t, kTokens) dots[t] = start_dot<Format>(x[t * kChunkParts], group);
    UNROLLED(step, kSteps) {
      const I levels = block.levels(part, group * kSteps + step);
      UNROLLED(t, kTokens)
        add_once(dots[t], levels, x[t * kChunkParts].levels + 4 * (group * kSteps + step), step, kSteps);
    }
    const F scale = block.scale(part, group), bias = scale * splat(-kMagic), minimum = block.minimum(part, group);
    UNROLLED(t, kTokens)
      sums[t] = add_group<Format>(sums[t], dots[t].total, scale, bias, minimum, x[t * kChunkParts], group);
  }
}

// out is [kTokens, kPanelRows].
template <class Format, int kTokens, class Stream>
QWENLET_KERNEL void stream_panel(const uint8_t* panel, int64_t cols, const ActivationRows& rows, Stream& stream,
                                 float* out) {
  Stream ahead = stream.at(panel);
  constexpr int kVectors = kPanelRows / kLanes, kShareBytes = Format::kPanelBytes / (kVectors * Format::kParts);
  constexpr int kPacedParts = kTokens == 1 && kLanes < 16 ? lesser(Format::kParts, 4) : 1;  // between two prefetches
  std::memset(out, 0, sizeof(float) * kTokens * kPanelRows);
  for (int64_t first = 0; first < cols / kPartCols; first += Format::kParts, panel += Format::kPanelBytes) {
    const Activations* const x = rows.at(first, 0);
    for (int vector = 0; vector < kVectors; ++vector) {
      const Format block(panel, vector * kLanes);
      F sums[kTokens];
      UNROLLED(t, kTokens) sums[t] = load(out + t * kPanelRows + vector * kLanes);
      const auto add_part = [&](int part) {
        if (part % kPacedParts == 0)
          ahead.keep_up(panel + (vector * Format::kParts + part + kPacedParts) * kShareBytes);
        stream_part(block, part, x + part, sums);
      };
      if constexpr (kTokens == 1) {  // unpacking is most of the work, and constant shifts make it cheaper
        UNROLLED(part, Format::kParts) add_part(part);
      } else {
        for (int part = 0; part < Format::kParts; ++part) add_part(part);
      }
      UNROLLED(t, kTokens) store(out + t * kPanelRows + vector * kLanes, sums[t]);
    }
  }
  stream = ahead;
}

// ---- Many tokens: bound by arithmetic, so a chunk is unpacked once into L1 and used by every tile. ----

struct alignas(64) UnpackedPart {
  uint8_t levels[kPartSteps][kPanelRows][4];
  float scale[2][kPanelRows], bias[2][kPanelRows], minimum[2][kPanelRows];
};

template <class Format> QWENLET_KERNEL void unpack(const uint8_t* blocks, int64_t num_parts, UnpackedPart* out) {
  for (int64_t first = 0; first < num_parts; first += Format::kParts, blocks += Format::kPanelBytes) {
    for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      const Format block(blocks, lane);
      UNROLLED(part, Format::kParts) {
        UnpackedPart& to = out[first + part];
        UNROLLED(step, kPartSteps) store_words(to.levels[step][lane], block.levels(part, step));
        UNROLLED(group, Format::kGroups) {
          const F scale = block.scale(part, group);
          store(to.scale[group] + lane, scale);
          store(to.bias[group] + lane, scale * splat(-kMagic));
          if constexpr (Format::kHasMinimum) store(to.minimum[group] + lane, block.minimum(part, group));
        }
      }
    }
  }
}

constexpr int kTileVectors = kLanes == 4 && kAccumulators == 24 ? 4 : 2;
// Half of the registers hold dot products. With 16 registers and VNNI all do, since fewer would wait on each other.
constexpr int kTileTokens = kLanes == 8 && kFastBytes ? 6 : kAccumulators / 2 / kTileVectors;

// Adds to out, which is [kTokens, kPanelRows]. Prefetches ahead_bytes at `ahead` for each part.
template <class Format, int kTokens>
QWENLET_KERNEL void integer_tile(const UnpackedPart* weights, int64_t num_parts, int lane, const Activations* x,
                                 float* out, const uint8_t* ahead, int64_t ahead_bytes) {
  constexpr int kSteps = kPartSteps / Format::kGroups;
  constexpr bool kHoldsSums = kAccumulators > 12;  // with 16 registers they are better off in L1
  F sums[kTokens][kTileVectors];
  out += lane;
  UNROLLED(t, kHoldsSums ? kTokens : 0)
    UNROLLED(v, kTileVectors) sums[t][v] = load(out + t * kPanelRows + v * kLanes);
  // Every array of a part has 4 bytes a row, so one pointer with constant offsets reaches these lanes in all.
  const uint8_t* mine = reinterpret_cast<const uint8_t*>(weights) + 4 * lane;
  const auto floats = [&](size_t array, int group, int v) {
    return load(reinterpret_cast<const float*>(mine + array) + group * kPanelRows + v * kLanes);
  };
  for (int64_t part = 0; part < num_parts; ++part, mine += sizeof(UnpackedPart), ++x) {
    prefetch_bytes(ahead, part * ahead_bytes, ahead_bytes);
    UNROLLED(group, Format::kGroups) {
      Dot<Format::kBits> dots[kTokens][kTileVectors];
      UNROLLED(t, kTokens)
        UNROLLED(v, kTileVectors) dots[t][v] = start_dot<Format>(x[t * kChunkParts], group);
      UNROLLED(step, kSteps) {
        const uint8_t* const words = mine + offsetof(UnpackedPart, levels) + 4 * (group * kSteps + step) * kPanelRows;
        I levels[kTileVectors];
        UNROLLED(v, kTileVectors) levels[v] = load_words(words + 4 * v * kLanes);
        UNROLLED(t, kTokens) {
          const I four = splat_bytes(x[t * kChunkParts].levels + 4 * (group * kSteps + step));
          UNROLLED(v, kTileVectors) dots[t][v].add(levels[v], four, step, kSteps);
        }
      }
      UNROLLED(v, kTileVectors)
        UNROLLED(t, kTokens) {
          if constexpr (!kHoldsSums) sums[t][v] = load(out + t * kPanelRows + v * kLanes);
          sums[t][v] = add_group<Format>(sums[t][v], dots[t][v].total, floats(offsetof(UnpackedPart, scale), group, v),
                                         floats(offsetof(UnpackedPart, bias), group, v),
                                         floats(offsetof(UnpackedPart, minimum), group, v), x[t * kChunkParts], group);
          if constexpr (!kHoldsSums) store(out + t * kPanelRows + v * kLanes, sums[t][v]);
        }
    }
  }
  UNROLLED(t, kHoldsSums ? kTokens : 0)
    UNROLLED(v, kTileVectors) store(out + t * kPanelRows + v * kLanes, sums[t][v]);
}

// Some tokens times some panels of one matrix. out is [panels, tokens, kPanelRows].
struct PanelProduct {
  const uint8_t* panels;
  int64_t panel_bytes, num_panels, cols, first_token, num_tokens;
  ReadAhead* stream;
  float* out;

  const uint8_t* panel(int64_t index) const { return panels + index * panel_bytes; }
};

template <class Format> void multiply_quantized(const PanelProduct& p, const ActivationRows& rows) {
  const int64_t panel_floats = p.num_tokens * kPanelRows, total_parts = p.cols / kPartCols;
  if (rows.num_tokens <= kFewTokens) {
    return with_constant<kFewTokens>(p.num_tokens, [&](auto tokens) {
      for (int64_t i = 0; i < p.num_panels; ++i)
        stream_panel<Format, tokens()>(p.panel(i), p.cols, rows, *p.stream, p.out + i * panel_floats);
    });
  }
  constexpr int64_t kChunkBytes = Format::kPanelBytes * kChunkParts / Format::kParts;
  constexpr int kTileRows = kTileVectors * kLanes;
  // The tiles of one chunk share out the prefetching of the panel's next.
  const int64_t num_tiles = divide_up(p.num_tokens, kTileTokens) * (kPanelRows / kTileRows);
  const int64_t ahead_bytes = round_up(divide_up(kChunkBytes, num_tiles * kChunkParts), 64);
  UnpackedPart unpacked[kChunkParts];
  std::memset(p.out, 0, sizeof(float) * static_cast<size_t>(p.num_panels * panel_floats));
  for (int64_t first = 0; first < total_parts; first += kChunkParts) {
    const int64_t num_parts = lesser(kChunkParts, total_parts - first);
    const bool last = first + kChunkParts >= total_parts;
    for (int64_t i = 0; i < p.num_panels; ++i) {
      const uint8_t* const chunk = p.panel(i) + first / kChunkParts * kChunkBytes;
      unpack<Format>(chunk, num_parts, unpacked);
      // After the last chunk comes, most likely, the first of the next group of panels.
      const uintptr_t next =
          last ? reinterpret_cast<uintptr_t>(p.panel(i)) + static_cast<uintptr_t>(p.num_panels * p.panel_bytes)
               : reinterpret_cast<uintptr_t>(chunk + kChunkBytes);
      int64_t fetched = 0;
      for (int64_t token = 0; token < p.num_tokens; token += kTileTokens) {
        with_constant<kTileTokens>(lesser(kTileTokens, p.num_tokens - token), [&](auto tokens) {
          for (int lane = 0; lane < kPanelRows; lane += kTileRows, fetched += ahead_bytes * kChunkParts) {
            integer_tile<Format, tokens()>(unpacked, num_parts, lane, rows.at(first, p.first_token + token),
                                           p.out + i * panel_floats + token * kPanelRows,
                                           reinterpret_cast<const uint8_t*>(next + static_cast<uintptr_t>(fetched)),
                                           fetched < kChunkBytes ? ahead_bytes : 0);
          }
        });
      }
    }
  }
}

}  // namespace
}  // namespace qwenlet
