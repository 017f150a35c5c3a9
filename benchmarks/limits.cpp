// What the cores of an AVX2 machine allow: read bandwidth, and multiply-adds of three widths.
//
//     c++ -std=c++20 -O2 -mavx2 -mfma -pthread benchmarks/limits.cpp -o build/limits &&
//     build/limits
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

namespace {

const int kThreads = std::thread::hardware_concurrency();

// Billions per second, over all threads, in the best of several runs.
template <class Work>
double best_rate(double amount_per_thread, const Work& work) {
  double best = 0;
  for (int run = 0; run < 15; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, kThreads * amount_per_thread / seconds.count() / 1e9);
  }
  return best;
}

double read_bandwidth() {
  constexpr size_t kStreams = 8, kBurst = 256, kStream = (48 << 20) + 512;
  const size_t size = kThreads * kStreams * kStream;
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 0;
  madvise(memory, size, MADV_HUGEPAGE);
  std::memset(memory, 1, size);
  return best_rate(kStreams * kStream, [&](int thread) {
    const char* own = static_cast<const char*>(memory) + thread * kStreams * kStream;
    __m256i sum = {};
    for (size_t offset = 0; offset < kStream; offset += kBurst) {
      for (size_t stream = 0; stream < kStreams; ++stream) {
        const auto* burst = reinterpret_cast<const __m256i*>(own + stream * kStream + offset);
        for (size_t i = 0; i < kBurst / sizeof sum; ++i) sum ^= burst[i];
      }
    }
    asm volatile("" : : "x"(sum));
  });
}

// `step(sum, x)` does `width` multiply-adds, on registers alone.
template <class Step>
double multiply_adds(int width, const Step& step) {
  constexpr int kSums = 12, kRounds = 10'000'000;
  return best_rate(double(width) * kSums * kRounds, [&](int) {
    __m256i sums[kSums] = {}, x = {};
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (int i = 0; i < kSums; ++i) {
        asm volatile("" : "+x"(x));
        sums[i] = step(sums[i], x);
        asm volatile("" : "+x"(sums[i]));
      }
    }
  });
}

}  // namespace

int main() {
  std::printf("%d threads\nreads    %.1f GB/s\n", kThreads, read_bandwidth());
  std::printf("float32  %.0f G/s\n", multiply_adds(8, [](__m256i sum, __m256i x) {
                return __m256i(_mm256_fmadd_ps(__m256(x), __m256(x), __m256(sum)));
              }));
  std::printf("16-bit   %.0f G/s\n", multiply_adds(16, [](__m256i sum, __m256i x) {
                return _mm256_add_epi32(sum, _mm256_madd_epi16(x, x));
              }));
  std::printf("8-bit    %.0f G/s\n", multiply_adds(32, [](__m256i sum, __m256i x) {
                return _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x));
              }));
}
