import torch

from tests.support.ops import LIMITS, NUM_BLOCKS, make_batch
from tokenmill.backends.torch.backend import TorchBackend, as_tensors
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.sections import BackendConfig
from tokenmill.models.decoder import Decoder
from tokenmill.models.registry import describe_model


def test_a_model_traces_as_one_graph(tiny_model):
    backend = TorchBackend(BackendConfig("float32", None, 1))
    model = Decoder(backend.ops, describe_model(open_checkpoint(tiny_model)))
    backend.start(model, LIMITS, NUM_BLOCKS)
    batch = as_tensors(make_batch((0, 0, 5), (1, 0, 3), token_ids=range(8), logit_rows=[4, 7]))
    with torch.inference_mode():
        traced = torch.compile(model.forward, fullgraph=True, backend="aot_eager")(batch)
        torch.testing.assert_close(traced, model.forward(batch))
