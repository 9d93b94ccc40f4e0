#include "runtime/buffer.h"

#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace qwenlet {

#ifdef _WIN32

Buffer::Buffer(size_t size_bytes) : mapped_bytes_(size_bytes ? size_bytes : 1), size_(size_bytes) {
  mapping_ = VirtualAlloc(nullptr, mapped_bytes_, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!mapping_) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(mapping_);
}

Buffer::~Buffer() { VirtualFree(mapping_, 0, MEM_RELEASE); }

#else

Buffer::Buffer(size_t size_bytes) : size_(size_bytes) {
  // Streaming weights through 4 KiB pages spends much of its time on TLB misses, so large buffers
  // start on a huge-page boundary. The slack is never touched.
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t alignment = size_bytes >= kHugePage ? kHugePage : 1;
  if (size_bytes > SIZE_MAX - alignment) throw std::bad_alloc();
  mapped_bytes_ = size_bytes + alignment;
  mapping_ = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  const size_t past_boundary = reinterpret_cast<uintptr_t>(mapping_) % alignment;
  data_ = static_cast<uint8_t*>(mapping_) + (alignment - past_boundary) % alignment;
#ifdef MADV_HUGEPAGE
  if (alignment > 1) madvise(data_, size_bytes, MADV_HUGEPAGE);
#endif
}

Buffer::~Buffer() { munmap(mapping_, mapped_bytes_); }

#endif

}  // namespace qwenlet
