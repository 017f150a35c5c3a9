"""Describes public names as lines of text, and checks that such a line still holds.

A line is one of these, under a heading that names the module:

    PromptType                          the name exists
    LLM has args tokenizer              instances have these attributes, which are not methods
    LLM.generate(prompts, *, n=1)       every call that this signature allows still means the same
    async AsyncLLM.abort(id)            likewise, for an `async def`
    CompilationMode.NONE = 0            the constant has this value
    ConfigError < builtins:ValueError   it is a subclass
    Logprob is tokenmill:Logprob        it is the same object
    Family requires stack               a subclass, or a typed dictionary, needs no more than these

A default that is not a literal is written `...`, and only has to exist. Additions always pass.
"""

import ast
import dataclasses
import dis
import enum
import functools
import importlib
import inspect
import itertools
import re
import typing
from inspect import Parameter

_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_NAMED = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
_SPECIAL = re.compile(r"__(a?enter|a?exit|call|contains|len|iter|getitem)__")


class _Source(str):
    """A default as it is written."""

    __repr__ = str.__str__


def read_sections(text):
    """The lines under each `[heading]`."""
    sections = {}
    for line in text.splitlines():
        if line.startswith("["):
            lines = sections.setdefault(line[1:-1], [])
        elif line and not line.startswith("#"):
            lines.append(line)
    return sections


def describe(module, name, known):
    """The lines for one name. `known` maps the id of each class described so far to its path."""
    value = getattr(module, name)
    if id(value) in known:
        yield f"{name} is {known[id(value)]}"
    elif inspect.isclass(value):
        known[id(value)] = f"{module.__name__}:{name}"
        yield from _describe_class(name, value, known)
    elif inspect.isfunction(value):
        yield _call_line(name, value, _signature(value))
    elif isinstance(value, int | float):
        yield f"{name} = {value!r}"
    else:
        yield name


def fault(module, line):
    """Why a program that relies on `line` would break, or None."""
    is_async, path, rest = re.fullmatch(r"(async )?([\w.]+)(.*)", line).groups()
    owner, value = None, module
    for name in path.split("."):
        if not hasattr(value, name):
            return f"{name} is gone"
        owner, value = value, getattr(value, name)
    if rest.startswith("("):
        if not callable(value):
            return "it is no longer callable"
        if bool(is_async) != _is_async(value):
            return "it changed between `def` and `async def`"
        return _signature_fault(_parse(rest), _signature(value, owner, name))
    match rest.split(maxsplit=1):
        case ["=", written] if _literal(value) != written:
            return f"it is now {_literal(value)}"
        case ["is", other] if value is not _find(other):
            return "they are now two objects"
        case ["<", base] if not issubclass(value, _find(base)):
            return "it is no longer a subclass"
        case ["requires", names] if added := _required(value) - set(names.split()):
            return f"it now also requires {', '.join(sorted(added))}"
        case ["has", names] if lost := [n for n in names.split() if not _has_attribute(value, n)]:
            return f"it no longer has {', '.join(lost)}"
    return None


def _describe_class(name, kind, known):
    is_enum, is_protocol = issubclass(kind, enum.Enum), typing.Protocol in kind.__bases__
    is_plain_error = issubclass(kind, Exception) and "__init__" not in vars(kind)
    if is_enum or is_protocol or is_plain_error or typing.is_typeddict(kind):
        yield name
    else:
        yield f"{name}{_signature(kind)}"
    inherited = set()
    for base in kind.__mro__[1:]:
        if id(base) in known:
            if base in kind.__bases__:
                yield f"{name} < {known[id(base)]}"
            inherited |= {*dir(base), *_instance_attributes(base)}
        elif base.__module__ == "builtins" and base is not object and base in kind.__bases__:
            yield f"{name} < builtins:{base.__name__}"
    if inspect.isabstract(kind) or typing.is_typeddict(kind):
        yield f"{name} requires {' '.join(sorted(_required(kind))) or 'nothing'}"
    if is_enum:
        yield from (f"{name}.{key} = {item.value!r}" for key, item in kind.__members__.items())
        return
    declared = {key for base in _own_classes(kind) for key in vars(base)}
    members = sorted((declared | _instance_attributes(kind)) - inherited)
    members = [key for key in members if not key.startswith("_") or _SPECIAL.fullmatch(key)]
    if attributes := [key for key in members if _has_attribute(kind, key)]:
        yield f"{name} has {' '.join(attributes)}"
    for key in members:
        if key not in attributes:
            method = getattr(kind, key)
            yield _call_line(f"{name}.{key}", method, _signature(method, kind, key))


