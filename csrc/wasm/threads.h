// runtime/threads.h in a browser, where a thread is a worker that runs the same module on the same memory.
#pragma once

#include <atomic>
#include <functional>

#include "runtime/buffer.h"
#include "wasm/host.h"

namespace qwenlet {

// It runs until JavaScript ends its worker, so nothing of it is ever freed.
class Thread {
 public:
  explicit Thread(std::function<void()> body) {
    constexpr size_t kStackBytes = size_t{1} << 20;
    host_start_thread(new std::function<void()>(std::move(body)), (new Buffer(kStackBytes))->data() + kStackBytes);
  }
  void join() {}
};

// Only one thread runs programs.
struct Mutex {
  void lock() {}
  void unlock() {}
};

inline std::atomic<bool> a_thread_has_failed{false};

// A browser has no way to yield. But whoever waits must learn that the wait will never end.
inline void offer_core() {
  if (a_thread_has_failed.load()) host_refuse("a thread has failed");
}

inline double clock_seconds() { return host_seconds(); }

class Alarm {
 public:
  template <class Ready> void sleep_until(const Ready& ready) {
    ++num_asleep_;
    for (int seen = num_calls_.load(); !ready(); seen = num_calls_.load())
      __builtin_wasm_memory_atomic_wait32(reinterpret_cast<int*>(&num_calls_), seen, -1);
    --num_asleep_;
  }

  void wake_all() {
    if (num_asleep_.load() == 0) return;
    ++num_calls_;
    __builtin_wasm_memory_atomic_notify(reinterpret_cast<int*>(&num_calls_), ~0u);
  }

 private:
  std::atomic<int> num_asleep_{0}, num_calls_{0};
};

}  // namespace qwenlet
