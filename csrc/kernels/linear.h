// Matrix products: splits the work over threads, and applies what follows a product while it is in cache.
#pragma once

#include "kernels/float_product.h"
#include "kernels/linear_inputs.h"

namespace qwenlet {
namespace {

// A thread multiplies this many tokens by this many panels at a time. Their results (128 KiB) and one chunk
// of their activations (88 KiB) stay in L2, however wide the matrix is.
constexpr int64_t kGroupTokens = 264, kGroupPanels = 4;

template <class Body> inline void with_element(Type type, const Body& body) {
  if (type == Type::F32)
    body(Tag<float>{});
  else if (type == Type::F16)
    body(Tag<Half>{});
  else
    body(Tag<BrainHalf>{});
}

template <class Element> void multiply_floats(const PanelProduct& p, const Rows& x) {
  for (int64_t i = 0; i < p.num_panels; ++i) {
    for (int64_t col = 0; col < p.cols; col += kChunkCols) {
      multiply(FloatProduct<Element>{.a = row(x, p.first_token) + col,
                                     .a_row_stride = x.stride,
                                     .a_depth_stride = 1,
                                     .b = reinterpret_cast<const Element*>(p.panel(i)) + col * kPanelRows,
                                     .c = p.out + i * p.num_tokens * kPanelRows,
                                     .c_stride = kPanelRows,
                                     .rows = p.num_tokens,
                                     .depth = lesser(kChunkCols, p.cols - col),
                                     .cols = kPanelRows,
                                     .keep = col ? &kKeepAll : nullptr,
                                     .stream = p.stream});
    }
  }
}

// Some panels of one output, for some tokens.
struct Group {
  int product;
  int64_t first_panel, num_panels, first_token, num_tokens;
};

inline void multiply_group(const Linear& op, int product, const Quantized& x, const Group& group, ReadAhead* stream,
                           float* out) {
  const Matrix& matrix = op.weights[product];
  stream->stop_at(matrix.data + matrix.num_panels * matrix.panel_bytes + ReadAhead::kDistance);
  const PanelProduct p{matrix.data + group.first_panel * matrix.panel_bytes,
                       matrix.panel_bytes,
                       group.num_panels,
                       matrix.cols,
                       group.first_token,
                       group.num_tokens,
                       stream,
                       out};
  if (x.chunks.data)
    with_prefill_method(matrix, [&]<class Format, class Method>(Tag<Format>, Tag<Method>) {
      multiply_prefill<Format, Method>(p, x.chunks);
    });
  else if (x.shorts.data)
    multiply_q12(p, x.shorts);
  else if (matrix.type == Type::Q12)
    multiply_q12(p, op.x);
  else if (!with_format(matrix.type, [&]<class Format>(Tag<Format>) { multiply_quantized<Format>(p, x.parts); }))
    with_element(matrix.type, [&]<class Element>(Tag<Element>) { multiply_floats<Element>(p, op.x); });
}

inline void write_group(const Linear& op, const Group& group, const float* sums, const float* up) {
  constexpr int64_t kTokensAhead = 8;  // the rows lie far apart, where no processor looks ahead by itself
  for (int64_t token = 0; token < group.num_tokens; ++token) {
    float* const out = row(op.out[group.product], group.first_token + token) + group.first_panel * kPanelRows;
    const float* const residual =
        op.residual ? row(*op.residual, group.first_token + token) + group.first_panel * kPanelRows : nullptr;
    if (token + kTokensAhead < group.num_tokens) {
      prefetch_bytes(out, 4 * kTokensAhead * op.out[group.product].stride, 4 * group.num_panels * kPanelRows);
      if (residual) prefetch_bytes(residual, 4 * kTokensAhead * op.residual->stride, 4 * group.num_panels * kPanelRows);
    }
    for (int64_t col = 0; col < group.num_panels * kPanelRows; col += kLanes) {
      const int64_t at = (col / kPanelRows * group.num_tokens + token) * kPanelRows + col % kPanelRows;
      F value = load(sums + at);
      if (op.swiglu && residual) {
        const float* const up_residual =
            row(op.residual[1], group.first_token + token) + group.first_panel * kPanelRows;
        value = silu(value + load(residual + col)) * (load(up + at) + load(up_residual + col));
      } else if (op.swiglu) {
        value = silu(value) * load(up + at);
      }
      if (op.bias) value = value + load(op.bias + group.first_panel * kPanelRows + col);
      if (op.activation != Activation::None) value = op.activation == Activation::Gelu ? gelu(value) : gelu_tanh(value);
      if (residual && !op.swiglu) value = value + load(residual + col);
      store(out + col, value);
    }
  }
}

// A thread's scratch holds two streams, which last from one range of tasks to the next, and then two groups of sums.
constexpr size_t group_scratch_bytes(int64_t num_tokens) {
  return 64 + 2 * sizeof(float) * static_cast<size_t>(kGroupPanels * num_tokens * kPanelRows);
}

inline void run_group(const Linear& op, const Quantized* rows, const Group& group, uint8_t* scratch) {
  ReadAhead* const streams = reinterpret_cast<ReadAhead*>(scratch);
  float *const sums = reinterpret_cast<float*>(scratch + 64), *const up =
                                                                  sums + kGroupPanels * group.num_tokens * kPanelRows;
  multiply_group(op, group.product, rows[group.product], group, streams, sums);
  if (op.swiglu) multiply_group(op, 1, rows[1], group, streams + 1, up);
  write_group(op, group, sums, up);
}

// The tokens in each of some blocks of even size, which are whole tiles.
inline int64_t block_tokens(const LinearRows& kind) {
  const int64_t rows = greater(kind.op.x.rows, 1);
  return round_up(divide_up(rows, divide_up(rows, kGroupTokens)), 6);
}

void linear(const Linear& op, Workers& workers) {
  if (op.x.rows == 0) return;
  const int64_t num_prefill = has_prefill_product(op) ? op.num_prefill_rows : 0, num_others = op.x.rows - num_prefill;
  LinearRows kinds[2] = {{op, 0, num_others, false}, {op, num_others, num_prefill, true}};
  uint8_t* free = workers.shared(quantized_bytes(op.x) * static_cast<size_t>(op.num_products));
  int64_t num_blocks = 0, most_tokens = 0;
  for (LinearRows& kind : kinds) {
    quantize_inputs(kind.op, free, workers, kind.x);
    free += quantized_bytes(kind.op.x) * static_cast<size_t>(op.num_products);
    num_blocks = greater(num_blocks, divide_up(kind.op.x.rows, block_tokens(kind)));
    most_tokens = greater(most_tokens, block_tokens(kind));
  }

  // A task is one panel of one output, for one block of tokens of each kind. So its weights are fetched only once.
  const auto panels_of = [&](int product) { return divide_up(op.out[product].cols, kPanelRows); };
  int64_t total_panels = 0;
  for (int i = 0; i < (op.swiglu ? 1 : op.num_products); ++i) total_panels += panels_of(i);
  workers.run(
      num_blocks * total_panels, group_scratch_bytes(most_tokens), [&](int64_t task, int64_t last, uint8_t* scratch) {
        while (task < last) {
          Group group{0, task % total_panels, 0, 0, 0};
          while (group.first_panel >= panels_of(group.product)) group.first_panel -= panels_of(group.product++);
          group.num_panels = lesser(lesser(kGroupPanels, last - task), panels_of(group.product) - group.first_panel);
          for (const LinearRows* kind = kinds; kind < kinds + 2; ++kind) {
            group.first_token = task / total_panels * block_tokens(*kind);
            group.num_tokens = lesser(block_tokens(*kind), kind->op.x.rows - group.first_token);
            if (group.num_tokens > 0) run_group(kind->op, kind->x, group, scratch);
          }
          task += group.num_panels;
        }
      });
}

void decode_row(const Matrix& matrix, int64_t index, float* out) {
  const uint8_t* const panel = matrix.data + index / kPanelRows * matrix.panel_bytes;
  const int64_t lane = index % kPanelRows;
  if (matrix.type == Type::Q12) return decode_q12_row(panel, matrix.cols, lane, out);
  const bool quantized = with_format(matrix.type, [&]<class Format>(Tag<Format>) {
    UnpackedPart parts[Format::kParts];
    for (int64_t block = 0; block < matrix.cols / Format::kLayout.values; ++block) {
      unpack<Format>(panel + block * Format::kPanelBytes, Format::kParts, parts);
      for (const UnpackedPart& part : parts) {
        for (int col = 0; col < kPartCols; ++col) {
          const auto level = static_cast<int8_t>(part.levels[col / 4][lane][col % 4] - Format::kOffset);
          const int group = col * Format::kGroups / kPartCols;
          *out++ = part.scale[group][lane] * level + (Format::kHasMinimum ? part.minimum[group][lane] : 0.0f);
        }
      }
    }
  });
  if (quantized) return;
  with_element(matrix.type, [&]<class Element>(Tag<Element>) {
    for (int64_t col = 0; col < matrix.cols; ++col) {
      float lanes[kLanes];
      store(lanes, load(reinterpret_cast<const Element*>(panel) + col * kPanelRows + lane / kLanes * kLanes));
      out[col] = lanes[lane % kLanes];
    }
  });
}

}  // namespace
}  // namespace qwenlet
