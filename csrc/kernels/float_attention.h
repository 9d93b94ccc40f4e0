// Attention in floats, which reads keys and values as they are stored. It is for a few queries, and for exact runs.
#pragma once

#include "kernels/attention_inputs.h"

namespace qwenlet {
namespace {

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

template <class Element>
void attend(const Attention& op, const AttentionTask& task, const AttentionScratch& scratch, const Softmax& softmax) {
  const int64_t size = op.shape.head_size, width = strip_width(size), group = heads_per_kv_head(op);
  const int64_t rows = task.num_tokens * group, query_stride = size + kWidest;
  for (int64_t r = 0; r < rows; ++r) {
    Query(op, task, r).prepare(scratch.queries + r * query_stride);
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
  const int64_t size = op.shape.head_size, width = strip_width(size), group = heads_per_kv_head(op);
  const int64_t rows = task.num_tokens * group;
  for (int64_t r = 0; r < rows; ++r) {
    const Query query(op, task, r);
    float* const out = query.output();
    float largest = kMasked, total = 0.0f;
    for (int64_t i = 0; i < task.num_splits; ++i) largest = fmaxf(largest, part(i).largest[r]);
    std::memset(out, 0, sizeof(float) * static_cast<size_t>(size));
    for (int64_t i = 0; i < task.num_splits; ++i) {
      const Softmax split = part(i);
      const float weight = expf(split.largest[r] - largest);
      total += weight * split.total[r];
      for (int64_t d = 0; d < size; d += width) add_scaled(out + d, split.out + d * rows + r * width, weight, width);
    }
    query.finish(total);
  }
}

}  // namespace
}  // namespace qwenlet
