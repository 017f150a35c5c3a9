"""Inductor, with our passes and our cache."""

import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch._inductor
from torch import fx
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.runtime.cache_dir_utils import cache_dir, temporary_cache_dir
from torch._inductor.standalone_compile import CompiledArtifact

import tokenmill.backends.torch
from tokenmill.backends.torch.compilation.graphs import Compiled
from tokenmill.backends.torch.compilation.pass_manager import PassManager
from tokenmill.backends.torch.compilation.passes import digest, load_pass
from tokenmill.backends.torch.compilation.store import Store
from tokenmill.backends.torch.compilation.tracing import Example
from tokenmill.config.compilation import CompilationConfig, CompileRange
from tokenmill.errors import ConfigError

logger = logging.getLogger(__name__)

_OUR_HOOK = "post_grad_custom_post_pass"


class Inductor:
    def __init__(self, config: CompilationConfig, device: torch.device) -> None:
        self._settings = dict(config.inductor_compile_config or {})
        passes = dict(config.inductor_passes or {})
        if (hook := self._settings.pop(_OUR_HOOK, None)) is not None:
            passes[_OUR_HOOK] = hook
        for name in sorted(self._settings.keys() - set(torch._inductor.list_options())):
            raise ConfigError(f"compilation_config: Inductor has no setting {name!r}")
        self._passes = [load_pass(name, given) for name, given in passes.items()]
        self._device = device
        self._store = Store(config.cache_dir)
        # Compiled code may go back to its files, so they last as long as this object.
        self._scratch = tempfile.TemporaryDirectory(prefix="tokenmill-", dir=cache_dir())
        self.num_compiled = 0
        self.num_loaded = 0

    def compile_piece(
        self, graph: fx.GraphModule, examples: Sequence[Example], counts: CompileRange, name: str
    ) -> Compiled:
        manager = PassManager(self._passes, self._settings, counts)
        with torch._inductor.config.patch(self._settings):
            key = digest(name, manager.uuid(), _toolchain(self._device))
            with self._workshop() as artifact:
                loaded = self._store.load(key, artifact.parent, lambda: _load(artifact))
            if loaded is not None:
                self.num_loaded += 1
                return loaded
            logger.info("Compiling a piece of the model for %d to %d tokens", *counts)
            with self._workshop() as artifact:
                compiled = _compile(graph, examples, manager)
                self._save(key, compiled, artifact)
        self.num_compiled += 1
        return compiled

    def compile_whole(
        self, counts: CompileRange, graph: fx.GraphModule, examples: Sequence[Example]
    ) -> Compiled:
        """As `torch.compile` does, with Inductor's own cache."""
        settings = self._settings | {_OUR_HOOK: PassManager(self._passes, self._settings, counts)}
        with _cache_in(self._store.folder / "inductor"):
            compiled: Compiled = torch._inductor.compile(graph, list(examples), settings)
        self.num_compiled += 1
        return compiled

    @contextlib.contextmanager
    def _workshop(self) -> Iterator[Path]:
        """An empty folder for all that Inductor builds, and in it the path for its artifact."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        with _cache_in(folder):
            yield folder / "artifact"

    def _save(self, key: str, compiled: CompiledArtifact, artifact: Path) -> None:
        try:
            compiled.save(path=str(artifact))
        except (RuntimeError, AssertionError) as error:  # as when Inductor's caches are turned off
            logger.warning("A compiled piece cannot be cached: %s", error)
        else:
            # The artifact holds C++ only as source, which loading would compile again.
            self._store.save(key, artifact.parent, [artifact, *artifact.parent.rglob("*.so")])


def _compile(
    graph: fx.GraphModule, examples: Sequence[Example], manager: PassManager
) -> CompiledArtifact:
    fake_mode = detect_fake_mode(examples)
    with tracing(TracingContext(fake_mode) if fake_mode else None):
        return torch._inductor.standalone_compile(
            graph,
            list(examples),
            dynamic_shapes="from_tracing_context" if fake_mode else "from_example_inputs",
            options={"config_patches": {_OUR_HOOK: manager}},
        )


def _load(artifact: Path) -> Compiled:
    return CompiledArtifact.load(path=str(artifact))


@contextlib.contextmanager
def _cache_in(folder: Path) -> Iterator[None]:
    """Inductor also points Triton's cache there, and would leave it so."""
    before = os.environ.get("TRITON_CACHE_DIR")
    try:
        with temporary_cache_dir(str(folder)):
            yield
    finally:
        if before is None:
            os.environ.pop("TRITON_CACHE_DIR", None)


def _toolchain(device: torch.device) -> str:
    """All that shapes the code, beside the graph and the config."""
    if device.type == "cuda":
        import triton

        target = f"{torch.cuda.get_device_name(device)}, Triton {triton.__version__}"
    else:
        target = f"{pick_vec_isa()}, {torch.get_num_threads()} threads"
    return f"{torch.__version__} {torch.version.git_version}, {target}, {_source()}"


@functools.cache
def _source() -> str:
    """The graph shows what was traced, but not the kernels that its ops call."""
    files = Path(tokenmill.backends.torch.__file__).parent.rglob("*.py")
    return digest(*(file.read_text(encoding="utf-8") for file in sorted(files)))
