import pytest

from tests.support.coded import coded
from tokenmill.backends.backend import ACCELERATOR, HOST
from tokenmill.backends.cpu.platform import CpuPlatform
from tokenmill.backends.torch.ascend.platform import AscendPlatform
from tokenmill.backends.torch.cuda.platform import CudaPlatform
from tokenmill.backends.torch.platform import TorchCpuPlatform
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import ConfigError
from tokenmill.worker.memory import check_weights_fit


@pytest.mark.parametrize("name", ["E4M3", "Q2_K"])
def test_codes_count_as_floats_on_a_device_that_does_not_say_it_keeps_them(name):
    tensor, floats = coded(name, 16, 256)

    def check(policy):
        check_weights_fit("m", [tensor], BackendConfig("auto", None, 1), policy, floats.size)

    for platform in (CpuPlatform, TorchCpuPlatform, CudaPlatform, AscendPlatform):
        check(platform.policy)
    for policy in (HOST, ACCELERATOR):
        with pytest.raises(ConfigError, match="m is too large"):
            check(policy)
