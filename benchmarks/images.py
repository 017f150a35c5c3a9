"""The first token about an image, against Transformers: `python -m benchmarks.images`.

Both start from a decoded image, so their times include resizing it. Every turn has a new image.
"""

import statistics
from collections.abc import Callable, Iterator

import cyclopts
import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, Idefics3Processor

from benchmarks.turns import seconds, take_turns
from tokenmill import LLM, SamplingParams
from tokenmill.config.choices import Quantization
from tokenmill.config.machine import Machine

_QUESTIONS = "Describe this image.", "Which colour is the most common, and where is it?"


def main(
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    *,
    dtypes: tuple[str, ...] = ("float32", "bfloat16"),
    quantization: Quantization | None = None,
    size: tuple[int, int] = (1280, 720),
    rounds: int = 3,
) -> None:
    """`model` is a SmolVLM. Transformers runs in each of `dtypes`. `size` is (width, height)."""
    torch.set_num_threads(Machine().num_threads())
    llm, images = LLM(model, quantization=quantization), _images(size)
    shares: list[float] = []

    def ask(image: Image.Image, question: str) -> None:
        content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": question}]
        params = SamplingParams(temperature=0, max_tokens=1)
        llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)

    def ours() -> float:
        image = next(images)
        first = seconds(lambda: ask(image, _QUESTIONS[0]))
        shares.append(seconds(lambda: ask(image, _QUESTIONS[1])) / first)
        return 60 / first

    contenders = {"tokenmill": ours}
    for dtype in dtypes:
        contenders[f"Transformers, {dtype}"] = _transformers(model, dtype, images)
    take_turns(contenders, rounds, "images/min")
    print(f"A second question takes {statistics.median(shares):.1%} of the time of the first")


def _images(size: tuple[int, int]) -> Iterator[Image.Image]:
    random = np.random.default_rng(0)
    while True:
        yield Image.fromarray(random.integers(256, size=(9, 16, 3), dtype=np.uint8)).resize(size)


def _transformers(model: str, dtype: str, images: Iterator[Image.Image]) -> Callable[[], float]:
    processor = Idefics3Processor.from_pretrained(model)
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)

    def ask(image: Image.Image) -> None:
        messages = [{"role": "user", "content": f"<image>{_QUESTIONS[0]}"}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        with torch.inference_mode():
            network(**inputs, logits_to_keep=1).logits.argmax(-1)

    def rate() -> float:
        image = next(images)
        return 60 / seconds(lambda: ask(image))

    return rate


if __name__ == "__main__":
    cyclopts.run(main)
