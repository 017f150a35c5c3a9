"""The check of a first start: each op that the model calls, against its reference."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from tokenmill.backends.torch.compilation.graphs import GraphPool
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.tuning.case import Case, Trial
from tokenmill.backends.torch.cuda.tuning.judge import Judge
from tokenmill.backends.torch.cuda.tuning.poison import with_poisoned_memory
from tokenmill.backends.torch.cuda.tuning.store import Store
from tokenmill.backends.torch.cuda.tuning.tiles import buckets, ragged
from tokenmill.config.sections import StepLimits
from tokenmill.errors import KernelError

logger = logging.getLogger(__name__)

SKIP = "TOKENMILL_SKIP_KERNEL_CHECK"
_MOST_ROWS = 4096
_REPLAYED_ROWS = 3


def is_wanted() -> bool:
    return os.environ.get(SKIP) != "1"


def check(
    gpu: Gpu,
    store: Store,
    judges: Sequence[Judge],
    limits: StepLimits,
    settings: str,
    has_graphs: bool,
) -> None:
    """Of the ops that have not passed under these `settings`. Raises `KernelError`."""

    def key(judge: Judge) -> str:
        sizes = _sizes(judge, limits), limits.max_num_seqs, min(limits.max_model_len, _MOST_ROWS)
        return repr((judge.signature, sizes, settings, has_graphs))

    if not (new := [judge for judge in judges if not store.has_passed(key(judge))]):
        return
    logger.info("Checking %d ops against the reference, as they are new to %s", len(new), gpu.name)
    began, checker = time.monotonic(), _Checker(gpu, limits, has_graphs)
    for judge in new:
        checker.run(judge)
    logger.info("They passed, in %.1f s with their compilation", time.monotonic() - began)
    try:
        for judge in new:
            store.add_pass(key(judge))
    except OSError as error:
        logger.warning("Every start will repeat the check, as it cannot be recorded: %s", error)


def _sizes(judge: Judge, limits: StepLimits) -> list[int]:
    """One in each bucket of rows, the largest first."""
    most = min(judge.most_rows(limits), _MOST_ROWS)
    return [min(ragged(bucket), most) for bucket in buckets(most)]


class _Checker:
    def __init__(self, gpu: Gpu, limits: StepLimits, has_graphs: bool) -> None:
        self._gpu, self._limits = gpu, limits
        self._pool = gpu.graph_pool() if has_graphs else None
        self._replays: list[Callable[[], None]] = []
        """A pool ends with its last graph."""

    def run(self, judge: Judge) -> None:
        sizes = _sizes(judge, self._limits)
        try:
            for rows in sizes:
                self._try(judge, rows, None)
            if self._pool is not None:
                self._try(judge, min(_REPLAYED_ROWS, sizes[0]), self._pool)
        except (torch.OutOfMemoryError, KernelError):
            raise
        except Exception as error:  # Of the cases' inputs or their reference, not of the kernel.
            raise KernelError(
                f"the kernel `{judge.call.name}` cannot be checked on {self._gpu.name}: "
                f"{type(error).__name__}: {error}. {_advice(judge)}"
            ) from error

    def _try(self, judge: Judge, rows: int, pool: GraphPool | None) -> None:
        scene = [f"{rows} row{'s' * (rows > 1)}", *["replayed from a graph"] * (pool is not None)]
        for case in judge.call.cases(Trial(rows, self._gpu.place, self._limits)):
            if pool is not None and not case.is_captured:
                continue
            try:
                if pool is None:
                    actual = with_poisoned_memory(case.launch)
                else:
                    replay, actual = pool.capture(partial(with_poisoned_memory, case.launch))
                    self._replays.append(replay)
                    replay()
                self._gpu.mark()()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton and CUDA have errors of many types.
                raise self._error(judge, case, scene, f"{type(error).__name__}: {error}") from error
            if fault := judge.fault(case, actual, case.reference()):
                raise self._error(judge, case, scene, fault)

    def _error(self, judge: Judge, case: Case, scene: Sequence[str], fault: str) -> KernelError:
        return KernelError(
            f"the kernel `{judge.call.name}` fails its check on {self._gpu.name} "
            f"({', '.join(filter(None, [case.label, *scene]))}): {fault}. {_advice(judge)}"
        )


def _advice(judge: Judge) -> str:
    return (
        f"The call was {judge.signature}. Please report this, with the output of `tokenmill "
        f"collect-env`. {SKIP}=1 starts without the check, but replies may then be wrong"
    )
