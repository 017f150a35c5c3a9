"""Tells from two hub names whether an adapter was trained on the model that is served.

Names are all there is to go by when the shapes fit. A local path is never refused.
"""

import logging
import os
import re

from tokenmill.errors import CheckpointError

_log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/(\w[\w.-]*)(:.*)?")
_PACKAGING = re.compile(
    r"\b(awq|gptq|gguf|bnb|mlx|hf|meta|unsloth|quantized|dynamic|\d+bit|(fp|bf|int)\d+|w\d+a\d+)\b"
)


def check_base_model(trained_on: str, served: str) -> None:
    """Quantized copies pass. A name that extends the other, as `-Instruct` does, warns."""
    theirs, ours = _words(trained_on), _words(served)
    if not theirs or not ours or theirs == ours:
        return
    if not (theirs < ours or ours < theirs):
        raise CheckpointError(
            f"It is for another base model: {trained_on}, not {served}. To use it all the same, "
            "set base_model_name_or_path to null in its adapter_config.json."
        )
    _log.warning("An adapter that was trained on %s runs on %s", trained_on, served)


def _words(name: str) -> set[str]:
    match = _HUB_NAME.fullmatch(name)
    if match is None or os.path.exists(name):  # noqa: PTH110 (pathlib's raises on a long name)
        return set()
    model = _PACKAGING.sub("", match[1].lower().replace("_", "-"))
    return set(re.findall(r"[a-z]+|\d+(?:\.\d+)?", model))
