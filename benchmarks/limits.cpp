// What this CPU's cores allow: read bandwidth, and the multiply-adds of each instruction set that
// they have. It prints JSON, which `benchmarks.compare --limits` reads.
//
//     c++ -std=c++20 -O2 -pthread benchmarks/limits.cpp -o build/limits
//     build/limits [THREADS] > limits.json
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int kRuns = 11;

struct Probe {
  std::string fields;  // What it measures, as members of a JSON object.
  double amount;       // Bytes or multiply-adds, for each thread.
  std::function<void(int thread)> work;
};

struct Instruction {
  const char* set;
  const char* type;
  bool available;
  int multiply_adds;
  void (*loop)(long rounds);
};

// The loops are assembly, so that one build without flags holds every set. A round runs `step` once
// for each accumulator `\i`, and there are enough of those to hide an instruction's latency.
#if defined(__x86_64__)

constexpr int kAccumulators = 14;
#define WIDEST_LOADS __attribute__((target_clones("avx2", "default")))
#define LOOP(step)                                                                               \
  [](long rounds) {                                                                              \
    asm volatile("vzeroall\n .p2align 6\n 1:\n .irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" step    \
                 "\n .endr\n dec %0\n jnz 1b\n vzeroupper"                                       \
                 : "+r"(rounds)                                                                  \
                 :                                                                               \
                 : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
                   "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                \
  }
#define FUSED(op, r) LOOP(op " %%" r "15, %%" r "15, %%" r "\\i")
#define THEN_ADD(op, add, r) \
  LOOP(op " %%" r "15, %%" r "15, %%" r "14\n" add " %%" r "14, %%" r "\\i, %%" r "\\i")

std::vector<Instruction> instructions() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx_vnni = __builtin_cpu_supports("avxvnni");
  const bool avx512 = __builtin_cpu_supports("avx512bw");
  const bool avx512_vnni = __builtin_cpu_supports("avx512vnni");
  const bool avx512_bf16 = __builtin_cpu_supports("avx512bf16");
  return {
      {"avx2", "float32", avx2, 8, FUSED("vfmadd231ps", "ymm")},
      {"avx2", "int16", avx2, 16, THEN_ADD("vpmaddwd", "vpaddd", "ymm")},
      {"avx2", "int8", avx2, 32, THEN_ADD("vpmaddubsw", "vpaddw", "ymm")},
      {"avx-vnni", "int16", avx_vnni, 16, FUSED("%{vex%} vpdpwssd", "ymm")},
      {"avx-vnni", "int8", avx_vnni, 32, FUSED("%{vex%} vpdpbusd", "ymm")},
      {"avx512", "float32", avx512, 16, FUSED("vfmadd231ps", "zmm")},
      {"avx512", "int16", avx512, 32, THEN_ADD("vpmaddwd", "vpaddd", "zmm")},
      {"avx512", "int8", avx512, 64, THEN_ADD("vpmaddubsw", "vpaddw", "zmm")},
      {"avx512-vnni", "int16", avx512_vnni, 32, FUSED("vpdpwssd", "zmm")},
      {"avx512-vnni", "int8", avx512_vnni, 64, FUSED("vpdpbusd", "zmm")},
      {"avx512-bf16", "bfloat16", avx512_bf16, 32, FUSED("vdpbf16ps", "zmm")},
  };
}

#elif defined(__aarch64__)

constexpr int kAccumulators = 20;
#define WIDEST_LOADS
#define ACCUMULATORS "0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27"
#define LOOP(step)                                                                            \
  [](long rounds) {                                                                           \
    asm volatile(".arch armv8.2-a+dotprod+i8mm+bf16\n .irp i,31," ACCUMULATORS                \
                 "\n movi v\\i\\().16b, 0\n .endr\n 1:\n .irp i," ACCUMULATORS "\n" step      \
                 "\n .endr\n subs %0, %0, 1\n b.ne 1b"                                        \
                 : "+r"(rounds)                                                               \
                 :                                                                            \
                 : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v16", "v17", "v18", \
                   "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v31");     \
  }
#define FUSED(op, lanes) LOOP(op " v\\i\\().4s, v31." lanes ", v31." lanes)

std::vector<Instruction> instructions() {
  const bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  const bool i8mm = getauxval(AT_HWCAP2) & HWCAP2_I8MM;
  const bool bf16 = getauxval(AT_HWCAP2) & HWCAP2_BF16;
  return {
      {"neon", "float32", true, 4, FUSED("fmla", "4s")},
      {"neon", "int16", true, 4, FUSED("smlal", "4h")},
      {"neon-dotprod", "int8", dotprod, 16, FUSED("sdot", "16b")},
      {"neon-i8mm", "int8", i8mm, 32, FUSED("smmla", "16b")},
      {"neon-bf16", "bfloat16", bf16, 16, FUSED("bfmmla", "8h")},
  };
}

#else
#error "Only x86-64 and 64-bit Arm are measured"
#endif

using Vector = uint64_t __attribute__((vector_size(32)));
constexpr size_t kLine = 64, kBurst = 256, kPrefetchDistance = 1024;

// Reads every byte of `size`, as equal streams that advance in turns.
WIDEST_LOADS uint64_t read_streams(const char* memory, size_t size, int streams, bool prefetch) {
  // Streams a multiple of 4 KB apart would compete for the same cache sets.
  const size_t length = size / streams, stride = length + 2 * kBurst;
  Vector even = {}, odd = {};
  for (size_t offset = 0; offset < length; offset += kBurst) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* burst = memory + stream * stride + offset;
#pragma GCC unroll 4
      for (size_t line = 0; line < kBurst; line += kLine) {
        if (prefetch) __builtin_prefetch(burst + line + kPrefetchDistance);
        even ^= reinterpret_cast<const Vector*>(burst + line)[0];
        odd ^= reinterpret_cast<const Vector*>(burst + line)[1];
      }
    }
  }
  even ^= odd;
  return even[0] ^ even[1] ^ even[2] ^ even[3];
}

// Each probe's rates in billions per second over all threads, sorted. The probes take turns, so a
// busy host slows all of them alike. Each thread first runs `prepare`.
std::vector<std::vector<double>> measure(const std::vector<Probe>& probes, int threads,
                                         const std::function<void(int)>& prepare) {
  using Clock = std::chrono::steady_clock;
  std::vector<Clock::time_point> marks;
  marks.reserve(kRuns * probes.size() + 1);
  std::barrier barrier(threads, [&]() noexcept { marks.push_back(Clock::now()); });
  std::vector<std::thread> workers;
  for (int thread = 0; thread < threads; ++thread) {
    workers.emplace_back([&, thread] {
      prepare(thread);
      barrier.arrive_and_wait();
      for (size_t turn = 0; turn < kRuns * probes.size(); ++turn) {
        probes[turn % probes.size()].work(thread);
        barrier.arrive_and_wait();
      }
    });
  }
  for (std::thread& worker : workers) worker.join();

  std::vector<std::vector<double>> rates(probes.size());
  for (size_t turn = 0; turn + 1 < marks.size(); ++turn) {
    const std::chrono::duration<double> seconds = marks[turn + 1] - marks[turn];
    const size_t index = turn % probes.size();
    rates[index].push_back(threads * probes[index].amount / seconds.count() / 1e9);
  }
  for (std::vector<double>& runs : rates) std::sort(runs.begin(), runs.end());
  return rates;
}

void report(const char* name, const std::vector<Probe>& probes, int threads,
            const std::function<void(int)>& prepare) {
  const auto rates = measure(probes, threads, prepare);
  std::printf(",\n \"%s\": [", name);
  for (size_t i = 0; i < probes.size(); ++i) {
    std::printf("%s\n  {%s, \"best\": %.4g, \"median\": %.4g}", i ? "," : "",
                probes[i].fields.c_str(), rates[i].back(), rates[i][kRuns / 2]);
  }
  std::printf("]");
}

void report_reads(int threads) {
  // Together the threads read far more than any cache holds.
  const size_t size = size_t(std::max(64, 1024 / threads)) << 20, room = size + (2 << 20);
  void* mapping =
      mmap(nullptr, threads * room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    std::perror("error: no memory to read");
    std::exit(1);
  }
  madvise(mapping, threads * room, MADV_HUGEPAGE);
  char* memory = static_cast<char*>(mapping);

  std::vector<Probe> probes;
  for (int streams : {1, 2, 4, 8}) {
    for (bool prefetch : {false, true}) {
      const std::string fields = "\"streams\": " + std::to_string(streams) +
                                 ", \"prefetch\": " + (prefetch ? "true" : "false");
      probes.push_back({fields, double(size), [=](int thread) {
                          const char* own = memory + thread * room;
                          asm volatile("" : : "r"(read_streams(own, size, streams, prefetch)));
                        }});
    }
  }
  // A page lies on the NUMA node of the thread that first touches it.
  report("reads", probes, threads,
         [=](int thread) { std::memset(memory + thread * room, 1, room); });
}

void report_multiply_adds(int threads) {
  constexpr long kRounds = 5'000'000;
  std::vector<Probe> probes;
  for (const Instruction& each : instructions()) {
    if (!each.available) continue;
    probes.push_back({std::string("\"set\": \"") + each.set + "\", \"type\": \"" + each.type + '"',
                      double(each.multiply_adds) * kAccumulators * kRounds,
                      [=](int) { each.loop(kRounds); }});
  }
  report("multiply_adds", probes, threads, [](int) {});
}

int allowed_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores)) return std::thread::hardware_concurrency();
  return CPU_COUNT(&cores);
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count > 1 ? std::atoi(arguments[1]) : allowed_cores();
  if (count > 2 || threads < 1) {
    std::fprintf(stderr, "usage: %s [THREADS]\n", arguments[0]);
    return 2;
  }
  std::printf("{\"threads\": %d", threads);
  report_reads(threads);
  report_multiply_adds(threads);
  std::printf("}\n");
}
