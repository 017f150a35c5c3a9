// Compiled once for each instruction set.
#include "attention.h"
#include "experts.h"
#include "matmul.h"
#include "norm.h"
#include "pack.h"
#include "sample.h"

namespace tokenmill::TOKENMILL_ISA {

extern const Kernels kKernels = {
    .name = TOKENMILL_STRING(TOKENMILL_ISA),
    .packed_bytes = packed_bytes,
    .add_input_shares = add_input_shares,
    .pack_floats = pack_floats,
    .pack_codes = pack_codes,
    .embed = embed,
    .matmul = matmul,
    .experts = experts,
    .add_norm = add_norm,
    .attend = attend,
    .sample = sample,
};

}  // namespace tokenmill::TOKENMILL_ISA
