"""How many real JSON schemas are enforced: `python -m benchmarks.schema_coverage FOLDER`.

FOLDER is `maskbench/data` of github.com/guidance-ai/jsonschemabench. Each file there has a schema,
with valid and invalid instances. An instance is taken if every one of its tokens is in the mask at
its turn, and then the end-of-sequence token. No model runs.

A grammar writes keys in the schema's order, so each instance is tried both as it is published and
with its keys in that order.
"""

import argparse
import functools
import json
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tokenmill import StructuredOutputsParams
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.json import Json
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.generate.constraints import ConstraintBuilder
from tokenmill.grammar.constraint import ConstraintError, TokenConstraint, allows
from tokenmill.grammar.narrowing.rewrite import narrowed
from tokenmill.grammar.sets.shapes import Shape, root_shapes


def takes(constraint: TokenConstraint, token_ids: Sequence[int]) -> bool:
    try:
        for token_id in token_ids:
            if not allows(constraint.mask(), token_id):
                return False
            constraint.advance(token_id)
    except ConstraintError:
        return False
    return True


def in_key_order(value: Json, shapes: Sequence[Shape]) -> Json:
    if isinstance(value, list):
        return [
            in_key_order(item, [inner for shape in shapes for inner in shape.of_item(index)])
            for index, item in enumerate(value)
        ]
    if not isinstance(value, dict):
        return value
    order = list(value)
    for shape in shapes:
        match shape.schema:
            case {"properties": dict(named), "required": list(required)} if all(
                key in value for key in required
            ) and all(named.get(key) is not False for key in value):
                order = [key for key in {**named, **value} if key in value]
                if value.keys() <= named.keys():
                    break
    return {
        key: in_key_order(value[key], [s for shape in shapes for s in shape.of_property(key)])
        for key in order
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    checkpoint = open_checkpoint(args.model)
    tokenizer, end = checkpoint.text.tokenizer, min(checkpoint.eos_token_ids)
    builder = ConstraintBuilder(checkpoint, tokenizer.get_vocab_size())
    # With a list of tokens, text that the grammar dictates may be split in any way.
    every_token = range(tokenizer.get_vocab_size())
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    counts = Counter[str]()
    for path in random.Random(args.seed).sample(sorted(args.folder.glob("*.json")), args.count):
        sample = json.loads(path.read_bytes())
        try:
            form = StructuredOutputsParams(json=json.dumps(sample["schema"]))
            start = builder.build(form, every_token)
        except InvalidRequestError as error:
            print(f"{path.name}: {error}")
            continue
        assert start is not None
        counts["schemas"] += 1
        shapes = root_shapes(narrowed(sample["schema"]))
        for index, test in enumerate(sample.get("tests", ())):
            values = test["data"], in_key_order(test["data"], shapes)
            texts = [json.dumps(value, ensure_ascii=False) for value in values]
            taken = {text: takes(start.fork(), [*encode(text).ids, end]) for text in set(texts)}
            kind, is_taken = "valid" if test["valid"] else "invalid", any(taken.values())
            counts.update({kind: 1, f"{kind} right": is_taken == test["valid"]})
            counts["as published"] += test["valid"] and taken[texts[0]]
            if is_taken != test["valid"]:
                print(f"{path.name}: wrong on the {kind} instance {index}")
    for label, part, whole in (
        ("schemas accepted", counts["schemas"], args.count),
        ("invalid instances rejected", counts["invalid right"], counts["invalid"]),
        ("valid instances taken, keys in order", counts["valid right"], counts["valid"]),
        ("valid instances taken as published", counts["as published"], counts["valid"]),
    ):
        print(f"{label}: {part} of {whole} ({part / max(whole, 1):.1%})")


if __name__ == "__main__":
    main()
