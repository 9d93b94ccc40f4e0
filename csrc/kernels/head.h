// The two passes of an output head: an estimate of every logit from the weights' high bits, and exact products of some
// panels. runtime/head.cpp chooses those.
#pragma once

#include "kernels/linear.h"

namespace qwenlet {
namespace {

// A format read without its low four bits, which are taken to be 8. Of each block it reads kReadBytes, from
// kFirstRead on and round into the next block.
struct HighBitsOfQ6_K : Q6_K {
  static constexpr int kBits = 3, kOffset = 3;
  static constexpr int kFirstRead = (2 + 128) * kPanelRows, kReadBytes = (64 + 16 + 2) * kPanelRows;
  using Q6_K::Q6_K;

  I levels(int part, int step) const { return top_bits(part, step, 1); }
  F scale(int part, int group) const { return Q6_K::scale(part, group) * splat(8.0f); }
  F unit() const { return d * splat(8.0f); }
};

struct HighBitsOfQ8_0 : Q8_0_Split {
  static constexpr int kBits = 5, kOffset = 15;
  static constexpr int kFirstRead = 0, kReadBytes = (16 + 128) * kPanelRows;
  using Q8_0_Split::Q8_0_Split;

  I levels(int part, int step) const { return byte_bits(word(4 * part + step % 4), step / 4 * 4, 4, 1); }
  F scale(int part, int group) const { return Q8_0_Split::scale(part, group) * splat(8.0f); }
};

// Prefetches only what such a format reads: like ReadAhead, from several blocks in turn.
template <class Format> struct ReadHighBits {
  static constexpr int kWays = 4;
  static constexpr uintptr_t kWindow = kWays * Format::kPanelBytes;
  uintptr_t window;    // the blocks being read. The next as many are being fetched
  uintptr_t done = 0;  // of each of those, in bytes

  ReadHighBits at(const void*) const { return *this; }

  void keep_up(const void* position) {
    const uintptr_t due = (reinterpret_cast<uintptr_t>(position) - window) * Format::kReadBytes / kWindow;
    for (; done < due; done += 64)
      UNROLLED(way, kWays) prefetch(window + kWindow + way * Format::kPanelBytes + Format::kFirstRead + done);
    if (due < Format::kReadBytes) return;
    window += kWindow;
    done = 0;
  }
};

// Prefetches the panel that comes next, at the pace at which this one is read.
struct ReadOtherPanel {
  uintptr_t done;  // in this one
  int64_t distance;

  ReadOtherPanel at(const void*) const { return *this; }
  void keep_up(const void* position) {
    for (; done < reinterpret_cast<uintptr_t>(position); done += 64) prefetch(done + static_cast<uintptr_t>(distance));
  }
};

template <class Format> ActivationRows quantize_few(const Rows& x, Workers& workers) {
  const ActivationRows rows{reinterpret_cast<Activations*>(workers.shared(ActivationRows::size_bytes(x.rows, x.cols))),
                            x.rows};
  for (int64_t token = 0; token < x.rows; ++token)
    for (int64_t part = 0; part < x.cols / kPartCols; ++part)
      quantize_part<Format>(row(x, token) + part * kPartCols, *rows.at(part, token));
  return rows;
}

template <class Format, int kTokens>
void estimate_panels(const Matrix& head, const ActivationRows& x, int64_t first, int64_t last, const Rows& out,
                     const Rows& tops) {
  ReadHighBits<Format> stream{reinterpret_cast<uintptr_t>(head.data + first * head.panel_bytes)};
  for (int64_t panel = first; panel < last; ++panel) {
    alignas(64) float sums[kTokens][kPanelRows];
    stream_panel<Format, kTokens>(head.data + panel * head.panel_bytes, head.cols, x, stream, sums[0]);
    for (int token = 0; token < kTokens; ++token) {
      F top = load(sums[token]);
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        top = max(top, load(sums[token] + lane));
        store(row(out, token) + panel * kPanelRows + lane, load(sums[token] + lane));
      }
      row(tops, token)[panel] = max_of(top);
    }
  }
}

template <class Format>
void estimate_in(const Matrix& head, const Rows& x, const Rows& out, const Rows& tops, Workers& workers) {
  const ActivationRows rows = quantize_few<Format>(x, workers);
  workers.run(head.num_panels, 0, [&](int64_t first, int64_t last, uint8_t*) {
    with_constant<kMostEstimates>(
        x.rows, [&](auto tokens) { estimate_panels<Format, tokens()>(head, rows, first, last, out, tops); });
  });
}

void estimate_logits(const Matrix& head, const Rows& x, const Rows& out, const Rows& tops, Workers& workers) {
  if (head.type == Type::Q6_K)
    estimate_in<HighBitsOfQ6_K>(head, x, out, tops, workers);
  else
    estimate_in<HighBitsOfQ8_0>(head, x, out, tops, workers);
}

template <class Format>
void multiply_panels_in(const Matrix& head, const Rows& x, const int32_t* panels, int64_t count, float* out,
                        Workers& workers) {
  const ActivationRows rows = quantize_few<Format>(x, workers);
  workers.run(count, 0, [&](int64_t first, int64_t last, uint8_t*) {
    for (int64_t i = first; i < last; ++i) {
      const uint8_t* const panel = head.data + panels[i] * head.panel_bytes;
      if (i == first) prefetch_bytes(panel, 0, head.panel_bytes);
      ReadOtherPanel stream{reinterpret_cast<uintptr_t>(panel),
                            (panels[lesser(i + 1, last - 1)] - panels[i]) * head.panel_bytes};
      stream_panel<Format, 1>(panel, head.cols, rows, stream, out + i * kPanelRows);
    }
  });
}

void multiply_panels(const Matrix& head, const Rows& x, const int32_t* panels, int64_t count, float* out,
                     Workers& workers) {
  if (head.type == Type::Q6_K)
    multiply_panels_in<Q6_K>(head, x, panels, count, out, workers);
  else
    multiply_panels_in<Q8_0_Split>(head, x, panels, count, out, workers);
}

}  // namespace
}  // namespace qwenlet
