// The one way in which the core refuses what it is given.
#pragma once

#ifdef __wasm__
#include "wasm/host.h"
#else
#include <stdexcept>
#endif

namespace qwenlet {

inline void require(bool condition, const char* otherwise) {
#ifdef __wasm__
  if (!condition) host_refuse(otherwise);
#else
  if (!condition) throw std::invalid_argument(otherwise);
#endif
}

}  // namespace qwenlet
