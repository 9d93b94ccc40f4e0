// Attention over paged keys and values, with the norms, rotation and gate around it.
//
// In a block of 64 tokens, keys are [head_size, 64] and values are strips of [64, strip_width], so both
// products stream through memory. All query heads of a KV head share one pass over it.
#pragma once

#include "kernels/float_product.h"
#include "kernels/rows.h"

namespace qwenlet {
namespace {

constexpr int64_t kQueryRows = 96;  // (token, head) pairs that share a pass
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
struct AttentionTask {
  const Span* span;
  int64_t kv_head, first_token, num_tokens, first_key, last_key;
  int64_t num_splits;  // tasks, this one among them, that share these queries
  int64_t partial;     // if there are several: this one's offset among the partial results, in floats
};

// Softmax in progress: out holds the sum of exp(score - largest) * value, and total the sum of the weights.
struct Softmax {
  float *out, *largest, *total;

  Softmax(Carver&& carver, int64_t rows, int64_t size) : Softmax(carver, rows, size) {}
  Softmax(Carver& carver, int64_t rows, int64_t size)
      : out(carver.take(rows * size)), largest(carver.take(rows)), total(carver.take(rows)) {}
};

struct AttentionScratch {
  float *queries, *scores, *rescale, *widened;
  Softmax softmax;

