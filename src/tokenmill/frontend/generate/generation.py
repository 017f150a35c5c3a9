"""A request in progress: engine outputs go in, `RequestOutput`s come out.

Progress piles up here until a reader takes it, so a slow reader gets fewer, larger outputs and
holds no more memory than its reply.
"""

import itertools
from collections.abc import Sequence

from tokenmill.frontend.generate.logprobs import UnreadScores
from tokenmill.frontend.generate.preparation import PreparedRequest
from tokenmill.frontend.runtime.beam_search import BeamSearch
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.outputs import (
    CompletionOutput,
    FinishReason,
    PositionLogprobs,
    RequestOutput,
    WeightVersionSpan,
)
from tokenmill.frontend.types.sampling_params import RequestOutputKind
from tokenmill.messages.request import FIRST_WEIGHT_VERSION, EngineOutput
from tokenmill.messages.scores import TokenScore

_MOST_UNREAD = 64
"""Tokens become text together, which is far quicker, unless a reader or a stop string waits."""


class Choice:
    """One of a request's `n` sequences. Its lists hold what no delta has taken yet."""

    def __init__(self, index: int, request: PreparedRequest, tokenizer: Tokenizer) -> None:
        self.index = index
        self.sequence, self.constraint, self._text, self.reader = request.choices[index]
        self.lora_request = request.lora_request
        self.finish_reason: FinishReason | None = None
        self.has_update = False
        """Whether anything has happened since the last `take`."""
        params = request.params
        self._eos_token_ids = request.eos_token_ids
        # Showing a stop token would make structured output invalid.
        self._shows_stop_token = params.include_stop_str_in_output and not params.structured_outputs
        self._stop_reason: int | str | None = None
        self._retryable = False
        self.length = 0
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._unread: list[int] = []
        """The last tokens, which are neither text nor among `_token_ids` yet."""
        self._most_unread = 1 if self._text and self._text.has_stops else _MOST_UNREAD
        self._scores = (
            UnreadScores(tokenizer if params.detokenize else None)
            if params.returns_logprobs
            else None
        )
        self._logprobs: list[PositionLogprobs] = []
        self._version: str | None = None
        self._version_starts: list[tuple[str, int]] = []

    @property
    def num_unread_scores(self) -> int:
        return len(self._scores.buffer) if self._scores else 0

    def update(self, output: EngineOutput) -> None:
        """Tokens behind a stop string are dropped, however many arrive together."""
        self.has_update = True
        token_ids, before = output.token_ids, self.length
        if output.weight_version != self._version and token_ids:
            self._version = output.weight_version
            self._version_starts.append((output.weight_version, before))
        self.length += len(token_ids)
        self._unread += token_ids
        if len(self._unread) >= self._most_unread:
            self._read_text()
        if self._scores is not None:
            scores, kept = output.scores, self.length - before
            self._scores.buffer.add(scores if kept == len(token_ids) else scores[:kept])
        if output.finish_reason is not None and self.finish_reason is None:
            self.finish(output.finish_reason)
            if output.error is not None:
                self._stop_reason, self._retryable = output.error, output.retryable

    def finish(self, reason: FinishReason) -> None:
        """A choice that has finished keeps its first reason."""
        if self.finish_reason is None:
            self._read_text()
            self.finish_reason = reason
            self.has_update = True
            if self._text is not None:
                # Joined now, since a string for each token would stay until the last choice ends.
                self._pieces = ["".join(self._pieces) + self._text.end()]

    def take(self, *, delta: bool) -> CompletionOutput:
        self.has_update = False
        self._read_text()
        text, token_ids = "".join(self._pieces), self._token_ids
        if delta:
            self._pieces, self._token_ids = [], []
        else:
            self._pieces, token_ids = [text], token_ids.copy()
        output = CompletionOutput(self.index, text, token_ids, None, None)
        if self._scores is not None:
            output.logprobs = self._scores.take()
            output.cumulative_logprob = self._scores.total
            if not delta:
                self._logprobs += output.logprobs
                output.logprobs = self._logprobs.copy()
        if self.finish_reason is not None:
            output.finish_reason, output.stop_reason = self.finish_reason, self._stop_reason
            output.retryable, output.weight_versions = self._retryable, self._version_spans()
        return output

    def _read_text(self) -> None:
        """At once as far as no token needs a look of its own, as a reply's last one may."""
        if not (unread := self._unread):
            return
        self._unread = []
        self._token_ids += unread
        text, reader, stops = self._text, self.reader, self.sequence.stop_token_ids
        if text and not text.has_stops:
            head = unread[:-1] if unread[-1] in stops else unread
            if stops.isdisjoint(head) and not (reader and reader.notes_any(head)):
                self._pieces.append(text.extend(head))
                if head is unread:
                    return
                del unread[:-1]
        for length, token_id in enumerate(unread, self.length - len(unread) + 1):
            if token_id in stops:
                self._stop_reason = None if token_id in self._eos_token_ids else token_id
                if not self._shows_stop_token:
                    continue
            if text is None:
                continue
            if reader is not None:
                reader.note(token_id, text.length)
            piece, stop = text.push(token_id, may_stop=length > self.sequence.min_tokens)
            self._pieces.append(piece)
            if stop is not None:
                del self._token_ids[len(self._token_ids) - (self.length - length) :]
                self.length, self._stop_reason = length, stop
                self.finish("stop")
                break

    def _version_spans(self) -> list[WeightVersionSpan]:
        bounds = itertools.pairwise([*self._version_starts, ("", self.length)])
        return [WeightVersionSpan(version, start, end) for (version, start), (_, end) in bounds]


