"""`--models FILE.yaml`: a list, of which each item is read as a `--config` file would be."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Annotated

import yaml
from cyclopts import App, ArgumentCollection, CycloptsError, Parameter

from tokenmill.cli.config_file import Entries, entries_of, fill_flags, place_of, read_yaml
from tokenmill.cli.flags import EngineFlags, ServerFlags
from tokenmill.cli.values import read_integers, read_objects
from tokenmill.cli.vllm_flags import VllmFlags
from tokenmill.errors import ConfigError
from tokenmill.server.options import MODEL_OPTIONS, ServerOptions
from tokenmill.server.pool.entry import PoolEntry

_SHARED = {field.name for field in dataclasses.fields(ServerOptions)} - MODEL_OPTIONS


def read_model_list(path: Path, options: ServerOptions) -> list[PoolEntry]:
    """Each model gets the server's `options`, except for those that belong to one model."""
    root = read_yaml(path)
    if not isinstance(root, yaml.SequenceNode) or not root.value:
        raise ConfigError(f"{path} must hold a list of models, each starting with `- model: NAME`")
    entries = []

    def add(
        engine: EngineFlags,
        *,
        server: ServerFlags = None,
        pinned: Annotated[bool, Parameter(negative=())] = False,
        idle_timeout: float = math.inf,
    ) -> None:
        own = {name: getattr(server or ServerOptions(), name) for name in MODEL_OPTIONS}
        entries.append(PoolEntry(engine, dataclasses.replace(options, **own), pinned, idle_timeout))

    app = App(default_command=add, default_parameter=Parameter(negative_iterable=()))
    arguments = app.assemble_argument_collection()
    for item in root.value:
        flags = VllmFlags("serve", arguments)
        fill = functools.partial(_fill, flags, path, item)
        app.config = fill, read_objects, flags.apply, read_integers
        try:
            app([], exit_on_error=False, print_error=False, result_action="return_none")
        except (CycloptsError, ConfigError) as error:
            place = "" if str(path) in str(error) else f"{place_of(path, item)}: "
            raise ConfigError(f"{place}{error}") from None
    return entries


def _fill(
    flags: VllmFlags,
    path: Path,
    item: yaml.Node,
    app: App,
    commands: tuple[str, ...],
    arguments: ArgumentCollection,
) -> None:
    if isinstance(item, yaml.ScalarNode):  # Only the model's name.
        pairs: Entries = [
            (yaml.ScalarNode(item.tag, "model", item.start_mark, item.end_mark), item)
        ]
    elif isinstance(item, yaml.MappingNode):
        pairs = entries_of(path, item)
    else:
        raise ConfigError("an item must be a model's name, or `option: value` lines")
    for key, _ in pairs:
        if flags.find(f"--{str(key.value).lstrip('-')}").name in {*_SHARED, "config"}:
            raise ConfigError(
                f"{place_of(path, key)}: {key.value} belongs to the whole server; give it on the "
                "command line"
            )
    fill_flags(flags, arguments, path, pairs)
    if not any(token.value for token in arguments["--model"].tokens):
        raise ConfigError("this item has no `model`")
