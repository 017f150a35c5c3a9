"""How many commands of github.com/vllm-project/recipes get past option checking.

    python benchmarks/recipes.py CHECKOUT

No model is opened, and no port. It counts the commands for a supported model on a CPU or an NVIDIA
GPU: those written out in the guides, and those that the recipes' lists of arguments make up.
"""

import argparse
import contextlib
import io
import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import yaml

from tokenmill.cli.main import main as tokenmill
from tokenmill.config.args import EngineArgs
from tokenmill.config.compilation import read_compilation
from tokenmill.config.speculation import read_speculation
from tokenmill.config.transfer import read_transfer
from tokenmill.server.apis.common.served import check_serving
from tokenmill.server.options import ServerOptions

SUPPORTED_MODEL = re.compile(
    r"Llama-3\.|Qwen2\.5-\d|Qwen3-(\d[\d.]*B|Coder-480B)|Qwen3Guard|translategemma|granite-3"
    r"|Phi-4(?!-multimodal)|LFM2\.5-(1\.2B|\d+M)|MiniCPM5-1B|jina-embeddings-v5-text-small",
    re.IGNORECASE,
)
OTHER_DEVICE = re.compile(r"AMD|ROCm|MI3\d\d|TPU|Trillium|Ironwood|XPU|Intel Arc", re.IGNORECASE)
HARDWARE = ("hopper", "blackwell", "cpu", "xeon6")
"""The errors of commands that need a feature which is still to come. They are counted apart."""

_START = re.compile(r"vllm serve |-m vllm\.entrypoints\.openai\.api_server |vllm/vllm-openai\S* +")
_SHELL_OPERATORS = ("&", "&&", "|", ";", ">", "2>&1")


def written_commands(guide: str, folder: Path) -> Iterator[list[str]]:
    """The arguments of each server that a Markdown page starts, directly or in Docker."""
    headings: list[str] = []
    for index, part in enumerate(guide.split("```")):
        if index % 2 == 0:
            for marks, title in re.findall(r"^(#+) (.*)", part, re.MULTILINE):
                headings[len(marks) - 1 :] = [*[""] * (len(marks) - 1 - len(headings)), title]
            continue
        if OTHER_DEVICE.search(" ".join([*headings[1:], part])):
            continue
        text = re.sub(r"\\\s*\n", " ", part)
        for name, value in re.findall(r"^\s*(?:export )?(\w+)=(\S+)$", text, re.MULTILINE):
            text = re.sub(rf"\$\{{?{name}\b\}}?", value.strip("\"'"), text)
        for line in text.splitlines():
            if starts := list(_START.finditer(line)):
                words = shlex.split(line[starts[-1].end() :], comments=True)
                end = next((at for at, word in enumerate(words) if word in _SHELL_OPERATORS), None)
                yield [str(folder / w) if w.endswith(".yaml") else w for w in words[:end]]


def listed_commands(text: str) -> Iterator[list[str]]:
    """For each variant and kind of hardware: with the default features, then with each other."""
    recipe = yaml.safe_load(text)
    model, features = recipe["model"], recipe.get("features") or {}
    overrides, optional = (
        recipe.get("hardware_overrides") or {},
        recipe.get("opt_in_features") or [],
    )
    usual = [w for name in features if name not in optional for w in features[name].get("args", [])]
    additions: list[list[str]] = [[], *(features[name].get("args", []) for name in optional)]
    for variant in recipe["variants"].values():
        words = [
            variant.get("model_id", model["model_id"]),
            *(model.get("base_args") or []),
            *usual,
        ]
        for hardware in HARDWARE:
            extra = [
                each.get("extra_args") or [] for each in (variant, overrides.get(hardware, {}))
            ]
            for added in additions:
                yield [str(word) for part in (words, *extra, added) for word in part]


def refusal(words: list[str]) -> str | None:
    """The error of `tokenmill serve`, if it has one before it needs the model."""

    def check(args: EngineArgs, options: ServerOptions, *_: object) -> None:
        check_serving(args, options)
        read_compilation(args.compilation_config)
        read_speculation(args.speculative_config)
        if args.kv_transfer_config:
            read_transfer(args.kv_transfer_config)

    with (
        mock.patch("tokenmill.server.process.run.run_server", check),
        mock.patch("tokenmill.cli.serve.claim_port"),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            tokenmill(["serve", *words])
        except SystemExit:
            return errors.getvalue().strip()
    return None


def report(title: str, commands: list[list[str]]) -> None:
    counts = Counter[str]()
    for words in sorted(set(map(tuple, commands))):
        if not SUPPORTED_MODEL.search(" ".join(words)):
            continue
        error = refusal(list(words))
        counts["pass" if error is None else "fail"] += 1
        if error:
            print(f"{shlex.join(words)}\n    {error}")
    share = counts["pass"] / (counts["pass"] + counts["fail"])
    print(f"{title}: {share:.1%} pass ({dict(counts)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    root = parser.parse_args().checkout
    logging.disable(logging.WARNING)
    pages = {path: path.read_text("utf-8") for path in root.glob("*/*.md")}
    recipes = {path: path.read_text("utf-8") for path in root.glob("models/*/*.yaml")}
    pages |= {path: yaml.safe_load(text).get("guide") or "" for path, text in recipes.items()}
    guides = [(text, path.parent) for path, text in pages.items() if SUPPORTED_MODEL.search(text)]
    report("Written out", [words for guide in guides for words in written_commands(*guide)])
    report("Made of lists", [words for text in recipes.values() for words in listed_commands(text)])


if __name__ == "__main__":
    main()
