"""Choosing a model's GGUF files, and opening them as one checkpoint."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint, StoredTensor
from tokenmill.checkpoints.digest import fingerprint, lazy_digest, watching
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.gguf.config import ROTARY_TENSORS, generation_config, model_config
from tokenmill.checkpoints.gguf.header import Entry, preview_header, read_header
from tokenmill.checkpoints.gguf.mmproj import TextFile, find_projectors, is_projector
from tokenmill.checkpoints.gguf.tensors import translate, with_factors
from tokenmill.checkpoints.gguf.vocabulary import Vocabulary
from tokenmill.checkpoints.overrides import overridden
from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.source import Folder, Previews, Replacements, Source
from tokenmill.checkpoints.text import find_eos_ids, replaced_text
from tokenmill.config.json import JsonObject
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import find_gguf  # So `locate` must import this module lazily.

logger = logging.getLogger(__name__)

_FILE = re.compile(r"(?P<stem>.*?)(-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/.])imatrix[^/-]*$", re.IGNORECASE)


def find_models(files: Iterable[str]) -> dict[str, list[str]]:
    """The parts that each model should have, by its file name without a part number or suffix."""
    return {
        match["stem"]: _parts(file)
        for file in files
        if (match := _FILE.fullmatch(file)) and not _NOT_A_MODEL.search(match["stem"])
    }


def choose_parts(source: Source, quant: str | None) -> list[str]:
    """Of the model whose file name ends in `quant`, or else of the only one."""
    models = find_models(sorted(source.files, reverse=True))
    if not models and find_projectors(source.files):
        raise CheckpointError(f"{source.name} has an mmproj file, but no GGUF model to go with it.")
    if not models:
        raise CheckpointError(f"{source.name} has no GGUF model; drop ':{quant}' from the name.")
    found = list(models)
    if quant:
        wanted = match["stem"] if (match := _FILE.fullmatch(quant)) else quant
        ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
        found = [wanted] if wanted in models else [stem for stem in models if ending.search(stem)]
    if len(found) != 1:
        problem = "several GGUF models" if found else "no GGUF model"
        raise CheckpointError(
            f"{source.name} has {problem}{f' for {quant!r}' if quant else ''}. Add ':' and the "
            f"end of one of these names: {', '.join(sorted(found or models))}."
        )
    return models[found[0]]


def open_gguf_in(source: Source, quant: str | None, name: str, given: Replacements) -> Checkpoint:
    parts = choose_parts(source, quant)
    if missing := [part for part in parts if part not in source.files]:
        raise CheckpointError(f"{source.name} lacks {missing[0]}, one part of the model.")
    if isinstance(source, Previews):  # What cannot be run is refused before it is downloaded.
        for part in parts:
            header = preview_header(Path(source.name, part), partial(source.preview, part))
            if header and part == parts[0]:
                _check_is_model(header[0])
                find_gguf(GgufSettings.of(header[0]))
    return _open(source, parts[0], source.fetch(parts) / parts[0], name, given)


def open_gguf_file(path: Path, name: str, given: Replacements) -> Checkpoint:
    """The other parts of a split model are beside any one of them, as is an mmproj file."""
    folder = path.absolute().parent
    beside = frozenset(each.name for each in folder.glob("*.[gG][gG][uU][fF]"))
    return _open(Folder(str(folder), folder, beside), path.name, path, name, given)


def _open(source: Source, file: str, path: Path, name: str, given: Replacements) -> Checkpoint:
    paths = [path.absolute().with_name(part) for part in _parts(path.name)]
    metadata, entries = _read_parts(paths)
    architecture, config, tensors = _translate(metadata, entries, given.config)
    text, endings = replaced_text(given, config), frozenset[int]()
    if text is None or metadata.get("tokenizer.ggml.tokens"):
        vocabulary = Vocabulary(metadata, is_encoder=architecture.is_encoder)
        text, endings = text or vocabulary.text(), vocabulary.eos_ids
    if expanded := sorted({entry.type.name for entry in entries.values() if entry.type.expands}):
        logger.warning(
            "%s has %s tensors, which are expanded to floats and so take more memory and time.",
            path.name,
            ", ".join(expanded),
        )
    checkpoint = Checkpoint(
        name=name,
        config=config,
        generation_config=generation_config(metadata),
        eos_token_ids=endings | find_eos_ids(name, config, {}, text),
        text=text,
        tensors=tensors,
        identity=fingerprint(paths, config),
        digest=lazy_digest(paths, config),
        is_unchanged=watching(paths),
    )
    return TextFile(checkpoint, metadata, source, file).with_projector(given)


def outline_gguf(
    headers: Sequence[tuple[Settings, list[Entry]]], overrides: JsonObject
) -> tuple[JsonObject, dict[str, StoredTensor]]:
    """The config and the tensors from the parts' headers, which may be previews."""
    entries = {entry.name: entry for _, own in headers for entry in own}
    return _translate(headers[0][0], with_factors(entries), overrides)[1:]


def _translate(
    metadata: Settings, entries: Mapping[str, Entry], overrides: JsonObject
) -> tuple[GgufArchitecture, JsonObject, dict[str, StoredTensor]]:
    _check_is_model(metadata)
    settings = GgufSettings.of(metadata, entries.keys())
    architecture = find_gguf(settings)
    config = overridden(model_config(metadata, settings, architecture, entries), overrides)
    weights = (entry for entry in entries.values() if entry.name not in ROTARY_TENSORS)
    tensors = {t.name: t for each in weights for t in translate(each, settings, architecture)}
    return architecture, config, tensors


def _check_is_model(metadata: Settings) -> None:
    if is_projector(metadata):
        raise metadata.error(
            "it is an mmproj file, which holds only a vision tower. Give the model's own GGUF "
            "file, which finds this one beside it, or takes it as mmproj=..."
        )
    if metadata.optional("general.type", str) not in (None, "model"):
        raise metadata.error(f"it is not a model but of type {metadata.values['general.type']!r}")


def _parts(file: str) -> list[str]:
    match = _FILE.fullmatch(file)
    if not match or not int(match["count"] or 0):
        return [file]
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [f"{stem}-{part + 1:05}-of-{count}{suffix}" for part in range(int(count))]


def _read_parts(paths: list[Path]) -> tuple[Settings, dict[str, Entry]]:
    headers = [read_header(path) for path in paths]
    entries: dict[str, Entry] = {}
    for index, (metadata, own) in enumerate(headers):
        part = metadata.optional("split.no", int) or 0
        count = metadata.optional("split.count", int) or 1
        if (part, count) != (index, len(paths)):
            raise metadata.error(
                f"it is part {part + 1} of {count}, so its name must end in "
                f"-{part + 1:05}-of-{count:05}.gguf, with the other parts beside it"
            )
        for entry in own:
            if entries.setdefault(entry.name, entry) is not entry:
                raise metadata.error(f"it repeats the tensor {entry.name}")
    metadata = headers[0][0]
    if (promised := metadata.optional("split.tensors.count", int)) and promised != len(entries):
        raise metadata.error(f"its parts hold {len(entries)} tensors instead of {promised}")
    return metadata, with_factors(entries)
