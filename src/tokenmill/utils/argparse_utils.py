"""vLLM's import path and name for the parser that `EngineArgs.add_cli_args` fills. Public."""

from argparse import ArgumentParser as FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
