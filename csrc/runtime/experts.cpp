// The op for a mixture of experts: routes the tokens, sorts them by expert, and adds the experts' outputs up.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "runtime/program.h"

namespace qwenlet {
namespace {

struct Choice {
  int64_t expert, row;  // the row among the sorted ones
  float weight;
};

// [tokens, num_used]: each token's likeliest experts, with a softmax over just those.
std::vector<Choice> route(const Rows& scores, int64_t num_used, Workers& workers) {
  std::vector<Choice> choices(static_cast<size_t>(scores.rows * num_used));
  workers.run(scores.rows, 0, [&](int64_t first, int64_t last, uint8_t*) {
    for (int64_t token = first; token < last; ++token) {
      Choice* const best = choices.data() + token * num_used;
      for (int64_t expert = 0; expert < scores.cols; ++expert) {  // an insertion sort, which a NaN cannot derail
        const float score = scores.data[token * scores.stride + expert];
        int64_t place = std::min(expert, num_used);
        for (; place > 0 && score > best[place - 1].weight; --place)
          if (place < num_used) best[place] = best[place - 1];
        if (place < num_used) best[place] = {expert, 0, score};
      }
      const float highest = best[0].weight;
      float total = 0.0f;
      for (int64_t i = 0; i < num_used; ++i) total += best[i].weight = std::exp(best[i].weight - highest);
      for (int64_t i = 0; i < num_used; ++i) best[i].weight /= total;
    }
  });
  return choices;
}

// Gives each choice its row.
std::vector<ExpertRows> sort_by_expert(std::vector<Choice>& choices, int64_t num_experts) {
  std::vector<int64_t> next(static_cast<size_t>(num_experts));
  for (const Choice& choice : choices) ++next[static_cast<size_t>(choice.expert)];
  std::vector<ExpertRows> groups;
  for (int64_t expert = 0, first = 0; expert < num_experts; ++expert) {
    const int64_t count = std::exchange(next[static_cast<size_t>(expert)], first);
    for (int64_t done = 0; done < count; done += kMostExpertRows)
      groups.push_back({expert, first + done, std::min(kMostExpertRows, count - done)});
    first += count;
  }
  for (Choice& choice : choices) choice.row = next[static_cast<size_t>(choice.expert)]++;
  return groups;
}

}  // namespace

void Program::experts(int64_t num_used, std::vector<Weights> stacks, std::vector<Slot> inputs, std::vector<Slot> spare,
                      Slot out) {
  require(stacks.size() == 3 && inputs.size() == 5 && spare.size() == 2, "experts take 3 stacks and 5 inputs");
  ops_.push_back([=, this] {
    const Matrix &gate = stacks[0].matrix, &up = stacks[1].matrix, &down = stacks[2].matrix;
    const Rows x = read(inputs[0]), scores = read(inputs[1]), shared = read(inputs[2]), shared_gate = read(inputs[3]),
               residual = read(inputs[4]);
    const int64_t num_experts = scores.cols, width = x.cols, inner = down.cols;
    require(num_used > 0 && num_used <= num_experts && width % kPanelRows == 0 && inner % kPanelRows == 0 &&
                gate.cols == width && up.cols == width && gate.rows == num_experts * inner && up.rows == gate.rows &&
                down.rows == num_experts * width,
            "the experts do not match their input");
    require_shape(scores, x.rows, num_experts);
    require_shape(shared, x.rows, width);
    require_shape(shared_gate, x.rows, 1);
    require_shape(residual, x.rows, width);

    Workers& workers = device_->workers;
    std::vector<Choice> choices = route(scores, num_used, workers);
    const std::vector<ExpertRows> groups = sort_by_expert(choices, num_experts);
    const auto num_groups = static_cast<int64_t>(groups.size());
    const Rows sorted = resize(spare[0], x.rows * num_used, width), middle = resize(spare[1], sorted.rows, inner),
               sums = resize(out, x.rows, width);
    workers.run(x.rows, 0, [&](int64_t first, int64_t last, uint8_t*) {
      for (int64_t i = first * num_used; i < last * num_used; ++i)
        std::memcpy(sorted.data + choices[static_cast<size_t>(i)].row * sorted.stride, x.data + i / num_used * x.stride,
                    sizeof(float) * static_cast<size_t>(width));
    });
    const auto multiply = device_->kernels.linear_by_expert;
    multiply({sorted, 2, {gate, up}, {middle}, nullptr, true, nullptr, {}}, groups.data(), num_groups, workers);
    multiply({middle, 1, {down}, {sorted}, nullptr, false, nullptr, {}}, groups.data(), num_groups, workers);
    workers.run(x.rows, 0, [&](int64_t first, int64_t last, uint8_t*) {
      for (int64_t token = first; token < last; ++token) {
        float* const sum = sums.data + token * sums.stride;
        const auto add = [&](const float* values, float weight) {
          for (int64_t col = 0; col < width; ++col) sum[col] += weight * values[col];
        };
        std::copy_n(residual.data + token * residual.stride, width, sum);
        add(shared.data + token * shared.stride, 1 / (1 + std::exp(-shared_gate.data[token * shared_gate.stride])));
        for (int64_t i = token * num_used; i < (token + 1) * num_used; ++i) {
          const Choice& choice = choices[static_cast<size_t>(i)];
          add(sorted.data + choice.row * sorted.stride, choice.weight);
        }
      }
    });
  });
}

}  // namespace qwenlet
