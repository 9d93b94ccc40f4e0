// The little that the core needs of the C and C++ libraries. Building those whole would take longer than the kernels.
#include <algorithm>
#include <cmath>
#include <memory>

#include "wasm/host.h"

extern "C" float expf(float x) { return static_cast<float>(host_exp(x)); }
extern "C" float log1pf(float x) { return static_cast<float>(host_log1p(x)); }
extern "C" float log2f(float x) { return static_cast<float>(host_log2(x)); }
extern "C" long lrintf(float x) { return static_cast<long>(std::rint(x)); }
extern "C" float fmaxf(float a, float b) { return a > b || std::isnan(b) ? a : b; }
extern "C" float fminf(float a, float b) { return a < b || std::isnan(b) ? a : b; }
extern "C" void __cxa_pure_virtual() { __builtin_trap(); }

// What libc++'s headers leave to its compiled part.
_LIBCPP_BEGIN_NAMESPACE_STD

void __libcpp_verbose_abort(const char* format, ...) noexcept { host_refuse(format); }

__shared_count::~__shared_count() {}
__shared_weak_count::~__shared_weak_count() {}
const void* __shared_weak_count::__get_deleter(const type_info&) const noexcept { return nullptr; }
void __shared_weak_count::__release_weak() noexcept {
  if (--__shared_weak_owners_ < 0) __on_zero_shared_weak();
}

template <class Less, class Iterator> void __sort(Iterator first, Iterator last, Less) {
  std::sort(first, last, [](auto a, auto b) { return a < b; });
}
template void __sort<__less<int>&, int*>(int*, int*, __less<int>&);

_LIBCPP_END_NAMESPACE_STD
