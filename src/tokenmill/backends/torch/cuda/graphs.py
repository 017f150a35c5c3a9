"""CUDA graphs of whole forward passes, one for each padded shape."""

import bisect
from collections.abc import Callable, Sequence

from torch import Tensor

from tokenmill.backends.torch.compilation.graphs import GraphPool
from tokenmill.backends.torch.compilation.model import Forward
from tokenmill.backends.torch.cuda.padding import FixedInputs, Shape
from tokenmill.config.compilation import CompilationPlan
from tokenmill.config.sections import StepLimits


def shapes_to_capture(plan: CompilationPlan, limits: StepLimits) -> list[Shape]:
    """In ascending order."""
    sizes, shapes = plan.capture_sizes, []
    if plan.full_decode:
        enough = bisect.bisect_left(sizes, limits.max_num_seqs) + 1
        shapes += [Shape.decoding(size, limits) for size in sizes[:enough]]
    if plan.full_mixed:
        shapes += [Shape.mixed(size, limits) for size in sizes if size > 1]
    return sorted(shapes)


class StepGraphs:
    """They share their inputs, their output and the memory in between."""

    def __init__(
        self, forward: Forward, pool: GraphPool, shapes: Sequence[Shape], inputs: FixedInputs
    ) -> None:
        self._inputs = inputs
        self._decoding = [shape for shape in shapes if shape.spans == shape.tokens]
        self._mixed = [shape for shape in shapes if shape.spans != shape.tokens]
        self._replays: dict[Shape, Callable[[], None]] = {}
        # The largest goes first, so that the others fit into the memory that it leaves. Its output
        # has the most rows too, whether these are tokens or logit rows.
        self._output = forward(*inputs.view(shapes[-1])).clone()
        for shape in reversed(shapes):
            self._replays[shape] = self._capture(forward, pool, shape)

    def fit(self, step: Shape) -> Shape | None:
        """The smallest captured shape that holds a step."""
        shapes = self._decoding if step.spans == step.tokens else self._mixed
        index = bisect.bisect_left(shapes, (step.tokens,))
        return shapes[index] if index < len(shapes) else None

    def replay(self, shape: Shape, fields: Tensor, tables: Tensor, hidden: Tensor | None) -> Tensor:
        """The leading rows of the result are the step's, until the next replay."""
        self._inputs.fill(fields, tables, hidden)
        self._replays[shape]()
        return self._output

    def _capture(self, forward: Forward, pool: GraphPool, shape: Shape) -> Callable[[], None]:
        batch, hidden = self._inputs.view(shape)
        output = self._output

        def step() -> None:
            result = forward(batch, hidden)
            output[: result.shape[0]].copy_(result)

        step()  # Triton and cuBLAS may load kernels, which they must not do in a capture
        return pool.capture(step)[0]
