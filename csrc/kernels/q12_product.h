// Q12 weights times 16-bit activations, or times floats where pairs of 16 bits are no faster.
//
// Every token takes the same arithmetic, whatever else is in the batch.
#pragma once

#include "kernels/float_product.h"
#include "kernels/integer_product.h"
#include "kernels/rows.h"
#include "quant/q12.h"

namespace qwenlet {
namespace {

constexpr int kChunkBlocks = kChunkCols / Q12::kCols;

// A block's columns of one token, paired as the weights are.
struct ShortBlock {
  uint32_t pairs[Q12::kPairs];
  float scale;
};

// Stored [chunk of 256 columns][token][block], so a tile reads consecutive memory.
struct ShortRows {
  ShortBlock* data;
  int64_t num_tokens;

  ShortBlock* at(int64_t block, int64_t token) const {
    return data + (block / kChunkBlocks * num_tokens + token) * kChunkBlocks + block % kChunkBlocks;
  }
};

// The finest step at which a block's levels fit 16 bits, and the sum of their products with any weights fits 32.
inline float finest_step(const float* values) {
  constexpr float kTopLevel = 32767, kTopMeanLevel = 8190;  // 128 x 8191 x 2048 is under 2^31
  F sum = splat(0.0f);
  for (int col = 0; col < Q12::kCols; col += kLanes) sum = sum + abs(load(values + col));
  const float for_level = largest_magnitude(values, Q12::kCols) * (1 / kTopLevel);
  const float for_sum = sum_of(sum) * (1 / (kTopMeanLevel * Q12::kCols));
  return for_level > for_sum ? for_level : for_sum;
}

inline void round_to_shorts(const Rows& x, const ShortRows& out, Workers& workers) {
  for_each_row(workers, x.rows, [&](int64_t token) {
    for (int64_t block = 0; block < x.cols / Q12::kCols; ++block) {
      const float* const values = row(x, token) + block * Q12::kCols;
      ShortBlock& to = *out.at(block, token);
      to.scale = finest_step(values);
      const float factor = to.scale > 1e-30f ? 1 / to.scale : 0.0f;
      for (int i = 0; i < Q12::kPairs; i += kLanes) store_words(to.pairs + i, round_pairs(values + i, factor, 0));
    }
  });
}

constexpr int kShortVectors = 2, kShortLanes = kShortVectors * kLanes, kShortTokens = kAccumulators / kShortVectors;

// A block of a panel in signed 16-bit levels.
struct alignas(64) ShortWeights {
  uint32_t pairs[kPanelRows / kShortLanes][Q12::kPairs][kShortLanes];
  float scale[kPanelRows];
};

QWENLET_KERNEL void unpack_to_shorts(const uint8_t* block, ShortWeights& out) {
  // Raising each half to 2^15 - kOffset + level carries nothing into the next, and flipping that bit takes 2^15 off.
  const I raised = splat_word((0x8000 - Q12::kOffset) * 0x00010001u), signs = splat_word(0x80008000);
  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    const Q12 weights{block, lane};
    store(out.scale + lane, weights.scale());
    weights.each_pair([&](int index, I levels) {
      store_words(out.pairs[lane / kShortLanes][index] + lane % kShortLanes, (levels + raised) ^ signs);
    });
  }
}

// Adds one block's products to out, which is [kTokens, kPanelRows].
template <int kTokens> QWENLET_KERNEL void short_tile(const ShortWeights& weights, const ShortBlock* x, float* out) {
  for (int lane = 0; lane < kPanelRows; lane += kShortLanes) {
    const auto& pairs = weights.pairs[lane / kShortLanes];
    I totals[kTokens][kShortVectors];
    UNROLLED(t, kTokens)
      UNROLLED(v, kShortVectors) totals[t][v] = splat_word(0);
    for (int first = 0; first < Q12::kPairs; first += 4) {
      UNROLLED(i, 4) {
        I levels[kShortVectors];
        UNROLLED(v, kShortVectors) levels[v] = load_words(pairs[first + i] + v * kLanes);
        UNROLLED(t, kTokens) {
          const I two = splat_bytes(reinterpret_cast<const int8_t*>(x[t * kChunkBlocks].pairs + first + i));
          UNROLLED(v, kShortVectors) totals[t][v] = add_pair_products(totals[t][v], levels[v], two);
        }
      }
    }
    UNROLLED(t, kTokens)
      UNROLLED(v, kShortVectors) {
        float* const sum = out + t * kPanelRows + lane + v * kLanes;
        const F product = to_float(totals[t][v]) * load(weights.scale + lane + v * kLanes);
        store(sum, mul_add(product, splat(x[t * kChunkBlocks].scale), load(sum)));
      }
  }
}

inline void multiply_q12(const PanelProduct& p, const ShortRows& rows) {
  constexpr int64_t kChunkBytes = kChunkBlocks * Q12::kPanelBytes;
  const int64_t total_blocks = p.cols / Q12::kCols;
  const int64_t share = round_up(divide_up(kChunkBytes, divide_up(p.num_tokens, kShortTokens)), 64);
  ShortWeights unpacked[kChunkBlocks];
  std::memset(p.out, 0, sizeof(float) * static_cast<size_t>(p.num_panels * p.num_tokens * kPanelRows));
  for (int64_t first = 0; first < total_blocks; first += kChunkBlocks) {
    const int64_t num_blocks = lesser(kChunkBlocks, total_blocks - first);
    // After the last chunk comes, most likely, the first of the next group of panels.
    const int64_t skipped_panels = first + num_blocks < total_blocks ? 0 : p.num_panels - 1;
    const int64_t to_next = num_blocks * Q12::kPanelBytes + skipped_panels * p.panel_bytes;
    for (int64_t i = 0; i < p.num_panels; ++i) {
      const uint8_t* const chunk = p.panel(i) + first * Q12::kPanelBytes;
      for (int64_t b = 0; b < num_blocks; ++b) unpack_to_shorts(chunk + b * Q12::kPanelBytes, unpacked[b]);
      for (int64_t token = 0, fetched = 0; token < p.num_tokens; token += kShortTokens, fetched += share) {
        prefetch_bytes(chunk, to_next + fetched, lesser(share, kChunkBytes - fetched));
        float* const out = p.out + (i * p.num_tokens + token) * kPanelRows;
        with_constant<kShortTokens>(lesser(kShortTokens, p.num_tokens - token), [&](auto tokens) {
          for (int64_t b = 0; b < num_blocks; ++b)
            short_tile<tokens()>(unpacked[b], rows.at(first + b, p.first_token + token), out);
        });
      }
    }
  }
}

// A block of a panel as [Q12::kCols, kPanelRows].
QWENLET_KERNEL void unpack_to_floats(const uint8_t* block, float* out) {
  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    const Q12 weights{block, lane};
    const F scale = weights.scale();
    const auto put = [&](int col, I level) {
      store(out + col * kPanelRows + lane, (to_float(level) - splat(Q12::kOffset)) * scale);
    };
    weights.each_pair([&](int index, I levels) {
      put(index, levels & splat_word(0xffff));
      put(index + Q12::kPairs, shift_right(levels, 16));
    });
  }
}