  AttentionScratch(Carver& carver, int64_t rows, int64_t size)
      : queries(carver.take(rows * (size + kWidest))),
        scores(carver.take(rows * kBlockTokens)),
        rescale(carver.take(rows)),
        widened(carver.take(kBlockTokens * kBlockTokens)),
        softmax(carver, rows, size) {}
};

// With many rows it pays to widen B to floats once, in L1, and not in every tile.
template <class Element> void multiply_stored(const FloatProduct<Element>& p, float* widened) {
  if (sizeof(Element) == 4 || p.rows <= 16) return multiply(p);
  for (int64_t i = 0; i < p.depth * p.cols; i += kLanes) {
    prefetch_bytes(p.b + i, kBlockTokens * kBlockTokens * sizeof(Element), 1);
    store(widened + i, load(p.b + i));
  }
  multiply(FloatProduct<float>{p.a, p.a_row_stride, 1, widened, p.c, p.c_stride, p.rows, p.depth, p.cols, p.keep,
                               p.keep_stride});
}

// Turns one row of scores into weights, and returns the factor for what the row has gathered so far.
template <class Element>
inline float weigh(float* scores, int64_t num_visible, const KvBlock<Element>& block, float& largest, float& total) {
  if constexpr (KvBlock<Element>::kScaled)
    for (int j = 0; j < kBlockTokens; j += kLanes) store(scores + j, load(scores + j) * load(block.key_scales + j));
  for (int64_t j = greater(num_visible, 0); j < kBlockTokens; ++j) scores[j] = kMasked;
  F top = splat(largest);
  for (int j = 0; j < kBlockTokens; j += kLanes) top = max(top, load(scores + j));
  const float next = max_of(top), rescale = next == largest ? 1.0f : expf(largest - next);
  F sum = splat(0.0f);
  for (int j = 0; j < kBlockTokens; j += kLanes) {
    F weight = exp(load(scores + j) - splat(next));
    sum = sum + weight;
    if constexpr (KvBlock<Element>::kScaled) weight = weight * load(block.value_scales + j);
    store(scores + j, weight);
  }
  largest = next;
  total = total * rescale + sum_of(sum);
  return rescale;
}

inline const float* query_of(const Attention& op, int64_t token, int64_t head) {
  return row(op.q, token) + head * op.shape.head_size * (op.shape.gated ? 2 : 1);
}

template <class Element>
void attend(const Attention& op, const AttentionTask& task, const AttentionScratch& scratch, const Softmax& softmax) {
  const int64_t size = op.shape.head_size, width = strip_width(size),
                group = op.shape.num_heads / op.shape.num_kv_heads;
  const int64_t rows = task.num_tokens * group, query_stride = size + kWidest;
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t token = task.span->first_row + task.first_token + r / group;
    float* const query = scratch.queries + r * query_stride;
    norm_and_rotate(op, token, query_of(op, token, task.kv_head * group + r % group), op.q_norm, query);
    scale(query, query, 1.0f / sqrtf(static_cast<float>(size)), size);
    softmax.largest[r] = kMasked;
    softmax.total[r] = 0.0f;
  }
  ReadAhead stream;
  for (int64_t key = task.first_key; key < task.last_key; key += kBlockTokens) {
    const KvBlock<Element> block(op, *task.span, task.kv_head, key);
    const int64_t blocks_in_page =
        divide_up(lesser(kPageTokens - key % kPageTokens, task.last_key - key), kBlockTokens);
    stream.stop_at(reinterpret_cast<const uint8_t*>(block.keys) + blocks_in_page * kv_block_bytes(op.shape));
    for (int64_t d = 0; d < size; d += width) {
      multiply_stored<Element>({.a = scratch.queries + d,
                                .a_row_stride = query_stride,
                                .a_depth_stride = 1,
                                .b = block.keys + d * kBlockTokens,
                                .c = scratch.scores,
                                .c_stride = kBlockTokens,
                                .rows = rows,
                                .depth = width,
                                .cols = kBlockTokens,
                                .keep = d ? &kKeepAll : nullptr,
                                .stream = &stream},
                               scratch.widened);
    }
    for (int64_t r = 0; op.distance_bias && r < rows; ++r) {
      const int64_t head = task.kv_head * group + r % group, distance = key - task.first_token - r / group;
      add_scaled(scratch.scores + r * kBlockTokens, op.distance_bias + (2 * head + 1) * op.bias_reach + distance, 1.0f,
                 kBlockTokens);
    }
    for (int64_t t = 0, r = 0; t < task.num_tokens; ++t) {
      const int64_t num_visible = task.span->start + (op.k.data ? task.first_token + t + 1 : 0) - key;
      for (int64_t head = 0; head < group; ++head, ++r)
        scratch.rescale[r] =
            weigh(scratch.scores + r * kBlockTokens, num_visible, block, softmax.largest[r], softmax.total[r]);
    }
    for (int64_t d = 0; d < size; d += width) {  // out is in strips too
      multiply_stored<Element>({.a = scratch.scores,
                                .a_row_stride = kBlockTokens,
                                .a_depth_stride = 1,
                                .b = block.values + d * kBlockTokens,
                                .c = softmax.out + d * rows,
                                .c_stride = width,
                                .rows = rows,
                                .depth = lesser(kBlockTokens, task.last_key - key),
                                .cols = width,
                                .keep = key > task.first_key ? scratch.rescale : nullptr,
                                .keep_stride = 1,
                                .stream = &stream},
                               scratch.widened);
    }
  }
}

// Joins the splits of one task's queries, normalises and gates them. part(i) is split i's softmax.
template <class Part> void finish(const Attention& op, const AttentionTask& task, const Part& part) {
  const int64_t size = op.shape.head_size, width = strip_width(size),
                group = op.shape.num_heads / op.shape.num_kv_heads;
  const int64_t rows = task.num_tokens * group;
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t token = task.span->first_row + task.first_token + r / group, head = task.kv_head * group + r % group;
    float* const out = row(op.out, token) + head * size;
    float largest = kMasked, total = 0.0f;
    for (int64_t i = 0; i < task.num_splits; ++i) largest = fmaxf(largest, part(i).largest[r]);
    std::memset(out, 0, sizeof(float) * static_cast<size_t>(size));
    for (int64_t i = 0; i < task.num_splits; ++i) {
      const Softmax split = part(i);
      const float weight = expf(split.largest[r] - largest);
      total += weight * split.total[r];
      for (int64_t d = 0; d < size; d += width) add_scaled(out + d, split.out + d * rows + r * width, weight, width);
    }
    scale(out, out, 1.0f / total, size);
    if (!op.shape.gated) continue;
    const float* const gate = query_of(op, token, head) + size;
    for (int64_t d = 0; d < size; d += kLanes) store(out + d, times_sigmoid(load(out + d), load(gate + d)));
  }
}

