#include "runtime/workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/buffer.h"

#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace qwenlet {
namespace {

#if defined(__x86_64__) || defined(_M_X64)
void relax() { _mm_pause(); }

// Decayed state and softmax tails underflow all the time, and x86 takes a microcode trap for each denormal.
struct FlushDenormals {
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
};
#else
void relax() { std::atomic_signal_fence(std::memory_order_seq_cst); }
struct FlushDenormals {
  FlushDenormals() {}
};
#endif

// Long enough to bridge the Python between two steps, short enough that an idle model burns nothing.
constexpr auto kStayAwake = std::chrono::milliseconds(2);

// Spins for some microseconds, then offers the core to any thread that is waiting for one.
template <class Ready>
bool poll(const Ready& ready) {
  for (int spin = 0; spin < 256; ++spin) {
    if (ready()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

uint8_t* at_least(std::unique_ptr<Buffer>& buffer, size_t size_bytes) {
  if (!buffer || buffer->size() < size_bytes) buffer = std::make_unique<Buffer>(size_bytes + size_bytes / 4);
  return buffer->data();
}

}  // namespace

// A job is over when its tasks are, not when every thread has checked in: a thread that is asleep,
// descheduled or on a slow core takes fewer tasks and holds nobody up.
struct Workers::State {
  alignas(64) std::atomic<int64_t> unclaimed{0};
  // Read only after a claim, which keeps the job alive.
  int64_t num_tasks = 0;
  Call call = nullptr;
  const void* context = nullptr;
  alignas(64) std::atomic<int64_t> unfinished{0};

  alignas(64) std::atomic<int> num_asleep{0};
  std::atomic<bool> stopping{false};
  std::mutex mutex;
  std::condition_variable wake;
  std::vector<std::thread> threads;
  std::vector<std::unique_ptr<Buffer>> scratch;
  std::unique_ptr<Buffer> shared;

  // Ranges shrink as the job drains: long sequential reads first, an even finish last.
  void drain(size_t thread) {
    const int64_t shares = 2 * static_cast<int64_t>(scratch.size()) - 1;
    int64_t left = unclaimed.load();
    while (left > 0) {
      const int64_t count = std::max<int64_t>(1, left / shares);
      if (!unclaimed.compare_exchange_weak(left, left - count)) continue;
      const int64_t first = num_tasks - left;
      call(context, first, first + count, scratch[thread]->data());
      unfinished.fetch_sub(count);
      left = unclaimed.load();
    }
  }

  void serve(size_t thread) {
    const FlushDenormals flush;
    const auto ready = [this] { return unclaimed.load() > 0 || stopping.load(); };
    while (!stopping.load()) {
      drain(thread);
      if (poll(ready)) continue;
      const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      while (!poll(ready)) {
        if (std::chrono::steady_clock::now() < bedtime) continue;
        std::unique_lock lock(mutex);
        ++num_asleep;
        wake.wait(lock, ready);
        --num_asleep;
        break;
      }
    }
  }

  void wake_all() {
    const std::lock_guard lock(mutex);
    wake.notify_all();
  }

  ~State() {
    stopping = true;
    wake_all();
    for (auto& thread : threads) thread.join();
  }
};

Workers::Workers(int num_threads) {
  auto state = std::make_unique<State>();
  state->scratch.resize(static_cast<size_t>(std::max(num_threads, 1)));
  for (size_t i = 1; i < state->scratch.size(); ++i) state->threads.emplace_back(&State::serve, state.get(), i);
  state_ = state.release();
}

Workers::~Workers() { delete state_; }

uint8_t* Workers::shared(size_t size_bytes) { return at_least(state_->shared, size_bytes); }

void Workers::dispatch(int64_t num_tasks, size_t scratch_bytes, Call call, const void* context) {
  if (num_tasks <= 0) return;
  State& state = *state_;
  for (auto& buffer : state.scratch) at_least(buffer, scratch_bytes);
  const FlushDenormals flush;
  if (num_tasks == 1) return call(context, 0, 1, state.scratch[0]->data());
  state.num_tasks = num_tasks;
  state.call = call;
  state.context = context;
  state.unfinished.store(num_tasks, std::memory_order_relaxed);
  state.unclaimed.store(num_tasks);
  if (state.num_asleep.load() > 0) state.wake_all();
  state.drain(0);
  while (!poll([&] { return state.unfinished.load() == 0; })) {
  }
}

}  // namespace qwenlet
