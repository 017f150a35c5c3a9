"""A call's arguments: one value or one for each prompt, and how errors name them."""

import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from tokenmill.errors import ContextLengthError, InvalidRequestError

_T = TypeVar("_T")


def as_batch(prompts: object) -> list[object]:
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], numbers.Integral):
        return [prompts]
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        return list(prompts)
    return [prompts]


def check_one_per_prompt(values: object, count: int, param: str) -> None:
    if not isinstance(values, list | tuple) or len(values) != count:
        raise InvalidRequestError(
            f"{param} must be a list with one item per prompt ({count})", param
        )


def per_prompt(given: object, count: int, param: str, resolve: Callable[[object], _T]) -> list[_T]:
    """`resolve` is called once for each object, however many prompts share it."""
    if not isinstance(given, list | tuple):
        return [resolve(given)] * count
    check_one_per_prompt(given, count, param)
    resolved = {key: resolve(item) for key, item in {id(item): item for item in given}.items()}
    return [resolved[id(item)] for item in given]


@contextmanager
def indexed_errors(noun: str, index: int, count: int) -> Iterator[None]:
    """Add to errors the index of their item in a batch, and rename `prompt` to `noun`."""
    try:
        yield
    except InvalidRequestError as error:
        if count == 1:
            message = str(error)
        elif isinstance(error, ContextLengthError):  # Its first words must stay.
            message = f"{error} ({noun} {index})"
        else:
            message = f"{noun} {index}: {error}"
        param = noun if error.param == "prompt" else error.param
        raise type(error)(message, param) from error.__cause__


@contextmanager
def renamed_fields(**names: str) -> Iterator[None]:
    """Rename fields in errors: each keyword is a field, and its value the name to report."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        message = re.sub(rf"^{error.param}(?=[ :])", name, str(error))
        raise type(error)(message, name) from error
