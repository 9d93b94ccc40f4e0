// Prepares the input of a linear op: tells the rows of prefill from the others, and quantizes each kind.
#pragma once

#include "kernels/prefill_product.h"
#include "kernels/q12_product.h"
#include "kernels/rows.h"

namespace qwenlet {
namespace {

// The activations that one matrix reads: one of these, or none if it takes floats.
struct Quantized {
  ActivationRows parts;
  PrefillRows chunks;
  ShortRows shorts;
};

// The most that the activations of one matrix take. No kind has more than this for a chunk of a token.
constexpr int64_t kMostInputBytes = 2 * kChunkCols + 64;

inline size_t quantized_bytes(const Rows& x) {
  return static_cast<size_t>(divide_up(x.cols, kChunkCols) * x.rows * kMostInputBytes);
}

template <class Method> void quantize_chunks(const Rows& x, const PrefillRows& out, Workers& workers) {
  for_each_row(workers, x.rows, [&](int64_t token) {
    for (int64_t chunk = 0; chunk < x.cols / kChunkCols; ++chunk)
      Method::quantize(row(x, token) + chunk * kChunkCols, *out.at<Method>(chunk, token));
  });
}

template <class Format> void quantize_parts(const Rows& x, const ActivationRows& out, Workers& workers) {
  for_each_row(workers, x.rows, [&](int64_t token) {
    for (int64_t part = 0; part < x.cols / kPartCols; ++part)
      quantize_part<Format>(row(x, token) + part * kPartCols, *out.at(part, token));
  });
}

// Fills out[i] for each quantized matrix i. Matrices with the same key read the same activations.
inline void quantize_inputs(const Linear& op, uint8_t* free, Workers& workers, Quantized* out) {
  int keys[kMaxProducts] = {};
  for (int i = 0; i < op.num_products; ++i, free += quantized_bytes(op.x)) {
    const auto takes_earlier = [&](int key) {
      keys[i] = key;
      int first = 0;
      while (keys[first] != key) ++first;
      out[i] = out[first];
      return first < i;
    };
    const auto in_chunks = [&]<class Format, class Method>(Tag<Format>, Tag<Method>) {
      static_assert(sizeof(typename Method::Input) <= kMostInputBytes);
      if (takes_earlier(Method::kKey)) return;
      out[i].chunks = {free, op.x.rows};
      quantize_chunks<Method>(op.x, out[i].chunks, workers);
    };
    if (op.num_prefill_rows && with_prefill_method(op.weights[i], in_chunks)) continue;
    if (kFastPairs && op.weights[i].type == Type::Q12 && !takes_earlier(static_cast<int>(Type::Q12))) {
      static_assert(kChunkBlocks * sizeof(ShortBlock) <= kMostInputBytes);
      out[i].shorts = {reinterpret_cast<ShortBlock*>(free), op.x.rows};
      round_to_shorts(op.x, out[i].shorts, workers);
    }
    with_format(op.weights[i].type, [&]<class Format>(Tag<Format>) {
      static_assert(kChunkParts * sizeof(Activations) <= kMostInputBytes);
      if (takes_earlier(kActivationKey<Format>)) return;
      out[i].parts = {reinterpret_cast<Activations*>(free), op.x.rows};
      quantize_parts<Format>(op.x, out[i].parts, workers);
    });
  }
}

// Some rows of a linear op, as an op of their own.
struct LinearRows {
  Linear op;
  Rows residuals[2] = {};
  Quantized x[kMaxProducts] = {};

  LinearRows(const Linear& whole, int64_t first, int64_t count, bool prefill) : op(whole) {
    const auto cut = [&](const Rows& rows) { return Rows{row(rows, first), count, rows.cols, rows.stride}; };
    op.x = cut(whole.x);
    op.num_prefill_rows = prefill ? count : 0;
    for (int i = 0; i < (op.swiglu ? 1 : op.num_products); ++i) op.out[i] = cut(whole.out[i]);
    if (!whole.residual) return;
    for (int i = 0; i < op.num_products; ++i) residuals[i] = cut(whole.residual[i]);
    op.residual = residuals;
  }
  LinearRows(const LinearRows&) = delete;
};

inline bool has_prefill_product(const Linear& op) {
  for (int i = 0; i < op.num_products; ++i)
    if (with_prefill_method(op.weights[i], [](auto, auto) {})) return true;
  return false;
}

}  // namespace
}  // namespace qwenlet
