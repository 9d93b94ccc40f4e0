// The tiles of integer_product.h for AVX2 without VNNI, where even a few tokens are bound by arithmetic.
//
// A tile goes over a chunk twice. It first stores the integer totals of every part, and then turns them all into
// floats. Done together, the long chain of float operations would hold up the next part's products. The loops over
// parts are not unrolled, since they would outgrow the processor's cache of decoded instructions.
#pragma once

#include "kernels/integer_inputs.h"
#include "kernels/short_sums.h"

namespace qwenlet {
namespace {

// Up to kChunkParts parts of a panel, as they are stored.
template <class Format> struct StoredChunk {
  static constexpr int kPeriod = std::is_same_v<Format, Q4_K> ? 2 : 1;  // parts until the same code unpacks the next
  static constexpr int kPartBytes = Format::kPanelBytes / Format::kParts;
  static constexpr bool kIsOneBlock = Format::kParts == kChunkParts;  // or else each part is one
  const uint8_t* data;
  int num_parts;

  Format block(int part, int lane) const { return Format(data + (kIsOneBlock ? 0 : part * kPartBytes), lane); }

  // Returns a function from a step and a vector to their levels.
  auto levels(int part, int lane) const {
    return [start = opaque(data + (kIsOneBlock ? 0 : part * kPartBytes) + 4 * lane), part](int step, int v) {
      return Format(start, v * kLanes).levels(kIsOneBlock ? part : 0, step);
    };
  }
};

struct alignas(64) UnpackedChunk {
  static constexpr int kPeriod = 1;
  uint8_t bytes[kChunkParts][kPartSteps][kPanelRows][4];
  int num_parts;

  template <class Format> QWENLET_KERNEL void read(StoredChunk<Format> chunk) {
    num_parts = chunk.num_parts;
    for (int first = 0; first < chunk.num_parts; first += Format::kParts)
      for (int lane = 0; lane < kPanelRows; lane += kLanes)
        UNROLLED(i, Format::kParts)
          UNROLLED(step, kPartSteps)
            store_words(bytes[first + i][step][lane], chunk.block(first, lane).levels(i, step));
  }

  auto levels(int part, int lane) const {
    return [start = opaque(bytes[part][0][lane])](int step, int v) {
      return load_words(start + 4 * (step * kPanelRows + v * kLanes));
    };
  }
};

// A chunk's scales. A part is summed in kRuns runs, each of which fits 16 bits and is then widened with a factor.
template <class Format> struct alignas(64) FloatScales {
  static constexpr bool kWidened = Format::kBits == 8;  // then its one total is 256 times the sum
  static constexpr int kRuns = kWidened ? 1 : greater(Format::kGroups, kPartSteps / Dot<Format::kBits>::kRun);
  float scale[kChunkParts][Format::kGroups][kPanelRows];
  float minimum_or_bias[kChunkParts][Format::kGroups][kPanelRows];

  QWENLET_KERNEL void read(StoredChunk<Format> chunk) {
    for (int first = 0; first < chunk.num_parts; first += Format::kParts) {
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const Format block = chunk.block(first, lane);
        UNROLLED(i, Format::kParts)
          UNROLLED(group, Format::kGroups) {
            const F own = block.scale(i, group);
            store(scale[first + i][group] + lane, kWidened ? own * splat(1.0f / 256) : own);
            if constexpr (!kWidened)
              store(minimum_or_bias[first + i][group] + lane,
                    Format::kHasMinimum ? block.minimum(i, group) : own * splat(-kMagic));
          }
      }
    }
  }

  I factor(int, int, int) const { return splat_word(0x00010001); }
  F start(const float* out) const { return load(out); }
  F finish(F sum, const float*, int) const { return sum; }

  F add(F sum, const I (&totals)[kRuns], const Activations& x, int part, int lane) const {
    constexpr int kGroupRuns = kRuns / Format::kGroups;
    UNROLLED(group, Format::kGroups) {
      I total = totals[group * kGroupRuns];
      UNROLLED(run, kGroupRuns - 1) total = total + totals[group * kGroupRuns + run + 1];
      const F own = load(scale[part][group] + lane);
      const float* const other = minimum_or_bias[part][group] + lane;
      if constexpr (Format::kHasMinimum || kWidened)
        sum = mul_add(to_float(total) * own, splat(x.scale), sum);
      else
        sum = mul_add(scaled_total(total + splat_word(x.correction[group]), own, load(other)), splat(x.scale), sum);
      if constexpr (Format::kHasMinimum) sum = mul_add(load(other), splat(bits_as<float>(x.correction[group])), sum);
    }
    return sum;
  }
};

// The same for Q6_K. The factors are its groups' scales, so a part goes to floats once and not twice.
template <class Format> struct alignas(64) WholeScales {
  static constexpr int kRuns = 2;
  uint32_t factors[kChunkParts][kRuns][kPanelRows];
  float unit[kPanelRows];

  QWENLET_KERNEL void read(StoredChunk<Format> chunk) {
    for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      const Format block = chunk.block(0, lane);
      store(unit + lane, block.unit());
      UNROLLED(part, kChunkParts)
        UNROLLED(run, kRuns)
          store_words(factors[part][run] + lane,
                      byte_in_both_halves(block.scale_word(part), block.scale_byte(part, run)));
    }
  }

