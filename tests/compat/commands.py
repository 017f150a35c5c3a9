"""The `tokenmill` command and its server, seen from outside."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading

import httpx
from prometheus_client.parser import text_string_to_metric_families

SECONDS = 120
SMALL_ENGINE = "--device", "cpu", "--num-threads", "1", "--kv-cache-memory-bytes", "1M"

# One process prints every page, since starting Python for each would take most of the time.
_PRINT_HELP = """
import contextlib, io, json, runpy, sys
pages = {}
for command in sys.argv[1:]:
    sys.argv[1:] = [*command.split()[1:], "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as page, contextlib.suppress(SystemExit):
        runpy.run_module("tokenmill", run_name="__main__")
    pages[command] = page.getvalue()
print(json.dumps(pages))
"""


def help_pages(commands):
    """The `--help` of commands such as `tokenmill bench serve`, with one row for each flag."""
    env = os.environ | {"COLUMNS": "1000", "PYTHONUTF8": "1", "TTY_COMPATIBLE": "0"}
    argv = [sys.executable, "-c", _PRINT_HELP, *commands]
    return json.loads(subprocess.check_output(argv, env=env, timeout=SECONDS))


def read_flags(page):
    """For each spelling of a flag or a positional argument, the notes such as `default: 256`."""
    flags = {}
    for row in re.findall(r"^│ [ *]*(.*?) *│$", page, re.MULTILINE):
        spellings = re.split(" {2,}", row)[0].split()
        notes = re.findall(r"\[((?:choices|default): .*?|required)\](?= \[|$)", row)
        for place, word in enumerate(spellings):
            if word.startswith("-") or (place == 0 and word.isupper()):
                flags[word] = notes
    return flags


def flag_faults(lines, flags):
    """`lines` are as in `release/flags.txt`, and `flags` is from `read_flags`."""
    faults, pinned = [], set()
    for line in lines:
        spellings, *notes = line.split(" | ")
        for flag in spellings.split():
            pinned.add(flag)
            if flag not in flags:
                faults.append(f"{flag} is gone")
                continue
            before, now = (dict(n.partition(": ")[::2] for n in ns) for ns in (notes, flags[flag]))
            if "default" in before and before["default"] != now.get("default"):
                faults.append(f"the default of {flag} is now {now.get('default')}")
            if "required" in now and "required" not in before:
                faults.append(f"{flag} is now required")
            if "choices" in before and "choices" in now:
                lost = set(before["choices"].split(", ")) - set(now["choices"].split(", "))
                faults += [f"{flag} no longer takes {choice}" for choice in sorted(lost)]
    added = [flag for flag in flags if flag not in pinned and "required" in flags[flag]]
    return faults + [f"the new flag {flag} is required" for flag in added]


def run_batch(folder):
    """Answers `input.jsonl` with the checkpoint `model`, into `output.jsonl`, all in `folder`."""
    files = "model", "-i", "input.jsonl", "-o", "output.jsonl"
    argv = [sys.executable, "-m", "tokenmill", "run-batch", *files, *SMALL_ENGINE]
    env = os.environ | {"TOKENMILL_CPU_ISA": "portable", "XDG_CACHE_HOME": str(folder)}
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr.decode()


@contextlib.contextmanager
def serving(model, folder):
    """A client of a server that has every option on that adds a route or a metric."""
    transfer = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(folder)}}
    speculation = {"method": "ngram", "num_speculative_tokens": 2}
    argv = [sys.executable, "-m", "tokenmill", "serve", model, *SMALL_ENGINE]
    argv += ["--host", "127.0.0.1", "--port", "0", "--served-model-name", "tiny"]
    argv += ["--enable-lora", "--allow-runtime-lora-updating", "--disable-uvicorn-access-log"]
    argv += ["--kv-transfer-config", json.dumps(transfer)]
    argv += ["--speculative-config", json.dumps(speculation)]
    env = os.environ | {"XDG_CACHE_HOME": str(folder), "TOKENMILL_LOGGING_LEVEL": "INFO"}
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as server:
        deadline = threading.Timer(SECONDS, server.kill)
        deadline.start()
        try:
            url = _announced_url(server.stderr)
            with httpx.Client(base_url=url, timeout=SECONDS, trust_env=False) as client:
                yield client
        finally:
            deadline.cancel()
            server.kill()


def _announced_url(log):
    lines = []
    for line in log:
        if url := re.search(r"http://127\.0\.0\.1:\d+", line):
            return url[0]
        lines.append(line)
    raise AssertionError(f"the server did not start:\n{''.join(lines)}")


def read_metrics(client):
    """A line for each series that tokenmill adds: its type, its name and its labels."""
    lines = set()
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for name, labels, *_ in family.samples:
            if name.startswith("vllm:") and not name.endswith(("_created", "_sum", "_count")):
                # Queries select by these labels' values.
                shown = [f"{k}={v}" if k == "finished_reason" else k for k, v in labels.items()]
                lines.add(" ".join([family.type, name, *sorted(shown)]))
    return sorted(lines)
