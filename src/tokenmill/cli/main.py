"""The entry point: the table of commands, logging, and errors as one line."""

import functools
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter
from cyclopts.help import DefaultFormatter

from tokenmill.cli.config_file import read_config_file
from tokenmill.cli.flags import need_model
from tokenmill.cli.help import help_columns
from tokenmill.cli.values import read_integers, read_objects
from tokenmill.cli.vllm_flags import VllmFlags
from tokenmill.errors import ConfigError, TokenmillError
from tokenmill.server.http.context import add_request_id
from tokenmill.version import __version__

# A command's module is imported only when it runs, so its summary is given here.
_COMMANDS = {
    "serve": ("serve:serve", "Serve models over OpenAI's, Anthropic's and Ollama's HTTP APIs."),
    "chat": ("interactive:chat", "Chat with a model, or with a running server."),
    "complete": ("interactive:complete", "Continue text with a model, or with a running server."),
    "run-batch": ("batch:run_batch", "Answer a file of requests in OpenAI's batch format."),
    "models": ("models:app", "List, download and remove models, and see whether one fits."),
    "bench": ("bench:app", "Measure latency and throughput, offline or against a server."),
    "eval": ("evaluate:app", "Measure a model's accuracy or perplexity."),
    "tune": ("tune:tune", "Choose the fastest kernel tiles for a model on this GPU."),
    "collect-env": ("collect_env:collect_env", "Describe this installation, for a bug report."),
}


def _build_app() -> App:
    app = App(
        name="tokenmill",
        help="An LLM inference and serving engine.",
        version=__version__,
        help_formatter=DefaultFormatter(column_specs=help_columns),
        # As in vLLM, the last of a repeated flag wins, so a wrapper's flags can be overridden.
        default_parameter=Parameter(negative_iterable=(), allow_repeating=True),
    )
    for name, (target, summary) in _COMMANDS.items():
        app.command(f"tokenmill.cli.{target}", name=name, help=summary)
    return app


def _run(argv: Sequence[str]) -> None:
    app = _build_app()
    commands, apps, words = app.parse_commands(argv)
    if commands and not commands[-1].startswith("-") and apps[-1].default_command:  # Not `--help`.
        flags = VllmFlags(commands[0], apps[-1].assemble_argument_collection())
        argv = [*commands, *flags.strip(words)]
        read_file = functools.partial(read_config_file, flags)
        app.config = read_file, read_objects, flags.apply, read_integers, need_model
    app(argv, exit_on_error=False, print_error=False, result_action="return_none")


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. An error of the user's is printed as one line, with a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    try:
        _configure_logging()
        _run(sys.argv[1:] if argv is None else argv)
    except CycloptsError as error:
        _fail(error, status=2)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python must not flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (TokenmillError, OSError) as error:
        _fail(error, status=1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _configure_logging() -> None:
    level = os.environ.get("TOKENMILL_LOGGING_LEVEL", "INFO").upper()
    if level not in logging.getLevelNamesMapping():
        raise ConfigError(
            f"TOKENMILL_LOGGING_LEVEL must be DEBUG, INFO, WARNING or ERROR, got {level!r}"
        )
    handler = logging.StreamHandler()
    handler.addFilter(add_request_id)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(request)s%(message)s",
        datefmt="%H:%M:%S",
        handlers=[handler],
    )
    logging.getLogger("tokenmill").setLevel(level)


def _fail(error: Exception, status: int) -> NoReturn:
    print("tokenmill: error:", " ".join(str(error).split()), file=sys.stderr)
    sys.exit(status)
