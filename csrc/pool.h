// The threads and the scratch memory that kernels share.
#pragma once

#include <cstddef>
#include <vector>

namespace tokenmill {

// Runs one job at a time, for one caller at a time. The caller is thread 0.
//
// Each thread starts on its own contiguous range of chunks, which keeps its memory streams
// unbroken, and then steals from the ends of others. A job ends when its chunks are done, not when
// every thread has shown up, so a thread that has lost its core delays nobody.
class Pool {
 public:
  // One job: where `run` was called, and how long each chunk took.
  struct Timing {
    const char* file;
    int line;
    std::vector<double> seconds;
  };

  explicit Pool(int threads);
  ~Pool();

  int threads() const;

  // Later jobs use at most this many threads, and the rest sleep. They are cut as before.
  void limit_threads(int most);

  // Calls `work(chunk, thread)` once for each chunk, and returns when all calls have.
  template <class Work>
  void run(int chunks, const Work& work, const char* file = __builtin_FILE(),
           int line = __builtin_LINE()) {
    const Function call = [](const void* context, int chunk, int thread) {
      (*static_cast<const Work*>(context))(chunk, thread);
    };
    dispatch(chunks, &work, call, file, line);
  }

  // Into how many chunks to cut some work, so that each thread gets a few and the threads end
  // together. It is at least 1, and otherwise at most `most`.
  int chunks_for_balance(size_t most) const;

  // Calls `visit(item)` for items that each pass once over about `numbers` numbers. They go in
  // chunks that are worth another core's cache misses.
  template <class Visit>
  void for_each(int items, size_t numbers, const Visit& visit, const char* file = __builtin_FILE(),
                int line = __builtin_LINE()) {
    const size_t count = items, worthwhile = count * numbers / kLeastNumbers;
    const size_t chunks = chunks_for_balance(worthwhile < count ? worthwhile : count);
    const auto work = [&](int chunk, int) {
      const int end = count * (chunk + 1) / chunks;
      for (int item = count * chunk / chunks; item < end; ++item) visit(item);
    };
    run(chunks, work, file, line);
  }

  // A pass over this many numbers takes about a microsecond, as does handing it to another core.
  static constexpr size_t kLeastNumbers = 2048;

  // Uninitialized and aligned to a cache line; valid until the next call. Not for use in a job.
  std::byte* scratch(size_t bytes);

  // Until this is called with null, jobs are cut as usual, but the caller runs every chunk itself
  // and appends the times to `timings`. So a small machine can study a large pool.
  void time_jobs(std::vector<Timing>* timings);

 private:
  using Function = void (*)(const void* context, int chunk, int thread);
  void dispatch(int chunks, const void* context, Function function, const char* file, int line);

  struct State;
  State* state_;
};

}  // namespace tokenmill
