// What the runtime needs of threads. A browser's are in wasm/threads.h.
#pragma once

#ifdef __wasm__
#include "wasm/threads.h"
#else

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace qwenlet {

using Thread = std::thread;
using Mutex = std::mutex;

inline void offer_core() { std::this_thread::yield(); }

inline double clock_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Lets threads sleep until there is something to do.
class Alarm {
 public:
  template <class Ready> void sleep_until(const Ready& ready) {
    std::unique_lock lock(mutex_);
    ++num_asleep_;
    wake_.wait(lock, ready);
    --num_asleep_;
  }

  void wake_all() {
    if (num_asleep_.load() == 0) return;
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

 private:
  std::atomic<int> num_asleep_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace qwenlet

#endif
