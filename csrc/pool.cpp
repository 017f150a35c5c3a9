#include "pool.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace tokenmill {
namespace {

using namespace std::chrono_literals;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Waits for a condition on atomics: by spinning, since most waits are microseconds; then by
// yielding, which bridges the gap between steps without holding a core that is wanted; then asleep.
class alignas(64) Signal {
 public:
  template <class Ready>
  void await(std::chrono::microseconds patience, const Ready& ready) {
    for (int spin = 0; spin < 512; ++spin) {
      if (ready()) return;
      relax();
    }
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (std::chrono::steady_clock::now() < deadline) {
      if (ready()) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wakeup_.wait(lock, ready);
    --sleepers_;
  }

  // Call after making the condition true with a sequentially consistent write.
  void notify() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    wakeup_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wakeup_;
};

// Unclaimed chunks. The owner takes from the front and thieves from the back.
class alignas(64) Range {
 public:
  void assign(uint32_t begin, uint32_t end) {
    bounds_.store({begin, end}, std::memory_order_release);
  }

  // Returns -1 when none is left.
  int claim(bool front) {
    Bounds seen = bounds_.load(std::memory_order_relaxed);
    while (seen.begin < seen.end) {
      const Bounds rest = {seen.begin + front, seen.end - !front};
      if (bounds_.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
        return front ? seen.begin : rest.end;
      }
    }
    return -1;
  }

 private:
  struct alignas(8) Bounds {
    uint32_t begin, end;
  };
  std::atomic<Bounds> bounds_{Bounds{0, 0}};
};

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

}  // namespace

struct Pool::State {
  explicit State(int threads) : ranges(threads) {}

  ~State() {
    stopping = true;
    posted.notify();
    for (std::thread& worker : workers) worker.join();
  }

  // The job is read only after a claim: it cannot end, or be replaced, until that chunk is counted.
  void drain(int thread) {
    const int threads = ranges.size();
    int done = 0;
    for (int turn = 0; turn < threads; ++turn) {
      Range& range = ranges[(thread + turn) % threads];
      for (int chunk; (chunk = range.claim(turn == 0)) >= 0; ++done) {
        function(context, chunk, thread);
      }
    }
    if (done > 0 && (unfinished -= done) == 0) finished.notify();
  }

  void serve(int thread) {
    for (uint64_t seen = 0; !stopping;) {
      posted.await(1000us, [&] { return jobs != seen || stopping; });
      seen = jobs;
      drain(thread);
    }
  }

  std::vector<Range> ranges;
  std::vector<std::thread> workers;
  std::unique_ptr<CacheLine[]> scratch;
  size_t scratch_lines = 0;
  const pid_t process = getpid();

  alignas(64) std::atomic<uint64_t> jobs = 0;
  std::atomic<bool> stopping = false;
  Function function = nullptr;
  const void* context = nullptr;
  alignas(64) std::atomic<int> unfinished = 0;
  Signal posted, finished;
};

Pool::Pool(int threads) {
  auto state = std::make_unique<State>(threads);
  for (int thread = 1; thread < threads; ++thread) {
    state->workers.emplace_back(&State::serve, state.get(), thread);
  }
  state_ = state.release();
}

Pool::~Pool() {
  // A forked child has none of the threads, and would wait for them forever.
  if (state_->process == getpid()) delete state_;
}

int Pool::threads() const { return state_->ranges.size(); }

void Pool::dispatch(int chunks, const void* context, Function function) {
  State& state = *state_;
  const int64_t count = threads();
  if (chunks <= 1 || count == 1) {
    for (int chunk = 0; chunk < chunks; ++chunk) function(context, chunk, 0);
    return;
  }
  state.function = function;
  state.context = context;
  state.unfinished.store(chunks, std::memory_order_relaxed);
  for (int64_t thread = 0; thread < count; ++thread) {
    state.ranges[thread].assign(chunks * thread / count, chunks * (thread + 1) / count);
  }
  ++state.jobs;
  state.posted.notify();
  state.drain(0);
  // A long wait means that a thread was preempted within a chunk. Sleeping frees this core for it.
  state.finished.await(100us, [&] { return state.unfinished == 0; });
}

std::byte* Pool::scratch(size_t bytes) {
  const size_t lines = bytes / sizeof(CacheLine) + 1;
  if (lines > state_->scratch_lines) {
    state_->scratch.reset(new CacheLine[2 * lines]);
    state_->scratch_lines = 2 * lines;
  }
#ifdef __SANITIZE_ADDRESS__
  __asan_poison_memory_region(state_->scratch.get(), state_->scratch_lines * sizeof(CacheLine));
  __asan_unpoison_memory_region(state_->scratch.get(), bytes);
#endif
  return reinterpret_cast<std::byte*>(state_->scratch.get());
}

}  // namespace tokenmill
