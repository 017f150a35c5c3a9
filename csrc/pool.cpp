// Threads stand in *teams* of eight, so that few cores write to any one cache line. The caller
// posts a job in one word, and waking, stealing and counting chunks all go through the teams.
#include "pool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <memory>
#include <thread>
#include <utility>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace tokenmill {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kTeam = 8;

// Returns whether the condition came true within this many pauses, each of 10 to 50 ns.
template <class Ready>
bool spin(int pauses, const Ready& ready) {
  for (; pauses > 0; --pauses) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  return false;
}

// Where one thread sleeps. Waking it takes no lock, and only the first attempt makes a system call.
class alignas(64) Sleeper {
 public:
  template <class Ready>
  void sleep_until(const Ready& ready) {
    if (ready()) return;
    for (asleep_ = 1; !ready(); asleep_ = 1) {
#ifdef __linux__  // The standard library's wait yields first, which can cost a time slice.
      syscall(SYS_futex, &asleep_, FUTEX_WAIT_PRIVATE, 1, nullptr);
#else
      asleep_.wait(1);
#endif
    }
    asleep_ = 0;
  }

  // Call after making, or seeing, the condition true in a sequentially consistent way.
  void wake() {
    if (!asleep_ || !asleep_.exchange(0)) return;
#ifdef __linux__
    syscall(SYS_futex, &asleep_, FUTEX_WAKE_PRIVATE, 1);
#else
    asleep_.notify_one();
#endif
  }

 private:
  std::atomic<int> asleep_ = 0;
};

// All that a thread needs to claim chunks, in one word. The serial number may wrap.
struct Job {
  static constexpr int kMostChunks = (1 << 16) - 1, kMostThreads = (1 << 11) - 1;
  bool operator==(const Job&) const = default;
  uint64_t serial : 37, chunks : 16, threads : 11;  // The threads that are not parked.
};

// How a job's chunks are dealt to its first `width` threads. The others sit it out.
struct Deal {
  explicit Deal(Job job)
      : job(job),
        width(std::min<int>(job.chunks, job.threads)),
        size(int(job.chunks) / width),
        larger(int(job.chunks) % width) {}

  int first_chunk(int thread) const {
    return std::min(thread, width) * size + std::min(thread, larger);
  }
  int chunks(int thread, int count) const {
    return first_chunk(thread + count) - first_chunk(thread);
  }

  Job job;
  int width, size, larger;  // The first `larger` threads have a chunk more than `size`.
};

// The unclaimed chunks of one thread. Whoever comes first in a job fills it, so the caller need
// not. That thread takes from the front even if it is a thief, since reading weights backwards
// defeats prefetching. The others take from the back.
class alignas(64) Range {
 public:
  static constexpr int kMostChunks = (1 << 12) - 1;

  // Returns an index below `size`, or -1 when none is left or `job` is no longer `posted`.
  int claim(Job job, const std::atomic<Job>& posted, unsigned size, bool& came_first) {
    Bounds seen = bounds_.load(std::memory_order_acquire);
    while (true) {
      Bounds rest = seen;
      const bool fills = seen.serial != job.serial;
      if (fills) {
        if (posted.load(std::memory_order_relaxed) != job) return -1;
        rest = {job.serial, 0, size};
      }
      if (rest.begin == rest.end) return -1;
      const int index = fills || came_first ? rest.begin++ : --rest.end;
      if (bounds_.compare_exchange_weak(seen, rest, std::memory_order_acq_rel)) {
        came_first |= fills;
        return index;
      }
    }
  }

 private:
  struct Bounds {
    uint64_t serial : 40, begin : 12, end : 12;
  };
  std::atomic<Bounds> bounds_{Bounds{}};
};

struct alignas(64) Counter {
  std::atomic<int> value = 0;
};

// A worker's time on its core. If the system took the core away within a chunk, the job would stand
// still for a whole time slice. So the worker offers it between chunks, before its slice runs out.
class Turn {
 public:
  void begin() { end_ = Clock::now() + 1ms; }

  void yield() {
    std::this_thread::yield();
    begin();
  }

  void start_job() { countdown_ = stride_ = 1; }

  // Call after each chunk. The shorter they are, the more seldom this reads the clock.
  bool is_over() {
    if (--countdown_ > 0) return false;
    const auto now = Clock::now();
    countdown_ = stride_ = now - checked_ < 20us ? 8 * stride_ : 1;
    checked_ = now;
    return now >= end_;
  }

 private:
  Clock::time_point checked_, end_;
  int stride_ = 1, countdown_ = 1;
};

