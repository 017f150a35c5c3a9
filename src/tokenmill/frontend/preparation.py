"""A public import path of `tokenmill.PreparedRequest`."""

from tokenmill.frontend.generate.preparation import PreparedRequest

__all__ = ["PreparedRequest"]
