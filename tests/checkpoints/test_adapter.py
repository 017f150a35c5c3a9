import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.small_models import write_json
from tokenmill.checkpoints import open_adapter
from tokenmill.errors import CheckpointError


def test_an_adapter_that_is_overwritten_never_kills_its_reader(tmp_path):
    write_json(tmp_path / "adapter_config.json", {})
    save_file({"large": np.ones((512, 512), np.float32)}, tmp_path / "adapter_model.safetensors")
    tensor = open_adapter(str(tmp_path)).tensors["large"]
    values = tensor.read()
    os.truncate(tmp_path / "adapter_model.safetensors", 0)
    assert values.sum() == 512 * 512
    with pytest.raises(CheckpointError, match="cut short"):
        tensor.read()
