"""A server of the benchmark's own, on loopback."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.errors import TokenmillError

_SECONDS_TO_START = 600
_SECONDS_TO_STOP = 60
_TOY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
}


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def metrics(self) -> Mapping[str, float]:
        """Each sample of `/metrics` by name, summed over its labels."""
        page = httpx.get(f"{self.url}/metrics", timeout=60, trust_env=False, verify=False)
        values: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(page.raise_for_status().text):
            for sample in family.samples:
                values[sample.name.removeprefix("vllm:")] += sample.value
        return dict(values)

    def stop(self) -> int:
        """Its exit status."""
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_STOP)
        self.process.kill()
        return self.process.wait()


@contextlib.contextmanager
def toy_model(**changes: object) -> Iterator[str]:
    """The folder of a two-layer Llama, for `--load-format=dummy`. `changes` edit its config."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_TOY | changes))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder)
        yield folder


@contextlib.contextmanager
def serving(model: str, *flags: str, python: Path | None = None) -> Iterator[Server]:
    command = [str(python or sys.executable), "-m", "tokenmill", "serve", model, "--port=0", *flags]
    environment = {name: text for name, text in os.environ.items() if not name.endswith("_API_KEY")}
    environment["TOKENMILL_LOGGING_LEVEL"] = "INFO"
    with tempfile.NamedTemporaryFile(suffix=".log") as file:
        log, process = Path(file.name), subprocess.Popen(command, stderr=file, env=environment)
        server, deadline = Server("", process, log), time.monotonic() + _SECONDS_TO_START
        try:
            while not (ready := re.search(r"at (http://\S+)/v1 ", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise TokenmillError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Server(ready[1], process, log)
        finally:
            server.stop()
