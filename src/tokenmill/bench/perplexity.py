"""`tokenmill eval perplexity`: how well a model predicts windows of a text."""

import math
from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from tokenmill import LLM, SamplingParams, TokensPrompt
from tokenmill.bench.report import Figure, Report, progress_bar


def cut_windows(
    tokenizer: Tokenizer, text: str, size: int, stride: int | None
) -> Iterator[list[int]]:
    """Windows of `size` tokens, which each begin with the model's BOS if it has one.

    They lie end to end, or start `stride` characters apart, which picks the same passages for any
    tokenizer. A last, shorter window is left out unless it is the only one.
    """
    for index, window in enumerate(_all_windows(tokenizer, text, size, stride)):
        if len(window) == size or (index == 0 and len(window) > 1):
            yield window


def _all_windows(
    tokenizer: Tokenizer, text: str, size: int, stride: int | None
) -> Iterator[list[int]]:
    probe = tokenizer.encode("a")
    opening = probe.ids[: probe.special_tokens_mask.index(0)]
    room = max(size - len(opening), 1)

    def encode(passage: str) -> list[int]:
        return tokenizer.encode(passage, add_special_tokens=False).ids

    if stride is None:
        ids = encode(text)
        yield from (opening + ids[start : start + room] for start in range(0, len(ids), room))
        return
    for start in range(0, len(text), stride):
        # Tokenize well beyond the window, so that where the passage is cut changes no token in it.
        span = 8 * size
        while len(ids := encode(text[start : start + span])) < room + 32:
            if start + span >= len(text):
                break
            span *= 2
        yield opening + ids[:room]


def evaluate(llm: LLM, windows: Sequence[list[int]]) -> Report:
    """Every token but the first of each window is scored, given those before it in the window."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)
    losses: list[float] = []
    with progress_bar() as progress:
        for window in progress.track(windows, description="Windows"):
            (output,) = llm.generate(TokensPrompt(prompt_token_ids=window), params, use_tqdm=False)
            scores = zip(window, output.prompt_logprobs or (), strict=True)
            losses += (-position[token].logprob for token, position in scores if position)
    mean_loss = math.fsum(losses) / len(losses)
    return Report(
        f"Perplexity of {llm.model_config.name}",
        [
            Figure("windows", "Windows", len(windows), ","),
            Figure("scored_tokens", "Scored tokens", len(losses), ","),
            Figure("mean_loss", "Mean loss (nats)", mean_loss, ".4f"),
            Figure("perplexity", "Perplexity", math.exp(mean_loss), ",.3f"),
        ],
    )
