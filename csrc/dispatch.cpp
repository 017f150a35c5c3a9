// Asks the CPU which of the compiled instruction sets it has.
#include <array>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tokenmill {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

const Kernels* const* available_kernels() {
  static const auto tables = [] {
    std::array<const Kernels*, 5> found = {};
    int count = 0;
#if defined(__x86_64__) && !defined(TOKENMILL_SKIP_avx512)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni")) {
      found[count++] = &avx512::kKernels;
    }
#endif
#if defined(__x86_64__) && !defined(TOKENMILL_SKIP_avx2)
    // Every CPU with AVX2 and FMA also has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found[count++] = &avx2::kKernels;
    }
#endif
#if defined(__aarch64__) && !defined(TOKENMILL_SKIP_neon)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &neon::kKernels;
#elif defined(__APPLE__)
    found[count++] = &neon::kKernels;
#endif
#endif
    found[count++] = &portable::kKernels;
    return found;
  }();
  return tables.data();
}

}  // namespace tokenmill
