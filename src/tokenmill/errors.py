"""The exceptions that tokenmill raises on purpose. All of them are public."""


class TokenmillError(Exception):
    """Base of every error whose message is meant for the user."""


class ConfigError(TokenmillError, ValueError):
    """An engine option is unknown, malformed or impossible on this machine."""


class CheckpointError(TokenmillError, ValueError):
    """A model cannot be found, read or run."""


class InvalidRequestError(TokenmillError, ValueError):
    """One request is refused. The engine and all other requests are unaffected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        """The request field at fault, when there is a single one."""


class ContextLengthError(InvalidRequestError):
    """An input has more tokens than the model can read. Clients know it by its first words."""

    @classmethod
    def of(cls, limit: int, excess: str, param: str) -> "ContextLengthError":
        return cls(f"This model's maximum context length is {limit} tokens, but {excess}", param)


class OverloadedError(TokenmillError, RuntimeError):
    """The queue is full. The same request may succeed later."""


class EngineStoppedError(TokenmillError, RuntimeError):
    """The engine was closed, or its step loop or a worker failed."""


class EnginePausedError(TokenmillError, RuntimeError):
    """The engine is paused or asleep, or lacks weights. The same request may succeed later."""


class KernelError(TokenmillError, RuntimeError):
    """A kernel fails on this device, or its results are not those of the reference."""
