"""The progress bar of an offline call or a batch file."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_DRAWS = 0.25


@contextlib.contextmanager
def progress_bar(total: int, *, enabled: bool) -> Iterator[Callable[[int, int], None]]:
    """Yield `advance(requests finished, tokens generated)`, which is cheap enough for every step.

    The bar goes to standard error, and only if that is a terminal or a notebook.
    """
    if not enabled or not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        yield lambda finished, tokens: None
        return
    from rich import progress
    from rich.console import Console

    # Drawn from the step loop: a refresh thread would take a core from the kernels.
    bar = progress.Progress(
        progress.TextColumn("Prompts"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}"),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total)
    start = drawn_at = time.monotonic()
    num_finished = num_tokens = 0

    def advance(finished: int, tokens: int) -> None:
        nonlocal drawn_at, num_finished, num_tokens
        num_finished += finished
        num_tokens += tokens
        now = time.monotonic()
        if now - drawn_at > _SECONDS_BETWEEN_DRAWS or num_finished == total:
            drawn_at = now
            rate = (
                f"{num_tokens / max(now - start, 1e-9):.1f} output tokens/s" if num_tokens else ""
            )
            bar.update(task, completed=num_finished, description=rate, refresh=True)

    with bar:
        yield advance
