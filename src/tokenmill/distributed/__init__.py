"""The call with which vLLM's scripts free a model before they load the next. Public."""

import gc

__all__ = ["cleanup_dist_env_and_memory"]


def cleanup_dist_env_and_memory() -> None:
    """Free each `LLM` that is no longer referred to, with its workers. `close` does so at once."""
    gc.collect()
