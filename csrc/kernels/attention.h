// Attention over paged keys and values: shares the queries out as tasks, in floats or in integers.
// All query heads of a KV head share one pass over it.
#pragma once

#include "kernels/float_attention.h"
#include "kernels/integer_attention.h"

namespace qwenlet {
namespace {

constexpr int64_t kFloatRows = 96;          // that share a pass
constexpr int64_t kFewestIntegerRows = 64;  // that share the cost of rounding a block
constexpr int64_t kMostIntegerRows = 512;   // their queries and sums stay in L2

inline bool in_integers(const Attention& op, const Span& span) {
  return kFastPairs && span.prefill && op.shape.kv_type != KvType::F32 && !op.distance_bias;
}

inline int64_t keys_seen(const Attention& op, const Span& span, int64_t num_tokens) {
  return span.start + (op.k.data ? num_tokens : 0);
}

// A short span has too few queries to share out, so its positions are split, by a rule that ignores the thread count
// so that results do not depend on it. `partial` counts the floats that the splits' results take.
template <class Emit>
void plan_in_floats(const Attention& op, const Span& span, int64_t head, int64_t& partial, const Emit& emit) {
  const int64_t group = heads_per_kv_head(op), block_tokens = greater(1, kFloatRows / group);
  for (int64_t token = 0; token < span.num_tokens; token += block_tokens) {
    const int64_t num_tokens = lesser(block_tokens, span.num_tokens - token);
    const int64_t num_keys = keys_seen(op, span, token + num_tokens);
    const int64_t split_keys =
        span.num_tokens > block_tokens ? num_keys : round_up(divide_up(num_keys, 32), kPageTokens);
    const int64_t num_splits = divide_up(num_keys, split_keys);
    Carver counter{nullptr};
    const Softmax counted(counter, num_tokens * group, op.shape.head_size);
    for (int64_t key = 0; key < num_keys; key += split_keys) {
      emit(AttentionTask{&span, head, token, num_tokens, key, lesser(num_keys, key + split_keys), num_splits, partial});
      if (num_splits > 1) partial += static_cast<int64_t>(counter.used_bytes / sizeof(float));
    }
  }
}

// Tasks are as large as leaves four for each thread. Their size changes no result.
template <class Emit>
void plan_in_integers(const Attention& op, const Span& span, int64_t head, int num_threads, const Emit& emit) {
  const int64_t share = round_up(divide_up(op.q.rows * op.shape.num_heads, 4 * num_threads), kFewestIntegerRows);
  const int64_t block_tokens = greater(1, lesser(share, kMostIntegerRows) / heads_per_kv_head(op));
  for (int64_t token = 0; token < span.num_tokens; token += block_tokens) {
    const int64_t num_tokens = lesser(block_tokens, span.num_tokens - token);
    emit(AttentionTask{.span = &span,
                       .kv_head = head,
                       .first_token = token,
                       .num_tokens = num_tokens,
                       .first_key = 0,
                       .last_key = keys_seen(op, span, token + num_tokens),
                       .in_integers = true});
  }
}

// Calls emit(task) for every task, and returns the floats that the partial results take.
template <class Emit> int64_t plan_attention(const Attention& op, int num_threads, const Emit& emit) {
  int64_t partial = 0;
  for (const Span* span = op.spans.data; span < op.spans.data + op.spans.size; ++span) {
    for (int64_t head = 0; head < op.shape.num_kv_heads; ++head) {
      if (!in_integers(op, *span))
        plan_in_floats(op, *span, head, partial, emit);
      else
        plan_in_integers(op, *span, head, num_threads, emit);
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

  const int64_t size = op.shape.head_size, group = heads_per_kv_head(op);
  int64_t num_tasks = 0, float_rows = 0, integer_rows = 0;
  const int64_t partial_floats = plan_attention(op, workers.size(), [&](const AttentionTask& task) {
    ++num_tasks;
    int64_t& most = task.in_integers ? integer_rows : float_rows;
    most = greater(most, task.num_tokens * group);
  });
  const size_t partial_bytes = sizeof(float) * static_cast<size_t>(partial_floats);
  uint8_t* const shared = workers.shared(partial_bytes + sizeof(AttentionTask) * static_cast<size_t>(num_tasks));
  AttentionTask* const tasks = reinterpret_cast<AttentionTask*>(shared + partial_bytes);
  AttentionTask* next = tasks;
  plan_attention(op, workers.size(), [&](const AttentionTask& task) { *next++ = task; });
  const auto partial_of = [&](const AttentionTask& task) {
    return Softmax(Carver{shared + sizeof(float) * static_cast<size_t>(task.partial)}, task.num_tokens * group, size);
  };

  Carver for_floats{nullptr}, for_integers{nullptr};
  const AttentionScratch counted_floats(for_floats, float_rows, size);
  const IntegerAttention<Element> counted_integers(op, integer_rows, for_integers);
  const size_t scratch_bytes =
      for_floats.used_bytes > for_integers.used_bytes ? for_floats.used_bytes : for_integers.used_bytes;
  workers.run(num_tasks, scratch_bytes, [&](int64_t first, int64_t last, uint8_t* memory) {
    for (const AttentionTask* task = tasks + first; task < tasks + last; ++task) {
      Carver carver{memory};
      if (task->in_integers) {
        if constexpr (sizeof(Element) < 4) IntegerAttention<Element>(op, integer_rows, carver).run(*task);
        continue;
      }
      const AttentionScratch scratch(carver, float_rows, size);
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
