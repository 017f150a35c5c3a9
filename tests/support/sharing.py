"""Lets engines share SmolLM2's tokenizer and its grammar compiler.

Preparing the two takes most of a tiny model's start-up. Tests of text and of loading do not share.
"""

import contextlib
from unittest import mock

from tokenmill.checkpoints import text
from tokenmill.frontend.generate.constraints import ConstraintBuilder

_LARGE = 2**20
_tokenizers, _compilers = {}, {}


@contextlib.contextmanager
def shared_tokenizers():
    read, compiler_of = text._read_tokenizer, ConstraintBuilder._get_compiler

    def read_once(path):
        if path.stat().st_size < _LARGE:
            return read(path)
        # Loading goes on to apply the folder's settings to the tokenizer, so they are in the key.
        key = tuple(file.read_bytes() for file in sorted(path.parent.glob("*token*.json")))
        if key not in _tokenizers:
            _tokenizers[key] = read(path)
        return _tokenizers[key]

    def compiler_once(builder):
        if not any(builder._tokenizer is shared for shared in _tokenizers.values()):
            return compiler_of(builder)
        key = id(builder._tokenizer), builder._vocab_size
        if key not in _compilers:
            _compilers[key] = compiler_of(builder)
        return _compilers[key]

    with (
        mock.patch.object(text, "_read_tokenizer", read_once),
        mock.patch.object(ConstraintBuilder, "_get_compiler", compiler_once),
    ):
        yield
