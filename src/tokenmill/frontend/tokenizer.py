"""A public import path of `tokenmill.Tokenizer`."""

from tokenmill.frontend.text.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
