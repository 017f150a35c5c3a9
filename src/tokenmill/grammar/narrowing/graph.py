"""Schemas that share their subschemas, and how they are written as one JSON document."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tokenmill.config.json import Json, JsonObject

_MAX_DEPTH = 60
"""Of JSON's nesting, which llguidance's parser limits to 128."""


@dataclass(eq=False)
class Node:
    body: "Draft" = True


Draft: TypeAlias = Node | Mapping[str, "Draft"] | Sequence["Draft"] | str | float | bool | None
"""JSON in which nodes may stand for subschemas."""


def document(root: Draft) -> JsonObject:
    """A node that is used twice, or lies deep, becomes a definition. The others stand in place."""
    uses = Counter[Node]()
    pending: list[Draft] = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, Node):
            uses[value] += 1
            pending += [value.body] if uses[value] == 1 else []
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    numbers: dict[Node, int] = {}
    defined: list[Node] = []

    def write(value: Draft, depth: int) -> Json:
        if isinstance(value, Node):
            is_small = not isinstance(value.body, Mapping) or value.body.keys() == {"type"}
            if is_small or (uses[value] == 1 and depth < _MAX_DEPTH):
                return write(value.body, depth)
            if numbers.setdefault(value, len(defined)) == len(defined):
                defined.append(value)
            return {"$ref": f"#/$defs/{numbers[value]}"}
        if isinstance(value, Mapping):
            return {key: write(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [write(item, depth + 1) for item in value]
        return value

    top = write(root, 0)
    definitions = {str(number): write(node.body, 2) for number, node in enumerate(defined)}
    if not isinstance(top, Mapping):
        top = {} if top else {"anyOf": [False]}
    return {**top, "$defs": definitions} if definitions else top
