"""Writes `release/`. It is run against the release 2f71b65, never against later source.

From the repository's root, on a CPU with AVX2, with a Python that has that release installed:

    python -m tests.compat.generate
"""

import ast
import importlib
import inspect
import json
import re
import shutil
import tempfile
from pathlib import Path

from tests.compat import commands, names, stored
from tests.compat.checkpoint import write_checkpoint
from tests.compat.stored import RELEASE

WHOLE = None
PUBLIC = {
    "": WHOLE,
    "errors": WHOLE,
    "inputs": WHOLE,
    "outputs": WHOLE,
    "sampling_params": WHOLE,
    "pooling_params": WHOLE,
    "lora.request": WHOLE,
    "frontend.outputs": WHOLE,
    "frontend.tokenizer": "Tokenizer",
    "frontend.preparation": "PreparedRequest",
    "frontend.admission": "Places",
    "config.compilation": "CompileRange",
    "config.sections": "AdapterLimits BLOCK_SIZE BackendConfig StepLimits",
    "checkpoints": "Checkpoint QuantizedMatrix StoredTensor open_checkpoint",
    "models": WHOLE,
    "backends.backend": WHOLE,
    "backends.batch": WHOLE,
    "backends.group": "Group",
    "backends.ops": WHOLE,
    "backends.specs": WHOLE,
    "backends.torch.ascend.platform": "ASCEND",
    "backends.torch.backend": "Device TorchBackend",
    "backends.torch.compilation.passes": "InductorPass",
    "backends.torch.kernels": "Attention Experts Kernels Norm",
    "backends.torch.weights": "Matrix",
    "messages.adapter": "Adapter Delta",
    "messages.transfer": WHOLE,
    "connectors.connector": WHOLE,
    "connectors.interface": WHOLE,
    "connectors.store": WHOLE,
}
PARTLY_PUBLIC = {
    "PreparedRequest": ["PreparedRequest has params prompt prompt_token_ids request_id"],
    "Places": ["Places.__enter__()", "Places.__exit__(failure, /, *_)"],
    "Checkpoint": ["Checkpoint has tensors"],
    "AdapterLimits": ["AdapterLimits has max_rank num_slots"],
}
"""Classes of which only this much is promised."""
UNPINNED_CONSTRUCTORS = "Tokenizer", "Weights", "InductorPass", "ForwardBatch"
"""Other packages do not call these, except `ForwardBatch`, which a test calls in every way."""
ROUTE_ARGUMENTS = {"{name}": "main.js", "{model:path}": "tiny"}


def public_names():
    known = {}
    for path, listed in PUBLIC.items():
        module = importlib.import_module(f"tokenmill.{path}".rstrip("."))
        found = listed.split() if listed else _defined_in(module)
        lines = [line for name in found for line in _lines(module, name, known)]
        yield module.__name__, lines


def _defined_in(module):
    """With base classes before their subclasses."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__, key=lambda name: _depth(getattr(module, name)))
    found = []
    for node in ast.parse(inspect.getsource(module)).body:
        match node:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                found.append(name)
            case ast.Assign([ast.Name(name)]) if name not in ("T", "T_co"):
                found.append(name)
    return [name for name in found if not name.startswith("_")]


def _depth(value):
    return len(value.__mro__) if inspect.isclass(value) else 0


def _lines(module, name, known):
    value = getattr(module, name)
    if inspect.ismodule(value):
        for member in _defined_in(value):
            yield from (f"{name}.{line}" for line in names.describe(value, member, {}))
        return
    lines = PARTLY_PUBLIC.get(name) or list(names.describe(module, name, known))
    yield from lines[1:] if name in UNPINNED_CONSTRUCTORS else lines


def flags(*names):
    for command, page in commands.help_pages(names).items():
        rows = {}
        for flag, notes in commands.read_flags(page).items():
            rows.setdefault(id(notes), ([], notes))[0].append(flag)
        yield command, [" | ".join([" ".join(row), *notes]) for row, notes in rows.values()]
        listed = re.search("Commands(.*?)╰", page, re.DOTALL)
        if listed:
            below = re.findall(r"^│ ([a-z][\w-]*)", listed[1], re.MULTILINE)
            yield from flags(*(f"{command} {name}" for name in below))


def routes():
    """From the release's internals, since its OpenAPI document leaves some routes out."""
    from tokenmill.server import app

    yield "GET /openapi.json"
    for module in filter(inspect.ismodule, vars(app).values()):
        for route in module.router.routes:
            path = re.sub("{.*}", lambda match: ROUTE_ARGUMENTS[match[0]], route.path)
            yield from (f"{method} {path}" for method in sorted(route.methods))


def write_sections(name, sections):
    parts = ["\n".join([f"[{heading}]", *lines]) for heading, lines in sections]
    (RELEASE / name).write_text("\n\n".join(parts) + "\n")


def write_replies(model):
    jobs = [("avx2", name) for name in stored.FORMATS]
    jobs += [("portable", name, RELEASE / "kv" / name, "kv_producer") for name in stored.KV_FORMATS]
    answers = zip(jobs, stored.replies(model, jobs), strict=True)
    write_sections("replies.txt", [(" ".join(job[:2]), tokens) for job, (_, tokens) in answers])


def write_batch(folder):
    (folder / "input.jsonl").write_text(stored.batch_input())
    commands.run_batch(folder)
    *finished, cut, last = (folder / "output.jsonl").read_bytes().splitlines(keepends=True)
    (RELEASE / "batch-output.jsonl").write_bytes(b"".join(finished) + cut[: len(cut) // 2])
    rest = [json.loads(line)["response"]["body"]["choices"][0]["text"] for line in (cut, last)]
    (RELEASE / "batch-rest.json").write_text(json.dumps(rest) + "\n")


def main():
    shutil.rmtree(RELEASE, ignore_errors=True)
    RELEASE.mkdir()
    write_sections("names.txt", public_names())
    write_sections("flags.txt", flags("tokenmill"))
    with tempfile.TemporaryDirectory() as scratch:
        model = write_checkpoint(Path(scratch, "model"))
        with commands.serving(model, scratch) as client:
            metrics = commands.read_metrics(client)
        write_sections("server.txt", [("routes", sorted(routes())), ("metrics", metrics)])
        write_replies(model)
        write_batch(Path(scratch))


if __name__ == "__main__":
    main()
