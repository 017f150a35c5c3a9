import pytest

from tests.support.connectors import RedisServer


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(params=["disk", "redis"])
def store(request, tmp_path):
    """The arguments of `transfer_config` for an empty store of each kind."""
    if request.param == "disk":
        return {"kind": "disk", "path": str(tmp_path)}
    return {"kind": "redis", "url": request.getfixturevalue("redis_server").url}
