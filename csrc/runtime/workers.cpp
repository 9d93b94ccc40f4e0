#include "runtime/workers.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "runtime/buffer.h"
#include "runtime/threads.h"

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
constexpr double kAwakeSeconds = 0.002;

// Spins for some microseconds, then offers the core to any thread that is waiting for one.
template <class Ready> bool poll(const Ready& ready) {
  for (int spin = 0; spin < 256; ++spin) {
    if (ready()) return true;
    relax();
  }
  offer_core();
  return false;
}

uint8_t* at_least(std::unique_ptr<Buffer>& buffer, size_t size_bytes) {
  if (!buffer || buffer->size() < size_bytes) buffer = std::make_unique<Buffer>(size_bytes + size_bytes / 4);
  return buffer->data();
}

}  // namespace

// Each thread starts with an equal share of a job and works through it in order, so that it reads one long
// stream. Then it takes from the far ends of the others' shares. A job is over when its tasks are, so a thread
// that is asleep, descheduled or on a slow core does less and holds nobody up.
struct Workers::State {
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // first << 32 | last
    std::unique_ptr<Buffer> scratch;
  };

  explicit State(size_t num_threads) : shares(num_threads) {}

  std::vector<Share> shares;
  // Read only after a claim, which keeps the job alive.
  Call call = nullptr;
  const void* context = nullptr;
  alignas(128) std::atomic<int64_t> unfinished{0};

  alignas(128) Alarm alarm;
  std::atomic<bool> stopping{false};
  std::vector<Thread> threads;
  std::unique_ptr<Buffer> shared;
  size_t scratch_bytes = 0;  // every thread has enough for any smaller request

  static int64_t size_of(uint64_t range) { return static_cast<int64_t>((range & 0xffffffff) - (range >> 32)); }

  void drain(size_t thread) {
    int64_t done = 0;
    for (size_t distance = 0; distance < shares.size(); ++distance) {
      auto& range = shares[(thread + distance) % shares.size()].range;
      for (uint64_t left = range.load(); size_of(left) > 0;) {
        // Pieces shrink as a share drains, for an even finish. Kernels like them in fours.
        const int64_t third = size_of(left) / 3, count = third >= 4 ? third / 4 * 4 : std::max<int64_t>(third, 1);
        const uint64_t rest =
            distance ? left - static_cast<uint64_t>(count) : left + (static_cast<uint64_t>(count) << 32);
        if (!range.compare_exchange_weak(left, rest)) continue;
        const auto first = static_cast<int64_t>(distance ? rest & 0xffffffff : left >> 32);
        call(context, first, first + count, shares[thread].scratch->data());
        done += count;
        left = range.load();
      }
    }
    if (done) unfinished.fetch_sub(done);
  }

  void serve(size_t thread) {
    const FlushDenormals flush;
    const auto ready = [&] { return size_of(shares[thread].range.load()) > 0 || stopping.load(); };
    while (!stopping.load()) {
      drain(thread);
      if (poll(ready)) continue;
      const double bedtime = clock_seconds() + kAwakeSeconds;
      while (!poll(ready)) {
        if (clock_seconds() < bedtime) continue;
        alarm.sleep_until(ready);
        break;
      }
    }
  }

  ~State() {
    stopping = true;
    alarm.wake_all();
    for (auto& thread : threads) thread.join();
  }
};

Workers::Workers(int num_threads) {
  auto state = std::make_unique<State>(static_cast<size_t>(std::max(num_threads, 1)));
  for (size_t i = 1; i < state->shares.size(); ++i)
    state->threads.emplace_back([pool = state.get(), i] { pool->serve(i); });
  state_ = state.release();
}

Workers::~Workers() { delete state_; }

int Workers::size() const { return static_cast<int>(state_->shares.size()); }

uint8_t* Workers::shared(size_t size_bytes) { return at_least(state_->shared, size_bytes); }

void Workers::dispatch(int64_t num_tasks, size_t scratch_bytes, Call call, const void* context) {
  if (num_tasks <= 0) return;
  State& state = *state_;
  if (scratch_bytes >= state.scratch_bytes) {
    for (auto& share : state.shares) at_least(share.scratch, scratch_bytes);
    state.scratch_bytes = scratch_bytes + 1;
  }
  const FlushDenormals flush;
  if (num_tasks == 1) return call(context, 0, 1, state.shares[0].scratch->data());
  state.call = call;
  state.context = context;
  state.unfinished.store(num_tasks, std::memory_order_relaxed);
  const uint64_t total = static_cast<uint64_t>(num_tasks), ways = std::min<uint64_t>(state.shares.size(), total);
  for (uint64_t i = ways; i-- > 0;)
    state.shares[i].range.store(total * i / ways << 32 | total * (i + 1) / ways, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // a thread on its way to sleep sees its share, or is seen here
  state.alarm.wake_all();
  state.drain(0);
  while (!poll([&] { return state.unfinished.load() == 0; })) {
  }
}

}  // namespace qwenlet
