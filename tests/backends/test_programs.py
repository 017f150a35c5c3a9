"""Several programs on the native kernels, and on PyTorch, eager and compiled."""

import pytest

from tests.backends.program_suite import ProgramSuite, with_options
from tests.support.ops import Subject
from tokenmill.backends.torch.platform import TORCH_CPU
from tokenmill.config.compilation import CompilationConfig

TORCH = Subject(TORCH_CPU.load)
COMPILED = with_options(TORCH, compilation=CompilationConfig(mode=3))


class TestPrograms(ProgramSuite):
    @pytest.fixture(
        params=[
            pytest.param(Subject(), id="native"),
            pytest.param(TORCH, id="torch"),
            pytest.param(COMPILED, id="compiled", marks=pytest.mark.slow),
        ]
    )
    def subject(self, request):
        return request.param
