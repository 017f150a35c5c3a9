// Drives the thread pool through its races. The memory that jobs share is plain, so that
// ThreadSanitizer reports any ordering that the pool fails to give; a lost wake-up hangs.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

#include "pool.h"

namespace {

using namespace std::chrono_literals;
using tokenmill::Pool;

void expect(bool condition, const char* promise) {
  if (condition) return;
  std::fprintf(stderr, "broken: %s\n", promise);
  std::abort();
}

// Returns the number of chunks that workers took. `stall` keeps some of them busy for long enough
// that the caller falls asleep.
int run_job(Pool& pool, int chunks, bool stall) {
  std::vector<int> visits(chunks);
  int* taken = reinterpret_cast<int*>(pool.scratch((pool.threads() + chunks) * sizeof(int)));
  std::fill_n(taken, pool.threads(), 0);
  pool.run(chunks, [&](int chunk, int thread) {
    expect(chunk >= 0 && chunk < chunks && thread >= 0 && thread < pool.threads(), "in range");
    ++visits[chunk];
    ++taken[thread];
    if (stall) std::this_thread::sleep_for(thread ? 1ms : 50us);
  });
  expect(std::count(visits.begin(), visits.end(), 1) == chunks, "each chunk runs once");
  return chunks - taken[0];
}

int run_jobs(Pool& pool, int jobs, std::mt19937& random) {
  int shared = 0;
  for (int job = 0; job < jobs; ++job) {
    const int chunks = random() % (job % 16 ? 8 : 200);
    shared += run_job(pool, chunks, chunks < 8 && random() % 100 == 0);
    // Gaps on both sides of the time at which workers fall asleep.
    if (random() % 100 == 0) std::this_thread::sleep_for(random() % 3000 * 1us);
  }
  return shared;
}

// No chunk ends before all have begun, so every worker must wake.
void meet(Pool& pool) {
  std::atomic<int> arrived = 0;
  pool.run(pool.threads(), [&](int, int) {
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < pool.threads()) std::this_thread::yield();
  });
}

}  // namespace

int main() {
  alarm(240);
  std::mt19937 random(0);
  const int crowd = 2 * std::max(std::thread::hardware_concurrency(), 4u) + 1;

  for (const int threads : {1, 2, 3, crowd}) {
    Pool pool(threads);
    expect((run_jobs(pool, 10000, random) > 0) == (threads > 1), "workers take part");
    for (int round = 0; round < 100; ++round) {
      std::this_thread::sleep_for(random() % 3000 * 1us);
      meet(pool);
    }
  }

  // Destroyed while its workers start, spin or sleep.
  for (int round = 0; round < 300; ++round) {
    Pool pool(1 + round % 5);
    run_jobs(pool, round % 3, random);
    if (round % 7 == 0) std::this_thread::sleep_for(2ms);
  }

  // Two pools at once, each made on one thread and used on another, as an engine's is.
  Pool first(3), second(3);
  const auto use = [](Pool* pool, int seed) {
    std::mt19937 own(seed);
    run_jobs(*pool, 3000, own);
  };
  std::thread a(use, &first, 1), b(use, &second, 2);
  a.join();
  b.join();
  std::puts("the pool kept its promises");
}