class Generation:
    """The `Job` of one request, with a part for each choice."""

    def __init__(self, request: PreparedRequest, tokenizer: Tokenizer) -> None:
        self.request = request
        self.parts = [Choice(index, request, tokenizer) for index in range(request.params.n)]
        self.beam_search = None
        if request.params.use_beam_search:
            sequences, constraint = [part.sequence for part in self.parts], self.parts[0].constraint
            self.beam_search = BeamSearch(sequences, constraint, request.params.length_penalty)
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._is_delta = request.params.output_kind is RequestOutputKind.DELTA
        self._streams = request.params.output_kind is not RequestOutputKind.FINAL_ONLY
        self._unfinished = len(self.parts)
        self._prompt_is_read = False
        self._num_cached_tokens = 0
        self._weight_version = FIRST_WEIGHT_VERSION
        self._new_prompt_scores: Sequence[TokenScore] | None = None
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def reportable(self) -> bool:
        """Whether the caller should get an output now. The first one has the prompt's logprobs and
        cached token count, so it waits for choice 0, which supplies them."""
        return not self._unfinished or (self._prompt_is_read and self._streams)

    @property
    def num_unread_scores(self) -> int:
        return len(self._new_prompt_scores or ()) + sum(p.num_unread_scores for p in self.parts)

    def update(self, index: int, output: EngineOutput) -> None:
        choice = self.parts[index]
        if not self._prompt_is_read and index == 0:
            self._prompt_is_read = True
            self._num_cached_tokens = output.num_cached_tokens
            if choice.sequence.prompt_logprobs is not None:
                self._new_prompt_scores = output.prompt_scores
        self._weight_version = output.weight_version
        choice.update(output)
        if choice.finish_reason is not None:
            self._unfinished -= 1

    def abort(self) -> None:
        for choice in self.parts:
            choice.finish("abort")
        self._unfinished = 0

    def take(self) -> RequestOutput:
        """The next output, of the kind that the request asked for."""
        delta = self._is_delta
        if self._new_prompt_scores is not None:
            scores = UnreadScores(self._tokenizer)
            scores.buffer.add(self._new_prompt_scores)
            self._prompt_logprobs, self._new_prompt_scores = [None, *scores.take()], None
        elif delta:
            self._prompt_logprobs = None
        request, parts = self.request, self.parts
        if self.beam_search:  # A constraint may allow fewer sequences than a beam search is wide.
            parts = parts[: self.beam_search.num_results]
        return RequestOutput(
            request.request_id,
            request.prompt,
            request.prompt_token_ids,
            self._prompt_logprobs,
            [choice.take(delta=delta) for choice in parts if choice.has_update or not delta],
            not self._unfinished,
            self._num_cached_tokens,
            request.lora_request,
            self._weight_version,
        )

    def parse(self, output: RequestOutput) -> RequestOutput:
        """Fill in a chat's parsed fields. Pass it each result of `take`, in order.

        Unlike `take`, it may run while the engine's thread calls `update`.
        """
        for choice in output.outputs:
            if reader := self.parts[choice.index].reader:
                reader.read(choice, delta=self._is_delta)
        return output
