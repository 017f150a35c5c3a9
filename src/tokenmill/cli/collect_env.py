"""`tokenmill collect-env`. It must work where nothing else does, and print no secret."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from importlib import metadata

from tokenmill.frontend.usage import describe_machine
from tokenmill.version import __version__

_RELEVANT = re.compile(
    r"(TOKENMILL|VLLM|HF|HUGGINGFACE|TRANSFORMERS|MODELSCOPE|CUDA|NCCL|GLOO|HCCL|ASCEND|TORCH"
    r"|PYTORCH|TRITON|RAY|OTEL|OMP)_\w+"
)
_HARMLESS = re.compile(
    r"\w+_(VISIBLE_DEVICES|OFFLINE|NUM_THREADS|TIMEOUT|TIMEOUT_S|SECONDS|DISABLE|DEBUG|IFNAME)"
    r"|TOKENMILL_(CPU_ISA|LOGGING_LEVEL|SKIP_KERNEL_CHECK|USE_MODELSCOPE)|TRITON_INTERPRET"
)
"""Only these show their values. Any other may hold a key, an address or a user's name."""
_PACKAGES = (
    "numpy ml-dtypes tokenizers huggingface-hub gguf llguidance jinja2 fastapi pydantic uvicorn "
    "cyclopts torch torch-npu triton ray redis modelscope-hub opentelemetry-sdk"
)
_GPU_FACTS = "--query-gpu=name,memory.total,driver_version,compute_cap", "--format=csv,noheader"


def collect_env() -> None:
    """Describe this installation, for a bug report. Nothing is sent anywhere."""
    sections: Mapping[str, Mapping[str, object]] = {
        "tokenmill": {"version": __version__, "kernels": _kernels()},
        "Machine": {**describe_machine(), **dict(_gpus())},
        "Packages": dict(_packages()),
        "Environment": {
            name: value if _HARMLESS.fullmatch(name) else "(set)"
            for name, value in sorted(os.environ.items())
            if _RELEVANT.fullmatch(name)
        },
    }
    for title, facts in sections.items():
        print(title)
        for name, value in facts.items():
            print(f"  {name:<26} {value}")


def _kernels() -> str:
    try:
        from tokenmill.backends.cpu import _native
    except ImportError as error:
        return f"cannot be loaded: {error}"
    return ", ".join(_native.instruction_sets())


def _gpus() -> Iterator[tuple[str, str]]:
    if program := shutil.which("nvidia-smi"):
        try:
            listing = subprocess.check_output([program, *_GPU_FACTS], text=True, timeout=20)
        except (OSError, subprocess.SubprocessError) as error:
            listing = f"nvidia-smi failed: {error}"
        for index, line in enumerate(listing.splitlines()):
            yield f"gpu {index}", line


def _packages() -> Iterator[tuple[str, str]]:
    for name in _PACKAGES.split():
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, "not installed"
