// Zeroed, page-aligned memory that costs nothing until touched and goes back to the system when freed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qwenlet {

class Buffer {
 public:
  explicit Buffer(size_t size_bytes);  // throws std::bad_alloc
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  void* mapping_;
  [[maybe_unused]] size_t mapped_bytes_;
  uint8_t* data_;
  size_t size_;
};

}  // namespace qwenlet
