"""Finds the connector that `kv_transfer_config` names."""

from collections.abc import Mapping
from importlib.metadata import entry_points

from tokenmill.config.transfer import KVTransferConfig
from tokenmill.connectors.disk import disk_connector
from tokenmill.connectors.interface import Connector, ConnectorFactory
from tokenmill.connectors.redis import redis_connector
from tokenmill.errors import ConfigError

GROUP = "tokenmill.connectors"
_BUILT_IN: Mapping[str, ConnectorFactory] = {"disk": disk_connector, "redis": redis_connector}


def make_connector(config: KVTransferConfig) -> Connector:
    """Checks the settings. Nothing is opened or started until a worker asks for its side."""
    name = config.kv_connector
    return (_BUILT_IN.get(name) or _load_plugin(name))(config)


def _load_plugin(name: str) -> ConnectorFactory:
    plugins = entry_points(group=GROUP)
    if name not in plugins.names:
        known = ", ".join(map(repr, sorted({*_BUILT_IN, *plugins.names})))
        raise ConfigError(f"kv_connector must be one of {known}, got {name!r}")
    try:
        factory: ConnectorFactory = plugins[name].load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"kv_connector {name!r} cannot be loaded: {error}") from error
    return factory
