// All of the module's memory. Only the thread that runs programs allocates.
//
// An ordinary allocator rounds large sizes up by as much as half, which a model cannot afford within 4 GB. This one
// takes the first free block that fits, and else the next untouched bytes. The memory has its full size from the start.
#include "wasm/heap.h"

#include <cstring>
#include <new>

#include "runtime/buffer.h"
#include "wasm/host.h"

extern "C" uint8_t __heap_base;  // from the linker
uintptr_t heap_end = 0;

namespace {

constexpr uint64_t kPageBytes = 1 << 16, kAlignment = 128;

// It stands before the bytes that are handed out.
struct alignas(kAlignment) Block {
  size_t size_bytes;  // with this header
  Block* next;        // among the free ones

  Block* at(size_t offset) { return reinterpret_cast<Block*>(reinterpret_cast<uint8_t*>(this) + offset); }
};

Block* first_free = nullptr;  // the list is in order of address

uint64_t aligned(uint64_t size_bytes) { return (size_bytes + kAlignment - 1) / kAlignment * kAlignment; }

Block* take_freed(uint64_t size_bytes) {
  Block** link = &first_free;
  while (*link && (*link)->size_bytes < size_bytes) link = &(*link)->next;
  Block* const block = *link;
  if (!block) return nullptr;
  *link = block->next;
  if (const auto wanted = static_cast<size_t>(size_bytes); block->size_bytes > wanted) {
    *link = new (block->at(wanted)) Block{block->size_bytes - wanted, block->next};
    block->size_bytes = wanted;
  }
  return block;
}

Block* take_untouched(uint64_t size_bytes) {
  const uint64_t start = heap_end ? heap_end : aligned(reinterpret_cast<uintptr_t>(&__heap_base));
  if (start + size_bytes > __builtin_wasm_memory_size(0) * kPageBytes) host_out_of_memory();
  heap_end = static_cast<uintptr_t>(start + size_bytes);
  return new (reinterpret_cast<void*>(static_cast<uintptr_t>(start))) Block{static_cast<size_t>(size_bytes), nullptr};
}

void* allocate(size_t size_bytes, bool zeroed) {
  const uint64_t block_bytes = sizeof(Block) + aligned(size_bytes);
  Block* const freed = take_freed(block_bytes);
  if (!freed) return take_untouched(block_bytes) + 1;
  if (zeroed) std::memset(freed + 1, 0, size_bytes);
  return freed + 1;
}

void join_with_next(Block* block) {
  if (block->at(block->size_bytes) != block->next) return;
  block->size_bytes += block->next->size_bytes;
  block->next = block->next->next;
}

void release(void* bytes) {
  if (!bytes) return;
  Block *const block = static_cast<Block*>(bytes) - 1, *before = nullptr;
  Block** link = &first_free;
  for (; *link && *link < block; link = &before->next) before = *link;
  block->next = *link;
  *link = block;
  join_with_next(block);
  if (before) join_with_next(before);
}

}  // namespace

void* operator new(size_t size_bytes) { return allocate(size_bytes, false); }
void* operator new(size_t size_bytes, std::align_val_t) { return allocate(size_bytes, false); }
void* operator new(size_t size_bytes, const std::nothrow_t&) noexcept { return allocate(size_bytes, false); }
void operator delete(void* bytes) noexcept { release(bytes); }
void operator delete(void* bytes, size_t) noexcept { release(bytes); }
void operator delete(void* bytes, size_t, std::align_val_t) noexcept { release(bytes); }

namespace qwenlet {

Buffer::Buffer(size_t size_bytes) : mapping_(allocate(size_bytes, true)), mapped_bytes_(size_bytes), size_(size_bytes) {
  data_ = static_cast<uint8_t*>(mapping_);
}

Buffer::~Buffer() { release(mapping_); }

}  // namespace qwenlet
