// Reads one block of a panel (see types.h), for kLanes of its rows.
//
// A block is made of parts of 32 columns, and a part of 8 steps of 4 columns. Each format gives
//   levels(part, step)     a byte per weight
//   scale(part, group)     for the part, or for each of its kGroups equal groups
//   minimum(part, group)   if kHasMinimum
// and a weight is scale * (level - kOffset) + minimum.
#pragma once

#include "quant/types.h"
#include "simd/simd.h"

namespace qwenlet {
namespace {

constexpr int kPartCols = 32, kPartSteps = 8;

inline I moved(I x, int from, int to) {
  return from == to ? x : from > to ? shift_right(x, from - to) : shift_left(x, to - from);
}

// `count` bits of every byte, moved from bit `from` to bit `to`.
inline I byte_bits(I x, int from, int count, int to = 0) {
  return moved(x, from, to) & splat_word((((1u << count) - 1) << to) * 0x01010101u);
}

// The same for every word.
inline I word_bits(I x, int from, int count, int to = 0) {
  return moved(x, from, to) & splat_word(((1u << count) - 1) << to);
}

template <Type kType, int kLevelBits, int kLevelOffset> struct Block {
  static constexpr BlockLayout kLayout = layout_of(kType);
  static constexpr int kBits = kLevelBits, kOffset = kLevelOffset, kGroups = 1;
  static constexpr int kParts = kLayout.values / kPartCols, kPanelBytes = kLayout.bytes * kPanelRows;
  static constexpr bool kHasMinimum = false, kPaired = false;
  // Whether prefill may round its weights to bytes. Blocks of 256 have errors that are several times larger already.
  static constexpr bool kMayBeRounded = kLayout.values == 256;

  // What becomes the level 127 among a part's activations.
  static float activation_range(const float* x) { return largest_magnitude(x, kPartCols); }

  Block(const uint8_t* block, ptrdiff_t first_row)
      : halves(block + 2 * first_row),
        words(block + 2 * kPanelRows * kLayout.num_halves + 4 * first_row),
        d(load_half(halves)) {}
  const uint8_t* second_half() const { return halves + 2 * kPanelRows; }
  I word(ptrdiff_t index) const { return load_words(words + 4 * kPanelRows * index); }
  // Levels 0 to 15 of a part are the low nibbles of 4 words, and 16 to 31 the high ones.
  I split_nibbles(int first_word, int step) const { return byte_bits(word(first_word + step % 4), step / 4 * 4, 4); }
  // The same after a word with the fifth bit of every level.
  I five_bits(int step) const {
    const I four = word_bits(word(0), 4 * step, 4), two = four | shift_left(four, 14);  // then a bit to each byte
    return split_nibbles(1, step) | byte_bits(two | shift_left(two, 7), 0, 1, 4);
  }
  // Each byte of 8 words has two bits for each of four parts.
  I bit_pairs(int first_word, int part, int step, int to = 0) const {
    return byte_bits(word(first_word + part / 4 * 8 + step), part % 4 * 2, 2, to);
  }
  F scale(int, int) const { return d; }
  F minimum(int, int) const { return splat(0.0f); }

  const uint8_t *halves, *words;
  F d;
};

struct Q8_0 : Block<Type::Q8_0, 8, kByteOffset> {
  using Block::Block;
  I levels(int, int step) const { return word(step) ^ splat_word(kByteOffset * 0x01010101u); }
};

#ifdef QWENLET_AVX2_ALONE
// AVX2 sums two byte products in 16 bits, which full bytes overflow unless the signs are first moved across. Here the
// activations are scaled so that two neighbours sum to at most 128, and 255 x 128 fits. That takes three instructions
// for every four and a third, and costs the activations about a third of a bit. Its sums are as wide as 7 bits'.
struct Q8_0_Paired : Block<Type::Q8_0, 7, 128> {
  static constexpr bool kPaired = true;
  using Block::Block;

  I levels(int, int step) const { return word(step) ^ splat_word(0x80808080u); }
  static float activation_range(const float* x) {
    F largest = splat(0.0f);
    for (int col = 0; col < kPartCols; col += kLanes) {
      const F values = load(x + col);
      largest = max(largest, max(abs(values), abs(values + swap_neighbours(values))));
    }
    return max_of(largest);
  }
};
#else
using Q8_0_Paired = Q8_0;
#endif

struct Q8_0_Split : Block<Type::Q8_0_SPLIT, 8, kByteOffset> {
  static constexpr bool kMayBeRounded = false;
  using Block::Block;

