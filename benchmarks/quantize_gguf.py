"""llama.cpp's quantizer, under the peers' Python: `-m benchmarks.quantize_gguf IN OUT TYPE`."""

import os
import sys

import llama_cpp


def quantize(source: str, target: str, kind: str) -> None:
    """`kind` is one of llama-quantize's, such as IQ4_XS."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}", -1)
    if params.ftype < 0:
        raise SystemExit(f"error: llama.cpp has no type {kind}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
        raise SystemExit(f"error: llama.cpp cannot quantize {source}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    quantize(*sys.argv[1:])
