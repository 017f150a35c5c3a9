"""What the replicas have been told, so that one that restarts comes back in the same state."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tokenmill.config.sections import ModelSource
from tokenmill.engine.interface import Engine
from tokenmill.errors import CheckpointError
from tokenmill.messages.control import (
    Control,
    LimitThreads,
    Pause,
    SetWeightVersion,
    Sleep,
    UpdateWeights,
)


@dataclass
class Journal:
    updates: Sequence[UpdateWeights] = ()
    """In order. Each holds only the tensors that no later one replaces."""
    settings: dict[type[Control], Control] = field(default_factory=dict)
    """The latest message of each kind that states how things are to be."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held from a message's `record` until the replicas have it, and while one joins them."""

    @property
    def has_checkpoint(self) -> bool:
        """Whether nothing is left of the weights that a replica starts with."""
        return bool(self.updates) and isinstance(self.updates[0].weights, ModelSource)

    @property
    def is_paused(self) -> bool:
        return self.settings.get(Pause) == Pause(True)

    def record(self, message: Control) -> None:
        if isinstance(message, UpdateWeights):
            rests = (_without(update, message) for update in self.updates)
            self.updates = [*filter(None, rests), message]
        elif isinstance(message, Pause | SetWeightVersion | Sleep | LimitThreads):
            self.settings[type(message)] = message
        if isinstance(message, Sleep) and "weights" in message.parts and not message.keeps_weights:
            self.updates = list(filter(None, map(_after_level_2, self.updates)))

    def messages(self) -> list[Control]:
        return [*self.updates, *self.settings.values()]


def replay(messages: Sequence[Control], engine: Engine) -> None:
    for message in messages:
        if isinstance(message, UpdateWeights) and isinstance(message.weights, ModelSource):
            from tokenmill.models.updates.layout import open_weights

            if (checkpoint := open_weights(message.weights)).identity != message.identity:
                raise CheckpointError(f"the files of {checkpoint.name} changed after the update")
        engine.control(message)


def _without(old: UpdateWeights, new: UpdateWeights) -> UpdateWeights | None:
    if isinstance(new.weights, ModelSource):
        return None
    if isinstance(old.weights, ModelSource):
        return None if new.is_whole and not old.lasting else old
    rest = {name: values for name, values in old.weights.items() if name not in new.weights}
    return replace(old, weights=rest) if rest else None


def _after_level_2(old: UpdateWeights) -> UpdateWeights | None:
    if isinstance(old.weights, ModelSource):
        return old if old.lasting else None
    rest = {name: values for name, values in old.weights.items() if name in old.lasting}
    return replace(old, weights=rest) if rest else None
