from collections.abc import Mapping
from typing import Protocol

class _Utils(Protocol):
    def get_device_properties(self, index: int, /) -> Mapping[str, int]: ...

class _Driver(Protocol):
    utils: _Utils

class _Drivers(Protocol):
    active: _Driver

driver: _Drivers
