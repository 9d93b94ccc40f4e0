// C = keep * C + A B in floats, with B in any storage type: the inner loop of attention, of the DeltaNet
// and of unquantized weights.
#pragma once

#include "kernels/read_ahead.h"

namespace qwenlet {
namespace {

struct Half {
  uint16_t bits;
};
struct BrainHalf {
  uint16_t bits;
};

inline F load(const Half* p) { return load_half(p); }
inline F load(const BrainHalf* p) { return as_float(shift_left(widen_u16(p), 16)); }
inline F load(const int8_t* p) { return to_float(widen_i8(p)); }

template <class Element> struct FloatProduct {
  const float* a;  // [rows, depth]
  int64_t a_row_stride, a_depth_stride;
  const Element* b;  // [depth, cols], contiguous
  float* c;          // [rows, cols]
  int64_t c_stride;
  int64_t rows, depth, cols;
  const float* keep = nullptr;  // a factor for what C holds; null overwrites it
  int64_t keep_stride = 0;      // 1 for a factor per row
  ReadAhead* stream = nullptr;  // if B comes from memory: the first row of tiles keeps it going
};

constexpr float kKeepAll = 1.0f;

template <int kRows, int kVectors, class Element>
QWENLET_KERNEL void float_tile(const FloatProduct<Element>& p, int64_t first_row, int64_t first_col) {
  const int64_t row_stride = p.a_row_stride, depth_stride = p.a_depth_stride, cols = p.cols, c_stride = p.c_stride;
  const float* const a = p.a + first_row * row_stride;
  const Element* const b = p.b + first_col;
  float* const c = p.c + first_row * c_stride + first_col;
  const bool streaming = p.stream && first_row == 0;
  const Element* const streamed = p.b + first_col * p.depth;  // each tile sees to its share of B
  ReadAhead ahead = streaming ? p.stream->at(streamed) : ReadAhead{};
  F sums[kRows][kVectors];
  if (p.keep) {
    UNROLLED(r, kRows)
      UNROLLED(v, kVectors)
        sums[r][v] = splat(p.keep[(first_row + r) * p.keep_stride]) * load(c + r * c_stride + v * kLanes);
  } else {
    UNROLLED(r, kRows)
      UNROLLED(v, kVectors) sums[r][v] = splat(0.0f);
  }
  for (int64_t k = 0, depth = p.depth; k < depth; ++k) {
    if (streaming) ahead.keep_up(streamed + k * kVectors * kLanes);
    F right[kVectors];
    UNROLLED(v, kVectors) right[v] = load(b + k * cols + v * kLanes);
    UNROLLED(r, kRows)
      UNROLLED(v, kVectors) sums[r][v] = mul_add(splat(a[r * row_stride + k * depth_stride]), right[v], sums[r][v]);
  }
  if (streaming) *p.stream = ahead;
  UNROLLED(r, kRows)
    UNROLLED(v, kVectors) store(c + r * c_stride + v * kLanes, sums[r][v]);
}

template <int kVectors, class Element> void float_tiles(const FloatProduct<Element>& p) {
  constexpr int kRows = kAccumulators / kVectors < 8 ? kAccumulators / kVectors : 8;
  for (int64_t first_row = 0; first_row < p.rows; first_row += kRows) {
    with_constant<kRows>(lesser(kRows, p.rows - first_row), [&](auto rows) {
      for (int64_t col = 0; col < p.cols; col += kVectors * kLanes) float_tile<rows(), kVectors>(p, first_row, col);
    });
  }
}

// cols is a multiple of kWidest.
template <class Element> void multiply(const FloatProduct<Element>& p) {
  if constexpr (kLanes == 16) {
    if (p.cols % 64 == 0)
      float_tiles<4>(p);
    else if (p.cols % 32 == 0)
      float_tiles<2>(p);
    else
      float_tiles<1>(p);
  } else {
    float_tiles<kAccumulators == 24 ? 4 : 2>(p);
  }
}

}  // namespace
}  // namespace qwenlet
