// Prefetches a stretch of memory that is read in order.
//
// A core's hardware prefetcher works within a 4 KiB page, and one page at a time does not keep enough reads in
// flight. So each 16 KiB window is fetched as four interleaved pages, a window before it is needed. On an Ice Lake
// Xeon that takes a matrix product from 77% to 92% of the memory's bandwidth.
#pragma once

#include "simd/simd.h"

namespace qwenlet {
namespace {

// Any contents are safe, since a prefetch never faults.
struct ReadAhead {
  static constexpr uintptr_t kPage = 4096, kWindow = 4 * kPage, kDistance = kWindow + kPage;
  uintptr_t next = 0;  // as many bytes of its window are fetched as lie before it
  uintptr_t end = UINTPTR_MAX;

  // Itself if the reader is going on where it was, and else a fresh start.
  ReadAhead at(const void* position) const {
    const auto address = reinterpret_cast<uintptr_t>(position);
    return {next - address <= 2 * kDistance ? next : address / kWindow * kWindow, end};
  }

  // Fetches no window that starts at or past this address.
  void stop_at(const void* address) { end = (reinterpret_cast<uintptr_t>(address) + kWindow - 1) / kWindow * kWindow; }

  void keep_up(const void* position) {
    for (; next < reinterpret_cast<uintptr_t>(position) + kDistance && next < end; next += 256) {
      const uintptr_t line = next / kWindow * kWindow + next % kWindow / 4;
      UNROLLED(page, 4) prefetch(line + page * kPage);
    }
  }
};

}  // namespace
}  // namespace qwenlet
