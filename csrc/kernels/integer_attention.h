// Attention for many queries, with both products in 16-bit integers, which round about as much as F16 does.
//
// A block of keys and values is rounded once, with a scale for each token, and then serves every query of the task.
// Each lane of a vector is a query, so the softmax never sums across lanes. A query's result depends only on the
// tokens that it sees.
#pragma once

#include "kernels/attention_inputs.h"

namespace qwenlet {
namespace {

constexpr int kQueryVectors = 2, kQueryLanes = kQueryVectors * kLanes;
constexpr int kScoreRows = kAccumulators == 24 ? 8 : 4;  // keys or channels in a tile
constexpr float kLog2E = 1.44269504f;
constexpr float kSmallestScale = 1e-12f;
constexpr float kTopValue = 8191, kTopWeight = 4095;  // 64 such products fit 31 bits
constexpr float kLength = 32700;                      // that a query and a key are scaled to, so their product fits too

// Joins two levels in a word. Each comes as kMagic + level, whose low bits are that level's.
inline I word_of(F low, F high) { return (as_words(low) & splat_word(0xffff)) | shift_left(as_words(high), 16); }

// kLanes vectors, one in each lane, rounded to words of two dimensions. element(d) gives dimension d of each.
// Writes word w at words + w * stride, and returns the scales.
template <class Element> inline F round_lanes(const Element& element, int64_t size, float* words, int64_t stride) {
  F squares[4] = {};
  for (int64_t d = 0; d < size; d += 4)
    UNROLLED(i, 4) squares[i] = mul_add(element(d + i), element(d + i), squares[i]);
  float scales[kLanes];
  store(scales, (squares[0] + squares[1]) + (squares[2] + squares[3]));
  for (float& each : scales) each = sqrtf(each) / kLength + kSmallestScale;
  const F inverse = splat(1.0f) / load(scales);
  const auto level = [&](int64_t d) { return mul_add(element(d), inverse, splat(kMagic)); };
  for (int64_t d = 0; d < size; d += 2, words += stride) store_words(words, word_of(level(d), level(d + 1)));
  return load(scales);
}

// A block of keys and values in integers.
struct RoundedBlock {
  float* keys;           // [64 / kLanes][words of a key][kLanes]
  float* values;         // [head_size / kLanes][words of 64 tokens][kLanes]
  float* key_scales;     // [64]
  float* value_logs;     // [64]: the binary logarithm of each value's scale
  float* value_inverse;  // [64]: one over that scale

  RoundedBlock(Carver& carver, int64_t size)
      : keys(carver.take(kBlockTokens * size / 2)),
        values(carver.take(kBlockTokens * size / 2)),
        key_scales(carver.take(kBlockTokens)),
        value_logs(carver.take(kBlockTokens)),
        value_inverse(carver.take(kBlockTokens)) {}
};

template <class Element>
QWENLET_KERNEL void round_keys(const KvBlock<Element>& block, int64_t size, const RoundedBlock& out) {
  const int64_t num_words = size / 2;
  for (int slot = 0; slot < kBlockTokens; slot += kLanes) {
    float* const words = out.keys + slot * num_words;
    const auto element = [&](int64_t d) { return load(block.keys + d * kBlockTokens + slot); };
    F scales = round_lanes(element, size, words, kLanes);
    if constexpr (KvBlock<Element>::kScaled) scales = scales * load(block.key_scales + slot);
    store(out.key_scales + slot, scales);
  }
}

template <class Element>
QWENLET_KERNEL void round_values(const KvBlock<Element>& block, int64_t size, const RoundedBlock& out) {
  const int64_t width = strip_width(size);
  float factors[kBlockTokens];
  for (int slot = 0; slot < kBlockTokens; ++slot) {
    F largest = splat(0.0f);
    for (int64_t strip = 0; strip < size; strip += width)
      for (int64_t d = 0; d < width; d += kLanes)
        largest = max(largest, abs(load(block.values + strip * kBlockTokens + slot * width + d)));
    float step = max_of(largest) / kTopValue + kSmallestScale;
    factors[slot] = 1.0f / step;
    if constexpr (KvBlock<Element>::kScaled) step = step * block.value_scales[slot] + kSmallestScale;
    out.value_logs[slot] = log2f(step);
    out.value_inverse[slot] = 1.0f / step;
  }
  float* words = out.values;
  for (int64_t d = 0; d < size; d += kLanes) {
    const Element* const channels = block.values + d / width * width * kBlockTokens + d % width;
    const auto level = [&](int slot) {
      return mul_add(load(channels + slot * width), splat(factors[slot]), splat(kMagic));
    };
    for (int slot = 0; slot < kBlockTokens; slot += 2, words += kLanes)
      store_words(words, word_of(level(slot), level(slot + 1)));
  }
}

// kQueryLanes queries, and their softmax in progress. Every array has one entry for each in its last axis.
struct QueryLanes {
  float* words;    // [words of a query]
  float* sums;     // [head_size]: of 2^(score - largest) * value
  float* scales;   // which give scores in powers of two
  float* last;     // the position of the last key that it sees
  float* largest;  // of the scores so far
  float* total;    // the sum of 2^(score - largest)

