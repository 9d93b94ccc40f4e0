// Quantized weights times the activations of prefill, which is bound by arithmetic.
//
// The product of integer_product.h goes to floats after every 16 or 32 columns. These stay in integers for longer, and
// round a little differently to do so. A token of a prompt always takes them, however few share its batch.
#pragma once

#include "kernels/prefill_bytes.h"
#ifdef QWENLET_SHORT_SUMS
#include "kernels/prefill_avx2.h"
#elif defined(QWENLET_I8MM)
#include "kernels/prefill_i8mm.h"
#endif

namespace qwenlet {
namespace {

// The method for a format, or void. Formats with a scale for every 32 columns keep activations that are as exact.
#ifdef QWENLET_SHORT_SUMS
template <class Format>
using PrefillMethod = std::conditional_t<
    Format::kBits == 8, WidenedLevels,
    std::conditional_t<Format::kParts == kChunkParts, ScaledSums<greater(Format::kBits, 4), Format::kGroups>, void>>;
#elif defined(QWENLET_I8MM)
template <class Format> using PrefillMethod = std::conditional_t<Format::kMayBeRounded, RoundedMatrices, void>;
#else
template <class Format>
using PrefillMethod = std::conditional_t<kFastBytes && Format::kMayBeRounded, RoundedBytes, void>;
#endif

// Calls body(Tag<format>, Tag<method>) and returns true if prefill has its own product for this matrix.
template <class Body> inline bool with_prefill_method(const Matrix& matrix, const Body& body) {
  bool found = false;
  with_format(matrix.type, [&]<class Format>(Tag<Format> format) {
    if constexpr (!std::is_void_v<PrefillMethod<Format>>) {
      found = matrix.cols % kChunkCols == 0;
      if (found) body(format, Tag<PrefillMethod<Format>>{});
    }
  });
  return found;
}

// Stored [chunk][token], so a tile reads consecutive memory.
struct PrefillRows {
  uint8_t* data;
  int64_t num_tokens;

  template <class Method> typename Method::Input* at(int64_t chunk, int64_t token) const {
    return reinterpret_cast<typename Method::Input*>(data) + chunk * num_tokens + token;
  }
};

template <class Format, class Method>
QWENLET_KERNEL void unpack_lanes(const uint8_t* chunk, int lane, typename Method::Unpacked& out) {
  Method::unpack(Chunk<Format>{chunk, lane}, out);
}

// Adds one chunk of one panel. It prefetches a chunk's worth at `ahead`, or with null keeps the stream going.
template <class Format, class Method>
void add_chunk(const PanelProduct& p, const PrefillRows& rows, int64_t panel, int64_t index, const uint8_t* ahead) {
  constexpr int64_t kChunkBytes = Chunk<Format>::kBytes;
  const uint8_t* const chunk = p.panel(panel) + index * kChunkBytes;
  typename Method::Unpacked unpacked;
  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    if (!ahead) (*p.stream = p.stream->at(chunk)).keep_up(chunk + (lane + kLanes) * kChunkBytes / kPanelRows);
    unpack_lanes<Format, Method>(chunk, lane, unpacked);
  }
  const int64_t share = round_up(divide_up(kChunkBytes, divide_up(p.num_tokens, Method::kTokens)), 64);
  for (int64_t token = 0, fetched = 0; token < p.num_tokens; token += Method::kTokens, fetched += share) {
    if (ahead) prefetch_bytes(ahead, fetched, lesser(share, kChunkBytes - fetched));
    with_constant<Method::kTokens>(lesser(Method::kTokens, p.num_tokens - token), [&](auto tokens) {
      Method::template tile<tokens()>(unpacked, rows.at<Method>(index, p.first_token + token),
                                      p.out + (panel * p.num_tokens + token) * kPanelRows);
    });
  }
}

template <class Format, class Method> void multiply_prefill(const PanelProduct& p, const PrefillRows& rows) {
  constexpr int64_t kChunkBytes = Chunk<Format>::kBytes;
  const int64_t num_chunks = p.cols / kChunkCols;
  std::memset(p.out, 0, sizeof(float) * static_cast<size_t>(p.num_panels * p.num_tokens * kPanelRows));
  if (p.num_tokens <= kFewTokens) {  // bound by memory, so the weights are read in order
    for (int64_t i = 0; i < p.num_panels; ++i)
      for (int64_t index = 0; index < num_chunks; ++index) add_chunk<Format, Method>(p, rows, i, index, nullptr);
    return;
  }
  for (int64_t index = 0; index < num_chunks; ++index) {
    // After the last chunk comes, most likely, the first of the next group of panels.
    const int64_t skipped_panels = index + 1 < num_chunks ? 0 : p.num_panels - 1;
    for (int64_t i = 0; i < p.num_panels; ++i) {
      const uintptr_t next = reinterpret_cast<uintptr_t>(p.panel(i)) +
                             static_cast<uintptr_t>((index + 1) * kChunkBytes + skipped_panels * p.panel_bytes);
      add_chunk<Format, Method>(p, rows, i, index, reinterpret_cast<const uint8_t*>(next));
    }
  }
}

}  // namespace
}  // namespace qwenlet
