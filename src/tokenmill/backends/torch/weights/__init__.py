"""Weights on a device: their formats, how they get there, and how they leave it during sleep."""

from tokenmill.backends.torch.weights.matrix import Matrix

__all__ = ["Matrix"]
"""Public, for device plug-ins."""
