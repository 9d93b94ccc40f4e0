// The arithmetic, as one table of functions per instruction set. Callers check shapes; kernels trust them.
#pragma once

#include "quant/types.h"
#include "runtime/workers.h"

namespace qwenlet {

constexpr int kPageTokens = 256;  // tokens in a page of keys and values
constexpr int kMaxDrafts = 7;     // tokens of a span that can be taken back
constexpr int kMaxProducts = 4;   // matrices in one linear op
constexpr int kLargestHead = 512, kWidestConv = 4;
constexpr int kWidest = 16;  // lanes in the widest vector; head sizes and widths are multiples of it

// [rows, cols] floats. The stride leaves room for whole panels.
struct Rows {
  float* data;
  int64_t rows, cols, stride;
};

// Consecutive rows of a batch that continue one sequence.
struct Span {
  int64_t first_row, num_tokens;
  int64_t start;        // tokens of the sequence before this span
  int64_t num_drafts;   // the span's last tokens, which are logged and leave the recurrent state alone
  int64_t num_pending;  // accepted drafts of the previous span, still in the log
  uint8_t* const* pages;
  uint8_t* state;
  bool prefill;  // it may be rounded further, for speed. Such spans come last
};

struct Spans {
  const Span* data;
  int64_t size;
};

enum class Activation { None, GeluTanh, Gelu };

struct Linear {
  Rows x;
  int num_products;
  Matrix weights[kMaxProducts];
  Rows out[kMaxProducts];
  const Rows* residual;          // added to the only product, or with swiglu one to each before they meet
  bool swiglu;                   // out[0] = silu(x W0) * (x W1)
  const float* bias;             // of the only product, padded to whole panels
  Activation activation;         // after the bias, before the residual
  int64_t num_prefill_rows = 0;  // the last rows of x
};

// Rows of a linear op that take one matrix from each of its stacks. A matrix has as many rows as out[0] has columns.
struct ExpertRows {
  int64_t expert, first_row, num_rows;
};
constexpr int64_t kMostExpertRows = 256;

constexpr int kMostEstimates = 4;  // with more rows a head is bound by arithmetic, and two passes gain nothing

enum class KvType { F32, F16, Q8 };

struct AttentionShape {
  int64_t num_heads, num_kv_heads, head_size, rotary_size;
  bool gated;  // each query head is followed by a gate of its size
  KvType kv_type;
  float epsilon;
};

constexpr int kBlockTokens = 64;

// A page holds, for each layer and KV head, blocks of 64 tokens: keys, values and, in 8 bits, a scale for each.
static constexpr int64_t kv_block_bytes(const AttentionShape& s) {
  const int64_t per_token =
      s.kv_type == KvType::Q8 ? s.head_size + 4 : s.head_size * (s.kv_type == KvType::F16 ? 2 : 4);
  return 2 * kBlockTokens * per_token;
}
static constexpr int64_t kv_layer_bytes(const AttentionShape& s) {
  return s.num_kv_heads * (kPageTokens / kBlockTokens) * kv_block_bytes(s);
}

struct Attention {
  AttentionShape shape;
  int64_t page_offset;           // of this layer, in bytes
  const float *q_norm, *k_norm;  // [head_size] or null
  Rows q, k, v, out;             // without q it only stores; without k, every query sees all that its sequence holds
  Rows rotation;                 // [tokens, rotary_size]: cosines, then sines
  Spans spans;
  // Null, or [heads, 2 x bias_reach]: entry bias_reach + key - query is added to a score. It is only for queries
  // without keys, whose positions count from the start of their span.
  const float* distance_bias = nullptr;
  int64_t bias_reach = 0;
};

struct DeltaShape {
  int64_t num_key_heads, num_value_heads, key_size, value_size, conv_width;
  float epsilon;
};

static constexpr int64_t delta_channels(const DeltaShape& s) {
  return 2 * s.num_key_heads * s.key_size + s.num_value_heads * s.value_size;
}
// A value head's state is its matrix, then a log of each draft's key, corrected value and decay.
static constexpr int64_t delta_head_floats(const DeltaShape& s) {
  return s.key_size * s.value_size + kMaxDrafts * (s.key_size + s.value_size) + kWidest;
}
// A layer's state is its heads, then the convolution's last inputs followed by those of the drafts.
static constexpr int64_t delta_layer_bytes(const DeltaShape& s) {
  return 4 * (s.num_value_heads * delta_head_floats(s) + (s.conv_width - 1 + kMaxDrafts) * delta_channels(s));
}

struct GatedDelta {
  DeltaShape shape;
  int64_t state_offset;     // of this layer, in bytes
  const float* conv;        // [conv_width, channels]
  const float* decay_rate;  // [value heads], negative
  const float* time_bias;   // [value heads]
  const float* norm;        // [value_size]
  Rows qkv, z, alpha, beta, out;
  Spans spans;
};

struct Kernels {
  const char* name;
  void (*linear)(const Linear&, Workers&);
  void (*linear_by_expert)(const Linear&, const ExpertRows*, int64_t count, Workers&);
  // For a head in Q6_K or Q8_0_SPLIT, and up to kMostEstimates rows. `tops` gets the largest estimate of each panel.
  void (*estimate_logits)(const Matrix& head, const Rows& x, const Rows& out, const Rows& tops, Workers&);
  // The exact logits of some panels of such a head, for one row: out is [count, kPanelRows].
  void (*multiply_panels)(const Matrix& head, const Rows& x, const int32_t* panels, int64_t count, float* out,
                          Workers&);
  void (*attention)(const Attention&, Workers&);
  void (*gated_delta)(const GatedDelta&, Workers&);
  // With a bias it is a layer norm, and otherwise an RMS norm.
  void (*norm)(const Rows& x, const float* weight, const float* bias, float epsilon, const Rows& out, Workers&);
  void (*decode_row)(const Matrix&, int64_t row, float* out);
  // Floats to GGUF blocks. Returns false for a type that has no encoder.
  // `importance` is null, or has a weight for each column of a row of `row_blocks` blocks.
  bool (*encode)(Type, const float* values, int64_t num_blocks, const float* importance, int64_t row_blocks,
                 uint8_t* out);
  void (*read_memory)(const uint8_t* data, int64_t size_bytes, Workers&);
  int64_t (*multiply_flat_out)(int64_t num_tasks, Workers&);
};

// The tables that this processor can run, fastest first; null past the last.
const Kernels* supported_kernels(int index);

}  // namespace qwenlet
