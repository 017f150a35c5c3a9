"""cyclopts configuration hooks that read integers and JSON objects as vLLM does.

Left alone, cyclopts would round `1.5` to an integer, and flatten an object into strings.
"""

from collections.abc import Mapping, Sequence

from cyclopts import UNSET, App, Argument, ArgumentCollection, Token

from tokenmill.config.flag_text import counts_or_json, json_or_text, kinds, parse_integer
from tokenmill.errors import ConfigError


def read_objects(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    for argument in arguments:
        tokens = argument.tokens
        if not tokens or tokens[0].implicit_value is not UNSET:
            continue
        allowed = kinds(argument.hint)
        is_optional = argument.field_info.default is None and str not in allowed
        if is_optional and tokens[0].value == "None" and not tokens[0].keys:
            tokens.clear()
        elif allowed in ({Mapping}, {dict}):
            value = _from_keys(tokens) if tokens[0].keys else _json_object(argument, tokens[0])
            tokens[:] = [tokens[0].evolve(value="", keys=(), implicit_value=value)]


def read_integers(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    for argument in arguments:
        if kinds(argument.hint) == {int}:
            argument.tokens[:] = [_with_plain_integer(argument, t) for t in argument.tokens]


def _with_plain_integer(argument: Argument, token: Token) -> Token:
    if token.implicit_value is not UNSET:
        return token
    is_size = argument.name.endswith("-bytes")
    if (number := parse_integer(token.value, is_size=is_size)) is not None:
        return token.evolve(value=str(number))
    wanted = (
        "a size such as 4096, 50MB, 1.5GiB or 2G (GiB)"
        if is_size
        else "a whole number such as 4096, 4k (4000) or 4K (4096)"
    )
    raise ConfigError(f"{token.keyword or argument.name} must be {wanted}, got {token.value!r}")


def _json_object(argument: Argument, token: Token) -> object:
    read = counts_or_json if argument.name == "--limit-mm-per-prompt" else json_or_text
    value = read(token.value)
    if argument.name == "--compilation-config" and type(value) is int:
        return {"mode": value}
    if not isinstance(value, dict):
        flag = token.keyword or argument.name
        raise ConfigError(f"{flag} must be a JSON object, got {token.value!r}")
    return value


def _from_keys(tokens: Sequence[Token]) -> object:
    root: dict[str, object] = {}
    for token in tokens:
        set_nested(root, token.keys, token.value, token.keyword or "")
    return root


def set_nested(root: dict[str, object], keys: Sequence[str], text: str, flag: str) -> None:
    """For a flag such as `--speculative-config.method ngram`. `key+ a,b` gives a list."""
    *parents, last = (key.replace("-", "_") for key in keys)
    level: object = root
    for key in parents:
        level = level.setdefault(key, {}) if isinstance(level, dict) else None
    if not isinstance(level, dict) or last.rstrip("+") in level:
        raise ConfigError(f"{flag} sets what another flag has set")
    is_list = last.endswith("+")
    value = [json_or_text(item) for item in text.split(",")] if is_list else json_or_text(text)
    level[last.rstrip("+")] = value
