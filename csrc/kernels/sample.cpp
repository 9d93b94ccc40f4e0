#include "kernels/sample.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace qwenlet {
namespace {

struct Candidate {
  float value;  // a logit, later a weight
  int32_t token;
};

bool before(Candidate a, Candidate b) { return a.value > b.value || (a.value == b.value && a.token < b.token); }

// The best `keep` allowed tokens that are within `margin` of the best one, best first.
std::vector<Candidate> shortlist(const float* logits, int64_t count, const uint32_t* allowed, size_t keep,
                                 float margin) {
  std::vector<Candidate> found;
  float floor = -std::numeric_limits<float>::infinity();
  const auto trim = [&] {
    std::nth_element(found.begin(), found.begin() + static_cast<std::ptrdiff_t>(keep - 1), found.end(), before);
    found.resize(keep);
    floor = std::max(floor, found.back().value);
  };
  for (int64_t first = 0; first < count; first += 32) {
    const int64_t size = std::min<int64_t>(32, count - first);
    if (size == 32) {  // nearly every run is below the floor, and this loop vectorizes
      int any = 0;
      for (int i = 0; i < 32; ++i) any |= -(logits[first + i] > floor);
      if (!any) continue;
    }
    for (int64_t token = first; token < first + size; ++token) {
      if (!(logits[token] > floor) || (allowed && !(allowed[token / 32] >> token % 32 & 1))) continue;
      found.push_back({logits[token], static_cast<int32_t>(token)});
      floor = std::max(floor, logits[token] - margin);
    }
    if (found.size() >= 2 * keep) trim();
  }
  if (found.size() > keep) trim();
  std::erase_if(found, [&](Candidate c) { return c.value < floor; });
  std::sort(found.begin(), found.end(), before);
  return found;
}

}  // namespace

int64_t sample(const float* logits, int64_t count, const uint32_t* allowed, SampleSettings settings, double uniform) {
  if (count == 0) return -1;
  const int64_t keep = settings.temperature <= 0 ? 1 : settings.top_k > 0 ? std::min(settings.top_k, count) : count;
  // Tokens more than 25 temperatures below the best hold under 4e-6 of the probability together.
  auto found = shortlist(logits, count, allowed, static_cast<size_t>(keep), 25 * std::max(settings.temperature, 0.0f));
  if (found.empty() || std::isinf(found[0].value)) return -1;
  if (keep == 1) return found[0].token;

  double total = 0;
  const float best = found[0].value;
  for (Candidate& c : found) total += c.value = std::exp((c.value - best) / settings.temperature);
  double mass = found[0].value;
  size_t kept = 1;
  while (kept < found.size() && mass < settings.top_p * total && found[kept].value >= settings.min_p)
    mass += found[kept++].value;
  double left = uniform * mass;
  for (size_t i = 0; i + 1 < kept; ++i)
    if ((left -= found[i].value) < 0) return found[i].token;
  return found[kept - 1].token;
}

}  // namespace qwenlet
