"""A backend's dealings with the tuned tiles and with the check."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import torch

from tokenmill.backends.batch import Shape
from tokenmill.backends.ops import Model
from tokenmill.backends.programs import mode_for, programs_of
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.kernels.matmul.tiles import has_one_tile
from tokenmill.backends.torch.cuda.padding import FixedInputs
from tokenmill.backends.torch.cuda.tuning import check
from tokenmill.backends.torch.cuda.tuning.case import noting_calls
from tokenmill.backends.torch.cuda.tuning.judge import Judge, judges
from tokenmill.backends.torch.cuda.tuning.sampling_cases import sampling_calls
from tokenmill.backends.torch.cuda.tuning.store import Store
from tokenmill.backends.torch.cuda.tuning.tiles import attach, stored
from tokenmill.backends.torch.cuda.tuning.tuner import Tuner
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.tuning import Tuning
from tokenmill.config.sections import BackendConfig, StepLimits
from tokenmill.errors import ConfigError, KernelError

logger = logging.getLogger(__name__)


class Trials:
    """Call `check` and `tune` before the KV cache takes the memory. They replace any cache."""

    def __init__(
        self,
        gpu: Gpu,
        config: BackendConfig,
        ops: TorchOps,
        model: Model[torch.Tensor],
        cache_dtype: torch.dtype,
    ) -> None:
        self._gpu, self._config, self._ops, self._model = gpu, config, ops, model
        self._cache_dtype, self._store, self._is_checked = cache_dtype, Store(gpu), False
        self._read_tiles()

    def check(self, limits: StepLimits, has_graphs: bool) -> None:
        if self._is_checked or not check.is_wanted():
            return
        settings = repr((self._ops.dtype, self._config.deterministic, has_one_tile(), self._tiles))
        try:
            check.check(self._gpu, self._store, self._judges(limits), limits, settings, has_graphs)
        except KernelError as error:
            if not self._tiles:
                raise
            raise KernelError(
                f"{error}. A tile that was tuned for another model may be the cause: tune this "
                f"one, or move {self._store.path} away"
            ) from error
        self._is_checked = True

    def tune(self, limits: StepLimits) -> Tuning:
        tuner = Tuner(self._gpu, self._store, limits, self._config.deterministic)
        attach(self._gpu.place, self._gpu.specs)
        try:
            return tuner.run(self._judges(limits))
        finally:
            self._read_tiles()

    @contextlib.contextmanager
    def announcing(self) -> Iterator[None]:
        """Logs how many of the launches within it are tuned."""
        tiles, is_tuned = self._tiles, {}

        def choose(launch: str, candidates: Sequence[str]) -> int:
            if len(candidates) > 1:
                is_tuned[launch] = tiles.get(launch) in candidates
            return stored(tiles)(launch, candidates)

        attach(self._gpu.place, self._gpu.specs, choose)
        yield
        if tuned := sum(is_tuned.values()):
            path = self._store.path
            logger.info("Tiles are tuned for %d of %d launches, by %s", tuned, len(is_tuned), path)
        elif is_tuned:
            logger.info(
                "Tiles are not tuned for this model, GPU and version. `tokenmill tune` does that"
            )

    def _read_tiles(self) -> None:
        try:
            self._tiles = self._store.read_tiles()
        except ConfigError as error:
            logger.warning("Using the default tiles: %s", error)
            self._tiles = {}
        attach(self._gpu.place, self._gpu.specs, stored(self._tiles))

    def _judges(self, limits: StepLimits) -> list[Judge]:
        """Runs a step of padding. Every rank does, whatever it has stored, as ranks sum in it."""
        ops, shape = self._ops, Shape(tokens=2, spans=1, rows=1)
        ops.allocate_caches(self._model.caches, 1, self._cache_dtype)
        ops.states.allocate(1)
        like = torch.empty(0, dtype=ops.dtype, device=self._gpu.place)
        with noting_calls(lambda: self._gpu.mark()()) as calls:
            for name, program in programs_of(self._model).items():
                batch = FixedInputs(program.inputs, [shape], limits, like).view(shape)
                if (logits := program.forward(batch).get("logits")) is not None:
                    mode = mode_for(name, self._config.logprobs_mode)
                    calls += sampling_calls(self._gpu, logits, mode)
        self._gpu.mark()()
        return judges(calls, ops.dtype, self._config.deterministic)
