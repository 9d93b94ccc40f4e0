// Helpers for the kernels that walk a batch's rows.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace qwenlet {
namespace {

inline float* row(const Rows& rows, int64_t index) { return rows.data + index * rows.stride; }

// For work of about a microsecond a row: a few rows are not worth waking another thread for.
template <class Body> void for_each_row(Workers& workers, int64_t num_rows, const Body& body) {
  constexpr int kRowsPerTask = 4;
  workers.run(divide_up(num_rows, kRowsPerTask), 0, [&](int64_t first, int64_t last, uint8_t*) {
    for (int64_t i = first * kRowsPerTask; i < lesser(last * kRowsPerTask, num_rows); ++i) body(i);
  });
}

// Hands out consecutive float arrays from a thread's scratch, or only counts them when it has none.
struct Carver {
  uint8_t* base;
  size_t used_bytes = 0;

  float* take(int64_t count) {
    float* const taken = base ? reinterpret_cast<float*>(base + used_bytes) : nullptr;
    used_bytes += static_cast<size_t>(round_up(count, kWidest)) * sizeof(float);
    return taken;
  }
};

// Heads are stored in strips of this many columns, so that a tile reads consecutive memory.
constexpr int64_t strip_width(int64_t head_size) { return head_size % 64 == 0 ? 64 : head_size % 32 == 0 ? 32 : 16; }

}  // namespace
}  // namespace qwenlet
