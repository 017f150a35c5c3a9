"""`--config FILE.yaml`: flags read from a file."""

import codecs
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeAlias

import yaml
from cyclopts import App, Argument, ArgumentCollection, Parameter, Token

from tokenmill.cli.vllm_flags import Option, VllmFlags, by_name
from tokenmill.config.flag_text import json_or_text
from tokenmill.errors import ConfigError

Entries: TypeAlias = Sequence[tuple[yaml.Node, yaml.Node]]

ConfigFlag = Annotated[
    Path | None,
    Parameter(help="A YAML file of `flag: value` lines. Flags on the command line win."),
]
"""A command accepts a file by declaring `config: ConfigFlag = None`; it need not use the value."""


def read_config_file(
    flags: VllmFlags, app: App, commands: tuple[str, ...], arguments: ArgumentCollection
) -> None:
    """A cyclopts configuration hook that fills each flag that the command line left unset."""
    argument = by_name(arguments).get("config")
    if argument is None or not argument.tokens:
        return
    path = Path(argument.tokens[-1].value)
    if (root := read_yaml(path)) is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold `flag: value` lines")
    fill_flags(flags, arguments, path, entries_of(path, root))


def fill_flags(
    flags: VllmFlags, arguments: ArgumentCollection, path: Path, entries: Entries
) -> None:
    own = by_name(arguments)
    given = {name for name, argument in own.items() if argument.tokens}
    seen = {"config"}
    for key, node in entries:
        where = f"{place_of(path, key)}: {key.value}"
        option = flags.find("--" + str(key.value).lstrip("-"))
        if option.keys:
            raise ConfigError(f"{where} must be written as a nested mapping")
        if option.name in seen:
            raise ConfigError(f"{where} is set twice")
        seen.add(option.name)
        if option.name in given or option.name in flags.foreign:
            continue
        flags.places[option.name] = where
        is_null = node.tag == "tag:yaml.org,2002:null"
        if not option.is_own:
            flags.foreign[option.name] = None if is_null else _value(where, option, node)
        elif option.name == "api_key" and (is_null or not node.value):
            # A template that was left unfilled must not open the server.
            raise ConfigError(f"{where} has no value")
        elif option.name == "hf_token" and node.tag == "tag:yaml.org,2002:bool":
            continue  # As in vLLM, this gives the flag without a value, or leaves it out.
        elif not is_null:
            own[option.name].tokens.extend(_tokens(where, option, node, own[option.name]))


def _value(where: str, option: Option, node: yaml.Node) -> object:
    if option.arity == "switch":
        return _switch(where, node) != option.is_negated  # `no-x: true` says `x: false`.
    return json_or_text(_text(where, node))


def _tokens(where: str, option: Option, node: yaml.Node, argument: Argument) -> list[Token]:
    if option.arity == "switch":
        return [Token(keyword=where, implicit_value=_value(where, option, node))]
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if len(items) > 1 and not argument.token_count()[1]:
        raise ConfigError(f"{where} takes one value, not a list")
    return [
        Token(keyword=where, value=_text(where, item), index=index)
        for index, item in enumerate(items)
    ]


def place_of(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def entries_of(path: Path, mapping: yaml.MappingNode) -> Entries:
    """With those that `<<: *anchor` brings in, unless the mapping sets them itself."""
    own = [(key, node) for key, node in mapping.value if key.tag != "tag:yaml.org,2002:merge"]
    merged = yaml.MappingNode(mapping.tag, list(mapping.value))
    try:
        yaml.SafeLoader("").flatten_mapping(merged)
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{place_of(path, mapping)}: `<<` must name a mapping") from None
    inherited = {str(key.value).replace("-", "_"): (key, node) for key, node in merged.value}
    for key, _ in own:
        inherited.pop(str(key.value).replace("-", "_"), None)
    return [*inherited.values(), *own]


def read_yaml(path: Path) -> yaml.Node | None:
    """Nodes and not values, so that `revision: 1.10` stays the text that was typed."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid YAML: {error}") from None
    return root


def _switch(where: str, node: yaml.Node) -> bool:
    value = yaml.SafeLoader.bool_values.get(str(node.value).lower())
    if value is None:
        raise ConfigError(f"{where} must be true or false")
    return bool(value)


def _text(where: str, node: yaml.Node) -> str:
    """What would be typed after the flag: a scalar as written, anything else as JSON."""
    if isinstance(node, yaml.ScalarNode):
        if "\0" in node.value:  # No command line can hold one, so no flag expects it.
            raise ConfigError(f"{where} has a NUL byte")
        return str(node.value)
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ConfigError(f"{where} cannot be written as JSON: {error}") from None
