"""CUDA graphs of whole forward passes, one for each padded shape."""

import bisect
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from tokenmill.backends.batch import Shape
from tokenmill.backends.torch.compilation.graphs import GraphPool
from tokenmill.backends.torch.compilation.model import CompiledProgram, Forward
from tokenmill.backends.torch.cuda.padding import FixedInputs, decoding_shape, mixed_shape
from tokenmill.config.compilation import CompilationPlan
from tokenmill.config.sections import StepLimits


def shapes_to_capture(plan: CompilationPlan, limits: StepLimits) -> list[Shape]:
    """In ascending order."""
    sizes, shapes = plan.capture_sizes, []
    if plan.full_decode:
        enough = bisect.bisect_left(sizes, limits.max_num_seqs) + 1
        shapes += [decoding_shape(size, limits) for size in sizes[:enough]]
    if plan.full_mixed:
        shapes += [mixed_shape(size, limits) for size in sizes if size > 1]
    return sorted(shapes)


class StepGraphs:
    """They share their inputs, their outputs and the memory in between."""

    def __init__(
        self,
        program: CompiledProgram,
        pool: GraphPool,
        shapes: Sequence[Shape],
        inputs: FixedInputs,
    ) -> None:
        self._inputs = inputs
        self._decoding = [shape for shape in shapes if shape.spans == shape.tokens]
        self._mixed = [shape for shape in shapes if shape.spans != shape.tokens]
        self._replays: dict[Shape, Callable[[], None]] = {}
        most = Shape(*map(max, zip(*shapes, strict=True)))
        self._outputs = {
            name: output.new_zeros(most.along(program.outputs[name]), output.shape[1])
            for name, output in program.compiled(inputs.view(shapes[-1])).items()
        }
        # The largest goes first, so that the others fit into the memory that it leaves.
        for shape in reversed(shapes):
            self._replays[shape] = self._capture(program.compiled, pool, shape)

    def fit(self, step: Shape) -> Shape | None:
        """The smallest captured shape that holds a step. None holds patches."""
        if step.patches:
            return None
        shapes = self._decoding if step.spans == step.tokens else self._mixed
        index = bisect.bisect_left(shapes, (step.tokens,))
        return shapes[index] if index < len(shapes) else None

    def replay(self, shape: Shape, tensors: Sequence[Tensor]) -> Mapping[str, Tensor]:
        """The leading rows of each output are the step's, until the next replay."""
        self._inputs.fill(tensors)
        self._replays[shape]()
        return self._outputs

    def _capture(self, forward: Forward, pool: GraphPool, shape: Shape) -> Callable[[], None]:
        batch, outputs = self._inputs.view(shape), self._outputs

        def step() -> None:
            for name, result in forward(batch).items():
                outputs[name][: result.shape[0]].copy_(result)

        step()  # Triton and cuBLAS may load kernels, which they must not do in a capture
        return pool.capture(step)[0]