  I levels(int part, int step) const {
    const I high = byte_bits(word(4 * part + step % 4), step / 4 * 4, 4, 4);
    return (high | split_nibbles(32 + 4 * part, step)) ^ splat_word((128 - kByteOffset) * 0x01010101u);
  }
  F scale(int part, int) const { return load_half(halves + 2 * kPanelRows * part); }
};

struct Q4_0 : Block<Type::Q4_0, 4, 8> {
  using Block::Block;
  I levels(int, int step) const { return split_nibbles(0, step); }
};

struct Q5_0 : Block<Type::Q5_0, 5, 16> {
  using Block::Block;
  I levels(int, int step) const { return five_bits(step); }
};

// Q4_1 and Q5_1: the levels of Q4_0 and Q5_0, with a minimum in place of the offset.
template <Type kType, int kLevelBits> struct WithOneMinimum : Block<kType, kLevelBits, 0> {
  static constexpr bool kHasMinimum = true;
  using Block<kType, kLevelBits, 0>::Block;

  I levels(int, int step) const { return kLevelBits == 5 ? this->five_bits(step) : this->split_nibbles(0, step); }
  F minimum(int, int) const { return load_half(this->second_half()); }
};

using Q4_1 = WithOneMinimum<Type::Q4_1, 4>;
using Q5_1 = WithOneMinimum<Type::Q5_1, 5>;

// For every 16 columns a byte with a nibble each of scale and minimum, then 16 words of bit pairs.
struct Q2_K : Block<Type::Q2_K, 2, 0> {
  static constexpr int kGroups = 2;
  static constexpr bool kHasMinimum = true;

  Q2_K(const uint8_t* block, int first_row)
      : Block(block, first_row), minus_dmin(splat(0.0f) - load_half(second_half())) {}

  I levels(int part, int step) const { return bit_pairs(4, part, step); }
  F scale(int part, int group) const { return d * nibble(part, group, 0); }
  F minimum(int part, int group) const { return minus_dmin * nibble(part, group, 1); }
  F nibble(int part, int group, int index) const {
    return to_float(word_bits(word(part / 2), (2 * part + group) % 4 * 8 + 4 * index, 4));
  }

  F minus_dmin;
};

// 8 words of third bits, 16 of bit pairs, and a 6-bit scale for every 16 columns: 2 words of nibbles and 1 of top bits.
struct Q3_K : Block<Type::Q3_K, 3, 4> {
  static constexpr int kGroups = 2;
  using Block::Block;

  I levels(int part, int step) const { return bit_pairs(8, part, step) | byte_bits(word(step), part, 1, 2); }
  F scale(int part, int group) const {
    const int byte = (2 * part + group) % 4 * 8;
    const I low = word_bits(word(24 + part / 2 % 2), byte + part / 4 * 4, 4);
    return d * (to_float(low | word_bits(word(26), byte + part / 2 * 2, 2, 4)) - splat(32.0f));
  }
};

// Q4_K and Q5_K start with 3 words of 6-bit scales and minimums.
template <Type kType, int kLevelBits> struct WithMinimums : Block<kType, kLevelBits, 0> {
  static constexpr bool kHasMinimum = true;

  WithMinimums(const uint8_t* block, int first_row)
      : Block<kType, kLevelBits, 0>(block, first_row), minus_dmin(splat(0.0f) - load_half(this->second_half())) {}

  F scale(int part, int) const { return this->d * six_bits(part, 0); }
  F minimum(int part, int) const { return minus_dmin * six_bits(part, 1); }

  // The first four parts have their bits together; the others have a nibble in word 2 and borrow two bits.
  F six_bits(int part, int index) const {
    const int byte = part % 4 * 8;
    if (part < 4) return to_float(word_bits(this->word(index), byte, 6));
    return to_float(word_bits(this->word(2), byte + 4 * index, 4) | word_bits(this->word(index), byte + 6, 2, 4));
  }

  F minus_dmin;
};

// Each byte of 8 words has a nibble for each of two parts.
struct Q4_K : WithMinimums<Type::Q4_K, 4> {
  using WithMinimums::WithMinimums;
  I levels(int part, int step) const { return byte_bits(word(3 + part / 2 * 8 + step), part % 2 * 4, 4); }
};

// As pack.cpp regroups it, a part has 5 words. Each has a step in its low bits, and the other three share the top bits.
struct Q5_K : WithMinimums<Type::Q5_K, 5> {
  using WithMinimums::WithMinimums;

