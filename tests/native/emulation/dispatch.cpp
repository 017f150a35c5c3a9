// Takes the place of csrc/dispatch.cpp.
#include "kernels.h"

namespace tokenmill {

namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

const Kernels* const* available_kernels() {
  static const Kernels* const tables[] = {&avx512::kKernels, &neon::kKernels, nullptr};
  return tables;
}

}  // namespace tokenmill
