"""Takes the flags that a command lacks off its command line, and screens them with its own."""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from cyclopts import UNSET, App, Argument, ArgumentCollection, CycloptsError, Token

from tokenmill.cli.values import set_nested
from tokenmill.config.flag_text import flag_of, json_or_text, kinds
from tokenmill.config.screening import Arity, Rules, screen
from tokenmill.config.vllm_options import BATCH_RULES, ENGINE_RULES, SERVE_RULES, SHORT_FLAGS
from tokenmill.errors import ConfigError

_FLAG = re.compile(r"--?[A-Za-z]")
_RULES = {"serve": SERVE_RULES, "run-batch": BATCH_RULES}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class Option(NamedTuple):
    """What a flag or a key of a config file refers to."""

    name: str
    keys: tuple[str, ...]
    """Those after the name in `--compilation-config.mode`."""
    is_negated: bool
    is_own: bool
    arity: Arity
    """An unknown option counts as a list, so that its values are not taken for the model."""


class VllmFlags:
    """Call `strip` before cyclopts parses, and give it `apply` as a configuration hook."""

    def __init__(self, command: str, arguments: ArgumentCollection) -> None:
        self._arguments, self._own = arguments, by_name(arguments)
        loads_model = "tensor_parallel_size" in self._own
        self._rules = _RULES.get(command, ENGINE_RULES if loads_model else Rules())
        self._switches = {name for name, arity in self._rules.arities.items() if arity == "switch"}
        self._switches -= self._own.keys()
        self._switches |= {name for name, each in self._own.items() if kinds(each.hint) == {bool}}
        self.foreign: dict[str, object] = {}
        """The value of each option that was given, and that the command lacks."""
        self.places: dict[str, str] = {}
        """How a message names those that came from a file."""
        self._has_typed_foreign = False

    def find(self, flag: str) -> Option:
        """`flag` may be cut short, as vLLM's parser allows, if only one name begins so."""
        head, *keys = flag.split(".")
        name = SHORT_FLAGS.get(head) or head.lstrip("-").replace("-", "_")
        known = {*self._own, *self._rules.arities, *(f"no_{each}" for each in self._switches)}
        longer = [each for each in known if each.startswith(name)]
        if name not in known and head.startswith("--") and len(longer) == 1:
            name = longer[0]
        is_negated = name.startswith("no_") and name[3:] in self._switches
        name = name[3:] if is_negated else name
        arity = "switch" if name in self._switches else self._rules.arities.get(name, "list")
        return Option(name, tuple(keys), is_negated, name in self._own, arity)

    def strip(self, words: Sequence[str]) -> list[str]:
        """The words that cyclopts is to parse, with the command's own flags written in full."""
        kept, rest = [], deque(words)
        while rest and rest[0] != "--":
            word = rest.popleft()
            flag, equals, text = word.partition("=")
            if not _FLAG.match(word) or word in ("-h", "--help", "--version"):
                kept.append(word)
            elif word.replace("_", "-") == "--hf-token" and (not rest or _FLAG.match(rest[0])):
                continue  # Alone, it asks for the user's own token, which is the default.
            elif argument := self._as_typed(flag):
                kept.append(word)
                if argument.parameter.allow_leading_hyphen and rest and word in argument.names:
                    kept.append(rest.popleft())
            elif (option := self.find(flag)).is_own:
                full = ".".join([flag_of(option.name), *option.keys])
                if option.is_negated:
                    equals, text = "=", str(not _truth(flag, text if equals else "true"))
                kept.append(full + equals + text)
            else:
                self._take(option, flag, text if equals else None, rest)
                # A word here is the model, which a list before the removed flag must not absorb.
                if rest and not rest[0].startswith("-"):
                    kept.insert(0, rest.popleft())
        self._has_typed_foreign = bool(self.foreign)
        return [*kept, *rest]

    def _as_typed(self, flag: str) -> Argument | None:
        """The argument that cyclopts finds by itself, as it does for `-O3`."""
        is_short = not flag.startswith("--") and flag.partition(".")[0] not in SHORT_FLAGS
        for term in (flag, flag[:2]) if is_short else (flag,):
            try:
                return self._arguments.match(term)[0]
            except ValueError:
                continue
        return None

    def _take(self, option: Option, flag: str, text: str | None, rest: deque[str]) -> None:
        if option.arity == "switch":
            if text is None:
                text = rest.popleft() if rest and rest[0].lower() in _TRUTH else "true"
            self.foreign[option.name] = _truth(flag, text) != option.is_negated
            return
        texts = [] if text is None else [text]
        takes_many = option.arity == "list" and not option.keys
        while rest and not _FLAG.match(rest[0]) and (takes_many or not texts):
            texts.append(rest.popleft())
        if option.name not in self._rules.arities:
            self.foreign[option.name], self.places[option.name] = None, flag
        elif not texts:
            raise ConfigError(f"{flag} needs a value")
        elif option.keys:
            set_nested(self.foreign, (option.name, *option.keys), texts[0], flag)
        else:
            values = [json_or_text(each) for each in texts]
            self.foreign[option.name] = values if takes_many else values[0]

    def apply(self, app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
        own = by_name(arguments)
        last = {name: each.tokens[-1] for name, each in own.items() if each.tokens}
        given = {
            name: token.value if token.implicit_value is UNSET else token.implicit_value
            for name, token in last.items()
        }
        try:
            kept = screen(given | self.foreign, own, self._rules, flag_of, self.places)
        except ConfigError as error:
            if self.foreign and not self._has_typed_foreign:
                raise  # A file's mistake has the exit status 1, and the command line's has 2.
            raise CycloptsError(msg=str(error)) from None
        for name, argument in own.items():
            if name in given and name not in kept:
                argument.tokens.clear()
            elif name in kept and kept[name] != given.get(name, UNSET):
                argument.tokens[:] = [Token(keyword=argument.name, implicit_value=kept[name])]


def _truth(flag: str, text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ConfigError(f"{flag} must be true or false, got {text!r}")
    return _TRUTH[text.lower()]


def by_name(arguments: ArgumentCollection) -> dict[str, Argument]:
    flags = (argument for argument in arguments if argument.name.startswith("--"))
    return {argument.name[2:].replace("-", "_"): argument for argument in flags}
