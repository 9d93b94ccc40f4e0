// The op for an output head. Where only the best few logits are wanted, it reads the weights' high bits to estimate
// them all, and then multiplies exactly, best first, every panel whose estimate is within noise of those.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "runtime/program.h"

namespace qwenlet {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kMargin = 4.5f;     // in standard deviations of the estimates' error
constexpr size_t kMostWanted = 40;  // logits of all rows together: for more, one exact pass is faster
constexpr int64_t kFirstPanels = 16;

// What is wanted of a row: its `count` best logits, and any that beat those among the tokens that do not count.
struct Shortlist {
  size_t count;
  std::span<const int32_t> uncounted;  // in rising order
};

// Each row has its count, the number of its uncounted tokens, and those.
std::vector<Shortlist> read_shortlists(std::span<const int32_t> numbers) {
  std::vector<Shortlist> rows;
  while (!numbers.empty()) {
    require(numbers.size() >= 2 && numbers[0] > 0 && static_cast<size_t>(numbers[1]) <= numbers.size() - 2,
            "bad shortlist");
    rows.push_back({static_cast<size_t>(numbers[0]), numbers.subspan(2, static_cast<size_t>(numbers[1]))});
    numbers = numbers.subspan(2 + rows.back().uncounted.size());
  }
  return rows;
}

struct MeanSquare {
  double sum = 0, count = 0;

  void add(double x) {
    sum += x * x;
    ++count;
  }
  double root() const { return count ? std::sqrt(sum / count) : 0; }
};

// The exact logits of one row so far.
class Findings {
 public:
  explicit Findings(const Shortlist& wanted) : wanted_(wanted) {}

  // `leads` if it had the best estimate of its panel.
  void add(int32_t token, float exact, float estimate, bool leads) {
    errors_.add(exact - estimate);
    if (leads) errors_of_leaders_.add(exact - estimate);
    if (!(exact > cutoff()) || std::ranges::binary_search(wanted_.uncounted, token)) return;
    best_.insert(std::ranges::upper_bound(best_, exact, std::greater{}), exact);
    if (best_.size() > wanted_.count) best_.pop_back();
  }

  // A token whose estimate is lower than this will not be among the best. Rows with large weights lead more often,
  // and err more.
  float floor() const {
    return cutoff() - kMargin * static_cast<float>(std::max(errors_.root(), errors_of_leaders_.root()));
  }

 private:
  float cutoff() const { return best_.size() == wanted_.count ? best_.back() : -kInfinity; }

  const Shortlist& wanted_;
  std::vector<float> best_;  // in falling order
  MeanSquare errors_, errors_of_leaders_;
};

// Replaces the estimates in a row of logits by exact values, in rounds of growing size that each raise the floor.
void sharpen(Device& device, const Matrix& head, const Rows& x, const Shortlist& wanted, float* tops, float* logits) {
  std::vector<int32_t> panels(static_cast<size_t>(head.num_panels));
  std::iota(panels.begin(), panels.end(), 0);
  std::replace_if(tops, tops + head.num_panels, [](float top) { return std::isnan(top); }, kInfinity);
  Findings findings(wanted);
  std::vector<float> exact;
  for (int64_t most = kFirstPanels; !panels.empty(); most *= 2) {
    const int64_t count = std::min<int64_t>(most, std::ssize(panels));
    const auto chosen = panels.end() - count;
    std::nth_element(panels.begin(), chosen, panels.end(), [&](int32_t a, int32_t b) { return tops[a] < tops[b]; });
    std::sort(chosen, panels.end());
    exact.resize(static_cast<size_t>(count * kPanelRows));
    device.kernels.multiply_panels(head, x, &*chosen, count, exact.data(), device.workers);
    for (int64_t i = 0; i < count * kPanelRows; ++i) {
      const auto token = static_cast<int32_t>(chosen[i / kPanelRows] * kPanelRows + i % kPanelRows);
      if (token >= head.rows) break;
      findings.add(token, exact[static_cast<size_t>(i)], logits[token], logits[token] == tops[token / kPanelRows]);
      logits[token] = exact[static_cast<size_t>(i)];
    }
    panels.erase(chosen, panels.end());
    std::erase_if(panels, [&, floor = findings.floor()](int32_t panel) { return tops[panel] < floor; });
  }
}

}  // namespace

void Program::logits(Slot x, Weights head, Slot shortlists, Slot spare, Slot out) {
  ops_.push_back([=, this] {
    const Matrix& matrix = head.matrix;
    const Rows in = read(x);
    require(matrix.cols == in.cols, "a matrix does not match its input");
    const Rows to = resize(out, in.rows, matrix.rows);
    const std::vector<Shortlist> wanted = read_shortlists(indices_.at(shortlists));
    require(wanted.empty() || std::ssize(wanted) == in.rows, "the shortlists do not match the rows");
    const bool has_high_bits = matrix.type == Type::Q6_K || matrix.type == Type::Q8_0_SPLIT;
    size_t num_wanted = 0;
    for (const Shortlist& row : wanted) num_wanted += row.count;
    if (wanted.empty() || in.rows > kMostEstimates || num_wanted > kMostWanted || !has_high_bits)
      return device_->kernels.linear({in, 1, {matrix}, {to}, nullptr, false, nullptr, {}}, device_->workers);
    const Rows tops = resize(spare, in.rows, matrix.num_panels);
    device_->kernels.estimate_logits(matrix, in, to, tops, device_->workers);
    for (int64_t i = 0; i < in.rows; ++i) {
      const Rows one{in.data + i * in.stride, 1, in.cols, in.stride};
      sharpen(*device_, matrix, one, wanted[static_cast<size_t>(i)], tops.data + i * tops.stride,
              to.data + i * to.stride);
    }
  });
}

}  // namespace qwenlet
