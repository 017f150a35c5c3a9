"""`compilation_config`: how a PyTorch backend compiles and captures a model."""

import bisect
import enum
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.config.fields import check_section, read_section
from tokenmill.errors import ConfigError
from tokenmill.files import option_path

logger = logging.getLogger(__name__)

CAPTURE_SIZES = "cudagraph_capture_sizes"
"""In `compile_sizes`, stands for all of those."""
_PER_PIECE = ("compile_sizes", "compile_ranges_endpoints")
_FOR_INDUCTOR = ("inductor_passes", "inductor_compile_config")


class CompilationMode(enum.IntEnum):
    """Public."""

    NONE = 0
    STOCK_TORCH_COMPILE = 1
    """The whole graph, with Dynamo's guards checked at each step."""
    DYNAMO_TRACE_ONCE = 2
    """The whole graph, traced once and never checked."""
    VLLM_COMPILE = 3
    """Traced once, split at attention, and compiled piece by piece."""


class CUDAGraphMode(enum.StrEnum):
    """Public."""

    NONE = "NONE"
    PIECEWISE = "PIECEWISE"
    """Around each compiled piece, in every step."""
    FULL = "FULL"
    """Around every step."""
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    """Around the steps that only decode."""
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"
    """Around the steps that only decode, and around the pieces of the others."""


@dataclass(frozen=True, kw_only=True)
class CompilationConfig:
    """Under vLLM's names. What is left as None, the device chooses. Public."""

    mode: int | str | None = None
    """A `CompilationMode`, by number or name. Unset, options that need compiling imply 3."""

    compile_sizes: Sequence[int | str] | None = None
    """Token counts that get code of their own. `"cudagraph_capture_sizes"` stands for those."""

    compile_ranges_endpoints: Sequence[int] | None = None
    """`[8, 64]` compiles for 1 to 8 tokens, for 9 to 64, and for the rest."""

    cudagraph_mode: str | None = None
    """The name of a `CUDAGraphMode`."""

    cudagraph_capture_sizes: Sequence[int] | None = None
    """Token counts to capture. A step is padded to the next one."""

    cache_dir: str | None = None
    """Where compiled code is kept. By default `~/.cache/tokenmill/compiled`."""

    inductor_passes: Mapping[str, object] | None = None
    """By any name: an `InductorPass`, a function of an FX graph, or the dotted path of either."""

    inductor_compile_config: Mapping[str, object] | None = None
    """Settings of `torch._inductor.config`."""

    def __post_init__(self) -> None:
        check_section(self, "compilation_config")
        option_path("compilation_config: cache_dir", self.cache_dir or "")
        _read_mode(self.mode)
        _read_graph_mode(self.cudagraph_mode)
        for name in ("compile_sizes", "compile_ranges_endpoints", CAPTURE_SIZES):
            for size in getattr(self, name) or ():
                if isinstance(size, str) and size != CAPTURE_SIZES:
                    raise _refusal(f"{name} takes numbers and {CAPTURE_SIZES!r}, got {size!r}")
                if not isinstance(size, str) and size < 1:
                    raise _refusal(f"{name} takes token counts from 1 up, got {size}")

    def chosen_mode(self, default: CompilationMode) -> CompilationMode:
        if (mode := _read_mode(self.mode)) is not None:
            return mode
        wants_pieces = "PIECEWISE" in (_read_graph_mode(self.cudagraph_mode) or "")
        if wants_pieces or any(getattr(self, name) for name in _PER_PIECE + _FOR_INDUCTOR):
            return CompilationMode.VLLM_COMPILE
        return default


class CompileRange(NamedTuple):
    """Token counts from `start` to `end`, both included. Public."""

    start: int
    end: int

    @property
    def is_single_size(self) -> bool:
        return self.start == self.end


@dataclass(frozen=True)
class CompilationPlan:
    """A config with nothing left to choose or expand. All sizes ascend, and fit in a step."""

    config: CompilationConfig
    mode: CompilationMode
    compile_sizes: tuple[int, ...]
    ranges: tuple[CompileRange, ...]
    graph_mode: CUDAGraphMode
    capture_sizes: tuple[int, ...]

    @property
    def full_decode(self) -> bool:
        """Whether a step that only decodes is one graph."""
        return self.graph_mode not in (CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE)

    @property
    def full_mixed(self) -> bool:
        return self.graph_mode is CUDAGraphMode.FULL

    @property
    def piecewise(self) -> bool:
        return self.graph_mode in (CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL_AND_PIECEWISE)

    def padded(self, num_tokens: int) -> int | None:
        """The smallest captured size that holds so many tokens."""
        index = bisect.bisect_left(self.capture_sizes, num_tokens)
        return self.capture_sizes[index] if index < len(self.capture_sizes) else None


def read_compilation(
    given: CompilationConfig | Mapping[str, object] | int | None,
) -> CompilationConfig:
    """A bare number is the mode."""
    if isinstance(given, CompilationConfig):
        return given
    values = given if isinstance(given, Mapping) else {"mode": given}
    return read_section(CompilationConfig, "compilation_config", values)


