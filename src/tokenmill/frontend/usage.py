"""The usage record: which model started on what hardware, with which settings.

It is appended to a local file if `TOKENMILL_USAGE_RECORD` names one, and never sent anywhere.
"""

import dataclasses
import json
import logging
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.config.machine import Machine
from tokenmill.config.sections import EngineConfig
from tokenmill.version import __version__

logger = logging.getLogger(__name__)

VARIABLE = "TOKENMILL_USAGE_RECORD"
_PRIVATE = (
    "kv_connector_extra_config",
    "hf_token",
    "chat_template",
    "default_chat_template_kwargs",
)
"""They may hold a password, or a system prompt."""


def describe_machine() -> dict[str, str | int]:
    """With no name of a host or a user."""
    machine = Machine()
    return {
        "system": platform.platform(),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "cpu": _cpu_name(),
        "cores": os.cpu_count() or 1,
        "usable_cores": machine.num_threads(),
        "available_memory_mib": machine.available_memory() // 2**20,
    }


def record_usage(args: EngineArgs, checkpoint: Checkpoint, config: EngineConfig) -> None:
    if not (path := os.environ.get(VARIABLE)):
        return
    record = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "version": __version__,
        "machine": describe_machine(),
        "model": {
            "name": config.model.name,
            "type": checkpoint.config.get("model_type"),
            "task": config.model.task,
            "max_model_len": config.model.max_model_len,
            "arithmetic": config.arithmetic,
            "cache_tokens": config.scheduler.num_blocks * config.scheduler.block_size,
        },
        "settings": _public(args),
    }
    try:
        with Path(path).expanduser().open("ab", buffering=0) as file:
            file.write(json.dumps(record, default=str).encode() + b"\n")
    except (OSError, RuntimeError) as error:
        logger.warning("Cannot write the usage record that %s asks for: %s", VARIABLE, error)


def _public(value: object) -> object:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, Mapping):
        return value
    return {
        name: "(set)" if name in _PRIVATE and item else _public(item)
        for name, item in value.items()
    }


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
