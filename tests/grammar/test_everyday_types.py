"""What pydantic and zod write for everyday types."""

import datetime
import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pydantic.v1
import pytest

from tests.support.constraints import accepts, builder, random_reply
from tokenmill.frontend.types.structured import StructuredOutputsParams as Form

UUID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


def check(form, good, bad):
    assert [value for value in good + bad if accepts(form, json.dumps(value))] == good


@pytest.mark.parametrize("module", [pydantic, pydantic.v1])
def test_pydantics_types_in_both_versions(module):
    fields = {
        "tags": (set[str], ["b", "a"]),
        "colours": (frozenset[Colour], ["blue", "red"]),
        "by_colour": (dict[Colour, int], {"red": 1}),
        "id": (module.UUID4, UUID),
        "path": (Path, "/a b"),
        "data": (bytes, "abc"),
        "secret": (module.SecretStr, "abc"),
        "url": (module.HttpUrl, "https://example.com/a"),
        "address": (module.IPvAnyAddress, "10.0.0.1"),
        "pair": (tuple[int, str], [1, "a"]),
        "day": (datetime.date | None, "2024-01-31"),
        "price": (module.condecimal(max_digits=5, decimal_places=2), 1.5),
    }
    model = module.create_model("M", **{name: (kind, ...) for name, (kind, _) in fields.items()})
    value = {name: example for name, (_, example) in fields.items()}
    model(**value)
    wrong = [{"tags": ["a", "a"]}, {"id": UUID.replace("-4", "-1")}, {"pair": [1, 1]}]
    check(Form(json=model), [value], [value | change for change in wrong])


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (dict[Colour, int], [{}, {"blue": 1}], [{"green": 1}, {"red": "a"}]),
        (dict[Literal["a"], int], [{"a": 1}], [{"b": 1}]),
        (dict[pydantic.UUID4, int], [{UUID: 1}], [{"a": 1}]),
        (dict[datetime.date, int], [{"2024-01-31": 1}], [{"2024-02-31": 1}]),
    ],
)
def test_the_keys_of_a_dict(kind, good, bad):
    schema = pydantic.TypeAdapter(kind).json_schema()
    check(Form(json=schema), good, bad)


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    on: bool = False


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Annotated[Leaf | Branch, pydantic.Field(discriminator='kind')]"


def test_a_recursive_union_always_writes_its_tag_though_it_has_a_default():
    start = builder().build(Form(json=Branch, disable_additional_properties=True))
    replies = [Branch.model_validate_json(random_reply(start.fork(), seed)) for seed in range(6)]
    assert {reply.child.kind for reply in replies} == {"leaf", "branch"}
    check(Form(json=Branch), [{"child": {"kind": "leaf"}}], [{"child": {"on": True}}])


def string(name, pattern):
    return {"type": "string", "format": name, "pattern": pattern}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
            [{"a": 1}],
            [{"a": "b"}],
        ),
        (string("email", r"^(?!\.)(?!.*\.\.)[\w'+\-\.]+@[a-z.]+$"), ["a.b@c.de"], ["a..b@c.de"]),
        (
            string("duration", r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"),
            ["P2W", "P1DT2H", "PT5M"],
            ["P", "P1DT", "P1Y"],
        ),
        (  # A decimal of five digits, with up to two after the point.
            {"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2})$"},
            ["-1.50", "007"],
            ["", "+", "1.234", "1234"],
        ),
        (string("lowercase", "^[^A-Z]*$"), ["a b"], ["aB"]),
        (string("base64", "^$|^[a-zA-Z=]+$"), ["", "YQ=="], ["Y", "1234"]),
        (string("cuid", r"^[cC][^\s-]{8,}$"), ["c12345678"], ["c1234-5678"]),
        (string("emoji", r"^(?=.*\p{Lu})[\p{L}]+$"), ["aB"], ["ab"]),
        ({"type": "number", "minimum": -3.4e38, "maximum": 1.7e308}, [-2.5, 10**18], ["1"]),
    ],
)
def test_the_shapes_that_zod_and_others_write(schema, good, bad):
    check(Form(json=schema), good, bad)