// Calls emit(task) for every task. A short span has too few queries to share out, so its positions are split,
// by a rule that ignores the thread count so that results do not depend on it. Returns the partial floats needed.
template <class Emit> int64_t plan_attention(const Attention& op, const Emit& emit) {
  const int64_t group = op.shape.num_heads / op.shape.num_kv_heads, block_tokens = greater(1, kQueryRows / group);
  int64_t partial = 0;
  for (const Span* span = op.spans.data; span < op.spans.data + op.spans.size; ++span) {
    for (int64_t head = 0; head < op.shape.num_kv_heads; ++head) {
      for (int64_t token = 0; token < span->num_tokens; token += block_tokens) {
        const int64_t num_tokens = lesser(block_tokens, span->num_tokens - token),
                      num_keys = span->start + (op.k.data ? token + num_tokens : 0);
        const int64_t split_keys =
            span->num_tokens > block_tokens ? num_keys : round_up(divide_up(num_keys, 32), kPageTokens);
        const int64_t num_splits = divide_up(num_keys, split_keys);
        Carver counter{nullptr};
        const Softmax counted(counter, num_tokens * group, op.shape.head_size);
        for (int64_t key = 0; key < num_keys; key += split_keys) {
          emit(AttentionTask{span, head, token, num_tokens, key, lesser(num_keys, key + split_keys), num_splits,
                             partial});
          if (num_splits > 1) partial += static_cast<int64_t>(counter.used_bytes / sizeof(float));
        }
      }
    }
  }
  return partial;
}

template <class Element> void attention_in(const Attention& op, Workers& workers) {
  for_each_row(workers, op.k.rows, [&](int64_t token) {
    const Span* span = op.spans.data;
    while (token >= span->first_row + span->num_tokens) ++span;
    append<Element>(op, *span, token);
  });
  if (!op.q.data) return;

  const int64_t size = op.shape.head_size, group = op.shape.num_heads / op.shape.num_kv_heads;
  int64_t num_tasks = 0;
  const int64_t partial_floats = plan_attention(op, [&](const AttentionTask&) { ++num_tasks; });
  const size_t partial_bytes = sizeof(float) * static_cast<size_t>(partial_floats);
  uint8_t* const shared = workers.shared(partial_bytes + sizeof(AttentionTask) * static_cast<size_t>(num_tasks));
  AttentionTask* const tasks = reinterpret_cast<AttentionTask*>(shared + partial_bytes);
  AttentionTask* next = tasks;
  plan_attention(op, [&](const AttentionTask& task) { *next++ = task; });
  const auto partial_of = [&](const AttentionTask& task) {
    return Softmax(Carver{shared + sizeof(float) * static_cast<size_t>(task.partial)}, task.num_tokens * group, size);
  };

  const int64_t most_rows = greater(kQueryRows, group);
  Carver counter{nullptr};
  const AttentionScratch counted(counter, most_rows, size);
  workers.run(num_tasks, counter.used_bytes, [&](int64_t first, int64_t last, uint8_t* memory) {
    Carver carver{memory};
    const AttentionScratch scratch(carver, most_rows, size);
    for (const AttentionTask* task = tasks + first; task < tasks + last; ++task) {
      attend<Element>(op, *task, scratch, task->num_splits > 1 ? partial_of(*task) : scratch.softmax);
      if (task->num_splits == 1) finish(op, *task, [&](int64_t) { return scratch.softmax; });
    }
  });
  workers.run(partial_floats ? num_tasks : 0, 0, [&](int64_t first, int64_t last, uint8_t*) {
    for (const AttentionTask* task = tasks + first; task < tasks + last; ++task)
      if (task->num_splits > 1 && task->first_key == 0)
        finish(op, *task, [&](int64_t i) { return partial_of(task[i]); });
  });
}

void attention(const Attention& op, Workers& workers) {
  if (op.shape.kv_type == KvType::F32)
    attention_in<float>(op, workers);
  else if (op.shape.kv_type == KvType::F16)
    attention_in<Half>(op, workers);
  else
    attention_in<int8_t>(op, workers);
}

}  // namespace
}  // namespace qwenlet
