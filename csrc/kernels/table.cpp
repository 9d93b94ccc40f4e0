// Compiled once per instruction set, which QWENLET_TARGET names.
#include "kernels/attention.h"
#include "kernels/experts.h"
#include "kernels/gated_delta.h"
#include "kernels/head.h"
#include "kernels/limits.h"
#include "kernels/linear.h"
#include "quant/encode.h"

#define QWENLET_JOIN(a, b) a##b
#define QWENLET_TABLE(target) QWENLET_JOIN(kernels_, target)
#define QWENLET_QUOTE(text) #text
#define QWENLET_NAME(target) QWENLET_QUOTE(target)

namespace qwenlet {
namespace {

void norm(const Rows& x, const float* weight, const float* bias, float epsilon, const Rows& out, Workers& workers) {
  for_each_row(workers, x.rows, [&](int64_t i) {
    if (!bias) return rms_norm(row(out, i), row(x, i), weight, epsilon, x.cols);
    F sum = splat(0.0f);
    for (int64_t c = 0; c < x.cols; c += kLanes) sum = sum + load(row(x, i) + c);
    const F mean = splat(sum_of(sum) / static_cast<float>(x.cols));
    for (int64_t c = 0; c < x.cols; c += kLanes) store(row(out, i) + c, load(row(x, i) + c) - mean);
    rms_norm(row(out, i), row(out, i), weight, epsilon, x.cols);
    add_scaled(row(out, i), bias, 1.0f, x.cols);
  });
}

}  // namespace

extern const Kernels QWENLET_TABLE(QWENLET_TARGET) = {QWENLET_NAME(QWENLET_TARGET),
                                                      linear,
                                                      linear_by_expert,
                                                      estimate_logits,
                                                      multiply_panels,
                                                      attention,
                                                      gated_delta,
                                                      norm,
                                                      decode_row,
                                                      encode,
                                                      read_memory,
                                                      multiply_flat_out};

}  // namespace qwenlet
