// Weight types, and the order in which the kernels keep their bytes.
//
// A matrix is stored in panels of 32 rows. A panel holds the rows' GGUF blocks transposed: for each block,
// first each 16-bit field of all 32 rows, then each 32-bit word of all 32 rows. No bit changes and none is
// added, and a vector load gives every lane four weights of its own row. The bits of Q5_K and Q6_K are also regrouped,
// so that every 32 columns are unpacked by the same instructions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qwenlet {

// The values are GGUF's, but for the last three.
enum class Type {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ4_NL = 20,
  IQ4_XS = 23,
  BF16 = 30,
  Q8_0_PAIRED = 1008,  // Q8_0's bytes, with a faster product on AVX2: see blocks.h
  Q8_0_SPLIT = 1009,   // packed from 8 blocks of Q8_0, as their scales, their high nibbles and their low nibbles
  Q12 = 1012           // see q12.h
};

constexpr int kPanelRows = 32;

struct BlockLayout {
  int values, bytes;
  int first_half, num_halves;  // byte offset and count of the 16-bit fields
  int first_word, num_words;   // the same for the 32-bit words
};

static constexpr BlockLayout layout_of(Type type) {
  switch (type) {
    case Type::F32: return {1, 4, 0, 0, 0, 1};
    case Type::F16:
    case Type::BF16: return {1, 2, 0, 1, 0, 0};
    case Type::Q4_0:
    case Type::IQ4_NL: return {32, 18, 0, 1, 2, 4};
    case Type::Q4_1: return {32, 20, 0, 2, 4, 4};
    case Type::Q5_0: return {32, 22, 0, 1, 2, 5};
    case Type::Q5_1: return {32, 24, 0, 2, 4, 5};
    case Type::Q8_0:
    case Type::Q8_0_PAIRED: return {32, 34, 0, 1, 2, 8};
    case Type::Q8_0_SPLIT: return {256, 272, 0, 8, 16, 64};
    case Type::Q2_K: return {256, 84, 80, 2, 0, 20};
    case Type::Q3_K: return {256, 110, 108, 1, 0, 27};
    case Type::Q4_K: return {256, 144, 0, 2, 4, 35};
    case Type::Q5_K: return {256, 176, 0, 2, 4, 43};
    case Type::Q6_K: return {256, 210, 208, 1, 0, 52};
    case Type::IQ4_XS: return {256, 136, 0, 2, 4, 33};
    case Type::Q12: return {128, 194, 0, 1, 2, 48};
  }
  return {};
}

// [rows, cols] weights in panels. Rows past the last are zero.
struct Matrix {
  Type type;
  int64_t rows, cols;
  int64_t num_panels, panel_bytes;
  uint8_t* data;
};

// Describes a matrix without its memory. Throws std::invalid_argument if the shape does not fit the type.
Matrix describe_matrix(Type type, int64_t rows, int64_t cols);

// Writes whole GGUF rows into the matrix. first_row is a multiple of kPanelRows.
void pack_rows(const Matrix& matrix, int64_t first_row, int64_t num_rows, const uint8_t* source);

// Between two matrices of one type and width.
void copy_row(const Matrix& to, int64_t to_row, const Matrix& from, int64_t from_row);

}  // namespace qwenlet
