"""The values of `--lora-modules`."""

import json
from collections.abc import Sequence

from tokenmill.errors import ConfigError
from tokenmill.lora.request import LoRARequest


def read_lora_modules(values: Sequence[str]) -> list[LoRARequest]:
    """Each is `name=path`, or a JSON object with `name`, `path` and perhaps `base_model_name`."""
    modules: dict[str, LoRARequest] = {}
    for number, value in enumerate(values, 1):
        match _fields(value):
            case {"name": str(name), "path": str(path), **rest} if name and path:
                parent = rest.pop("base_model_name", None)
                if rest or not isinstance(parent, str | None):
                    raise _malformed(value)
            case _:
                raise _malformed(value)
        if name in modules:
            raise ConfigError(f"--lora-modules has the name {name!r} twice")
        modules[name] = LoRARequest(name, number, path, parent)
    return list(modules.values())


def _fields(value: str) -> object:
    if not value.lstrip().startswith("{"):
        name, _, path = value.partition("=")
        return {"name": name, "path": path}
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return None


def _malformed(value: str) -> ConfigError:
    return ConfigError(
        '--lora-modules takes name=path, or {"name": ..., "path": ..., "base_model_name": ...}, '
        f"got {value!r}"
    )
