// Attention for many queries, with both products in integers.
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

// 16 bits, which round about as much as an F16 cache has already.
struct InShorts {
  static constexpr int kPerWord = 2, kQueryOffset = 0;
  static constexpr float kTopValue = 8191, kTopWeight = 4095;  // 64 such products fit 31 bits
  // A query and a key are each scaled to this length, so their product fits too.
  static constexpr float kLength = 32700;

  static F measure(F so_far, F x) { return mul_add(x, x, so_far); }
  static float scale_for(float measured) { return sqrtf(measured) / kLength; }
  static I add(I total, I lanes, I shared) { return add_pair_products(total, lanes, shared); }
};

// 8 bits, for keys and values that are stored so.
struct InBytes {
  static constexpr int kPerWord = 4, kQueryOffset = kByteOffset;
  static constexpr float kTopValue = 127, kTopWeight = 127 + kByteOffset;

  static F measure(F so_far, F x) { return max(so_far, abs(x)); }
  static float scale_for(float measured) { return measured / 127; }
  static I add(I total, I lanes, I shared) {
    Dot<8> dot{total};
    dot.add(lanes, shared, 0, 1);
    return dot.total;
  }
};

// Joins a word's levels. level(i) is kMagic + level i, whose low bits are that level's.
template <class Precision, class Level> inline I word_of(const Level& level) {
  constexpr int kWidth = 32 / Precision::kPerWord;
  I word = shift_left(as_words(level(Precision::kPerWord - 1)), 32 - kWidth);
  UNROLLED(i, Precision::kPerWord - 1)
    word = word | shift_left(as_words(level(i)) & splat_word((1u << kWidth) - 1), i * kWidth);
  return word;
}

// kLanes vectors, one in each lane, rounded to words of kPerWord dimensions. element(d) gives dimension d of each.
// Writes word w at words + w * stride, and returns the scales.
template <class Precision, class Element>
inline F round_lanes(const Element& element, int64_t size, int offset, float* words, int64_t stride) {
  F measured[4] = {};
  for (int64_t d = 0; d < size; d += 4)
    UNROLLED(i, 4) measured[i] = Precision::measure(measured[i], element(d + i));
  const auto join = [](F a, F b) { return Precision::kPerWord == 2 ? a + b : max(a, b); };
  float scales[kLanes];
  store(scales, join(join(measured[0], measured[1]), join(measured[2], measured[3])));
  for (float& each : scales) each = Precision::scale_for(each) + kSmallestScale;
  const F inverse = splat(1.0f) / load(scales), zero = splat(kMagic + static_cast<float>(offset));
  for (int64_t d = 0; d < size; d += Precision::kPerWord, words += stride)
    store_words(words, word_of<Precision>([&](int i) { return mul_add(element(d + i), inverse, zero); }));
  return load(scales);
}

// A block of keys and values in integers.
struct RoundedBlock {
  float* keys;           // [64 / kLanes][words of a key][kLanes]
  float* values;         // [head_size / kLanes][words of 64 tokens][kLanes]
  float* key_scales;     // [64]
  float* key_starts;     // [64]: words that take the queries' offset out of a score
  float* value_logs;     // [64]: the binary logarithm of each value's scale
  float* value_inverse;  // [64]: one over that scale

  RoundedBlock(Carver& carver, int64_t size)
      : keys(carver.take(kBlockTokens * size / 2)),
        values(carver.take(kBlockTokens * size / 2)),
        key_scales(carver.take(kBlockTokens)),
        key_starts(carver.take(kBlockTokens)),
        value_logs(carver.take(kBlockTokens)),
        value_inverse(carver.take(kBlockTokens)) {}
};

template <class Precision, class Element>
QWENLET_KERNEL void round_keys(const KvBlock<Element>& block, int64_t size, const RoundedBlock& out) {
  const int64_t num_words = size / Precision::kPerWord;
  for (int slot = 0; slot < kBlockTokens; slot += kLanes) {
    float* const words = out.keys + slot * num_words;
    const auto element = [&](int64_t d) { return load(block.keys + d * kBlockTokens + slot); };
    F scales = round_lanes<Precision>(element, size, 0, words, kLanes);
    if constexpr (KvBlock<Element>::kScaled) scales = scales * load(block.key_scales + slot);
    store(out.key_scales + slot, scales);
    if constexpr (Precision::kQueryOffset != 0) {
      I excess = splat_word(0);
      for (int64_t word = 0; word < num_words; ++word)
        excess = Precision::add(excess, splat_word(Precision::kQueryOffset * 0x01010101u),
                                load_words(words + word * kLanes));
      store_words(out.key_starts + slot, to_nearest(splat(0.0f) - to_float(excess)));
    }
  }
}

