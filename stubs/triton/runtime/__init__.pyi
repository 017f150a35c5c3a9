from typing import Protocol

class _Utilities(Protocol):
    def get_device_properties(self, index: int, /) -> dict[str, int]: ...

class _Driver(Protocol):
    utils: _Utilities

class _Drivers(Protocol):
    active: _Driver

driver: _Drivers
