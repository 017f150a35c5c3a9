"""The models that a server lists, loaded or not, and the one that a request's `model` picks."""

import abc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from fastapi import Depends, Request
from prometheus_client.core import Metric

from tokenmill.checkpoints import Checkpoint, StoredTensor
from tokenmill.config.args import EngineArgs
from tokenmill.config.json import JsonObject
from tokenmill.config.sections import Task
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.runtime.observation import Activity
from tokenmill.server.apis.common.served import ServedModel, unknown_model
from tokenmill.server.lora_modules import read_lora_modules
from tokenmill.server.options import ServerOptions
from tokenmill.server.telemetry.metrics import Metrics

ListedTask: TypeAlias = Task | Literal["transcribe"]
ModelState = Literal["unloaded", "loading", "loaded", "unloading", "failed"]
Trace: TypeAlias = Callable[[str, Activity], None]
"""Takes a model's name, and what it has done."""


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model. It refers to none of its memory."""

    task: ListedTask
    max_model_len: int
    takes_images: bool
    config: JsonObject
    is_gguf: bool
    num_parameters: int
    stored_bytes: int
    chat_template: str | None

    @property
    def modalities(self) -> list[str]:
        return ["audio"] if self.task == "transcribe" else ["text", *["image"] * self.takes_images]

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        tensors: Iterable[StoredTensor],
        task: Task,
        max_model_len: int,
        *,
        takes_images: bool,
        takes_speech: bool,
    ) -> "ModelFacts":
        sizes = [(math.prod(tensor.shape), tensor.nbytes) for tensor in tensors]
        return cls(
            "transcribe" if takes_speech else task,
            max_model_len,
            takes_images,
            checkpoint.config,
            checkpoint.source is None,
            sum(count for count, _ in sizes),
            sum(size for _, size in sizes),
            checkpoint.text.chat_templates.get("default"),
        )

    @classmethod
    def of_loaded(cls, llm: AsyncLLM) -> "ModelFacts":
        model, checkpoint = llm.model_config, llm.checkpoint
        return cls.of(
            checkpoint,
            checkpoint.tensors.values(),
            model.task,
            model.max_model_len,
            takes_images=llm.takes_images,
            takes_speech=model.speech is not None,
        )


class ListedModel(abc.ABC):
    """What lasts while a model comes and goes. It belongs to the event loop's thread."""

    def __init__(self, args: EngineArgs, options: ServerOptions, *, pinned: bool) -> None:
        self.args, self.options, self.pinned = args, options, pinned
        self.names = options.served_model_name or (args.model,)
        self.adapters = {each.name: each for each in read_lora_modules(options.lora_modules)}
        self.created = int(time.time())
        self.facts: ModelFacts | None = None
        self.metrics: Metrics | None = None
        """From its first load on."""
        self.is_on_cpu = True
        """Known once it has been loaded."""
        self.error: str | None = None
        """Why it failed, until it is tried again."""

    @property
    @abc.abstractmethod
    def state(self) -> ModelState: ...

    @property
    def memory_bytes(self) -> int:
        """Its part of a memory budget, if the server has one."""
        return 0

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded for being idle."""
        return math.inf

    @abc.abstractmethod
    def hold(self, idle_timeout: float | None = None) -> AbstractAsyncContextManager[ServedModel]:
        """Load it if need be, and keep it during the block. Raises `EngineStoppedError`.

        `idle_timeout` replaces the model's own until it is unloaded.
        """

    @abc.abstractmethod
    def unload(self) -> None:
        """Once its requests have ended, unless it is pinned."""


class Models(abc.ABC):
    def __init__(self, listed: Sequence[ListedModel], default: ListedModel | None) -> None:
        self.listed = listed
        self._default = default

    def owner_of(self, name: str) -> ListedModel | None:
        """The model that has this name, or an adapter of this name."""
        return next((m for m in self.listed if name in m.names or name in m.adapters), None)

    def find(self, name: str | None) -> ListedModel:
        if model := self.owner_of(name) if name else self._default:
            return model
        names = [each for model in self.listed for each in (*model.names, *model.adapters)]
        if name:
            raise unknown_model(name, names)
        choices = ", ".join(map(repr, names[:20]))
        raise InvalidRequestError(f"model is required; this server has {choices}", "model")

    def collect(self) -> Iterator[Metric]:
        """For `/metrics`. A family comes once for each model that has it."""
        for model in self.listed:
            yield from model.metrics.collect() if model.metrics else ()

    @property
    @abc.abstractmethod
    def num_unfinished(self) -> int:
        """Sequences of all models."""

    @abc.abstractmethod
    async def check_health(self, name: str | None) -> dict[str, ModelState] | None:
        """Raises if the server, or the model of that name, has failed. It loads nothing.

        A server of several models returns their states.
        """

    # The rest is for the server's process.

    @property
    def errored(self) -> bool:
        """Whether the server can serve nothing any more."""
        return False

    async def start(self) -> None:  # noqa: B027 - one model is loaded before the event loop runs
        """Return when the port may open."""

    def tick(self) -> None:  # noqa: B027
        """Called ten times a second."""

    @abc.abstractmethod
    def status_lines(self) -> Iterable[str]:
        """For the log: what has happened since the last call."""

    @abc.abstractmethod
    async def stop(self) -> None:
        """Fail the requests that are left, and free every model."""


async def _models(request: Request) -> Models:
    models: Models = request.app.state.models
    return models


AllModels = Annotated[Models, Depends(_models)]
