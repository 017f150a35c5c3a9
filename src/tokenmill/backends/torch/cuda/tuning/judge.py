"""Whether the results of an op's cases are right."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.torch.cuda.kernels.matmul.tiles import ONE_TILE, has_one_tile
from tokenmill.backends.torch.cuda.tuning.case import Call, Case, Results
from tokenmill.backends.torch.kernels import Kernels
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import StepLimits

_TOLERANCES = {torch.bfloat16: 2**-4, torch.float16: 2**-7, torch.float32: 2**-9}
"""For bfloat16, about three times a right kernel's error with trained weights, and half of what a
lost tensor core instruction costs. The last allows for a reference that uses TF32."""
_USUAL_COLUMNS = 0.9
"""At least this share of a result's columns are taken to be no outliers."""
_PLACES = {"group", "offset"}
"""Fields that only say where a layer's memory lies."""
_MATMULS = {
    "product",
    "lookup_product",
    "gated_product",
    "product_norm_gated",
    "mixture",
}
_CHUNK = 1 << 22
"""Numbers that are compared at a time."""


class Judge:
    """Of one op. It remembers the first results that pass, so the largest case should go first."""

    def __init__(self, call: Call, dtype: torch.dtype, invariant: bool) -> None:
        self.call = call
        self.signature = call.name + _describe_fields(call.arguments)
        """Equal for calls that launch the same kernels, such as those of all layers."""
        self._tolerance, self._invariant = _TOLERANCES[dtype], invariant
        self._means: dict[str, float] = {}
        """Of each result when it was first seen, as a row of a few numbers may all be near zero."""
        self._peaks: dict[str, Tensor] = {}
        """Of each result: the most that each column has been, in units of its row's mean."""
        self._shared: Tensor | None = None

    def most_rows(self, limits: StepLimits) -> int:
        """Calls are noted in a step of two tokens, of which one gets logits."""
        first = next(value for value in self.call.arguments.values() if isinstance(value, Tensor))
        return limits.max_logit_rows if len(first) == 1 else limits.max_rows

    def fault(self, case: Case, actual: Results, expected: Results) -> str | None:
        """What is wrong, if anything."""
        ours, theirs = _named(case, actual), _named(case, expected)
        for name, right in theirs.items():
            if fault := self._compare(name, ours[name], right, case.tolerance or self._tolerance):
                return fault
        if not self._invariant or not case.shared_rows:
            return None
        shared = tensors(actual)[0][: case.shared_rows]
        if self._shared is None:
            self._shared = shared.clone()
        count = min(len(shared), len(self._shared))
        if same_bits([shared[:count]], [self._shared[:count]]):
            return None
        cure = f" (try {ONE_TILE}=1)" if self.call.name in _MATMULS and not has_one_tile() else ""
        return f"a row has other bits than in a batch of another size{cure}"

    def _compare(self, name: str, actual: Tensor, expected: Tensor, bound: float) -> str | None:
        if actual.shape != expected.shape:
            return f"{name} has the shape {list(actual.shape)}, not {list(expected.shape)}"
        if not expected.is_floating_point():
            return None if torch.equal(actual, expected) else f"{name}: not the reference's"
        chunks = -(-expected.numel() // _CHUNK)
        worst = 0.0
        for ours, theirs in zip(
            *(x.flatten(0, -2).chunk(chunks) for x in (actual, expected)), strict=True
        ):
            # What the reference leaves unwritten, or lets overflow, says nothing.
            known, theirs = theirs.isfinite(), theirs.float().nan_to_num(0, 0, 0)
            errors = (ours.float() - theirs).abs().nan_to_num(torch.inf, torch.inf).where(known, 0)
            worst = max(worst, float((errors / self._sizes(name, theirs.abs())).max()))
        if worst <= bound:
            return None
        if worst == torch.inf:
            return f"{name} is not finite"
        return f"{name} is off by {worst:.1%} of its size, where {bound:.1%} is allowed"

    def _sizes(self, name: str, right: Tensor) -> Tensor:
        """The measure of each number's error: how large its column gets, in a row like its own.

        A number that is near zero by chance still has the roundings of its usual size. Trained
        weights make a few columns dwarf the others, so the row's largest number would be too small
        a measure for those, and would hide faults in the rest.
        """
        least = self._means.setdefault(name, float(right.mean()) + 1e-30)
        means = right.mean(dim=1, keepdim=True).clamp(min=1e-30)
        peaks = (right / means).amax(dim=0)
        peaks = self._peaks[name] = peaks.maximum(self._peaks.get(name, peaks))
        # A few rows do not show how large each column gets, so none counts as smaller than most.
        usual = peaks.sort().values[int(_USUAL_COLUMNS * len(peaks))]
        return (means * peaks.maximum(usual)).clamp(min=least)


def judges(calls: Iterable[Call], dtype: torch.dtype, invariant: bool) -> list[Judge]:
    """One for each kind of call, in the order in which the kinds first occur."""
    every = (Judge(call, dtype, invariant) for call in calls)
    return list({judge.signature: judge for judge in every}.values())


def tensors(results: Results) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [r for r in results if r is not None]


def same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    def as_bytes(x: Tensor) -> Tensor:
        return x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return all(map(torch.equal, map(as_bytes, first), map(as_bytes, second)))


def _named(case: Case, results: Results) -> Mapping[str, Tensor]:
    found = tensors(results)
    if case.read:
        return case.read(found)
    return {f"its output {i + 1}" if i else "its output": x for i, x in enumerate(found)}


def _describe(value: object) -> str:
    """Empty for what selects no kernel."""
    if value is None or isinstance(value, Kernels | ForwardBatch | StoredTensor):
        return ""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if dataclasses.is_dataclass(value):
        return _describe_fields({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _describe_fields(dict(zip(value._fields, value, strict=True)))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    return repr(value)


def _describe_fields(fields: Mapping[str, object]) -> str:
    texts = {name: _describe(value) for name, value in fields.items() if name not in _PLACES}
    return f"({', '.join(f'{name}={text}' for name, text in texts.items() if text)})"
