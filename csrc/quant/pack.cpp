#include <algorithm>
#include <array>
#include <cstring>

#include "quant/types.h"
#include "runtime/require.h"

namespace qwenlet {
namespace {

// Fields of one size from every row of a block, written in order so that the stores stream.
template <int kBytes>
uint8_t* transpose(uint8_t* out, const uint8_t* fields, int num_fields, int64_t row_bytes, int64_t num_rows) {
  for (int field = 0; field < num_fields; ++field, out += kPanelRows * kBytes) {
    const uint8_t* in = fields + field * kBytes;
    if (num_rows == kPanelRows) {
      for (int row = 0; row < kPanelRows; ++row) std::memcpy(out + row * kBytes, in + row * row_bytes, kBytes);
    } else {
      std::memset(out, 0, kPanelRows * kBytes);
      for (int row = 0; row < num_rows; ++row) std::memcpy(out + row * kBytes, in + row * row_bytes, kBytes);
    }
  }
  return out;
}

// Turns 8 blocks of Q8_0 into one of Q8_0_SPLIT. Levels 0 to 15 of each go in low nibbles, and the rest in high ones.
void split_block(const uint8_t* __restrict in, uint8_t* __restrict out) {
  for (int part = 0; part < 8; ++part, in += 34) {
    std::memcpy(out + 2 * part, in, 2);
    uint8_t *const high = out + 16 + 16 * part, *const low = high + 128;
    for (int i = 0; i < 16; ++i) {
      const uint8_t first = in[2 + i], second = in[18 + i];
      high[i] = static_cast<uint8_t>((first >> 4 | (second & 0xf0)) ^ 0x88);
      low[i] = static_cast<uint8_t>((first & 0x0f) | second << 4);
    }
  }
}

// The same word of all rows of a panel.
using Words = std::array<uint32_t, kPanelRows>;

// `count` bits of every byte, moved from bit `from` to bit `to`.
constexpr uint32_t byte_bits(uint32_t word, int from, int count, int to) {
  return (word >> from & ((1u << count) - 1) * 0x01010101u) << to;
}

// GGUF spreads a part's bits over words that other parts share. These two give each part its own: see blocks.h.
void regroup_q5_k(const Words* __restrict in, Words* __restrict out) {
  const Words *const fifth_bits = in + 3, *const nibbles = in + 11;
  for (int part = 0; part < 8; ++part) {
    Words* const to = out + 3 + 5 * part;
    for (size_t row = 0; row < kPanelRows; ++row) {
      const auto levels = [&](int step) {
        return byte_bits(nibbles[part / 2 * 8 + step][row], part % 2 * 4, 4, 0) |
               byte_bits(fifth_bits[step][row], part, 1, 4);
      };
      const uint32_t step_5 = levels(5), step_6 = levels(6), step_7 = levels(7);
      to[0][row] = levels(0) | byte_bits(step_5, 0, 3, 5);
      to[1][row] = levels(1) | byte_bits(step_6, 0, 3, 5);
      to[2][row] = levels(2) | byte_bits(step_7, 0, 3, 5);
      to[3][row] = levels(3) | byte_bits(step_5, 3, 2, 5) | byte_bits(step_7, 3, 1, 7);
      to[4][row] = levels(4) | byte_bits(step_6, 3, 2, 5) | byte_bits(step_7, 4, 1, 7);
    }
  }
}

void regroup_q6_k(const Words* __restrict in, Words* __restrict out) {
  for (int part = 0; part < 8; ++part) {
    const Words *const nibbles = in + part / 4 * 16 + part % 2 * 8, *const top_bits = in + 32 + part / 4 * 8;
    for (int i = 0; i < 4; ++i) {
      for (size_t row = 0; row < kPanelRows; ++row) {
        const auto nibble = [&](int step) { return byte_bits(nibbles[step][row], part % 4 / 2 * 4, 4, step / 4 * 4); };
        out[4 * part + i][row] = nibble(i) | nibble(i + 4);
      }
    }
    for (int i = 0; i < 2; ++i) {
      for (size_t row = 0; row < kPanelRows; ++row) {
        const auto pair = [&](int step) { return byte_bits(top_bits[4 * i + step][row], part % 4 * 2, 2, 2 * step); };
        out[32 + 2 * part + i][row] = pair(0) | pair(1) | pair(2) | pair(3);
      }
    }
  }
}

// Regroups the transposed words of one block in place, if its type calls for that.
void regroup(Type type, uint8_t* words) {
  if (type != Type::Q5_K && type != Type::Q6_K) return;
  Words stored[layout_of(Type::Q6_K).num_words];
  std::memcpy(stored, words, sizeof(Words) * static_cast<size_t>(layout_of(type).num_words));
  (type == Type::Q5_K ? regroup_q5_k : regroup_q6_k)(stored, reinterpret_cast<Words*>(words));
}

}  // namespace

Matrix describe_matrix(Type type, int64_t rows, int64_t cols) {
  const BlockLayout block = layout_of(type);
  constexpr int64_t kLargest = int64_t{1} << 26;
  require(block.values && rows >= 1 && cols >= 1 && rows <= kLargest && cols <= kLargest && cols % block.values == 0,
          "the matrix's shape does not fit its type");
  return {type,   rows, cols, (rows + kPanelRows - 1) / kPanelRows, cols / block.values * block.bytes * kPanelRows,
          nullptr};
}

void pack_rows(const Matrix& matrix, int64_t first_row, int64_t num_rows, const uint8_t* source) {
  const BlockLayout block = layout_of(matrix.type);
  const int64_t row_bytes = matrix.panel_bytes / kPanelRows;
  uint8_t* out = matrix.data + first_row * row_bytes;
  for (int64_t row = 0; row < num_rows; row += kPanelRows) {
    const int64_t count = std::min<int64_t>(kPanelRows, num_rows - row);
    for (int64_t offset = 0; offset < row_bytes; offset += block.bytes) {
      const uint8_t* in = source + row * row_bytes + offset;
      int64_t stride = row_bytes;
      uint8_t split[kPanelRows][layout_of(Type::Q8_0_SPLIT).bytes];
      if (matrix.type == Type::Q8_0_SPLIT) {
        for (int64_t i = 0; i < count; ++i) split_block(in + i * row_bytes, split[i]);
        in = &split[0][0];
        stride = block.bytes;
      }
      uint8_t* const words = transpose<2>(out, in + block.first_half, block.num_halves, stride, count);
      out = transpose<4>(words, in + block.first_word, block.num_words, stride, count);
      regroup(matrix.type, words);
    }
  }
}

void copy_row(const Matrix& to, int64_t to_row, const Matrix& from, int64_t from_row) {
  const BlockLayout block = layout_of(from.type);
  const uint8_t* in = from.data + from_row / kPanelRows * from.panel_bytes;
  uint8_t* out = to.data + to_row / kPanelRows * to.panel_bytes;
  const auto copy_fields = [&](int count, auto size) {
    for (int field = 0; field < count; ++field, in += kPanelRows * size(), out += kPanelRows * size())
      std::memcpy(out + to_row % kPanelRows * size(), in + from_row % kPanelRows * size(), size());
  };
  for (int64_t col = 0; col < from.cols; col += block.values) {
    copy_fields(block.num_halves, std::integral_constant<int, 2>{});
    copy_fields(block.num_words, std::integral_constant<int, 4>{});
  }
}

}  // namespace qwenlet
