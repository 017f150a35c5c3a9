"""A public import path of `tokenmill.Places`."""

from tokenmill.frontend.runtime.admission import Places

__all__ = ["Places"]
