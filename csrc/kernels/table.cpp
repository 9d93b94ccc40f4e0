// Compiled once per instruction set, which QWENLET_TARGET names.
#include "kernels/attention.h"
#include "kernels/gated_delta.h"
#include "kernels/limits.h"
#include "kernels/linear.h"
#include "quant/encode.h"

#define QWENLET_JOIN(a, b) a##b
#define QWENLET_TABLE(target) QWENLET_JOIN(kernels_, target)
#define QWENLET_QUOTE(text) #text
#define QWENLET_NAME(target) QWENLET_QUOTE(target)

namespace qwenlet {
namespace {

void norm(const Rows& x, const float* weight, float epsilon, const Rows& out, Workers& workers) {
  for_each_row(workers, x.rows, [&](int64_t i) { rms_norm(row(out, i), row(x, i), weight, epsilon, x.cols); });
}

}  // namespace

extern const Kernels QWENLET_TABLE(QWENLET_TARGET) = {QWENLET_NAME(QWENLET_TARGET),
                                                      linear,
                                                      attention,
                                                      gated_delta,
                                                      norm,
                                                      decode_row,
                                                      encode,
                                                      read_memory,
                                                      multiply_flat_out};

}  // namespace qwenlet
