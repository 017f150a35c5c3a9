// Compiled once for each instruction set.
#include "all_kernels.h"

namespace tokenmill::TOKENMILL_ISA {

#define TOKENMILL_ADDRESS(result, kernel, ...) kernel,
extern const Kernels kKernels = {TOKENMILL_STRING(TOKENMILL_ISA),
                                 TOKENMILL_KERNELS(TOKENMILL_ADDRESS)};

}  // namespace tokenmill::TOKENMILL_ISA
