"""One run of a batch file. Options and paths are checked before the model loads."""

import asyncio
import itertools
import logging
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

from tokenmill.batch.journal import Journal
from tokenmill.batch.lines import BatchError, BatchInput
from tokenmill.batch.records import Record
from tokenmill.batch.requests import BatchRequest, read_requests
from tokenmill.batch.window import Window
from tokenmill.config.args import EngineArgs
from tokenmill.config.pooler import read_pooler
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.runtime.observation import Activity
from tokenmill.frontend.runtime.progress import progress_bar
from tokenmill.server.apis.common.served import ServedModel, check_serving, serve_model
from tokenmill.server.options import ServerOptions

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def run_batch_file(
    args: EngineArgs, options: ServerOptions, source: Path, target: Path, retry_failed: bool = False
) -> None:
    """Raises `BatchError` if a request is left without a record, or if none has succeeded."""
    check_serving(args, options)
    num_unserved = 0
    with (
        BatchInput(source, options.max_body_bytes, options.max_body_image_bytes) as lines,
        Journal(target, lines) as journal,
        closing(read_requests(lines, _model_key(args))) as requests,
    ):
        total = lines.count()
        pending = journal.resume(requests, retry_failed)
        if journal.num_records:
            logger.info("%s already has %d records", target, journal.num_records)
        if first := next(pending, None):
            with AsyncLLM.from_engine_args(args) as llm:
                served, rest = serve_model(llm, options), itertools.chain([first], pending)
                num_unserved = _answer_all(served, rest, lines.is_ready, journal, total)
        journal.sort()
    _report(source, journal, num_unserved)


def _report(source: Path, journal: Journal, num_unserved: int) -> None:
    count, target = journal.num_records, journal.path
    errors = (
        f"{target} has {count} records, of which {journal.num_errors} are errors. The first is for "
        f"{journal.first_error}. To run those lines again, add --retry-failed"
    )
    if 0 < journal.num_errors < count:
        logger.warning("%s", errors)
    if num_unserved:
        raise BatchError(
            f"the engine could not serve {num_unserved} of the requests, which have no record in "
            f"{target}; the same command runs them"
        )
    if not count:
        logger.warning("%s has no requests", source)
    elif journal.num_errors == count:
        raise BatchError(f"no request succeeded: {errors}")
    elif not journal.num_errors:
        logger.info("%s has all %d answers", target, count)


def _answer_all(
    served: ServedModel,
    requests: Iterable[BatchRequest],
    is_ready: Callable[[], bool],
    journal: Journal,
    total: int | None,
) -> int:
    """Returns how many requests got no record.

    Progress is a bar on a terminal, and otherwise a line in the log now and then.
    """
    has_bar, logged_at = total is not None and sys.stderr.isatty(), time.monotonic()
    with progress_bar(total or 0, enabled=has_bar) as advance:
        advance(journal.num_records, 0)

        def write(line: int, record: Record) -> None:
            nonlocal logged_at
            journal.append(line, record)
            advance(1, 0)
            if not has_bar and time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
                logged_at = time.monotonic()
                logger.info("%d of %s records", journal.num_records, total or "the")

        async def run() -> int:
            loop = asyncio.get_running_loop()

            def count_tokens(activity: Activity) -> None:
                with suppress(RuntimeError):  # The loop closes before the engine does.
                    loop.call_soon_threadsafe(advance, 0, activity.generated_tokens)

            if has_bar:
                served.llm.observe(count_tokens)
            window = Window(served, write)
            await window.run(requests, is_ready)
            return window.num_unserved

        return asyncio.run(run())


def _model_key(args: EngineArgs) -> str:
    """Part of each record's id. Options that are not set leave it as earlier releases wrote it."""
    replaced = args.tokenizer, args.tokenizer_revision, args.hf_overrides
    key = repr((args.model, args.revision, *(replaced if any(replaced) else ())))
    return key + repr(read_pooler(args.pooler_config)) if args.pooler_config else key