  I levels(int part, int step) const {
    const auto bits = [&](int index, int from, int count, int to) {
      return byte_bits(word(3 + 5 * part + index), from, count, to);
    };
    if (step < 5) return bits(step, 0, 5, 0);
    if (step < 7) return bits(step - 5, 5, 3, 0) | bits(step - 2, 5, 2, 3);
    return bits(2, 5, 3, 0) | bits(3, 7, 1, 3) | bits(4, 7, 1, 4);
  }
};

// As pack.cpp regroups it: 4 words of nibbles for each part, then 2 words of top bit pairs for each, and then a signed
// byte of scale for every 16 columns.
struct Q6_K : Block<Type::Q6_K, 6, 32> {
  static constexpr int kGroups = 2;
  using Block::Block;

  I levels(int part, int step) const { return split_nibbles(4 * part, step) | top_bits(part, step, 4); }
  I top_bits(int part, int step, int to) const {
    return byte_bits(word(32 + 2 * part + step / 4), step % 4 * 2, 2, to);
  }
  F scale(int part, int group) const {  // at the top of the word the byte keeps its sign
    return d * splat(0x1p-24f) * to_float(word_bits(scale_word(part), scale_byte(part, group) * 8, 8, 24));
  }
  I scale_word(int part) const { return word(48 + part / 2); }
  static int scale_byte(int part, int group) { return (2 * part + group) % 4; }
  F unit() const { return d; }  // what that byte multiplies
};

// The uneven levels that the nibbles of IQ4_NL and IQ4_XS stand for.
inline I non_linear(I nibbles) {
  static constexpr int8_t kTable[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  return look_up(reinterpret_cast<const uint8_t*>(kTable), nibbles) ^ splat_word(kByteOffset * 0x01010101u);
}

struct IQ4_NL : Block<Type::IQ4_NL, 8, kByteOffset> {
  using Block::Block;
  I levels(int, int step) const { return non_linear(split_nibbles(0, step)); }
};

// A part's 6-bit scale is split between word 0 and the second 16-bit field.
struct IQ4_XS : Block<Type::IQ4_XS, 8, kByteOffset> {
  using Block::Block;

  I levels(int part, int step) const { return non_linear(split_nibbles(1 + 4 * part, step)); }
  F scale(int part, int) const {
    return d * (to_float(word_bits(word(0), 4 * part, 4) | word_bits(widen_u16(second_half()), 2 * part, 2, 4)) -
                splat(32.0f));
  }
};

template <class T> struct Tag {
  using type = T;
};

// Calls body(Tag<format>) and returns true if the type is quantized.
template <class Body> inline bool with_format(Type type, const Body& body) {
  switch (type) {
    case Type::Q4_0: body(Tag<Q4_0>{}); return true;
    case Type::Q4_1: body(Tag<Q4_1>{}); return true;
    case Type::Q5_0: body(Tag<Q5_0>{}); return true;
    case Type::Q5_1: body(Tag<Q5_1>{}); return true;
    case Type::Q8_0: body(Tag<Q8_0>{}); return true;
    case Type::Q8_0_PAIRED: body(Tag<Q8_0_Paired>{}); return true;
    case Type::Q8_0_SPLIT: body(Tag<Q8_0_Split>{}); return true;
    case Type::Q2_K: body(Tag<Q2_K>{}); return true;
    case Type::Q3_K: body(Tag<Q3_K>{}); return true;
    case Type::Q4_K: body(Tag<Q4_K>{}); return true;
    case Type::Q5_K: body(Tag<Q5_K>{}); return true;
    case Type::Q6_K: body(Tag<Q6_K>{}); return true;
    case Type::IQ4_NL: body(Tag<IQ4_NL>{}); return true;
    case Type::IQ4_XS: body(Tag<IQ4_XS>{}); return true;
    default: return false;
  }
}

}  // namespace
}  // namespace qwenlet
