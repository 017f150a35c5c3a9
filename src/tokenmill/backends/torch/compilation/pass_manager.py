"""The one pass that Inductor is given, which runs all of ours."""

from collections.abc import Mapping, Sequence

from torch import fx

from tokenmill.backends.torch.compilation.inplace import RestoreInPlace
from tokenmill.backends.torch.compilation.noops import RemoveNoOps
from tokenmill.backends.torch.compilation.passes import InductorPass, digest, source_of
from tokenmill.config.compilation import CompileRange


class PassManager(InductorPass):
    """Users' passes see a graph without no-ops, and run in the order given."""

    def __init__(
        self,
        user_passes: Sequence[InductorPass],
        settings: Mapping[str, object],
        compile_range: CompileRange,
    ) -> None:
        chosen = [each for each in user_passes if each.is_applicable_for_range(compile_range)]
        self._passes = [RemoveNoOps(), *chosen, RestoreInPlace()]
        self._uuid = digest(
            *source_of(PassManager),
            *(each.uuid() for each in self._passes),
            repr(sorted(settings.items())),
            repr(tuple(compile_range)),
        )

    def __call__(self, graph: fx.Graph) -> None:
        for each in self._passes:
            each(graph)
        graph.lint()

    def uuid(self) -> str:
        """The same in every process for the same passes, Inductor settings and range."""
        return self._uuid