  I factor(int part, int run, int lane) const { return load_words(factors[part][run] + lane); }
  F start(const float*) const { return splat(0.0f); }
  F finish(F sum, const float* out, int lane) const { return mul_add(sum, load(unit + lane), load(out)); }

  F add(F sum, const I (&totals)[kRuns], const Activations& x, int, int) const {
    return mul_add(to_float(totals[0] + totals[1]), splat(x.scale), sum);
  }
};

template <class Format>
using ChunkScales = std::conditional_t<kTakesWholeScales<Format>, WholeScales<Format>, FloatScales<Format>>;

// Keeps a stream going at the pace of the work on a chunk.
template <class Stream> struct Pace {
  Stream stream;
  uintptr_t position, share_bytes;  // a share is one vector of one part, in one tile

  void advance(int num_shares) {
    position += num_shares * share_bytes;
    stream.keep_up(reinterpret_cast<const void*>(position));
  }
};

template <class Format, int kTokens> struct ChunkTile {
  using Scales = ChunkScales<Format>;
  static constexpr int kVectors = kTokens == 1 ? 4 : 2, kRunSteps = kPartSteps / Scales::kRuns;
  using Totals = I[kTokens][kVectors][Scales::kRuns];

  template <class Chunk>
  QWENLET_INLINE static void sum_shorts(const Chunk& chunk, const Scales& scales, int part, int lane,
                                        const Activations* x, Totals& totals) {
    const auto levels_at = chunk.levels(part, lane);
    UNROLLED(run, Scales::kRuns) {
      ShortSums<kTokens, kVectors> shorts;
      UNROLLED(i, kRunSteps) {
        const int step = run * kRunSteps + i;
        I levels[kVectors];
        UNROLLED(v, kVectors) levels[v] = {settled(levels_at(step, v).v)};
        UNROLLED(t, kTokens) {
          const Activations& mine = x[t * kChunkParts + part];
          if (i == 0 && kTakesWholeScales<Format>) shorts.start(t, mine.correction[run]);
          shorts.add(t, levels, mine.levels + 4 * step, i == 0 && !kTakesWholeScales<Format>);
        }
      }
      UNROLLED(v, kVectors) {
        const I factor = scales.factor(part, run, lane + v * kLanes);
        UNROLLED(t, kTokens) totals[t][v][run] = shorts.times(t, v, factor);
      }
    }
  }

  // A part's activations in 16 bits: columns 0 and 2 of every four, and then 1 and 3.
  struct Widened {
    alignas(32) uint32_t pairs[kTokens][2][kPartSteps];

    void read(const Activations* x) {
      UNROLLED(t, kTokens) {
        const I bytes = load_words(x[t * kChunkParts].levels);
        store_words(pairs[t][0], lower_high_bytes(raise_low_bytes(bytes)));
        store_words(pairs[t][1], lower_high_bytes(bytes));
      }
    }
  };

  // Whole bytes overflow a 16-bit sum unless their signs are first moved across, which is slower than this.
  template <class Chunk>
  QWENLET_INLINE static void sum_widened(const Chunk& chunk, int part, int lane, const Widened& x, Totals& totals) {
    const auto levels_at = chunk.levels(part, lane);
    PairSums<kTokens, kVectors> pairs;
    UNROLLED(step, kPartSteps)
      UNROLLED(odd, 2) {
        I levels[kVectors];
        UNROLLED(v, kVectors) {
          const I bytes = levels_at(step, v);
          levels[v] = {settled((odd ? bytes & splat_word(0xff00ff00) : raise_low_bytes(bytes)).v)};
        }
        UNROLLED(t, kTokens) pairs.add(t, levels, &x.pairs[t][odd][step], step + odd == 0);
      }
    UNROLLED(t, kTokens)
      UNROLLED(v, kVectors) totals[t][v][0] = pairs.sums[t][v];
  }

  // Adds to out, which is [kTokens, kPanelRows].
  template <class Chunk, class Stream>
  QWENLET_KERNEL static void add(const Chunk& chunk, const Scales& scales, const Activations* x, float* out,
                                 Pace<Stream>& kept_pace) {
    Pace<Stream> pace = kept_pace;
    const int num_parts = Format::kParts == kChunkParts ? kChunkParts : chunk.num_parts;
    Widened widened[kChunkParts];
    for (int part = 0; Format::kBits == 8 && part < num_parts; ++part) widened[part].read(x + part);
    for (int lane = 0; lane < kPanelRows; lane += kVectors * kLanes, out += kVectors * kLanes) {
      Totals totals[kChunkParts];
      for (int period = 0; period < num_parts / Chunk::kPeriod; ++period) {
        pace.advance(Chunk::kPeriod * kVectors);
        UNROLLED(i, Chunk::kPeriod) {
          const int part = period * Chunk::kPeriod + i;
          if constexpr (Format::kBits == 8)
            sum_widened(chunk, part, lane, widened[part], totals[part]);
          else
            sum_shorts(chunk, scales, part, lane, x, totals[part]);
        }
      }
      F sums[kTokens][kVectors];
      UNROLLED(t, kTokens)
        UNROLLED(v, kVectors) sums[t][v] = scales.start(out + t * kPanelRows + v * kLanes);
      for (int part = 0; part < num_parts; ++part)
        UNROLLED(t, kTokens)
          UNROLLED(v, kVectors)
            sums[t][v] = scales.add(sums[t][v], totals[part][t][v], x[t * kChunkParts + part], part, lane + v * kLanes);
      UNROLLED(t, kTokens)
        UNROLLED(v, kVectors) {
          float* const sum = out + t * kPanelRows + v * kLanes;
          store(sum, scales.finish(sums[t][v], sum, lane + v * kLanes));
        }
    }
    kept_pace = pace;
  }
};

