"""Finds the mmproj file of a GGUF model, checks that the two belong together, and joins them."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from tokenmill.checkpoints.checkpoint import Checkpoint, Projector
from tokenmill.checkpoints.digest import fingerprint, lazy_digest
from tokenmill.checkpoints.gguf.architecture import GgufSettings
from tokenmill.checkpoints.gguf.header import peek_header, read_header
from tokenmill.checkpoints.gguf.projector import GgufProjector
from tokenmill.checkpoints.gguf.tensors import stored_tensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.source import Folder, Replacements, Source
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import family_of, gguf_projectors

logger = logging.getLogger(__name__)

_FILE = re.compile(r".*mmproj[^/]*\.gguf", re.IGNORECASE)
_WIDTHS = ("bf16", "f16", "fp16", "q8", "f32", "fp32")
"""Best first. Towers are trained in bfloat16, so float32 only doubles the download."""
_NOT_A_NAME = re.compile(r"mmproj|model|gguf|bf16|fp?(16|32)|i?q\d|[0kmsl]")


def find_projectors(files: Iterable[str]) -> list[str]:
    """Hidden files are left out, such as the `._` files that macOS writes to other disks."""
    return [file for file in files if _FILE.fullmatch(file) and Path(file).name[0] != "."]


def is_projector(metadata: Settings) -> bool:
    return metadata.get("general.architecture") == "clip"


@dataclass(frozen=True)
class TextFile:
    """A GGUF model, as far as its projector depends on it."""

    checkpoint: Checkpoint
    metadata: Settings
    source: Source
    file: str
    """Its place in `source`."""

    def with_projector(self, given: Replacements, *, downloads: bool = True) -> Checkpoint:
        """The result's `media` names the file, or is off, so that workers choose the same.

        A file that the operator named must fit. One that only lies nearby may be another model's,
        so it is passed over with a warning. Without `downloads`, the result cannot be run.
        """
        text_only = replace(self.checkpoint, media=replace(given.media, is_enabled=False))
        if not given.media.is_enabled:
            return text_only
        if named := given.media.projector:
            return self._joined(*self._named(named), given, downloads)
        nearby, reasons = self._ranked(find_projectors(self.source.files)), []
        if not nearby or not self._can_have_one():
            return text_only
        for file in nearby:
            try:
                joined = self._joined(self.source, file, given, downloads)
                if not given.media.processor_kwargs:  # A fault in those would not be the file's.
                    family_of(joined).tower()  # It may lack a tensor, or have one in a wrong shape.
            except CheckpointError as error:
                reasons.append(str(error) if file in str(error) else f"{file}: {error}")
            else:
                return joined
        logger.warning(
            "%s takes only text, as no mmproj file near it can be used. Name one with mmproj=..., "
            "or set language_model_only=True. %s",
            self.checkpoint.name,
            reasons[0],
        )
        return text_only

    def _can_have_one(self) -> bool:
        generates = GgufSettings.of(self.metadata).get("pooling_type") is None
        return generates and any(
            self._architecture in kind.architectures and kind.token_ids(self._vocabulary)
            for kind in gguf_projectors()
        )

    @property
    def _architecture(self) -> str:
        return self.metadata.text("general.architecture")

    @property
    def _vocabulary(self) -> list[str]:
        return self.metadata.items("tokenizer.ggml.tokens", str)

    def _ranked(self, files: Iterable[str]) -> list[str]:
        """Those in the model's folder or above, the nearest first. Then those whose names have the
        fewest words that the model's lacks, and the most that it has."""
        model = PurePosixPath(self.file)
        own = _name_words(model)

        def rank(file: PurePosixPath) -> tuple[int, int, int, int, str]:
            words, name = _words(file), _name_words(file)
            width = next((i for i, each in enumerate(_WIDTHS) if each in words), len(_WIDTHS))
            return -len(file.parts), len(name - own), -len(name), width, str(file)

        above = (path for path in map(PurePosixPath, files) if path.parent in model.parents)
        return [str(path) for path in sorted(above, key=rank)]

    def _named(self, name: str) -> tuple[Source, str]:
        if name in self.source.files:
            return self.source, name
        if os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113
            whole = Path(path).absolute()
            return Folder(name, whole.parent, frozenset()), str(whole)
        known = sorted(find_projectors(self.source.files))
        ending = re.compile(rf"(^|[-._/]){re.escape(name)}([-._]mmproj)?(\.gguf)?$", re.IGNORECASE)
        found = list(filter(ending.search, known))
        if not found:
            raise CheckpointError(
                f"mmproj is {name!r}, which is not a file, nor the end of the name of an mmproj "
                f"file of {self.source.name}. It has {', '.join(known) or 'none'}."
            )
        return self.source, (self._ranked(found) or found)[0]

    def _joined(
        self, source: Source, file: str, given: Replacements, downloads: bool
    ) -> Checkpoint:
        metadata, entries = peek_header(source, file)
        kind, token_ids = self._kind_of(metadata)  # So what does not fit is not downloaded.
        paths = [source.fetch([file]) / file] if downloads else []
        if paths:
            metadata, entries = read_header(paths[0])
            logger.info("Taking the vision tower from %s", file)
        settings, text = GgufSettings.of(metadata, [e.name for e in entries]), self.checkpoint
        tensors = kind.translate(settings, (stored_tensor(e.name, e) for e in entries))
        own = {**token_ids, **kind.config(settings, tensors)}
        own |= {key: given.config[key] for key in own.keys() & given.config.keys()}
        classes = {"architectures": [kind.class_name]} if kind.class_name else {}
        processor = {key: settings.get(f"vision.{key}") for key in ("image_mean", "image_std")}
        return replace(
            text,
            config={**text.config, **own, **classes},
            tensors={**text.tensors, **tensors},
            identity=fingerprint(paths, {"text": text.identity}),
            media=replace(given.media, projector=file),
            projector=Projector({**processor, **kind.processor(settings)}, lazy_digest(paths, own)),
        )

    def _kind_of(self, metadata: Settings) -> tuple[GgufProjector, dict[str, int]]:
        """How to read the file, and the ids of its tokens, if it is one for this model."""
        if not is_projector(metadata):
            raise metadata.error("it is not an mmproj file")
        settings, model = GgufSettings.of(metadata), self.checkpoint.name
        if not settings.flag("has_vision_encoder"):
            raise settings.error("it has no vision encoder")
        name = settings.optional("vision.projector_type", str) or settings.text("projector_type")
        known = list(gguf_projectors())
        if not (kinds := [kind for kind in known if kind.name == name]):
            names = ", ".join(dict.fromkeys(kind.name for kind in known))
            raise settings.error(f"its projector type {name!r} is not one of {names}")
        kind = next((kind for kind in kinds if self._architecture in kind.architectures), None)
        width, own = settings.count("vision.projection_dim"), self.checkpoint.config["hidden_size"]
        if kind is None:
            reason = f"it is of type {name!r}, and {model} of architecture {self._architecture!r}"
        elif width != own:
            reason = f"it gives embeddings of {width} numbers, and {model} takes {own}"
        elif (token_ids := kind.token_ids(self._vocabulary)) is None:
            tokens = ", ".join(spellings[0] for spellings in kind.tokens.values())
            reason = f"{model} lacks a token that marks its images ({tokens})"
        else:
            return kind, token_ids
        raise settings.error(f"it belongs to another model: {reason}")


def _words(file: PurePosixPath) -> set[str]:
    return set(re.findall(r"[^\W_]+", file.name.lower()))


def _name_words(file: PurePosixPath) -> set[str]:
    return {word for word in _words(file) if not _NOT_A_NAME.fullmatch(word)}