  static int64_t num_floats(int64_t size) { return (size / 2 + size + 4) * kQueryLanes; }
  QueryLanes(float* memory, int64_t size)
      : words(memory),
        sums(words + size / 2 * kQueryLanes),
        scales(sums + size * kQueryLanes),
        last(scales + kQueryLanes),
        largest(last + kQueryLanes),
        total(largest + kQueryLanes) {}
};

using ScoreTile = I[kScoreRows][kQueryVectors];

// Adds the products of some rows of a rounded block's keys or values with a matrix of [num_words, kQueryLanes].
inline void add_tile(ScoreTile& tile, const float* rounded, int64_t first_row, const float* lanes, int64_t num_words) {
  const float* shared = rounded + first_row / kLanes * num_words * kLanes + first_row % kLanes;
  for (const float* end = lanes + num_words * kQueryLanes; lanes < end; lanes += kQueryLanes, shared += kLanes) {
    I vectors[kQueryVectors];
    UNROLLED(v, kQueryVectors) vectors[v] = load_words(lanes + v * kLanes);
    UNROLLED(r, kScoreRows) {
      const float* const at = shared + r / kLanes * num_words * kLanes + r % kLanes;
      const I word = splat_bytes(reinterpret_cast<const int8_t*>(at));
      UNROLLED(v, kQueryVectors) tile[r][v] = add_pair_products(tile[r][v], vectors[v], word);
    }
  }
}

// Fills scores, [64, kQueryLanes]. Each has its value's logarithm added, so that the weights carry the values' scales.
QWENLET_KERNEL void score_block(const RoundedBlock& block, const QueryLanes& queries, int64_t size, float* scores) {
  for (int key = 0; key < kBlockTokens; key += kScoreRows) {
    ScoreTile tile;
    UNROLLED(r, kScoreRows)
      UNROLLED(v, kQueryVectors) tile[r][v] = splat_word(0);
    add_tile(tile, block.keys, key, queries.words, size / 2);
    UNROLLED(v, kQueryVectors) {
      const F query_scales = load(queries.scales + v * kLanes);
      UNROLLED(r, kScoreRows) {
        const F score = mul_add(to_float(tile[r][v]) * query_scales, splat(block.key_scales[key + r]),
                                splat(block.value_logs[key + r]));
        store(scores + (key + r) * kQueryLanes + v * kLanes, score);
      }
    }
  }
}

// Hides each key that comes after a query's last, and the slots that hold no token.
inline void mask_block(const QueryLanes& queries, int64_t first_key, int64_t num_keys, const RoundedBlock& block,
                       float* scores) {
  for (int64_t key = 0; key < kBlockTokens; ++key) {
    if (key >= num_keys) block.value_inverse[key] = 0.0f;
    for (int lane = 0; lane < kQueryLanes; lane += kLanes) {
      float* const score = scores + key * kQueryLanes + lane;
      const F lead = load(queries.last + lane) - splat(static_cast<float>(first_key + key) - 0.5f);
      const F ceiling = max(splat(kMasked), lead * splat(-2 * kMasked));
      store(score, key < num_keys ? min(load(score), ceiling) : splat(kMasked));
    }
  }
}

// Within 5e-6 of 2^x for x from -126 to 126, and 0 from -127 down.
inline F power_of_two(F x) {
  x = max(splat(-127.0f), x);
  const F shifted = x + splat(kMagic + 127);  // the low bits are the biased exponent
  const F r = x - (shifted - splat(kMagic + 127));
  F series = mul_add(r, splat(0.009570102f), splat(0.05591786f));
  series = mul_add(series, r, splat(0.24024744f));
  series = mul_add(series, r, splat(0.6931218f));
  series = mul_add(series, r, splat(0.9999993f));
  return series * as_float(shift_left(as_words(shifted), 23));
}

// How a block joins the sums: sums = kept * sums + added * the block's own.
struct Joining {
  float kept[kQueryLanes], added[kQueryLanes];
};

// Turns scores into words of weights, [words of 64 tokens, kQueryLanes], of which the largest is kTopWeight.
QWENLET_KERNEL void weigh_block(const RoundedBlock& block, const QueryLanes& queries, const float* scores,
                                float* weights, Joining& joining) {
  for (int lane = 0; lane < kQueryLanes; lane += kLanes) {
    const auto score = [&](int key) { return load(scores + key * kQueryLanes + lane); };
    F tops[4] = {score(0), score(1), score(2), score(3)};
    for (int key = 4; key < kBlockTokens; key += 4)
      UNROLLED(i, 4) tops[i] = max(tops[i], score(key + i));
    const F top = max(max(tops[0], tops[1]), max(tops[2], tops[3]));
    F totals[2] = {};
    for (int key = 0; key < kBlockTokens; key += 2) {
      F levels[2];
      UNROLLED(i, 2) {
        const F weight = power_of_two(score(key + i) - top);
        totals[i] = mul_add(weight, splat(block.value_inverse[key + i]), totals[i]);
        levels[i] = mul_add(weight, splat(kTopWeight), splat(kMagic));
      }
      store_words(weights + key / 2 * kQueryLanes + lane, word_of(levels[0], levels[1]));
    }
    // exp(0) is exactly 1, so the sums do not drift over thousands of blocks.
    const F before = load(queries.largest + lane), largest = max(before, top);
    const F kept = exp((before - largest) * splat(1 / kLog2E)), added = power_of_two(top - largest);
    store(queries.largest + lane, largest);
    store(queries.total + lane, mul_add(totals[0] + totals[1], added, load(queries.total + lane) * kept));
    store(joining.kept + lane, kept);
    store(joining.added + lane, added * splat(1 / kTopWeight));
  }
}

QWENLET_KERNEL void gather_block(const RoundedBlock& block, const QueryLanes& queries, int64_t size,
                                 const float* weights, const Joining& joining) {
  for (int64_t d = 0; d < size; d += kScoreRows) {
    ScoreTile tile;
    UNROLLED(r, kScoreRows)
      UNROLLED(v, kQueryVectors) tile[r][v] = splat_word(0);
    add_tile(tile, block.values, d, weights, kBlockTokens / 2);
    float* const sums = queries.sums + d * kQueryLanes;
    UNROLLED(v, kQueryVectors) {
      const F kept = load(joining.kept + v * kLanes), added = load(joining.added + v * kLanes);
      UNROLLED(r, kScoreRows) {
        float* const sum = sums + r * kQueryLanes + v * kLanes;
        store(sum, mul_add(to_float(tile[r][v]), added, load(sum) * kept));
      }
    }
  }
}

// One task, in a thread's scratch.
template <class Element> class IntegerAttention {
 public:
  IntegerAttention(const Attention& op, int64_t most_rows, Carver& carver)
      : op_(op),
        size_(op.shape.head_size),
        block_(carver, size_),
        scores_(carver.take(kBlockTokens * kQueryLanes)),
        weights_(carver.take(kBlockTokens / 2 * kQueryLanes)),
        queries_(carver.take(divide_up(most_rows, kQueryLanes) * QueryLanes::num_floats(size_))) {}

  void run(const AttentionTask& task) const {
    const int64_t rows = task.num_tokens * heads_per_kv_head(op_);
    for (int64_t first = 0; first < rows; first += kQueryLanes) start(task, first, rows);
    for (int64_t key = 0; key < task.last_key; key += kBlockTokens) {
      const KvBlock<Element> stored(op_, *task.span, task.kv_head, key);
      round_keys(stored, size_, block_);
      round_values(stored, size_, block_);
      const int64_t next_key = key + kBlockTokens < task.last_key ? key + kBlockTokens : key;
      const KvBlock<Element> next(op_, *task.span, task.kv_head, next_key);
      const int64_t share = round_up(divide_up(kv_block_bytes(op_.shape), divide_up(rows, kQueryLanes)), 64);
      for (int64_t first = 0; first < rows; first += kQueryLanes) {
        prefetch_bytes(next.keys, first / kQueryLanes * share, share);
        attend_to_block(lanes_from(first), key, task.last_key - key);
      }
    }
    for (int64_t r = 0; r < rows; ++r) {
      const QueryLanes queries = lanes_from(r);
      const Query query(op_, task, r);
      float* const out = query.output();
      for (int64_t d = 0; d < size_; ++d) out[d] = queries.sums[d * kQueryLanes + r % kQueryLanes];
      query.finish(queries.total[r % kQueryLanes]);
    }
  }

 private:
  QueryLanes lanes_from(int64_t row) const {
    return {queries_ + row / kQueryLanes * QueryLanes::num_floats(size_), size_};
  }

  // Rounds the queries from row `first` on. Lanes past the last row repeat it.
  void start(const AttentionTask& task, int64_t first, int64_t rows) const {
    const QueryLanes queries = lanes_from(first);
    float* const across = queries.sums;  // not in use yet
    for (int lane = 0; lane < kQueryLanes; ++lane) {
      const Query query(op_, task, lesser(first + lane, rows - 1));
      float prepared[kLargestHead];
      query.prepare(prepared);
      for (int64_t d = 0; d < size_; ++d) across[d * kQueryLanes + lane] = prepared[d];
      const int64_t position = task.span->start + query.token - task.span->first_row;
      queries.last[lane] = static_cast<float>(op_.k.data ? position : task.last_key - 1);
      queries.largest[lane] = kMasked;
      queries.total[lane] = 0.0f;
    }
    for (int lane = 0; lane < kQueryLanes; lane += kLanes) {
      const auto element = [&](int64_t d) { return load(across + d * kQueryLanes + lane); };
      const F scales = round_lanes(element, size_, queries.words + lane, kQueryLanes);
      store(queries.scales + lane, scales * splat(kLog2E));
    }
    std::memset(queries.sums, 0, sizeof(float) * static_cast<size_t>(size_ * kQueryLanes));
  }

  void attend_to_block(const QueryLanes& queries, int64_t first_key, int64_t num_keys) const {
    if (queries.last[kQueryLanes - 1] < static_cast<float>(first_key)) return;
    score_block(block_, queries, size_, scores_);
    if (queries.last[0] < static_cast<float>(first_key + kBlockTokens - 1))
      mask_block(queries, first_key, num_keys, block_, scores_);
    Joining joining;
    weigh_block(block_, queries, scores_, weights_, joining);
    gather_block(block_, queries, size_, weights_, joining);
  }

  const Attention& op_;
  const int64_t size_;
  const RoundedBlock block_;
  float *const scores_, *const weights_, *const queries_;
};

}  // namespace
}  // namespace qwenlet
