// Conversions of 16-bit floats, for instruction sets that have none.
#pragma once

#include "simd/base.h"

namespace qwenlet {
namespace {

inline float from_half(uint16_t half) {
  const uint32_t sign = (half & 0x8000u) << 16, rest = half & 0x7fffu;
  if (rest < 0x400) return bits_as<float>(sign | bits_as<uint32_t>(static_cast<float>(rest) * 0x1p-24f));
  return bits_as<float>(sign | ((rest << 13) + (rest >= 0x7c00 ? 224u << 23 : 112u << 23)));
}

inline uint16_t to_half(float x) {
  const uint32_t sign = bits_as<uint32_t>(x) >> 16 & 0x8000, rest = bits_as<uint32_t>(x) & 0x7fffffff;
  uint32_t half;
  if (rest > 0x7f800000)
    half = 0x7e00;
  else if (rest >= 143u << 23)
    half = 0x7c00;
  else if (rest < 113u << 23)
    half = static_cast<uint32_t>(std::rint(bits_as<float>(rest) * 0x1p24f));
  else
    half = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;  // to nearest, ties to even
  return static_cast<uint16_t>(sign | half);
}

}  // namespace
}  // namespace qwenlet
