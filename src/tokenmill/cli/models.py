"""`tokenmill models`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated

from cyclopts import App, Parameter

from tokenmill.checkpoints.hubs import huggingface
from tokenmill.checkpoints.hubs.cached import list_cached, plan_removal
from tokenmill.checkpoints.locate import local_path, open_source, split_quant
from tokenmill.config.args import EngineArgs
from tokenmill.config.checkpoint import HubAccess
from tokenmill.config.choices import KVCacheDtype
from tokenmill.engine.footprint import Footprint, OutlinedModel
from tokenmill.engine.options import checkpoint_options, hub_access, with_media_of
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.models.spec import Borrowed
from tokenmill.worker.memory import in_words

app = App(name="models", help="List, download and remove models, and see whether one fits.")

_Model = Annotated[str, Parameter(help="Such as `owner/model` or `owner/model-GGUF:Q4_K_M`.")]
_Revision = Annotated[str | None, Parameter(help="A branch, tag or commit.")]
_Cache = Annotated[str | None, Parameter(help="A folder in place of the Hugging Face cache.")]


@app.command(name="list")
def list_models(*, download_dir: _Cache = None) -> None:
    """The models in the Hugging Face cache."""
    access = _access(download_dir)
    if models := list_cached(access):
        rows = [(m.name, in_words(m.size), m.last_used, m.note) for m in models]
        _print_table([("Model", "Size", "Last used", ""), *rows], "<><<")
    else:
        cache = huggingface.hub_cache(access)
        print(f"{cache} has no models. `tokenmill models pull MODEL` fetches one.")


@app.command
def pull(
    model: _Model,
    *,
    revision: _Revision = None,
    download_dir: _Cache = None,
    mmproj: str | None = None,
    language_model_only: bool = False,
) -> None:
    """Download the files that loading a model needs, or bring them up to date.

    Args:
        mmproj: Which of a GGUF repository's mmproj files to take, such as `Q8_0`.
        language_model_only: Take no mmproj file.
    """
    args = EngineArgs(
        model,
        revision=revision,
        download_dir=download_dir,
        mmproj=mmproj,
        language_model_only=language_model_only,
    )
    options, place, branch = checkpoint_options(args), split_quant(model)[0], revision or "main"
    if local_path(place):
        raise CheckpointError(f"{place} is on this machine, so there is nothing to download.")
    source = open_source(place, revision, options.hub, f"The model {model!r}", records=False)
    if is_on_hub := isinstance(source, huggingface.Snapshot):
        commit = huggingface.latest_snapshot(place, branch, options.hub).commit
        args = dataclasses.replace(args, revision=commit)
    # This refuses what cannot run, before any weights are fetched.
    options = checkpoint_options(with_media_of(OutlinedModel.open(args).outline.checkpoint, args))
    checkpoint = open_supported(model, args.revision, "auto", options, args.model_impl)
    describe_model(checkpoint, args.runner, args.model_impl)  # This fetches a pooler's files.
    # Until here, the branch has meant its older copy, which is whole.
    if is_on_hub and huggingface.record_revision(place, branch, options.hub) != args.revision:
        raise CheckpointError(f"{model} changed on the hub during the download. Pull it again.")
    print(f"{model} is ready.")


@app.command
def rm(*models: _Model, revision: _Revision = None, download_dir: _Cache = None) -> None:
    """Remove models from the Hugging Face cache. With `:quant`, only that GGUF model goes."""
    if not models:
        raise ConfigError("name the models to remove; `tokenmill models list` shows them")
    access, by_repo = _access(download_dir), dict[str, list[str]]()
    for model in dict.fromkeys(models):
        by_repo.setdefault(model.partition(":")[0], []).append(model)
    # A wrong name stops the command before anything is gone.
    plans = {", ".join(names): plan_removal(names, revision, access) for names in by_repo.values()}
    for names, plan in plans.items():
        plan.execute()
        if left := [path for path in (*plan.repos, *plan.snapshots, *plan.blobs) if path.exists()]:
            raise CheckpointError(f"Cannot remove {left[0]}. Check its owner and permissions.")
        print(f"Removed {names} ({in_words(plan.expected_freed_size)}).")


@app.command
def fit(
    model: _Model,
    *,
    max_model_len: int | None = None,
    kv_cache_dtype: KVCacheDtype = "auto",
    device: str = "auto",
    memory_bytes: int | None = None,
    revision: _Revision = None,
    download_dir: _Cache = None,
) -> None:
    """Which widths and contexts fit this machine. No weights are downloaded.

    Args:
        max_model_len: The context that you need. By default, the model's own.
        kv_cache_dtype: As for `serve`. With `int8`, the cache holds twice the tokens.
        device: As for `serve`.
        memory_bytes: Assume that this much is free, such as `16GiB`, to ask about another machine.
    """
    args = EngineArgs(
        model,
        revision=revision,
        download_dir=download_dir,
        max_model_len=max_model_len,
        kv_cache_dtype=kv_cache_dtype,
        device=device,
    )
    outlined = OutlinedModel.open(args)
    widths = dict(_widths(outlined, args))
    first = next(iter(widths.values()))
    free = first.free_memory() if memory_bytes is None else memory_bytes
    context, sound = first.max_model_len, " and a window of sound" * bool(first.text_start)
    print(
        f"{model} has {_count_in_words(outlined.num_parameters)} parameters. One request of "
        f"{context:,} tokens{sound} takes {in_words(first.cache_bytes(context))} of cache.\n"
        f"{in_words(free)} of memory is free on the device {first.options.worker.device!r}.\n"
    )
    rows = [
        (name, in_words(each.weights), in_words(each.total(context)), _verdict(each, free))
        for name, each in widths.items()
    ]
    _print_table([("Width", "Weights", "With one request", "Fits"), *rows], "<>><")


def _widths(model: OutlinedModel, args: EngineArgs) -> Iterator[tuple[str, Footprint]]:
    yield "as stored" if model.is_quantized else "default", model.footprint(args)
    if not model.is_quantized and not isinstance(model.spec, Borrowed):
        for width in ("int8", "int4"):
            narrower = dataclasses.replace(args, quantization=width)
            yield f"--quantization {width}", model.footprint(narrower)


def _verdict(footprint: Footprint, free: int) -> str:
    room, context = footprint.room(free), footprint.max_model_len
    if room is None:
        return "no"
    if room.longest_request == context:
        return f"yes, with {room.num_requests} such request{'s' * (room.num_requests > 1)} at once"
    shorter = f"with --max-model-len {room.longest_request}"
    if footprint.total(context) > free:
        return shorter
    # Unless it is told otherwise, the cache takes only half of a host's spare memory.
    mebibytes = -(-footprint.cache_bytes(context) // 2**20)
    return f"{shorter}, or with --kv-cache-memory-bytes {mebibytes}MiB"


def _access(download_dir: str | None) -> HubAccess:
    return hub_access(EngineArgs("none", download_dir=download_dir))


def _count_in_words(count: int) -> str:
    if count < 1e6:
        return f"{count:,}"
    return f"{count / 1e9:,.1f} billion" if count >= 1e9 else f"{count / 1e6:,.0f} million"


def _print_table(rows: Sequence[Sequence[str]], alignments: str) -> None:
    """A row is never wrapped or cut, so that a name can be copied and a script can read it."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        print("   ".join(f"{text:{side}{width}}" for text, side, width in cells).rstrip())
