"""`run-batch` at ten times the usual file: `python benchmarks/batch_file.py [LINES]`.

The model is a toy, so that all that is measured is the work around it, where a cost that grows
with the file would be. Its cache is small, so that filling it is not taken for growth.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

TOY = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
FLAGS = "--load-format=dummy", "--num-threads=1", "--kv-cache-memory-bytes=8M"
NOTE = "Some text that travels with the request. " * 25


def write_requests(path: Path, count: int) -> None:
    with path.open("w") as file:
        for number in range(count):
            body = {"prompt": f"Request {number}", "max_tokens": 4, "user": NOTE}
            line = {"custom_id": f"request-{number}", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)


def run(folder: Path, source: Path, target: Path) -> tuple[float, float]:
    """The CPU seconds, and the peak of resident megabytes."""
    command = ["-m", "tokenmill", "run-batch", str(folder), "-i", str(source), "-o", str(target)]
    quiet = {**os.environ, "TOKENMILL_LOGGING_LEVEL": "WARNING"}
    process = os.posix_spawn(sys.executable, [sys.executable, *command, *FLAGS], quiet)
    _, status, usage = os.wait4(process, 0)
    if status:
        sys.exit("The run failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main(usual: str = "5000") -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(TOY))
        for count in (1, int(usual), 10 * int(usual)):
            source, target = folder / f"in-{count}", folder / f"out-{count}"
            write_requests(source, count)
            seconds, megabytes = run(folder, source, target)
            with target.open() as records:
                if sum(json.loads(line)["error"] is None for line in records) != count:
                    sys.exit("Not every request was answered")
            checking, _ = run(folder, source, target)
            print(
                f"{count:6} lines, {source.stat().st_size / 1e6:3.0f} MB: {seconds:5.1f} CPU s, "
                f"{megabytes:.0f} MB at the peak; {checking:.1f} s to find it finished"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
