// Matrix products: splits the work over threads, and applies what follows a product while it is in cache.
#pragma once

#include "kernels/float_product.h"
#include "kernels/integer_product.h"
#include "kernels/rows.h"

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

// Fills rows[i] for each quantized matrix i.
inline void quantize_inputs(const Linear& op, Workers& workers, ActivationRows* rows) {
  const size_t size_bytes = ActivationRows::size_bytes(op.x.rows, op.x.cols);
  uint8_t* free = workers.shared(size_bytes * static_cast<size_t>(op.num_products));
  int keys[kMaxProducts] = {};
  for (int i = 0; i < op.num_products; ++i) {
    with_format(op.weights[i].type, [&]<class Format>(Tag<Format>) {
      keys[i] = kActivationKey<Format>;
      for (int earlier = 0; earlier < i; ++earlier)
        if (keys[earlier] == keys[i]) rows[i] = rows[earlier];
      if (rows[i].data) return;
      rows[i] = {reinterpret_cast<Activations*>(free), op.x.rows};
      free += size_bytes;
      for_each_row(workers, op.x.rows, [&](int64_t token) {
        for (int64_t part = 0; part < op.x.cols / kPartCols; ++part)
          quantize_part<Format>(row(op.x, token) + part * kPartCols, *rows[i].at(part, token));
      });
    });
  }
}

// Some panels of one output, for some tokens.
struct Group {
  int product;
  int64_t first_panel, num_panels, first_token, num_tokens;
};

inline void multiply_group(const Linear& op, int product, const ActivationRows& rows, const Group& group,
                           ReadAhead* stream, float* out) {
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
  if (!with_format(matrix.type, [&]<class Format>(Tag<Format>) { multiply_quantized<Format>(p, rows); }))
    with_element(matrix.type, [&]<class Element>(Tag<Element>) { multiply_floats<Element>(p, op.x); });
}

inline void write_group(const Linear& op, const Group& group, const float* sums, const float* up) {
  for (int64_t token = 0; token < group.num_tokens; ++token) {
    float* const out = row(op.out[group.product], group.first_token + token) + group.first_panel * kPanelRows;
    const float* const residual =
        op.residual ? row(*op.residual, group.first_token + token) + group.first_panel * kPanelRows : nullptr;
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

inline void run_group(const Linear& op, const ActivationRows* rows, const Group& group, uint8_t* scratch) {
  ReadAhead* const streams = reinterpret_cast<ReadAhead*>(scratch);
  float *const sums = reinterpret_cast<float*>(scratch + 64), *const up =
                                                                  sums + kGroupPanels * group.num_tokens * kPanelRows;
  multiply_group(op, group.product, rows[group.product], group, streams, sums);
  if (op.swiglu) multiply_group(op, 1, rows[1], group, streams + 1, up);
  write_group(op, group, sums, up);
}

void linear(const Linear& op, Workers& workers) {
  if (op.x.rows == 0) return;
  ActivationRows rows[kMaxProducts] = {};
  quantize_inputs(op, workers, rows);

  // A task is one panel of one output for one block of tokens.
  const auto panels_of = [&](int product) { return divide_up(op.out[product].cols, kPanelRows); };
  int64_t total_panels = 0;
  for (int i = 0; i < (op.swiglu ? 1 : op.num_products); ++i) total_panels += panels_of(i);
  const int64_t block_tokens = round_up(divide_up(op.x.rows, divide_up(op.x.rows, kGroupTokens)), kTileTokens);

  workers.run(divide_up(op.x.rows, block_tokens) * total_panels, group_scratch_bytes(block_tokens),
              [&](int64_t task, int64_t last, uint8_t* scratch) {
                while (task < last) {
                  Group group{0, task % total_panels, 0, task / total_panels * block_tokens, 0};
                  while (group.first_panel >= panels_of(group.product)) group.first_panel -= panels_of(group.product++);
                  group.num_panels =
                      lesser(lesser(kGroupPanels, last - task), panels_of(group.product) - group.first_panel);
                  group.num_tokens = lesser(block_tokens, op.x.rows - group.first_token);
                  run_group(op, rows, group, scratch);
                  task += group.num_panels;
                }
              });
}

void decode_row(const Matrix& matrix, int64_t index, float* out) {
  const uint8_t* const panel = matrix.data + index / kPanelRows * matrix.panel_bytes;
  const int64_t lane = index % kPanelRows;
  const bool quantized = with_format(matrix.type, [&]<class Format>(Tag<Format>) {
    UnpackedPart parts[Format::kParts];
    for (int64_t block = 0; block < matrix.cols / Format::kLayout.values; ++block) {
      unpack<Format>(panel + block * Format::kPanelBytes, Format::kParts, parts);
      for (const UnpackedPart& part : parts) {
        for (int col = 0; col < kPartCols; ++col) {
          const auto level = static_cast<int8_t>(part.levels[col / 4][lane][col % 4] - Format::kOffset);
          *out++ = part.scale[col * Format::kGroups / kPartCols][lane] * level + part.minimum[lane];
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
