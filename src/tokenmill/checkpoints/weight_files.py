"""What the readers of safetensors and GGUF share: mapping byte ranges, and noticing damage."""

import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import CheckpointError
from tokenmill.files import open_file

_CHECKED_NUMBERS = 1024

# A mapping costs a file descriptor for as long as it lives, which small tensors are not worth.
_SMALLEST_MAPPING = 1 << 18
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


def read_range(
    path: Path, offset: int, size: int, alignment: int = 1, may_map: bool = True
) -> NDArray[np.uint8]:
    """Read-only bytes at an aligned address. Dropping the array releases its pages.

    Touching a mapped page beyond the end of its file kills the process, so a file that may be
    rewritten while it is in use must not be mapped.
    """
    with open_file(path) as file:
        if offset + size > os.fstat(file.fileno()).st_size:
            data = np.empty(0, np.uint8)
        elif size < _SMALLEST_MAPPING or not may_map:
            data = np.frombuffer(os.pread(file.fileno(), size, offset), np.uint8)
        else:
            lead = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(
                file.fileno(), lead + size, _MAP_FLAGS, mmap.PROT_READ, offset=offset - lead
            )
            data = np.frombuffer(pages, np.uint8, size, lead)
    if len(data) < size:
        raise CheckpointError(f"{path} was cut short after it was opened.")
    if data.ctypes.data % alignment:
        data = data.copy()
        data.flags.writeable = False
    return data


def truncated(path: Path, size: int, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated: it has {size:,} bytes of at least {needed:,}. "
        "Delete it and fetch it again."
    )


def check_numbers(path: Path | str, name: str, weights: NDArray[np.generic]) -> None:
    """Kernels turn a NaN into a number, so a diverged model would answer with nonsense.

    Such a model has them throughout, so the start of each tensor is enough to tell.
    """
    with np.errstate(invalid="ignore"):  # a signalling NaN
        finite = np.isfinite(weights.flat[:_CHECKED_NUMBERS]).all()
    is_open_bound = name.endswith(("put_min", "put_max")) and np.isinf(weights).all()
    if not finite and not is_open_bound:
        raise CheckpointError(
            f"{path} has NaN or infinite weights in {name}. The file is damaged, or the model's "
            "training diverged."
        )
