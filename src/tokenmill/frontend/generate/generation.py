"""A request in progress: engine outputs go in, `RequestOutput`s come out.

Progress piles up here until a reader takes it, so a slow reader gets fewer, larger outputs and
holds no more memory than its reply.
"""

import itertools
from collections.abc import Sequence

from tokenmill.frontend.generate.preparation import PreparedRequest
from tokenmill.frontend.runtime.beam_search import BeamSearch
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.outputs import (
    CompletionOutput,
    FinishReason,
    Logprob,
    PositionLogprobs,
    RequestOutput,
    WeightVersionSpan,
)
from tokenmill.frontend.types.sampling_params import RequestOutputKind
from tokenmill.messages.request import FIRST_WEIGHT_VERSION, EngineOutput, TokenScore


class Choice:
    """One of a request's `n` sequences. Its lists hold what no delta has taken yet."""

    def __init__(self, index: int, request: PreparedRequest, tokenizer: Tokenizer) -> None:
        self.index = index
        self.sequence, self.constraint, self._text, self._reader = request.choices[index]
        self.lora_request = request.lora_request
        self.finish_reason: FinishReason | None = None
        self.has_update = False
        """Whether anything has happened since the last `take`."""
        self._params = params = request.params
        self._tokenizer = tokenizer if params.detokenize else None
        self._eos_token_ids = request.eos_token_ids
        # Showing a stop token would make structured output invalid.
        self._shows_stop_token = params.include_stop_str_in_output and not params.structured_outputs
        self._stop_reason: int | str | None = None
        self._retryable = False
        self.length = 0
        self._cumulative_logprob = 0.0
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self.new_scores: list[TokenScore] = []
        self._logprobs: list[PositionLogprobs] = []
        self._version: str | None = None
        self._version_starts: list[tuple[str, int]] = []

    def update(self, output: EngineOutput) -> None:
        """Tokens are taken one by one, so those behind a stop string are dropped however many
        arrive together."""
        self.has_update = True
        before = self.length
        if output.weight_version != self._version and output.token_ids:
            self._version = output.weight_version
            self._version_starts.append((output.weight_version, before))
        for token_id in output.token_ids:
            self.length += 1
            self._token_ids.append(token_id)
            if token_id in self.sequence.stop_token_ids:
                self._stop_reason = None if token_id in self._eos_token_ids else token_id
                if not self._shows_stop_token:
                    continue
            if self._text is None:
                continue
            if self._reader is not None:
                self._reader.note(token_id, self._text.length)
            text, stop = self._text.push(token_id, may_stop=self.length > self.sequence.min_tokens)
            self._pieces.append(text)
            if stop is not None:
                self._stop_reason = stop
                self.finish("stop")
                break
        if output.scores:
            for score in output.scores[: self.length - before]:
                self.new_scores.append(score)
                self._cumulative_logprob += score.logprob
        if output.finish_reason is not None and self.finish_reason is None:
            if output.error is not None:
                self._stop_reason, self._retryable = output.error, output.retryable
            self.finish(output.finish_reason)

    def finish(self, reason: FinishReason) -> None:
        """A choice that has finished keeps its first reason."""
        if self.finish_reason is None:
            self.finish_reason = reason
            self.has_update = True
            if self._text is not None:
                # Joined now, since a string for each token would stay until the last choice ends.
                self._pieces = ["".join(self._pieces) + self._text.end()]

    def take(self, *, delta: bool) -> CompletionOutput:
        self.has_update = False
        scored = self._params.returns_logprobs
        if scored:
            self._logprobs += [_logprobs(score, self._tokenizer) for score in self.new_scores]
            self.new_scores.clear()
        text, token_ids, logprobs = "".join(self._pieces), self._token_ids, self._logprobs
        if delta:
            self._pieces, self._token_ids, self._logprobs = [], [], []
        else:
            self._pieces, token_ids, logprobs = [text], token_ids.copy(), logprobs.copy()
        return CompletionOutput(
            self.index,
            text,
            token_ids,
            self._cumulative_logprob if scored else None,
            logprobs if scored else None,
            self.finish_reason,
            self._stop_reason,
            retryable=self._retryable,
            weight_versions=self._version_spans() if self.finish_reason else None,
        )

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
        self._kind = request.params.output_kind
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
        return not self._unfinished or (
            self._prompt_is_read and self._kind is not RequestOutputKind.FINAL_ONLY
        )

    @property
    def num_unread_scores(self) -> int:
        return len(self._new_prompt_scores or ()) + sum(len(part.new_scores) for part in self.parts)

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
        delta = self._kind is RequestOutputKind.DELTA
        if self._new_prompt_scores is not None:
            scored = (_logprobs(score, self._tokenizer) for score in self._new_prompt_scores)
            self._prompt_logprobs, self._new_prompt_scores = [None, *scored], None
        elif delta:
            self._prompt_logprobs = None
        # A constraint may allow fewer sequences than a beam search is wide.
        parts = self.parts[: self.beam_search.num_results] if self.beam_search else self.parts
        return RequestOutput(
            self.request.request_id,
            self.request.prompt,
            self.request.prompt_token_ids,
            self._prompt_logprobs,
            [choice.take(delta=delta) for choice in parts if choice.has_update or not delta],
            self.finished,
            self._num_cached_tokens,
            self.request.lora_request,
            self._weight_version,
        )

    def parse(self, output: RequestOutput) -> RequestOutput:
        """Fill in a chat's parsed fields. Pass it each result of `take`, in order.

        Unlike `take`, it may run while the engine's thread calls `update`.
        """
        for choice in output.outputs:
            if reader := self.request.choices[choice.index].reader:
                reader.read(choice, delta=self._kind is RequestOutputKind.DELTA)
        return output


def _logprobs(score: TokenScore, tokenizer: Tokenizer | None) -> PositionLogprobs:
    ranked = [(score.rank, (score.token_id, score.logprob)), *enumerate(score.top, 1)]
    ranked += [(listed.rank, (listed.token_id, listed.logprob)) for listed in score.listed]
    return {
        token_id: Logprob(
            logprob, rank, None if tokenizer is None else tokenizer.token_text(token_id)
        )
        for rank, (token_id, logprob) in ranked
    }
