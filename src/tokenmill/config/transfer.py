"""`kv_transfer_config`: which connector moves KV cache blocks, and in which direction."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tokenmill.config.fields import check_section, read_section
from tokenmill.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class KVTransferConfig:
    """Public."""

    kv_connector: str = ""
    """`disk`, `redis`, or an entry point in the group `tokenmill.connectors`."""
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"
    kv_connector_extra_config: Mapping[str, object] = field(default_factory=dict, repr=False)
    """Not shown, since a URL may hold a password."""

    def __post_init__(self) -> None:
        check_section(self, "kv_transfer_config")
        if not self.kv_connector:
            raise ConfigError("kv_transfer_config needs kv_connector, such as 'disk' or 'redis'")


def read_transfer(given: KVTransferConfig | Mapping[str, object]) -> KVTransferConfig:
    if isinstance(given, KVTransferConfig):
        return given
    return read_section(KVTransferConfig, "kv_transfer_config", given)
