// The op for an output head. Where only the best few logits are wanted, it reads the weights' high bits to estimate
// them all, and then multiplies exactly, best first, every panel whose estimate is within noise of those.
// Where a grammar allows few tokens, it reads only their panels.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "runtime/program.h"

namespace qwenlet {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kMargin = 4.5f;     // in standard deviations of the estimates' error
constexpr size_t kMostWanted = 40;  // logits of all rows together: for more, one exact pass is faster
constexpr int64_t kFirstPanels = 16;
constexpr int64_t kNarrowShare = 8;  // a row is narrow if at most one panel in this many has an allowed token
static_assert(kPanelRows == 32, "a word of a mask is a panel");

// What is wanted of a row's allowed tokens: the `count` best logits, and any that beat those among the tokens that do
// not count. A count of 0 asks for all.
struct Shortlist {
  size_t count;
  std::span<const int32_t> uncounted;  // in rising order
  std::span<const int32_t> mask;       // a bit for each token; an empty one allows all

  uint32_t allowed_in(int64_t panel) const {
    if (mask.empty()) return ~0u;
    return panel < std::ssize(mask) ? static_cast<uint32_t>(mask[static_cast<size_t>(panel)]) : 0;
  }
  bool allows(int64_t token) const { return allowed_in(token / kPanelRows) >> token % kPanelRows & 1; }
};

// Each row has its count, the numbers of its uncounted tokens and of its mask's words, and then those.
std::vector<Shortlist> read_shortlists(std::span<const int32_t> numbers) {
  std::vector<Shortlist> rows;
  while (!numbers.empty()) {
    require(numbers.size() >= 3 && (numbers[0] | numbers[1] | numbers[2]) >= 0, "bad shortlist");
    const auto num_uncounted = static_cast<size_t>(numbers[1]), num_words = static_cast<size_t>(numbers[2]);
    require(num_uncounted + num_words <= numbers.size() - 3, "bad shortlist");
    rows.push_back({static_cast<size_t>(numbers[0]), numbers.subspan(3, num_uncounted),
                    numbers.subspan(3 + num_uncounted, num_words)});
    numbers = numbers.subspan(3 + num_uncounted + num_words);
  }
  return rows;
}

std::vector<int32_t> allowed_panels(const Matrix& head, const Shortlist& wanted) {
  std::vector<int32_t> panels;
  for (int32_t panel = 0; panel < head.num_panels; ++panel)
    if (wanted.allowed_in(panel)) panels.push_back(panel);
  return panels;
}

float* row_of(const Rows& x, size_t index) { return x.data + static_cast<int64_t>(index) * x.stride; }
Rows one_row(const Rows& x, size_t index) { return {row_of(x, index), 1, x.cols, x.stride}; }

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
    if (!(exact > cutoff()) || !wanted_.allows(token) || std::ranges::binary_search(wanted_.uncounted, token)) return;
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

// Makes each panel's top the best estimate of an allowed token.
void mask_tops(const Shortlist& wanted, const std::vector<int32_t>& panels, const float* logits, float* tops) {
  for (const int32_t panel : panels) {
    uint32_t allowed = wanted.allowed_in(panel);
    if (allowed == ~0u) continue;
    float top = -kInfinity;
    for (; allowed; allowed &= allowed - 1) top = std::max(top, logits[panel * kPanelRows + std::countr_zero(allowed)]);
    tops[panel] = top;
  }
}

// Replaces the estimates in a row of logits by exact values, in rounds of growing size that each raise the floor.
void sharpen(Device& device, const Matrix& head, const Rows& x, const Shortlist& wanted, float* tops, float* logits) {
  std::vector<int32_t> panels = allowed_panels(head, wanted);
  mask_tops(wanted, panels, logits, tops);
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

// The exact logits of some panels, and minus infinity for the rest.
void multiply_only(Device& device, const Matrix& head, const Rows& x, const std::vector<int32_t>& panels,
                   float* logits) {
  std::vector<float> exact(panels.size() * kPanelRows);
  device.kernels.multiply_panels(head, x, panels.data(), std::ssize(panels), exact.data(), device.workers);
  std::fill_n(logits, head.rows, -kInfinity);
  for (size_t i = 0; i < panels.size(); ++i)
    std::copy_n(exact.data() + i * kPanelRows, kPanelRows, logits + panels[i] * kPanelRows);
}

void multiply_whole(Device& device, const Matrix& head, const Rows& x, const Rows& logits) {
  device.kernels.linear({x, 1, {head}, {logits}, nullptr, false, nullptr, {}}, device.workers);
}

bool two_passes_pay(const std::vector<Shortlist>& wanted) {
  size_t num_wanted = 0;
  for (const Shortlist& row : wanted) num_wanted += row.count ? row.count : kMostWanted + 1;
  return !wanted.empty() && wanted.size() <= kMostEstimates && num_wanted <= kMostWanted;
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
    if (wanted.empty() || !has_high_bits) return multiply_whole(*device_, matrix, in, to);

    std::vector<size_t> narrow, wide;
    std::vector<Shortlist> wanted_wide;
    for (size_t i = 0; i < wanted.size(); ++i) {
      const auto num_panels = std::ranges::count_if(wanted[i].mask, [](int32_t word) { return word != 0; });
      const bool is_narrow = !wanted[i].mask.empty() && num_panels * kNarrowShare <= matrix.num_panels;
      (is_narrow ? narrow : wide).push_back(i);
      if (!is_narrow) wanted_wide.push_back(wanted[i]);
    }

    // The wide rows are multiplied together, into the first rows of the output, and then moved to their places.
    const Rows working = resize(spare, std::ssize(wide) + kMostEstimates, std::max(in.cols, matrix.num_panels));
    const Rows wide_in{working.data, std::ssize(wide), in.cols, working.stride};
    const Rows wide_out{to.data, wide_in.rows, to.cols, to.stride};
    for (size_t i = 0; i < wide.size(); ++i) std::copy_n(row_of(in, wide[i]), in.cols, row_of(wide_in, i));
    if (two_passes_pay(wanted_wide)) {
      const Rows tops{row_of(working, wide.size()), wide_in.rows, matrix.num_panels, working.stride};
      device_->kernels.estimate_logits(matrix, wide_in, wide_out, tops, device_->workers);
      for (size_t i = 0; i < wide.size(); ++i)
        sharpen(*device_, matrix, one_row(wide_in, i), wanted_wide[i], row_of(tops, i), row_of(wide_out, i));
    } else {
      multiply_whole(*device_, matrix, wide_in, wide_out);
    }
    for (size_t i = wide.size(); i-- > 0 && wide[i] != i;) std::copy_n(row_of(to, i), to.cols, row_of(to, wide[i]));

    for (const size_t i : narrow)
      multiply_only(*device_, matrix, one_row(in, i), allowed_panels(matrix, wanted[i]), row_of(to, i));
  });
}

}  // namespace qwenlet
