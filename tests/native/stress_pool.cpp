// Drives the thread pool through its races. The memory that jobs share is plain, so that
// ThreadSanitizer reports any ordering that the pool fails to give; a lost wake-up hangs.
#include <sched.h>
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
    const int chunks = random() % (job % 16 ? std::max(8, 2 * pool.threads()) : 500);
    shared += run_job(pool, chunks, chunks < 8 && random() % 100 == 0);
    // Gaps on both sides of the time at which workers fall asleep.
    if (random() % 100 == 0) std::this_thread::sleep_for(random() % 3000 * 1us);
  }
  return shared;
}

// No chunk ends before all have begun, so as many threads must wake, and no others take part.
void meet(Pool& pool, int threads) {
  std::atomic<int> arrived = 0;
  pool.run(threads, [&](int, int thread) {
    expect(thread < threads, "a small job leaves the later threads alone");
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < threads) std::this_thread::yield();
  });
}

// Each worker stops in its first chunk until the caller has run all the others, in every team.
void leave_to_caller(Pool& pool) {
  const int chunks = 5 * pool.threads();
  std::atomic<int> begun = 0;
  pool.run(chunks, [&](int, int thread) {
    begun.fetch_add(1, std::memory_order_relaxed);
    while (thread && begun.load(std::memory_order_relaxed) < chunks)
      std::this_thread::sleep_for(1ms);
  });
}

// Shares one core between the caller and two busy threads, until the last worker is parked: every
// chunk of a job sleeps, and yet that worker takes none. After a pause it must take part again.
void crowd_the_caller(int threads) {
  Pool pool(threads);
  cpu_set_t all, one;
  sched_getaffinity(0, sizeof all, &all);
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof one, &one);
  {
    const auto burn = [](std::stop_token stop) {
      while (!stop.stop_requested()) continue;
    };
    const std::jthread first(burn), second(burn);
    for (std::atomic<bool> took_part = true; took_part.exchange(false);) {
      for (int job = 0; job < 2000; ++job) run_job(pool, 4 * threads, false);
      pool.run(threads, [&](int, int thread) {
        if (thread == threads - 1) took_part = true;
        std::this_thread::sleep_for(20ms);
      });
    }
  }
  sched_setaffinity(0, sizeof all, &all);
  std::this_thread::sleep_for(35ms);
  meet(pool, threads);
}

// A job so short that sleeping workers mostly come too late for it.
void take_in_order(Pool& pool) {
  std::vector<int> taken;
  std::atomic<bool> worker_came = false;
  pool.run(8, [&](int chunk, int thread) {
    if (thread == 0) taken.push_back(chunk);
    if (thread != 0) worker_came = true;
  });
  expect(worker_came || std::ranges::is_sorted(taken), "a caller on its own goes forwards");
}

void visit_items(Pool& pool, int items, size_t numbers) {
  std::vector<int> visits(items);
  pool.for_each(items, numbers, [&](int item) { ++visits[item]; });
  expect(std::count(visits.begin(), visits.end(), 1) == items, "each item is visited once");
}

}  // namespace

int main() {
  alarm(240);
  std::mt19937 random(0);

  // One team, a second of one thread, a last one that is not full, and eight.
  for (const int threads : {1, 2, 3, 9, 21, 64}) {
    Pool pool(threads);
    const int jobs = threads < 10 ? 10000 : 3000;
    expect((run_jobs(pool, jobs, random) > 0) == (threads > 1), "workers take part");
    for (int round = 0; round < 100; ++round) {
      // On busy cores half of the threads may be parked, but none is after a pause.
      const bool pause = round % 8 == 0;
      std::this_thread::sleep_for(pause ? 35ms : random() % 3000 * 1us);
      meet(pool, pause ? threads : 1 + random() % ((threads + 1) / 2));
      if (round % 10 == 0) leave_to_caller(pool);
      visit_items(pool, random() % 300, random() % 5000);
    }
    // Around the most chunks that are posted at once.
    for (const int extra : {0, 1, 4095 * threads + 2}) run_job(pool, 4095 * threads + extra, false);
  }

  if (access("/proc/thread-self/schedstat", R_OK) == 0) {
    for (const int threads : {2, 9}) crowd_the_caller(threads);
  }

  Pool pair(2);
  for (int round = 0; round < 50; ++round) {
    std::this_thread::sleep_for(3ms);
    take_in_order(pair);
  }

  // Destroyed while its workers start, spin or sleep.
  for (int round = 0; round < 300; ++round) {
    Pool pool(round % 50 ? 1 + round % 5 : 64);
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
