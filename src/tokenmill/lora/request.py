"""`LoRARequest`, at vLLM's import path."""

from dataclasses import dataclass

from tokenmill.config.fields import mistyped_fields, simplify_fields
from tokenmill.errors import InvalidRequestError


@dataclass(frozen=True)
class LoRARequest:
    """Names a PEFT adapter for a request. Public.

    The files at `lora_path` alone decide what runs, so a name or an id may be used again.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str
    """A folder, or a hub name such as `owner/adapter`."""
    base_model_name: str | None = None
    """What `/v1/models` gives as the adapter's parent."""
    load_inplace: bool = False
    """Read the files again even if they seem unchanged, or a hub's cache has a newer commit."""

    def __post_init__(self) -> None:
        simplify_fields(self)
        for name, complaint in mistyped_fields(self):
            raise InvalidRequestError(complaint, name)
        if not self.lora_path:
            raise InvalidRequestError("lora_path must not be empty", "lora_path")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
