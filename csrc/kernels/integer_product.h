// Quantized weights times 8-bit activations: the product of decode, and of prefill where that has none of its own.
//
// The weights are used exactly as stored. Activations have a scale for every 32 columns. A group's byte
// products are summed on top of kMagicBits, so the sum can be read as a float and one fused multiply-add
// removes the constant and applies the weights' scale. Both paths below do the same arithmetic in the same
// order, so a token's result does not depend on what else is in the batch. So do the tiles of integer_avx2.h and
// integer_i8mm.h, which take their place where they are faster.
#pragma once

#include "kernels/integer_inputs.h"
#ifdef QWENLET_AVX2_ALONE
#include "kernels/integer_avx2.h"
#elif defined(QWENLET_I8MM)
#include "kernels/integer_i8mm.h"
#endif

namespace qwenlet {
namespace {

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

template <class Format, int kTokens, class Stream>
QWENLET_KERNEL void stream_dots(const uint8_t* panel, int64_t cols, const ActivationRows& rows, Stream& stream,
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

// out is [kTokens, kPanelRows].
template <class Format, int kTokens, class Stream>
void stream_panel(const uint8_t* panel, int64_t cols, const ActivationRows& rows, Stream& stream, float* out) {
  if constexpr (kTakesChunkTiles<Format>)
    stream_chunks<Format, kTokens>(panel, cols, rows, stream, out);
  else
    stream_dots<Format, kTokens>(panel, cols, rows, stream, out);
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

#ifdef QWENLET_I8MM
using Tiles = MatrixTiles;
#else
struct Tiles {
  static constexpr int kTokens = kTileTokens, kRows = kTileVectors * kLanes;
  using Part = UnpackedPart;
  template <class Format> static constexpr auto unpack = qwenlet::unpack<Format>;
  template <class Format, int kCount> static constexpr auto add = integer_tile<Format, kCount>;
};
#endif

template <class Format> void multiply_dots(const PanelProduct& p, const ActivationRows& rows) {
  const int64_t panel_floats = p.num_tokens * kPanelRows, total_parts = p.cols / kPartCols;
  if (rows.num_tokens <= kFewTokens) {
    return with_constant<kFewTokens>(p.num_tokens, [&](auto tokens) {
      for (int64_t i = 0; i < p.num_panels; ++i)
        stream_dots<Format, tokens()>(p.panel(i), p.cols, rows, *p.stream, p.out + i * panel_floats);
    });
  }
  constexpr int64_t kChunkBytes = Format::kPanelBytes * kChunkParts / Format::kParts;
  // The tiles of one chunk share out the prefetching of the panel's next.
  const int64_t num_tiles = divide_up(p.num_tokens, Tiles::kTokens) * (kPanelRows / Tiles::kRows);
  const int64_t ahead_bytes = round_up(divide_up(kChunkBytes, num_tiles * kChunkParts), 64);
  Tiles::Part unpacked[kChunkParts];
  std::memset(p.out, 0, sizeof(float) * static_cast<size_t>(p.num_panels * panel_floats));
  for (int64_t first = 0; first < total_parts; first += kChunkParts) {
    const int64_t num_parts = lesser(kChunkParts, total_parts - first);
    const bool last = first + kChunkParts >= total_parts;
    for (int64_t i = 0; i < p.num_panels; ++i) {
      const uint8_t* const chunk = p.panel(i) + first / kChunkParts * kChunkBytes;
      Tiles::unpack<Format>(chunk, num_parts, unpacked);
      // After the last chunk comes, most likely, the first of the next group of panels.
      const uintptr_t next =
          last ? reinterpret_cast<uintptr_t>(p.panel(i)) + static_cast<uintptr_t>(p.num_panels * p.panel_bytes)
               : reinterpret_cast<uintptr_t>(chunk + kChunkBytes);
      int64_t fetched = 0;
      for (int64_t token = 0; token < p.num_tokens; token += Tiles::kTokens) {
        with_constant<Tiles::kTokens>(lesser(Tiles::kTokens, p.num_tokens - token), [&](auto tokens) {
          for (int lane = 0; lane < kPanelRows; lane += Tiles::kRows, fetched += ahead_bytes * kChunkParts) {
            Tiles::add<Format, tokens()>(unpacked, num_parts, lane, rows.at(first, p.first_token + token),
                                         p.out + i * panel_floats + token * kPanelRows,
                                         reinterpret_cast<const uint8_t*>(next + static_cast<uintptr_t>(fetched)),
                                         fetched < kChunkBytes ? ahead_bytes : 0);
          }
        });
      }
    }
  }
}

template <class Format> void multiply_quantized(const PanelProduct& p, const ActivationRows& rows) {
  if constexpr (kTakesChunkTiles<Format>)
    multiply_chunks<Format>(p, rows);
  else
    multiply_dots<Format>(p, rows);
}

}  // namespace
}  // namespace qwenlet
