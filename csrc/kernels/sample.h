// Draws one token from a row of logits.
#pragma once

#include <cstdint>

namespace qwenlet {

struct SampleSettings {
  float temperature;  // 0 takes the largest
  int64_t top_k;      // 0 keeps all
  float top_p, min_p;
};

// Applies the temperature, then top-k, top-p and min-p, and picks by `uniform` in [0, 1).
// `allowed`, if given, has a bit per token. Returns -1 if no allowed logit is a finite number.
int64_t sample(const float* logits, int64_t count, const uint32_t* allowed, SampleSettings settings, double uniform);

}  // namespace qwenlet
