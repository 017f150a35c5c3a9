"""The pins are only as good as their checkers, which must pass additions and catch all else."""

import sys
import types

import pytest

from tests.compat.commands import flag_faults, read_flags
from tests.compat.names import describe, fault

RELEASED = """
import abc, dataclasses, enum
LIMIT = 16
class Mode(enum.Enum):
    FAST = 'fast'
class Refusal(ValueError): pass
@dataclasses.dataclass
class Options:
    name: str
    size: int = 8
    tags: list = dataclasses.field(default_factory=list)
class Engine(abc.ABC):
    def __init__(self):
        self.width = 1
    @property
    def is_idle(self): pass
    @abc.abstractmethod
    def run(self, prompt, params=None, *, priority=0): pass
    async def abort(self, *ids): pass
Alias = Options
"""
NAMES = "LIMIT", "Mode", "Refusal", "Options", "Engine", "Alias"


def faults_after(old, new, monkeypatch):
    def load(source):
        module = types.ModuleType("library")
        monkeypatch.setitem(sys.modules, "library", module)
        exec(source, vars(module))
        return module

    assert RELEASED.count(old) == 1
    released, known = load(RELEASED), {}
    lines = [line for name in NAMES for line in describe(released, name, known)]
    changed = load(RELEASED.replace(old, new))
    return [why for line in lines if (why := fault(changed, line))]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("priority=0", "priority=0, salt=None"),
        ("params=None", "params=None, extra=1"),
        ("prompt,", "prompt: str = '',"),
        ("*, priority", "priority"),
        ("list)", "list)\n    seed: int = 0"),
        ("size: int", "size: float"),
        ("self.width = 1", "pass\n    width = property(lambda self: 1)\n    def more(self): pass"),
        ("class Refusal(ValueError): pass", "class Error(ValueError): pass\nRefusal = Error"),
    ],
)
def test_an_addition_passes(old, new, monkeypatch):
    assert faults_after(old, new, monkeypatch) == []


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("LIMIT = 16", "", "LIMIT is gone"),
        ("LIMIT = 16", "LIMIT = 32", "it is now 32"),
        ("'fast'", "'quick'", "it is now 'quick'"),
        ("(ValueError)", "(KeyError)", "it is no longer a subclass"),
        ("def run", "def start", "run is gone"),
        ("self.width", "self.size", "it no longer has width"),
        ("    @property\n", "", "it no longer has is_idle"),
        ("prompt, params=None", "params=None, prompt=None", "prompt is no longer argument 1"),
        ("params=None, *,", "*, params=None,", "params is no longer argument 2"),
        ("prompt,", "prompt, /,", "the parameter prompt is gone"),
        ("prompt,", "text,", "the parameter prompt is gone"),
        ("priority=0", "priority=1", "the default of priority is now 1"),
        ("priority=0", "priority", "priority is now required"),
        ("priority=0", "priority=0, salt", "the new parameter salt is required"),
        ("    size", "    seed: int = 0\n    size", "size is no longer argument 2"),
        ("=list", "=dict", "the default of tags is now {}"),
        ("*ids", "ids=()", "*ids is gone"),
        ("async def", "def", "it changed between `def` and `async def`"),
        ("    async", "    @abc.abstractmethod\n    async", "it now also requires abort"),
        ("Alias = Options", "class Alias(Options): pass", "they are now two objects"),
    ],
)
def test_a_breaking_change_is_caught(old, new, why, monkeypatch):
    assert why in faults_after(old, new, monkeypatch)


@pytest.mark.parametrize(
    ("row", "faults"),
    [
        ("--mode -m --kind CHOICE  Text. [choices: a, b, c] [default: a]", []),
        ("--mode CHOICE  Was -m. [choices: a, b] [default: a]", ["-m is gone"]),
        ("--mode -m  [choices: a] [default: a]", ["--mode no longer takes b"]),
        ("--mode -m  [choices: a, b] [default: b]", ["the default of --mode is now b"]),
        ("*  --mode -m --new  [default: a] [required]", ["--mode is now required"]),
    ],
)
def test_flags_may_only_be_added(row, faults):
    found = flag_faults(["--mode -m | choices: a, b | default: a"], read_flags(f"│ {row} │"))
    assert found[:1] == faults
