// Products with stacks of matrices, for rows that are sorted by the matrix that they take. The others are not touched.
#pragma once

#include "kernels/linear.h"

namespace qwenlet {
namespace {

void linear_by_expert(const Linear& op, const ExpertRows* experts, int64_t count, Workers& workers) {
  const size_t size_bytes = ActivationRows::size_bytes(op.x.rows, op.x.cols);
  uint8_t* const shared = workers.shared(size_bytes * static_cast<size_t>(op.num_products));
  const int64_t row_parts = round_up(op.x.cols / kPartCols, kChunkParts), num_panels = op.out[0].cols / kPanelRows;
  const auto activations = [&](int product, const ExpertRows& e) {
    const int copy = op.weights[product].type == op.weights[0].type ? 0 : product;
    auto* const all = reinterpret_cast<Activations*>(shared + size_bytes * static_cast<size_t>(copy));
    return ActivationRows{all + e.first_row * row_parts, e.num_rows};
  };
  for (int i = 0; i < op.num_products; ++i) {
    if (i && op.weights[i].type == op.weights[0].type) continue;
    with_format(op.weights[i].type, [&]<class Format>(Tag<Format>) {
      for_each_row(workers, count, [&](int64_t index) {
        const ExpertRows& e = experts[index];
        const ActivationRows rows = activations(i, e);
        for (int64_t token = 0; token < e.num_rows; ++token)
          for (int64_t part = 0; part < op.x.cols / kPartCols; ++part)
            quantize_part<Format>(row(op.x, e.first_row + token) + part * kPartCols, *rows.at(part, token));
      });
    });
  }
  // A task is one panel of one expert.
  workers.run(count * num_panels, group_scratch_bytes(kMostExpertRows),
              [&](int64_t task, int64_t last, uint8_t* scratch) {
                while (task < last) {
                  const ExpertRows& e = experts[task / num_panels];
                  Linear one = op;
                  Quantized rows[kMaxProducts] = {};
                  one.x.data = row(op.x, e.first_row);
                  one.out[0].data = row(op.out[0], e.first_row);
                  for (int i = 0; i < op.num_products; ++i) {
                    one.weights[i].data += e.expert * num_panels * one.weights[i].panel_bytes;
                    one.weights[i].num_panels = num_panels;
                    rows[i].parts = activations(i, e);
                  }
                  const int64_t first = task % num_panels,
                                taken = lesser(lesser(kGroupPanels, last - task), num_panels - first);
                  run_group(one, rows, {0, first, taken, 0, e.num_rows}, scratch);
                  task += taken;
                }
              });
}

}  // namespace
}  // namespace qwenlet
