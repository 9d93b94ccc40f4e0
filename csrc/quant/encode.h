// Floats to GGUF blocks.
//
// A group's grid is found by trying a range of step sizes, rounding to each, and refitting the grid to that
// rounding by least squares. With an importance matrix, a weight counts by the size of its inputs.
#pragma once

#include "quant/q12.h"
#include "quant/types.h"
#include "simd/simd.h"

namespace qwenlet {
namespace {

struct Grid {
  float step = 0.0f, base = 0.0f;  // a weight is base + step * level
};

inline float inverse_or_zero(float x) { return fabsf(x) > 1e-30f ? 1.0f / x : 0.0f; }
inline int clamped(float x, int low, int high) {
  return static_cast<int>(lrintf(fminf(fmaxf(x, static_cast<float>(low)), static_cast<float>(high))));
}

inline void set(uint8_t& byte, int bits) { byte = static_cast<uint8_t>(byte | bits); }

inline uint16_t put_half(uint8_t* out, float x) {
  const uint16_t half = to_half(x);
  std::memcpy(out, &half, 2);
  return half;
}

template <int kSize, int kLow, int kHigh> class GroupFit {
 public:
  GroupFit(const float* x, const float* by_column) : x_(x) {
    F total = splat(0.0f), weighted = total;
    for (int i = 0; i < kSize; i += kLanes) {
      const F importance = load(by_column + i);
      store(importance_ + i, importance);
      total = total + importance;
      weighted = mul_add(importance, load(x + i), weighted);
    }
    sum_w_ = sum_of(total);
    sum_wx_ = sum_of(weighted);
  }

  float error(Grid grid) const {
    F sum = splat(0.0f);
    const F inverse = splat(inverse_or_zero(grid.step));
    for (int i = 0; i < kSize; i += kLanes) {
      const F miss = mul_add(level(i, inverse, grid.base), splat(grid.step), splat(grid.base)) - load(x_ + i);
      sum = mul_add(load(importance_ + i) * miss, miss, sum);
    }
    return sum_of(sum);
  }

  // Levels counted from kLow.
  void levels(Grid grid, uint8_t* out) const {
    const F inverse = splat(inverse_or_zero(grid.step));
    for (int i = 0; i < kSize; i += kLanes) store_i8(out + i, to_nearest(level(i, inverse, grid.base) - splat(kLow)));
  }

  // Grids with kLow < 0 have no base; the others have one that is never positive.
  Grid best() const {
    float low = 0.0f, high = x_[0];
    for (int i = 0; i < kSize; ++i) {
      low = x_[i] < low ? x_[i] : low;
      high = x_[i] > high ? x_[i] : high;
    }
    const float extent = kLow < 0 ? (high > -low ? -high : -low) : high - low, base = kLow < 0 ? 0.0f : low;
    constexpr float kSteps = kLow < 0 ? -kLow : kHigh;
    Grid best{extent / kSteps, base};
    float best_gain = 0.0f;
    for (int trial = -6; trial <= 6; ++trial) {
      const F inverse = splat((kSteps + 0.17f * static_cast<float>(trial)) * inverse_or_zero(extent));
      F wq = splat(0.0f), wqq = wq, wqx = wq;
      for (int i = 0; i < kSize; i += kLanes) {
        const F q = level(i, inverse, base), weighted = q * load(importance_ + i);
        wq = wq + weighted;
        wqq = mul_add(weighted, q, wqq);
        wqx = mul_add(weighted, load(x_ + i), wqx);
      }
      const float sum_wqq = sum_of(wqq), sum_wqx = sum_of(wqx);
      Grid fit{sum_wqx * inverse_or_zero(sum_wqq), 0.0f};
      if constexpr (kLow == 0) {
        const float sum_wq = sum_of(wq), determinant = sum_w_ * sum_wqq - sum_wq * sum_wq;
        const float fitted_base = (sum_wqq * sum_wx_ - sum_wq * sum_wqx) * inverse_or_zero(determinant);
        if (determinant > 1e-4f * sum_w_ * sum_wqq && fitted_base < 0.0f)
          fit = {(sum_wqx - fitted_base * sum_wq) / sum_wqq, fitted_base};
      }
      const float gain = fit.step * sum_wqx + fit.base * sum_wx_;  // the error is a constant less this
      if (gain > best_gain) best = fit, best_gain = gain;
    }
    return best;
  }

 private:
  F level(int i, F inverse, float base) const {
    return nearest(min(max((load(x_ + i) - splat(base)) * inverse, splat(kLow)), splat(kHigh)));
  }

  const float* x_;
  float importance_[kSize], sum_w_, sum_wx_;
};

inline void put_q8_0(const float* x, float step, uint8_t* out) {
  const F inverse = splat(inverse_or_zero(from_half(put_half(out, step))));
  for (int i = 0; i < 32; i += kLanes)
    store_i8(out + 2 + i, to_nearest(min(max(load(x + i) * inverse, splat(-127.0f)), splat(127.0f))));
}

inline void encode_q8_0(const float* x, const float*, uint8_t* out) {
  put_q8_0(x, largest_magnitude(x, 32) / 127, out);
}

// A tenth less error than plain rounding, in five times the time.
inline void fit_q8_0(const float* x, const float* importance, uint8_t* out) {
  const GroupFit<32, -127, 127> fit(x, importance);
  const float largest = largest_magnitude(x, 32);
  float best = largest / 127, least = INFINITY;
  for (int trial = 0; trial < 16; ++trial) {
    const float step = from_half(to_half(largest / (127.2f - 0.35f * static_cast<float>(trial))));
    if (const float error = fit.error({step, 0.0f}); error < least) least = error, best = step;
  }
  put_q8_0(x, best, out);
}

// Q4_0 and Q5_0.
template <int kBits> void encode_with_one_scale(const float* x, const float* importance, uint8_t* out) {
  constexpr int kHalf = 1 << (kBits - 1);
  const GroupFit<32, -kHalf, kHalf - 1> fit(x, importance);
  uint8_t levels[32], *const nibbles = out + (kBits == 5 ? 6 : 2);
  fit.levels(fit.best(), levels);
  // Least squares shrinks every weight a little, which adds up over the layers. This step keeps their size.
  float squares = 0.0f, products = 0.0f;
  for (int i = 0; i < 32; ++i) {
    squares += importance[i] * x[i] * x[i];
    products += importance[i] * x[i] * static_cast<float>(levels[i] - kHalf);
  }
  put_half(out, squares * inverse_or_zero(products));
  for (int i = 0; i < 32; ++i) {
    set(nibbles[i % 16], (levels[i] & 15) << i / 16 * 4);
    if constexpr (kBits == 5) set(out[2 + i / 8], levels[i] >> 4 << i % 8);
  }
}

template <int kBits> void encode_with_minimums(const float* x, const float* importance, uint8_t* out) {
  using Fit = GroupFit<32, 0, (1 << kBits) - 1>;
  Grid grids[8];
  float largest_step = 0.0f, lowest_base = 0.0f;
  for (int part = 0; part < 8; ++part) {
    grids[part] = Fit(x + 32 * part, importance + 32 * part).best();
    largest_step = fmaxf(largest_step, grids[part].step);
    lowest_base = fminf(lowest_base, grids[part].base);
  }
  const float d = from_half(put_half(out, largest_step / 63)), dmin = from_half(put_half(out + 2, -lowest_base / 63));
  uint8_t *scales = out + 4, *fifth_bits = out + 16, *nibbles = out + (kBits == 5 ? 48 : 16);
  for (int part = 0; part < 8; ++part) {
    // The 6-bit scale and minimum are each rounded whichever way suits the pair best.
    const Fit fit(x + 32 * part, importance + 32 * part);
    const auto grid = [&](int s, int m) { return Grid{d * static_cast<float>(s), -dmin * static_cast<float>(m)}; };
    const int below_s = clamped(grids[part].step * inverse_or_zero(d) - 0.5f, 0, 62);
    const int below_m = clamped(-grids[part].base * inverse_or_zero(dmin) - 0.5f, 0, 62);
    int s = below_s, m = below_m;
    float least = fit.error(grid(s, m));
    for (int other = 1; other < 4; ++other) {
      const float error = fit.error(grid(below_s + other % 2, below_m + other / 2));
      if (error < least) least = error, s = below_s + other % 2, m = below_m + other / 2;
    }
    if (part < 4) {
      set(scales[part], s), set(scales[part + 4], m);
    } else {
      set(scales[part + 4], (s & 15) | (m & 15) << 4), set(scales[part - 4], s >> 4 << 6),
          set(scales[part], m >> 4 << 6);
    }
    uint8_t levels[32];
    fit.levels(grid(s, m), levels);
    for (int i = 0; i < 32; ++i) {
      set(nibbles[part / 2 * 32 + i], (levels[i] & 15) << part % 2 * 4);
      if constexpr (kBits == 5) set(fifth_bits[i], levels[i] >> 4 << part);
    }
  }
}

inline void encode_q6_k(const float* x, const float* importance, uint8_t* out) {
  using Fit = GroupFit<16, -32, 31>;
  float steps[16], extreme = 0.0f;
  for (int group = 0; group < 16; ++group) {
    steps[group] = Fit(x + 16 * group, importance + 16 * group).best().step;
    if (fabsf(steps[group]) > fabsf(extreme)) extreme = steps[group];
  }
  const float d = from_half(put_half(out + 208, extreme / -128));
  for (int group = 0; group < 16; ++group) {
    // The scale is rounded too, so its neighbours are judged as they will be stored.
    const Fit fit(x + 16 * group, importance + 16 * group);
    const int rounded = clamped(steps[group] * inverse_or_zero(d), -128, 127), part = group / 2;
    int s = rounded;
    float least = fit.error({d * static_cast<float>(s), 0.0f});
    for (int trial = 0; trial < 22; ++trial) {
      const int other = (rounded + trial / 2 - 5) * (trial % 2 ? -1 : 1);
      if (other < -128 || other > 127) continue;
      if (const float error = fit.error({d * static_cast<float>(other), 0.0f}); error < least) least = error, s = other;
    }
    out[192 + group] = static_cast<uint8_t>(s);
    uint8_t levels[16];
    fit.levels({d * static_cast<float>(s), 0.0f}, levels);
    uint8_t *low = out + part / 4 * 64 + part % 2 * 32 + group % 2 * 16,
            *high = out + 128 + part / 4 * 32 + group % 2 * 16;
    for (int i = 0; i < 16; ++i) {
      set(low[i], (levels[i] & 15) << part % 4 / 2 * 4);
      set(high[i], levels[i] >> 4 << part % 4 * 2);
    }
  }
}

bool encode(Type type, const float* values, int64_t num_blocks, const float* importance, int64_t row_blocks,
            uint8_t* out) {
  void (*encode_block)(const float*, const float*, uint8_t*);
  switch (type) {
    case Type::Q4_0: encode_block = encode_with_one_scale<4>; break;
    case Type::Q5_0: encode_block = encode_with_one_scale<5>; break;
    case Type::Q8_0: encode_block = importance ? fit_q8_0 : encode_q8_0; break;
    case Type::Q4_K: encode_block = encode_with_minimums<4>; break;
    case Type::Q5_K: encode_block = encode_with_minimums<5>; break;
    case Type::Q6_K: encode_block = encode_q6_k; break;
    case Type::Q12: encode_block = encode_q12; break;
    default: return false;
  }
  const BlockLayout block = layout_of(type);
  float even[256];
  for (float& weight : even) weight = 1.0f;
  for (int64_t i = 0; i < num_blocks; ++i) {
    std::memset(out + i * block.bytes, 0, static_cast<size_t>(block.bytes));
    encode_block(values + i * block.values, importance ? importance + i % row_blocks * block.values : even,
                 out + i * block.bytes);
  }
  return true;
}

}  // namespace
}  // namespace qwenlet