inline void multiply_q12(const PanelProduct& p, const Rows& x) {
  alignas(64) float unpacked[Q12::kCols * kPanelRows];
  for (int64_t col = 0; col < p.cols; col += Q12::kCols) {
    for (int64_t i = 0; i < p.num_panels; ++i) {
      unpack_to_floats(p.panel(i) + col / Q12::kCols * Q12::kPanelBytes, unpacked);
      multiply(FloatProduct<float>{.a = row(x, p.first_token) + col,
                                   .a_row_stride = x.stride,
                                   .a_depth_stride = 1,
                                   .b = unpacked,
                                   .c = p.out + i * p.num_tokens * kPanelRows,
                                   .c_stride = kPanelRows,
                                   .rows = p.num_tokens,
                                   .depth = Q12::kCols,
                                   .cols = kPanelRows,
                                   .keep = col ? &kKeepAll : nullptr});
    }
  }
}

inline void decode_q12_row(const uint8_t* panel, int64_t cols, int64_t lane, float* out) {
  float unpacked[Q12::kCols * kPanelRows];
  for (int64_t block = 0; block < cols / Q12::kCols; ++block) {
    unpack_to_floats(panel + block * Q12::kPanelBytes, unpacked);
    for (int col = 0; col < Q12::kCols; ++col) *out++ = unpacked[col * kPanelRows + lane];
  }
}

}  // namespace
}  // namespace qwenlet
