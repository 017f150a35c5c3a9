"""A tiny SmolVLM, and requests with images straight to an engine."""

import contextlib
import hashlib
import itertools
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.models import TINY_LLAMA, llama_tensors
from tokenmill.config.args import EngineArgs
from tokenmill.engine.options import checkpoint_options
from tokenmill.engine.startup import start_model
from tokenmill.messages.media import PlacedMedia
from tokenmill.messages.request import EngineRequest, Sampling
from tokenmill.models.registry import image_processor, open_supported

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
}
_ids = itertools.count()


def picture(width=90, height=60, seed=0):
    """Smooth blobs of colour, so that resizing leaves much of them."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def siglip_tensors(config, prefix, seed=0):
    rng, width = np.random.default_rng(seed), config["hidden_size"]
    size, inner = config["patch_size"], config["intermediate_size"]
    shapes = {"embeddings.patch_embedding": (width, 3, size, size), "post_layernorm": (width,)}
    for index in range(config["num_hidden_layers"]):
        layer = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
        layer |= {"layer_norm1": (width,), "layer_norm2": (width,)}
        layer |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
        shapes |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    positions = (config["image_size"] // size) ** 2
    tensors = {"embeddings.position_embedding.weight": rng.normal(0, 0.5, (positions, width))}
    for name, shape in shapes.items():
        matrix = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        tensors[f"{name}.weight"] = matrix if shape[1:] else rng.uniform(0.5, 1.5, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    return {f"{prefix}.{name}": value.astype(ml_dtypes.bfloat16) for name, value in tensors.items()}


def write_smolvlm(folder: Path, seed=0, *, bytes_only=False) -> str:
    """An image is up to 3 by 3 tiles, of 9 tokens each.

    It has the real tokenizer and template or, without the network, a tokenizer of bytes.
    """
    text = TINY_LLAMA | {"vocab_size": 320 if bytes_only else 49280, "tie_word_embeddings": False}
    tensors = {
        name.replace("model.", "model.text_model."): value
        for name, value in llama_tensors(text, seed).items()
    }
    tensors |= siglip_tensors(_VISION, "model.vision_model", seed)
    connector = np.random.default_rng(seed).normal(0, 0.03, (64, 128)).astype(ml_dtypes.bfloat16)
    tensors["model.connector.modality_projection.proj.weight"] = connector
    files = {
        "config.json": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "image_token_id": 256 if bytes_only else 49190,
            "scale_factor": 2,
            "text_config": text,
            "vision_config": _VISION,
        },
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "max_image_size": {"longest_edge": 48},
            "size": {"longest_edge": 144},
        },
        "processor_config.json": {"image_seq_len": 9, "processor_class": "Idefics3Processor"},
        "generation_config.json": {"eos_token_id": 2 if bytes_only else 49279},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if bytes_only:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: id_ for id_, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        return str(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copyfile(hf_hub_download(SMOLVLM, name), folder / name)
    return str(folder)


class ImageEngine(contextlib.AbstractContextManager):
    def __init__(self, model, **options):
        defaults = {"num_threads": 1, "max_model_len": 2048, "kv_cache_memory_bytes": 1 << 27}
        args = EngineArgs(str(model), **(defaults | options))
        checkpoint = open_supported(args.model, None, args.load_format, checkpoint_options(args))
        self.engine, spec = start_model(args, checkpoint)
        self.tokenizer = checkpoint.text.tokenizer
        self.processor = image_processor(checkpoint, spec)

    def __exit__(self, *error):
        self.engine.close()

    def request(self, text, *images, **fields):
        """`text` has a `{}` for each image."""
        done = [self.processor.process(i, hashlib.sha256(i.tobytes()).digest()) for i in images]
        ids = self.tokenizer.encode(text.format(*(each.text for each in done))).ids
        media, end = [], 0
        for piece in (piece for each in done for piece in each.pieces):
            media.append(PlacedMedia(ids.index(self.processor.placeholder_id, end), piece))
            end = media[-1].end
        defaults = {"max_tokens": 6, "logprobs": 0, "sampling": Sampling(temperature=0)}
        return EngineRequest(next(_ids), tuple(ids), media=tuple(media), **(defaults | fields))

    def run(self, *requests):
        """Each one's outputs."""
        outputs, unfinished = {request.id: [] for request in requests}, len(requests)
        for request in requests:
            self.engine.add(request)
        while unfinished:
            for output in self.engine.step():
                outputs[output.request_id].append(output)
                unfinished -= output.finish_reason is not None
        return list(outputs.values())


def scores_of(outputs):
    """(token, logprob) for the scored prompt, and then the reply."""
    scores = [score for output in outputs for score in (*output.prompt_scores, *output.scores)]
    return [(score.token_id, score.logprob) for score in scores]


def reference_logprobs(model, inputs, reply):
    """Transformers' for every token after the first, of a processor's `inputs` and the reply."""
    import torch

    ids = torch.cat([inputs["input_ids"], torch.tensor([reply], dtype=torch.long)], dim=1)
    given = {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name in {"token_type_ids", "mm_token_type_ids"} & given.keys():
        given[name] = torch.nn.functional.pad(given[name], (0, len(reply)))
    with torch.no_grad():
        logprobs = model(**given).logits[0, :-1].float().log_softmax(dim=-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0].numpy()
