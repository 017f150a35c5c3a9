"""Writes the choices of a completion, with the prompt that they may echo."""

import itertools

from tokenmill.frontend.text.special_tokens import special_tokens_of
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.outputs import CompletionOutput, RequestOutput
from tokenmill.server.apis.common.logprobs import LogprobWriter
from tokenmill.server.apis.common.openai import weight_versions
from tokenmill.server.apis.common.served import finish_reason
from tokenmill.server.apis.completions.schema import (
    CompletionChoice,
    CompletionLogprobs,
    CompletionRequest,
)


class PromptParts:
    """All that a choice says of its prompt, built once for the `n` of them."""

    def __init__(self, tokenizer: Tokenizer, body: CompletionRequest, first: RequestOutput) -> None:
        self.token_ids = first.prompt_token_ids
        self.echo, self.echo_logprobs = _echo(tokenizer, body, first) if body.echo else ("", None)
        self.logprobs = None
        if body.prompt_logprobs is not None:
            writer = LogprobWriter(tokenizer, body.prompt_logprobs, body.return_tokens_as_token_ids)
            self.logprobs = writer.for_prompt(self.token_ids, first.prompt_logprobs or ())


class ChoiceWriter:
    """Writes one choice, whole or in pieces. The first piece has all that concerns the prompt."""

    def __init__(
        self, tokenizer: Tokenizer, body: CompletionRequest, prompt: PromptParts, index: int
    ) -> None:
        self._body = body
        self._prompt: PromptParts | None = prompt
        """None once it has been written."""
        self._index = index
        self._scores = None if body.logprobs is None else _ChoiceLogprobs(tokenizer, body, prompt)

    def write(self, output: CompletionOutput) -> CompletionChoice:
        body, prompt, self._prompt = self._body, self._prompt, None
        echoed = prompt.echo_logprobs if prompt else None
        logprobs = self._scores.write(output, echoed) if self._scores else None
        return {
            "index": self._index,
            "text": prompt.echo + output.text if prompt else output.text,
            "logprobs": logprobs,
            "finish_reason": finish_reason(output),
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if body.return_token_ids else None,
            "prompt_token_ids": prompt.token_ids if prompt and body.return_token_ids else None,
            "prompt_logprobs": prompt.logprobs if prompt else None,
            **weight_versions(body, output),
        }


class _ChoiceLogprobs:
    def __init__(self, tokenizer: Tokenizer, body: CompletionRequest, prompt: PromptParts) -> None:
        count, listed = int(body.logprobs or 0), frozenset(body.logprob_token_ids or ())
        self._writer = LogprobWriter(tokenizer, count, body.return_tokens_as_token_ids, listed)
        self._offset = len(prompt.echo)
        self._detokenizer = tokenizer.detokenizer(
            prompt.token_ids, skip_special_tokens=body.skip_special_tokens is not False
        )

    def write(
        self, output: CompletionOutput, echoed: CompletionLogprobs | None
    ) -> CompletionLogprobs:
        offsets = []
        for token_id in output.token_ids:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push(token_id))
        own = self._writer.for_completion(output.token_ids, output.logprobs or [], offsets)
        if echoed is None:
            return own
        return {
            "tokens": echoed["tokens"] + own["tokens"],
            "token_logprobs": echoed["token_logprobs"] + own["token_logprobs"],
            "top_logprobs": echoed["top_logprobs"] + own["top_logprobs"],
            "text_offset": echoed["text_offset"] + own["text_offset"],
        }


def _echo(
    tokenizer: Tokenizer, body: CompletionRequest, first: RequestOutput
) -> tuple[str, CompletionLogprobs | None]:
    """The prompt's text, and its logprobs if the request asks for any."""
    text, shown = first.prompt, slice(None)
    is_cut = body.truncate_prompt_tokens is not None
    if is_cut and text is not None and body.add_special_tokens:
        # The text that is left must be decoded, without the tokens that the tokenizer added.
        added = special_tokens_of(tokenizer, pair=False)
        shown = slice(len(added.before), -len(added.after) or None)
    token_ids = first.prompt_token_ids[shown]
    detokenizer = tokenizer.detokenizer((), skip_special_tokens=False)
    pieces = [detokenizer.push(token_id) for token_id in token_ids]
    decoded = "".join(pieces)
    if text is None or is_cut:
        text = decoded
    if body.logprobs is None:
        return text, None
    hidden = max(decoded.rfind(text), 0)  # Such as a BOS token, which the text does not show.
    starts = list(itertools.accumulate(map(len, pieces), initial=0))[:-1]
    offsets = [min(max(start - hidden, 0), len(text)) for start in starts]
    positions = (first.prompt_logprobs or [])[shown]
    writer = LogprobWriter(tokenizer, int(body.logprobs), body.return_tokens_as_token_ids)
    return text, writer.for_completion(token_ids, positions, offsets)
