"""`compilation_config`: how a PyTorch backend compiles and captures a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenmill.config.fields import check_section, read_section


@dataclass(frozen=True, kw_only=True)
class CompilationConfig:
    """Public."""

    mode: int | None = None
    compile_sizes: Sequence[int | str] | None = None
    compile_ranges_endpoints: Sequence[int] | None = None
    cudagraph_mode: str | None = None
    cudagraph_capture_sizes: Sequence[int] | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        check_section(self, "compilation_config")


def read_compilation(
    given: CompilationConfig | Mapping[str, object] | int | None,
) -> CompilationConfig:
    """A bare number is the mode."""
    if isinstance(given, CompilationConfig):
        return given
    values = given if isinstance(given, Mapping) else {"mode": given}
    return read_section(CompilationConfig, "compilation_config", values)
