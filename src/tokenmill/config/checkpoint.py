"""Where a model's files are fetched from, and what replaces parts of them."""

from dataclasses import dataclass, field

from tokenmill.config.json import JsonObject


@dataclass(frozen=True)
class HubAccess:
    cache: str | None = None
    """An absolute path, in place of the hub client's own cache."""
    token: str | bool | None = field(default=None, repr=False)
    """As `huggingface_hub` takes it: None and True are the user's own token, and False is none."""


@dataclass(frozen=True)
class MediaOptions:
    is_enabled: bool = True
    """Whether a multimodal model loads its tower."""
    processor_kwargs: JsonObject = field(default_factory=dict)
    """Values that replace those of its image processor."""
    projector: str | None = None
    """The option `mmproj`."""


@dataclass(frozen=True)
class CheckpointOptions:
    hub: HubAccess = HubAccess()
    tokenizer: str | None = None
    """A folder or a hub name, whose tokenizer and chat templates replace the model's."""
    tokenizer_revision: str | None = None
    """By default, the model's revision."""
    overrides: JsonObject = field(default_factory=dict)
    """Values that replace those of the model's config."""
    skips_tokenizer: bool = False
    """Read no tokenizer. The checkpoint then has one without tokens."""
    media: MediaOptions = field(default_factory=MediaOptions)