template <class Precision, class Element>
QWENLET_KERNEL void round_values(const KvBlock<Element>& block, int64_t size, const RoundedBlock& out) {
  const int64_t width = strip_width(size);
  float factors[kBlockTokens];
  for (int slot = 0; slot < kBlockTokens; ++slot) {
    F largest = splat(0.0f);
    for (int64_t strip = 0; strip < size; strip += width)
      for (int64_t d = 0; d < width; d += kLanes)
        largest = max(largest, abs(load(block.values + strip * kBlockTokens + slot * width + d)));
    float step = max_of(largest) / Precision::kTopValue + kSmallestScale;
    factors[slot] = 1.0f / step;
    if constexpr (KvBlock<Element>::kScaled) step = step * block.value_scales[slot] + kSmallestScale;
    out.value_logs[slot] = log2f(step);
    out.value_inverse[slot] = 1.0f / step;
  }
  float* words = out.values;
  for (int64_t d = 0; d < size; d += kLanes) {
    const Element* const channels = block.values + d / width * width * kBlockTokens + d % width;
    for (int slot = 0; slot < kBlockTokens; slot += Precision::kPerWord, words += kLanes) {
      store_words(words, word_of<Precision>([&](int i) {
                    return mul_add(load(channels + (slot + i) * width), splat(factors[slot + i]), splat(kMagic));
                  }));
    }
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
template <class Precision>
inline void add_tile(ScoreTile& tile, const float* rounded, int64_t first_row, const float* lanes, int64_t num_words) {
  const float* shared = rounded + first_row / kLanes * num_words * kLanes + first_row % kLanes;
  for (const float* end = lanes + num_words * kQueryLanes; lanes < end; lanes += kQueryLanes, shared += kLanes) {
    I vectors[kQueryVectors];
    UNROLLED(v, kQueryVectors) vectors[v] = load_words(lanes + v * kLanes);
    UNROLLED(r, kScoreRows) {
      const float* const at = shared + r / kLanes * num_words * kLanes + r % kLanes;
      const I word = splat_bytes(reinterpret_cast<const int8_t*>(at));
      UNROLLED(v, kQueryVectors) tile[r][v] = Precision::add(tile[r][v], vectors[v], word);
    }
  }
}

// Fills scores, [64, kQueryLanes]. Each has its value's logarithm added, so that the weights carry the values' scales.
template <class Precision>
QWENLET_KERNEL void score_block(const RoundedBlock& block, const QueryLanes& queries, int64_t size, float* scores) {
  for (int key = 0; key < kBlockTokens; key += kScoreRows) {
    ScoreTile tile;
    UNROLLED(r, kScoreRows)
      UNROLLED(v, kQueryVectors)
        tile[r][v] = splat_word(Precision::kQueryOffset ? read_as<uint32_t>(block.key_starts + key + r) : 0);
    add_tile<Precision>(tile, block.keys, key, queries.words, size / Precision::kPerWord);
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
template <class Precision>
QWENLET_KERNEL void weigh_block(const RoundedBlock& block, const QueryLanes& queries, const float* scores,
                                float* weights, Joining& joining) {
  for (int lane = 0; lane < kQueryLanes; lane += kLanes) {
    const auto score = [&](int key) { return load(scores + key * kQueryLanes + lane); };
    F tops[4] = {score(0), score(1), score(2), score(3)};
    for (int key = 4; key < kBlockTokens; key += 4)
      UNROLLED(i, 4) tops[i] = max(tops[i], score(key + i));
    const F top = max(max(tops[0], tops[1]), max(tops[2], tops[3]));
    F totals[Precision::kPerWord] = {};
    for (int key = 0; key < kBlockTokens; key += Precision::kPerWord) {
      const I word = word_of<Precision>([&](int i) {
        const F weight = power_of_two(score(key + i) - top);
        totals[i] = mul_add(weight, splat(block.value_inverse[key + i]), totals[i]);
        return mul_add(weight, splat(Precision::kTopWeight), splat(kMagic));
      });
      store_words(weights + key / Precision::kPerWord * kQueryLanes + lane, word);
    }
    UNROLLED(i, Precision::kPerWord - 1) totals[0] = totals[0] + totals[i + 1];
    // exp(0) is exactly 1, so the sums do not drift over thousands of blocks.
    const F before = load(queries.largest + lane), largest = max(before, top);
    const F kept = exp((before - largest) * splat(1 / kLog2E)), added = power_of_two(top - largest);
    store(queries.largest + lane, largest);
    store(queries.total + lane, mul_add(totals[0], added, load(queries.total + lane) * kept));
    store(joining.kept + lane, kept);
    store(joining.added + lane, added * splat(1 / Precision::kTopWeight));
  }
}

template <class Precision>
QWENLET_KERNEL void gather_block(const RoundedBlock& block, const QueryLanes& queries, int64_t size,
                                 const float* weights, const Joining& joining) {
  for (int64_t d = 0; d < size; d += kScoreRows) {
    ScoreTile tile;
    UNROLLED(r, kScoreRows)
      UNROLLED(v, kQueryVectors) tile[r][v] = splat_word(0);
    add_tile<Precision>(tile, block.values, d, weights, kBlockTokens / Precision::kPerWord);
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
template <class Precision, class Element> class IntegerAttention {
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
      round_keys<Precision>(stored, size_, block_);
      round_values<Precision>(stored, size_, block_);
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
      const F scales =
          round_lanes<Precision>(element, size_, Precision::kQueryOffset, queries.words + lane, kQueryLanes);
      store(queries.scales + lane, scales * splat(kLog2E));
    }
    std::memset(queries.sums, 0, sizeof(float) * static_cast<size_t>(size_ * kQueryLanes));
  }

  void attend_to_block(const QueryLanes& queries, int64_t first_key, int64_t num_keys) const {
    if (queries.last[kQueryLanes - 1] < static_cast<float>(first_key)) return;
    score_block<Precision>(block_, queries, size_, scores_);
    if (queries.last[0] < static_cast<float>(first_key + kBlockTokens - 1))
      mask_block(queries, first_key, num_keys, block_, scores_);
    Joining joining;
    weigh_block<Precision>(block_, queries, scores_, weights_, joining);
    gather_block<Precision>(block_, queries, size_, weights_, joining);
  }

  const Attention& op_;
  const int64_t size_;
  const RoundedBlock block_;
  float *const scores_, *const weights_, *const queries_;
};

}  // namespace
}  // namespace qwenlet