// How long this thread has waited for a core in all. Zero where the system does not say.
std::chrono::nanoseconds time_without_core() {
  long long running = 0, waiting = 0;
  if (std::FILE* file = std::fopen("/proc/thread-self/schedstat", "re")) {
    if (std::fscanf(file, "%lld %lld", &running, &waiting) != 2) waiting = 0;
    std::fclose(file);
  }
  return waiting * 1ns;
}

// Decides how many threads take part. Short jobs stop whenever the caller is off its core, and the
// system will not move it to a core that a worker keeps busy. So while the caller has to share its
// core, up to half of the threads are parked. Long jobs gain from any time that a worker gets.
class Crowding {
 public:
  explicit Crowding(int threads) : all_(std::min(threads, Job::kMostThreads)), active_(all_) {}

  int threads_for_next_job() {
    const auto now = Clock::now();
    const bool resumed = now - std::exchange(last_job_, now) > kWindow;
    const auto window = now - window_start_;
    ++jobs_;
    if (window < kWindow) return active_;
    const auto waited = time_without_core() + stalled_;
    const int step = (all_ + 7) / 8;
    if (resumed || window > jobs_ * 1ms || caller_ != std::this_thread::get_id()) {
      active_ = all_;
    } else if (4 * (waited - waited_) > window) {
      active_ = std::max(active_ - step, (all_ + 1) / 2);
      crowded_at_ = now;
    } else if (now - crowded_at_ > 10 * kWindow) {
      active_ = std::min(active_ + step, all_);
    }
    caller_ = std::this_thread::get_id();
    window_start_ = now;
    waited_ = waited;
    jobs_ = 0;
    return active_;
  }

  // The caller slept, which in a short job means that a worker lost its core within a chunk.
  void add_stall(Clock::duration time) { stalled_ += time; }

 private:
  static constexpr auto kWindow = 30ms;

  const int all_;
  int active_, jobs_ = 0;
  Clock::time_point last_job_, window_start_, crowded_at_;
  std::chrono::nanoseconds waited_{}, stalled_{};
  std::thread::id caller_;
};

// The wall clock also counts time off the core, and the thread's clock the cost of reading it.
template <class Work>
double seconds_of(const Work& work) {
  timespec before, after;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before);
  const auto start = Clock::now();
  work();
  const std::chrono::duration<double> wall = Clock::now() - start;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after);
  return std::min(wall.count(),
                  after.tv_sec - before.tv_sec + (after.tv_nsec - before.tv_nsec) * 1e-9);
}

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

}  // namespace

struct Pool::State {
  explicit State(int threads)
      : threads(threads),
        limit(threads),
        ranges(threads),
        sleepers(threads),
        team_counts(threads / kTeam + 1),
        crowding(threads) {}

  ~State() {
    stopping = true;
    for (Sleeper& sleeper : sleepers) sleeper.wake();
    for (std::thread& worker : workers) worker.join();
  }

  // The caller wakes the first thread of each team, and each of those wakes the rest of its team.
  void wake_others(const Deal& deal, int thread) {
    if (thread % kTeam) return;
    for (int other = kTeam; thread == 0 && other < deal.width; other += kTeam)
      sleepers[other].wake();
    for (int other = thread + 1; other < std::min(thread + kTeam, deal.width); ++other) {
      sleepers[other].wake();
    }
  }

  // Counts chunks of `owner`'s team as done. Only a whole team's reach the caller's counter.
  void report(const Deal& deal, int owner, int done) {
    if (done == 0) return;
    if (deal.width > kTeam) {
      std::atomic<int>& count = team_counts[owner / kTeam].value;
      const int all = deal.chunks(owner - owner % kTeam, kTeam);
      if (count.fetch_add(done, std::memory_order_acq_rel) + done < all) return;
      count.store(0, std::memory_order_relaxed);
      done = all;
    }
    if ((unfinished.value -= done) == 0) sleepers[0].wake();
  }

  // Runs what is left of `owner`'s range. The function is read only after a claim: its job cannot
  // end, or be replaced, until that chunk is reported.
  void drain(const Deal& deal, int owner, int thread, Turn* turn) {
    const int first = deal.first_chunk(owner), size = deal.chunks(owner, 1);
    int done = 0;
    bool came_first = false;
    for (int index; (index = ranges[owner].claim(deal.job, posted, size, came_first)) >= 0;) {
      function(context, offset + first + index, thread);
      ++done;
      if (turn && turn->is_over()) {
        report(deal, owner, std::exchange(done, 0));
        turn->yield();
      }
    }
    report(deal, owner, done);
  }

