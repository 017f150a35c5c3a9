"""The helpers that vLLM's scripts import from here. Public."""

import uuid

from tokenmill.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    """For a request's id."""
    return uuid.uuid4().hex