def plan_compilation(
    config: CompilationConfig,
    *,
    enforce_eager: bool,
    max_tokens: int,
    max_seqs: int,
    has_graphs: bool,
    default_mode: int = CompilationMode.NONE,
    offloads: bool = False,
) -> CompilationPlan:
    """Fit a config to a device and its limits. It warns of each option that then has no effect."""
    if enforce_eager:
        if config != CompilationConfig():
            logger.warning("enforce_eager is set, so compilation_config has no effect")
        config = CompilationConfig(mode=CompilationMode.NONE, cudagraph_mode=CUDAGraphMode.NONE)
    mode = config.chosen_mode(CompilationMode(default_mode))
    _warn_of_unused(config, mode)
    graph_mode = _choose_graph_mode(config, mode, has_graphs, offloads)
    captured = config.cudagraph_capture_sizes
    if captured is None:
        largest = min(max_tokens, max(max_seqs, 512))
        captured = () if graph_mode is CUDAGraphMode.NONE else _usual_sizes(largest)
    _warn_of_unused_sizes(config, captured, graph_mode)
    sizes: list[int] = []
    for size in config.compile_sizes or ():
        sizes += captured if isinstance(size, str) else [size]
    ends = _up_to(max_tokens, [*(config.compile_ranges_endpoints or ()), max_tokens])
    captured = () if graph_mode is CUDAGraphMode.NONE else _up_to(max_tokens, captured)
    return CompilationPlan(
        config,
        mode,
        compile_sizes=_up_to(max_tokens, sizes),
        ranges=tuple(CompileRange(last + 1, end) for last, end in itertools.pairwise((0, *ends))),
        graph_mode=graph_mode if captured else CUDAGraphMode.NONE,
        capture_sizes=captured,
    )


def _warn_of_unused(config: CompilationConfig, mode: CompilationMode) -> None:
    unused = {CompilationMode.NONE: _PER_PIECE + _FOR_INDUCTOR, CompilationMode.VLLM_COMPILE: ()}
    for name in unused.get(mode, _PER_PIECE):
        if getattr(config, name):
            logger.warning("compilation_config: %s has no effect in mode %d", name, mode)


def _warn_of_unused_sizes(
    config: CompilationConfig, captured: Sequence[int], graph_mode: CUDAGraphMode
) -> None:
    is_named = CAPTURE_SIZES in (config.compile_sizes or ())
    if is_named and not captured:
        logger.warning("compilation_config: compile_sizes names %s, which is empty", CAPTURE_SIZES)
    if captured and not is_named and graph_mode is CUDAGraphMode.NONE:
        logger.warning("compilation_config: %s has no effect without CUDA graphs", CAPTURE_SIZES)


def _choose_graph_mode(
    config: CompilationConfig, mode: CompilationMode, has_graphs: bool, offloads: bool
) -> CUDAGraphMode:
    asked = _read_graph_mode(config.cudagraph_mode)
    chosen = asked or CUDAGraphMode.FULL_AND_PIECEWISE
    cause = "only mode 3 has pieces"
    if not has_graphs:
        chosen, cause = CUDAGraphMode.NONE, "this device has no CUDA graphs"
    elif offloads and chosen is not CUDAGraphMode.NONE:
        has_pieces = mode is CompilationMode.VLLM_COMPILE
        chosen = CUDAGraphMode.PIECEWISE if has_pieces else CUDAGraphMode.NONE
        cause = "cpu_offload_gb interrupts a step, so only the pieces of mode 3 can be captured"
    elif "PIECEWISE" in chosen and mode is not CompilationMode.VLLM_COMPILE:
        chosen = CUDAGraphMode.FULL
    if asked not in (None, chosen):
        logger.warning("compilation_config: cudagraph_mode is %s, not %s: %s", chosen, asked, cause)
    return chosen


def _usual_sizes(largest: int) -> tuple[int, ...]:
    steps = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32), largest]
    return _up_to(largest, steps)


def _up_to(largest: int, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted({int(size) for size in sizes if size <= largest}))


def _read_mode(given: int | str | None) -> CompilationMode | None:
    if given is None:
        return None
    for mode in CompilationMode:
        if str(given).upper() in (mode.name, str(mode.value)):
            return mode
    modes = ", ".join(f"{mode.value} ({mode.name})" for mode in CompilationMode)
    raise _refusal(f"mode must be one of {modes}, got {given!r}")


def _read_graph_mode(given: str | None) -> CUDAGraphMode | None:
    if given is None:
        return None
    if given.upper() not in CUDAGraphMode.__members__:
        raise _refusal(f"cudagraph_mode must be one of {', '.join(CUDAGraphMode)}, got {given!r}")
    return CUDAGraphMode[given.upper()]


def _refusal(complaint: str) -> ConfigError:
    return ConfigError(f"compilation_config: {complaint}")
