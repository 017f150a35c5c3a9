// Asks the CPU which of the compiled instruction sets it has.
#include <array>

#include "instruction_sets.h"
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace tokenmill {
namespace {

struct Features {
  bool avx512 = false, avxvnni = false, avx2 = false, i8mm = false, neon = false, portable = true;
};

Features detect() {
  Features has;
#if defined(TOKENMILL_EMULATE)
  has = {.avx512 = true, .avxvnni = true, .i8mm = true, .neon = true};
#elif defined(__x86_64__)
  has.avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512vnni");
  // Every CPU with AVX2 and FMA also has F16C.
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  // Some compilers that can build AVX-VNNI have no name for it in that builtin.
  unsigned eax, ebx, ecx, edx;
  has.avxvnni = has.avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack.
  has.neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  has.i8mm = has.neon && (getauxval(AT_HWCAP2) & kI8mm);
#elif defined(__aarch64__) && defined(__APPLE__)
  int value = 0;
  size_t size = sizeof value;
  has.neon = true;
  has.i8mm = sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, nullptr, 0) == 0 && value;
#endif
  return has;
}

}  // namespace

// TOKENMILL_SETS(X) is X(name) for each set that the build compiled, fastest first.
#define TOKENMILL_DECLARE(name)  \
  namespace name {               \
  extern const Kernels kKernels; \
  }
TOKENMILL_SETS(TOKENMILL_DECLARE)

const Kernels* const* available_kernels() {
  static const auto tables = [] {
    const Features has = detect();
    std::array<const Kernels*, 7> found = {};
    int count = 0;
#define TOKENMILL_ADD(name) \
  if (has.name) found[count++] = &name::kKernels;
    TOKENMILL_SETS(TOKENMILL_ADD)
    return found;
  }();
  return tables.data();
}

}  // namespace tokenmill