// Tokens shared out evenly among the fewest tiles that take kMost each.
template <int kMost> struct EvenTiles {
  int num_tiles, fewer, num_larger;

  explicit EvenTiles(int num_tokens)
      : num_tiles((num_tokens + kMost - 1) / kMost),
        fewer(num_tokens / num_tiles),
        num_larger(num_tokens % num_tiles) {}

  // Calls body(Int<tokens>, first token) for each. None may have fewer than kLeast.
  template <int kLeast = 1, class Body> void for_each(const Body& body) const {
    for (int tile = 0, token = 0; tile < num_tiles; ++tile) {
      const int count = fewer + (tile < num_larger);
      with_constant<kMost - kLeast + 1>(count - kLeast + 1,
                                        [&](auto more) { body(Int<more() + kLeast - 1>{}, token); });
      token += count;
    }
  }
};

// Calls body(chunk, scales, activations, pace) for each chunk of a panel.
template <class Format, class Stream, class Body>
void for_each_chunk(const uint8_t* panel, int64_t cols, const ActivationRows& rows, int num_tiles, Stream& stream,
                    const Body& body) {
  constexpr int kPartBytes = StoredChunk<Format>::kPartBytes;
  Pace<Stream> pace{stream.at(panel), 0, static_cast<uintptr_t>(kPartBytes / (kPanelRows / kLanes) / num_tiles)};
  ChunkScales<Format> scales;
  for (int64_t first = 0; first < cols / kPartCols; first += kChunkParts) {
    const auto num_parts = static_cast<int>(lesser(kChunkParts, cols / kPartCols - first));
    const StoredChunk<Format> chunk{panel + first * kPartBytes, num_parts};
    pace.position = reinterpret_cast<uintptr_t>(chunk.data);
    scales.read(chunk);
    body(chunk, scales, rows.at(first, 0), pace);
  }
  stream = pace.stream;
}

// One tile's tokens times a panel. out is [kTokens, kPanelRows].
template <class Format, int kTokens, class Stream>
void stream_chunks(const uint8_t* panel, int64_t cols, const ActivationRows& rows, Stream& stream, float* out) {
  std::memset(out, 0, sizeof(float) * kTokens * kPanelRows);
  for_each_chunk<Format>(panel, cols, rows, 1, stream, [&](auto chunk, const auto& scales, auto x, auto& pace) {
    ChunkTile<Format, kTokens>::add(chunk, scales, x, out, pace);
  });
}

template <class Format> void multiply_chunks(const PanelProduct& p, const ActivationRows& rows) {
  const auto num_tokens = static_cast<int>(p.num_tokens);
  const EvenTiles<5> few(num_tokens);
  const EvenTiles<4> many(num_tokens);
  // Up to two tiles each unpack the weights for themselves. Q8_0 has nothing to unpack.
  constexpr bool kMayUnpack = !std::is_same_v<Format, Q8_0>;
  const bool unpacks = kMayUnpack && few.num_tiles > 2;
  UnpackedChunk unpacked;
  float* out = p.out;
  const auto add_chunk = [&](auto chunk, const auto& scales, const Activations* x, auto& pace) {
    const auto tile_of = [&](const auto& source) {
      return [&](auto tokens, int token) {
        ChunkTile<Format, tokens()>::add(source, scales, x + token * kChunkParts, out + token * kPanelRows, pace);
      };
    };
    if (!unpacks) return few.for_each(tile_of(chunk));
    if constexpr (kMayUnpack) {
      unpacked.read(chunk);
      many.for_each<3>(tile_of(unpacked));
    }
  };
  std::memset(out, 0, sizeof(float) * static_cast<size_t>(p.num_panels * num_tokens * kPanelRows));
  for (int64_t i = 0; i < p.num_panels; ++i, out += num_tokens * kPanelRows)
    for_each_chunk<Format>(p.panel(i), p.cols, {rows.at(0, p.first_token), rows.num_tokens},
                           unpacks ? many.num_tiles : few.num_tiles, *p.stream, add_chunk);
}

}  // namespace
}  // namespace qwenlet