  // A thread steals from its own team, and then from its counterpart in each other team.
  void take_part(const Deal& deal, int thread, Turn* turn) {
    wake_others(deal, thread);
    const int place = thread % kTeam, teams = (deal.width + kTeam - 1) / kTeam;
    for (int i = 0; i < kTeam; ++i) {
      const int owner = thread - place + (place + i) % kTeam;
      if (owner < deal.width) drain(deal, owner, thread, turn);
    }
    for (int i = 1; i < teams; ++i) {
      const int owner = (thread + i * kTeam) % (teams * kTeam);
      if (owner < deal.width) drain(deal, owner, thread, turn);
    }
  }

  void serve(int thread) {
    Turn turn;
    Job seen = {};
    const auto ready = [&] { return posted.load() != seen || stopping; };
    while (true) {
      // Most waits take microseconds. Yielding bridges the gap between steps, and holds no core
      // that is wanted.
      if (!spin(512, ready)) {
        for (const auto deadline = Clock::now() + 1ms; !ready() && Clock::now() < deadline;) {
          turn.yield();
        }
        sleepers[thread].sleep_until(ready);
        turn.begin();
      }
      if (stopping) return;
      seen = posted;
      turn.start_job();
      if (thread >= int(seen.threads)) {
        sleepers[thread].sleep_until(
            [&] { return thread < int(posted.load().threads) || stopping; });
      } else if (thread < int(seen.chunks)) {
        take_part(Deal(seen), thread, &turn);
      }
    }
  }

  void lead(int chunks, int active) {
    const Job job = {posted.load(std::memory_order_relaxed).serial + uint64_t(1), unsigned(chunks),
                     unsigned(active)};
    const Deal deal(job);
    unfinished.value.store(chunks, std::memory_order_relaxed);
    posted = job;
    take_part(deal, 0, nullptr);
    const auto ready = [&] { return unfinished.value == 0; };
    if (spin(64, ready)) return;
    // Some ranges may be out of the reach of every thread that is running.
    for (int owner = kTeam; owner < deal.width && !ready(); ++owner) drain(deal, owner, 0, nullptr);
    // The caller never yields: nothing goes on without it, and it would lose a whole time slice.
    for (const auto deadline = Clock::now() + 100us; Clock::now() < deadline;) {
      if (spin(64, ready)) return;
    }
    const auto asleep_at = Clock::now();
    sleepers[0].sleep_until(ready);
    crowding.add_stall(Clock::now() - asleep_at);
  }

  const int threads;
  int limit;
  std::vector<Range> ranges;
  std::vector<Sleeper> sleepers;
  std::vector<Counter> team_counts;
  std::vector<std::thread> workers;
  std::unique_ptr<CacheLine[]> scratch;
  size_t scratch_lines = 0;
  std::vector<Timing>* timings = nullptr;
  const pid_t process = getpid();

  alignas(64) std::atomic<Job> posted{Job{}};
  std::atomic<bool> stopping = false;
  Function function = nullptr;
  const void* context = nullptr;
  int offset = 0;  // Of the posted chunks, when a job is too large to post at once.
  Counter unfinished;
  Crowding crowding;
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

int Pool::threads() const { return state_->threads; }

void Pool::limit_threads(int most) { state_->limit = std::clamp(most, 1, threads()); }

int Pool::chunks_for_balance(size_t most) const {
  return std::clamp<size_t>(most, 1, threads() > 1 ? 4 * threads() : 1);
}

void Pool::time_jobs(std::vector<Timing>* timings) { state_->timings = timings; }

void Pool::dispatch(int chunks, const void* context, Function function, const char* file,
                    int line) {
  State& state = *state_;
  if (state.timings && chunks > 0) {
    Timing timing = {file, line, std::vector<double>(chunks)};
    for (int chunk = 0; chunk < chunks; ++chunk) {
      timing.seconds[chunk] = seconds_of([&] { function(context, chunk, 0); });
    }
    return state.timings->push_back(std::move(timing));
  }
  const bool is_shared = chunks > 1 && state.limit > 1;
  const int active = is_shared ? std::min(state.crowding.threads_for_next_job(), state.limit) : 1;
  if (active == 1) {
    for (int chunk = 0; chunk < chunks; ++chunk) function(context, chunk, 0);
    return;
  }
  const int most = std::min(Range::kMostChunks * active, Job::kMostChunks);
  state.function = function;
  state.context = context;
  for (state.offset = 0; chunks - state.offset > most; state.offset += most)
    state.lead(most, active);
  state.lead(chunks - state.offset, active);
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
