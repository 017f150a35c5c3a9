"""One run of a batch file. Options and paths are checked before the model loads."""

import asyncio
import itertools
import logging
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

from tokenmill.batch.journal import Journal, Record
from tokenmill.batch.lines import BatchInput
from tokenmill.batch.requests import BatchRequest, read_requests
from tokenmill.batch.window import Window
from tokenmill.config.args import EngineArgs
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.runtime.observation import Activity
from tokenmill.frontend.runtime.progress import progress_bar
from tokenmill.server.apis.common.served import ServedModel, check_serving, serve_model
from tokenmill.server.options import ServerOptions

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def run_batch_file(args: EngineArgs, options: ServerOptions, source: Path, target: Path) -> None:
    check_serving(args, options)
    with (
        BatchInput(source, options.max_body_bytes) as lines,
        Journal(target, lines) as journal,
        closing(read_requests(lines, repr((args.model, args.revision)))) as requests,
    ):
        total = lines.count()
        first = journal.resume(requests)
        if journal.num_records:
            logger.info("%s already has %d records", target, journal.num_records)
        if first:
            with AsyncLLM.from_engine_args(args) as llm:
                rest = itertools.chain([first], requests)
                _answer_all(serve_model(llm, options), rest, lines.is_ready, journal, total)
    count = journal.num_records
    if not count:
        logger.warning("%s has no requests", source)
    elif journal.num_errors:
        logger.warning(
            "%s has %d records, of which %d are errors. The first is for %s",
            *(target, count, journal.num_errors, journal.first_error),
        )
    else:
        logger.info("%s has all %d answers", target, count)


def _answer_all(
    served: ServedModel,
    requests: Iterable[BatchRequest],
    is_ready: Callable[[], bool],
    journal: Journal,
    total: int | None,
) -> None:
    """Progress is a bar on a terminal, and otherwise a line in the log now and then."""
    has_bar, logged_at = total is not None and sys.stderr.isatty(), time.monotonic()
    with progress_bar(total or 0, enabled=has_bar) as advance:
        advance(journal.num_records, 0)

        def write(record: Record) -> None:
            nonlocal logged_at
            journal.append(record)
            advance(1, 0)
            if not has_bar and time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
                logged_at = time.monotonic()
                logger.info("%d of %s records", journal.num_records, total or "the")

        async def run() -> None:
            loop = asyncio.get_running_loop()

            def count_tokens(activity: Activity) -> None:
                with suppress(RuntimeError):  # The loop closes before the engine does.
                    loop.call_soon_threadsafe(advance, 0, activity.generated_tokens)

            if has_bar:
                served.llm.observe(count_tokens)
            await Window(served, write).run(requests, is_ready)

        asyncio.run(run())