def _has_attribute(kind, name):
    if not hasattr(kind, name):
        return name in _instance_attributes(kind)
    value = getattr(kind, name)
    is_method = inspect.isfunction(value) or inspect.ismethod(value)
    return not is_method or name in getattr(kind, "__dataclass_fields__", ())


def _own_classes(kind):
    package = kind.__module__.partition(".")[0]
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] == package]


@functools.cache
def _instance_attributes(kind):
    """The names that a class annotates, or that one of its methods assigns to `self`."""
    names = set()
    for base in _own_classes(kind):
        names |= set(inspect.get_annotations(base))
        for method in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            for load, store in itertools.pairwise(steps):
                target = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
                if store.opname == "STORE_ATTR" and target == ("self",):
                    names.add(store.argval)
    return names


def _required(kind):
    return set(getattr(kind, "__required_keys__", None) or getattr(kind, "__abstractmethods__", ()))


def _find(path):
    module, name = path.split(":")
    return getattr(importlib.import_module(module), name)


def _is_async(value):
    return inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)


def _call_line(name, function, signature):
    return f"{'async ' * _is_async(function)}{name}{signature}"


def _literal(value):
    text = repr(value.value if isinstance(value, enum.Enum) else value)
    try:
        return repr(ast.literal_eval(text))
    except (SyntaxError, ValueError):
        return "..."


def _signature(value, owner=None, name=""):
    """As a caller sees it: without `self` and annotations, and with defaults as text."""
    parameters = list(inspect.signature(value).parameters.values())
    if inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name)):
        del parameters[0]
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    plain = []
    for parameter in parameters:
        default = parameter.default
        if default is not Parameter.empty:
            default = _Source(_literal(made.get(parameter.name, default)))
        plain.append(parameter.replace(annotation=Parameter.empty, default=default))
    return inspect.Signature(plain)


def _parse(text):
    return _signature(eval(f"lambda {text[1:-1]}: None", {}))


def _signature_fault(old, new):
    places = [p for p in new.parameters.values() if p.kind in _POSITIONAL]
    kept = set()
    for place, before in enumerate(old.parameters.values()):
        if before.kind in _VARIADIC:
            if before.kind not in {p.kind for p in new.parameters.values()}:
                return f"{before} is gone"
            if before.kind is Parameter.VAR_POSITIONAL and len(places) > place:
                return f"{places[place].name} takes an argument that went to {before}"
            continue
        now = new.parameters.get(before.name)
        if before.kind is Parameter.POSITIONAL_ONLY:
            now = places[place] if place < len(places) else None
        if now is None or (before.kind in _NAMED and now.kind not in _NAMED):
            return f"the parameter {before.name} is gone"
        if before.kind in _POSITIONAL and places[place : place + 1] != [now]:
            return f"{before.name} is no longer argument {place + 1}"
        if before.default is not Parameter.empty:
            if now.default is Parameter.empty:
                return f"{before.name} is now required"
            if before.default not in ("...", now.default):
                return f"the default of {before.name} is now {now.default}"
        kept.add(now.name)
    for now in new.parameters.values():
        if now.name not in kept and now.kind not in _VARIADIC and now.default is Parameter.empty:
            return f"the new parameter {now.name} is required"
    return None
