// The threads and scratch memory that kernels run on. One caller at a time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qwenlet {

class Workers {
 public:
  explicit Workers(int num_threads);  // the calling thread counts as one
  ~Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  // Calls body(first, last, scratch) on ranges that cover [0, num_tasks), and returns when all are done.
  // `scratch` is the running thread's own, with at least scratch_bytes. The body must not throw.
  template <class Body> void run(int64_t num_tasks, size_t scratch_bytes, const Body& body) {
    const Call call = [](const void* context, int64_t first, int64_t last, uint8_t* scratch) {
      (*static_cast<const Body*>(context))(first, last, scratch);
    };
    dispatch(num_tasks, scratch_bytes, call, &body);
  }

  int size() const;

  // Memory that all threads of one kernel share. The next call invalidates it.
  uint8_t* shared(size_t size_bytes);

 private:
  using Call = void (*)(const void*, int64_t, int64_t, uint8_t*);
  void dispatch(int64_t num_tasks, size_t scratch_bytes, Call call, const void* context);

  // Opaque, so that no standard-library code is instantiated under a kernel's instruction-set flags.
  struct State;
  State* state_;
};

}  // namespace qwenlet
