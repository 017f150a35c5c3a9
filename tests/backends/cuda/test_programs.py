"""Several programs on the CUDA backend, with padding and graphs that derive from their inputs."""

import pytest

from tests.backends.program_suite import ProgramSuite, with_options
from tests.support.cuda import exhaustive, subject
from tokenmill.config.compilation import CompilationConfig

pytestmark = pytest.mark.usefixtures("no_warm_up")
EAGER = subject("float16")
GRAPHS = CompilationConfig(cudagraph_mode="FULL", cudagraph_capture_sizes=[2, 8])


class TestPrograms(ProgramSuite):
    @pytest.fixture(
        params=[
            pytest.param(with_options(EAGER, enforce_eager=False, compilation=GRAPHS), id="graphs"),
            pytest.param(EAGER, id="eager", marks=exhaustive),
        ]
    )
    def subject(self, request):
        return request.param
