"""Drives token constraints without a model."""

import dataclasses
import functools
import random
import re

import numpy as np
from tokenizers import Tokenizer

from tests.support.models import SMOL
from tokenmill.checkpoints import open_checkpoint
from tokenmill.frontend.generate.constraints import ConstraintBuilder

EOS = 2
VOCAB_SIZE = 49_230
"""Beyond the tokenizer's, and no multiple of 32."""

PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_MARKERS = ["<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]


def deepseek(text):
    """`<|a b|>` as DeepSeek spells its tokens."""
    spell = str.maketrans("| ", "\uff5c\u2581")
    return re.sub(r"<\|[\w ]+\|>", lambda found: found[0].translate(spell), text)


FAMILY_PLAIN_MARKERS = [
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", "<function_calls>", "</function_calls>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    *(
        deepseek(f"<|tool {kind} {side}|>")
        for kind in ("calls", "call", "outputs", "output")
        for side in ("begin", "end")
    ),
    deepseek("<|tool sep|>"),
]
FAMILY_SPECIAL_MARKERS = [
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>', "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>"),
]


@functools.cache
def _smol():
    return open_checkpoint(SMOL)


@functools.cache
def tokenizer(markers=False):
    """SmolLM2's. With `markers`, each marker is one token, special or not as its makers have it."""
    if not markers:
        return _smol().text.tokenizer
    extended = Tokenizer.from_str(tokenizer().to_str())
    extended.add_tokens(PLAIN_MARKERS)
    extended.add_special_tokens(SPECIAL_MARKERS)
    extended.add_tokens(FAMILY_PLAIN_MARKERS)
    extended.add_special_tokens(FAMILY_SPECIAL_MARKERS)
    return extended


def checkpoint(template=None, markers=False, **changes):
    text = dataclasses.replace(_smol().text, tokenizer=tokenizer(markers))
    if template is not None:
        text = dataclasses.replace(text, chat_templates={"default": template})
    return dataclasses.replace(_smol(), **{"text": text, "eos_token_ids": {EOS}, **changes})


@functools.cache
def builder(markers=False):
    return ConstraintBuilder(checkpoint(markers=markers), VOCAB_SIZE)


def encode(text, markers=False):
    return tokenizer(markers).encode(text, add_special_tokens=False).ids


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little"))


def allows(constraint, token_id):
    return bool(int(constraint.mask()[token_id // 32]) >> token_id % 32 & 1)


def accepts(params, text, markers=False, prompt=""):
    """Whether a reply of this text may end. The bad word only lifts the demand for one spelling."""
    constraint = builder(markers).build(
        params, bad_words=["zqzq"], prompt_token_ids=encode(prompt, markers)
    )
    for token_id in [*encode(text, markers), EOS]:
        if not allows(constraint, token_id):
            return False
        constraint.advance(token_id)
    return True


@functools.cache
def _punctuation(markers):
    pieces = dict(sorted(tokenizer(markers).get_vocab().items()))  # Its own order varies by run.
    return np.array(
        [i for text, i in pieces.items() if re.fullmatch(r'[]["}{,)Ċ<>]|[<[].+[]>]', text)]
    )


def random_reply(constraint, seed, markers=False, lure=""):
    """The text of a random walk to the end, which leans to punctuation and to the text `lure`."""
    rng, token_ids, lured = random.Random(seed), [], []
    for _ in range(3000):
        if not lured and rng.random() < 0.1:
            lured = encode(lure, markers)
        if allows(constraint, EOS) and rng.random() < 0.2:
            return tokenizer(markers).decode(token_ids, skip_special_tokens=False)
        if lured and allows(constraint, lured[0]):
            token_id = lured.pop(0)
        else:
            lured, choices = [], allowed(constraint)
            closing = _punctuation(markers)[np.isin(_punctuation(markers), choices)]
            token_id = int(rng.choice(closing if len(closing) and rng.random() < 0.6 else choices))
        if token_id != EOS:
            constraint.advance(token_id)
            token_ids.append(token_id)
    raise AssertionError(f"no end to {tokenizer(markers).decode(token_ids)!r}")
