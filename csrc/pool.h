// The threads and the scratch memory that kernels share.
#pragma once

#include <cstddef>

namespace tokenmill {

// Runs one job at a time, for one caller at a time. The caller is thread 0.
//
// Each thread starts on its own contiguous range of chunks, which keeps its memory streams
// unbroken, and then steals from the ends of the others. A job ends when its chunks are done, not
// when every thread has shown up, so a thread that has lost its core delays nobody.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const;

  // Calls `work(chunk, thread)` once for each chunk, and returns when all calls have.
  template <class Work>
  void run(int chunks, const Work& work) {
    dispatch(chunks, &work, [](const void* context, int chunk, int thread) {
      (*static_cast<const Work*>(context))(chunk, thread);
    });
  }

  // Uninitialized and aligned to a cache line; valid until the next call. Not for use in a job.
  std::byte* scratch(size_t bytes);

 private:
  using Function = void (*)(const void* context, int chunk, int thread);
  void dispatch(int chunks, const void* context, Function function);

  struct State;
  State* state_;
};

}  // namespace tokenmill
