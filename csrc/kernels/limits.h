// Loops that do nothing but read memory or multiply, to measure what the machine can do at best.
#pragma once

#include "kernels/integer_product.h"
#include "runtime/workers.h"

namespace qwenlet {
namespace {

inline void observe(F x) {
  volatile float sink = sum_of(x);
  static_cast<void>(sink);
}

// Reads the memory once, as four streams per thread. size_bytes is a multiple of 1 MiB.
void read_memory(const uint8_t* data, int64_t size_bytes, Workers& workers) {
  constexpr int64_t kTaskBytes = 1 << 20;
  workers.run(size_bytes / kTaskBytes, 0, [&](int64_t first, int64_t last, uint8_t*) {
    const int64_t quarter = (last - first) * kTaskBytes / 4;
    I seen = splat_word(0);
    for (const uint8_t *p = data + first * kTaskBytes, *end = p + quarter; p < end; p += sizeof(I))
      UNROLLED(stream, 4) seen = seen | load_words(p + stream * quarter);
    observe(as_float(seen));
  });
}

// A tile's inner loop, with nothing unpacked or scaled. No real product can be faster.
QWENLET_KERNEL void multiply_bytes(const uint8_t* scratch, int64_t rounds) {
  I totals[kTileTokens][kTileVectors];
  UNROLLED(t, kTileTokens)
    UNROLLED(v, kTileVectors) totals[t][v] = splat_word(0);
  for (int64_t round = 0; round < rounds; ++round) {
    const uint8_t* const bytes = scratch + round % 2 * 4096;
    Dot<4> dots[kTileTokens][kTileVectors];
    UNROLLED(t, kTileTokens)
      UNROLLED(v, kTileVectors) dots[t][v].total = totals[t][v];
    UNROLLED(step, kPartSteps) {
      I levels[kTileVectors];
      UNROLLED(v, kTileVectors) levels[v] = load_words(bytes + (step * kTileVectors + v) * sizeof(I));
      UNROLLED(t, kTileTokens) {
        const I four = splat_bytes(reinterpret_cast<const int8_t*>(bytes) + 2048 + t * kPartCols + step * 4);
        UNROLLED(v, kTileVectors) dots[t][v].add(levels[v], four, step, kPartSteps);
      }
    }
    UNROLLED(t, kTileTokens)
      UNROLLED(v, kTileVectors) totals[t][v] = dots[t][v].total;
  }
  UNROLLED(t, kTileTokens)
    UNROLLED(v, kTileVectors) observe(to_float(totals[t][v]));
}

// Multiplies 4-bit by 8-bit values out of L1, and returns how many multiply-adds that was.
int64_t multiply_flat_out(int64_t num_tasks, Workers& workers) {
  constexpr int64_t kRounds = 4096;
  workers.run(num_tasks, 8192,
              [](int64_t first, int64_t last, uint8_t* scratch) { multiply_bytes(scratch, (last - first) * kRounds); });
  return num_tasks * kRounds * kTileTokens * kTileVectors * kLanes * kPartCols;
}

}  // namespace
}  // namespace qwenlet
