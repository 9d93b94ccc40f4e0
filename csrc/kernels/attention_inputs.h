// The pages that hold attention's keys and values, and the norms, rotation and gate around it.
//
// In a block of 64 tokens, keys are [head_size, 64] and values are strips of [64, strip_width], so both
// products stream through memory.
#pragma once

#include "kernels/float_product.h"
#include "kernels/rows.h"

namespace qwenlet {
namespace {

constexpr float kMasked = -1e30f;

template <class Element> struct KvBlock {
  static constexpr bool kScaled = sizeof(Element) == 1;
  Element *keys, *values;
  float *key_scales, *value_scales;

  KvBlock(const Attention& op, const Span& span, int64_t kv_head, int64_t position) {
    const int64_t index = kv_head * (kPageTokens / kBlockTokens) + position % kPageTokens / kBlockTokens;
    keys = reinterpret_cast<Element*>(span.pages[position / kPageTokens] + op.page_offset +
                                      index * kv_block_bytes(op.shape));
    values = keys + op.shape.head_size * kBlockTokens;
    key_scales = reinterpret_cast<float*>(values + op.shape.head_size * kBlockTokens);
    value_scales = kScaled ? key_scales + kBlockTokens : nullptr;
  }
};

inline void put(float& to, float x) { to = x; }
inline void put(Half& to, float x) { to.bits = to_half(x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x); }
inline void put(int8_t& to, float x) { to = static_cast<int8_t>(bits_as<uint32_t>(x + kMagic)); }

// Dimension j turns with dimension j + rotary_size / 2.
inline void norm_and_rotate(const Attention& op, int64_t token, const float* x, const float* norm, float* out) {
  const int64_t size = op.shape.head_size, half = op.shape.rotary_size / 2;
  if (norm)
    rms_norm(out, x, norm, op.shape.epsilon, size);
  else
    scale(out, x, 1.0f, size);
  const float *cos = row(op.rotation, token), *sin = cos + half;
  for (int64_t j = 0; j < half; ++j) {
    const float first = out[j], second = out[j + half];
    out[j] = first * cos[j] - second * sin[j];
    out[j + half] = second * cos[j] + first * sin[j];
  }
}

template <class Element> void append(const Attention& op, const Span& span, int64_t token) {
  const int64_t size = op.shape.head_size, width = strip_width(size);
  const int64_t position = span.start + token - span.first_row, slot = position % kBlockTokens;
  for (int64_t head = 0; head < op.shape.num_kv_heads; ++head) {
    const KvBlock<Element> block(op, span, head, position);
    float key[kLargestHead];
    norm_and_rotate(op, token, row(op.k, token) + head * size, op.k_norm, key);
    const float* const value = row(op.v, token) + head * size;
    float key_factor = 1.0f, value_factor = 1.0f;
    if constexpr (KvBlock<Element>::kScaled) {
      key_factor = 1.0f / (block.key_scales[slot] = largest_magnitude(key, size) / 127 + 1e-30f);
      value_factor = 1.0f / (block.value_scales[slot] = largest_magnitude(value, size) / 127 + 1e-30f);
    }
    for (int64_t d = 0; d < size; ++d) put(block.keys[d * kBlockTokens + slot], key[d] * key_factor);
    for (int64_t strip = 0; strip < size; strip += width)
      for (int64_t d = 0; d < width; ++d)
        put(block.values[strip * kBlockTokens + slot * width + d], value[strip + d] * value_factor);
  }
}

// Some tokens of a span, with the query heads of one KV head, against a range of positions.
// Its rows are the (token, head) pairs.
struct AttentionTask {
  const Span* span;
  int64_t kv_head, first_token, num_tokens, first_key, last_key;
  int64_t num_splits = 1;  // tasks, this one among them, that share these queries
  int64_t partial = 0;     // if there are several: this one's offset among the partial results, in floats
  bool in_integers = false;
};

inline int64_t heads_per_kv_head(const Attention& op) { return op.shape.num_heads / op.shape.num_kv_heads; }

// One row of a task.
struct Query {
  const Attention& op;
  int64_t token, head;  // the token is a row of the batch

  Query(const Attention& attention, const AttentionTask& task, int64_t index)
      : op(attention),
        token(task.span->first_row + task.first_token + index / heads_per_kv_head(op)),
        head(task.kv_head * heads_per_kv_head(op) + index % heads_per_kv_head(op)) {}

  const float* projected() const { return row(op.q, token) + head * op.shape.head_size * (op.shape.gated ? 2 : 1); }
  float* output() const { return row(op.out, token) + head * op.shape.head_size; }

  // Writes what multiplies a key to give its score.
  void prepare(float* out) const {
    norm_and_rotate(op, token, projected(), op.q_norm, out);
    scale(out, out, 1.0f / sqrtf(static_cast<float>(op.shape.head_size)), op.shape.head_size);
  }

  // Divides the weighted sum in output() by the sum of its weights, and gates it.
  void finish(float total) const {
    const int64_t size = op.shape.head_size;
    float* const out = output();
    scale(out, out, 1.0f / total, size);
    if (!op.shape.gated) return;
    const float* const gate = projected() + size;
    for (int64_t d = 0; d < size; d += kLanes) store(out + d, times_sigmoid(load(out + d), load(gate + d)));
  }
};

}  // namespace
}  // namespace qwenlet
