"""The helper with which vLLM's examples show a vector. Public."""

from collections.abc import Sequence

__all__ = ["print_embeddings"]

_NUM_SHOWN = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    """Print the first numbers of a vector, and its length."""
    shown = [*map(str, embeds[:_NUM_SHOWN]), *(["..."] if len(embeds) > _NUM_SHOWN else [])]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
