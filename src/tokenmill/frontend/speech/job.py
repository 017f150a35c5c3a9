"""A recording in the engine."""

import dataclasses
from collections.abc import Callable

from tokenmill.errors import EngineStoppedError
from tokenmill.frontend.speech.windows import Round, WindowDecoder
from tokenmill.frontend.types.outputs import FinishReason
from tokenmill.frontend.types.transcription import Transcript
from tokenmill.messages.request import EngineOutput, EngineRequest
from tokenmill.messages.scores import TokenScore


class Transcription:
    """The `Job` of one recording, and its only `Part`, which has a new sequence in each round."""

    beam_search: None = None
    lora_request: None = None

    def __init__(
        self,
        blank: Transcript,
        decoder: WindowDecoder,
        sequence_for: Callable[[Round], EngineRequest],
    ) -> None:
        self.streams = False
        """Whether its caller wants outputs before the last."""
        self.length = 0
        self.finish_reason: FinishReason | None = None
        self.blank, self._decoder, self._sequence_for = blank, decoder, sequence_for
        self._error = "the request was aborted"
        self._scores: list[TokenScore] = []
        self._rounds = decoder.rounds()
        self._begin(next(self._rounds))

    @property
    def parts(self) -> tuple["Transcription"]:
        return (self,)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def reportable(self) -> bool:
        return self.streams or self.finished

    def update(self, index: int, output: EngineOutput) -> None:
        self.length += len(output.token_ids)
        self._scores += output.scores
        if output.finish_reason == "error":
            self.finish_reason, self._error = "error", f"the reply could not go on: {output.error}"
        elif output.finish_reason is not None:
            scores, self._scores = self._scores, []
            try:
                self._begin(self._rounds.send(scores))
            except StopIteration:
                self.finish_reason = "stop"

    def abort(self) -> None:
        self.finish_reason = self.finish_reason or "abort"

    def take(self) -> Transcript:
        """All that is settled so far. Raises `EngineStoppedError` if it has failed."""
        if self.finish_reason not in (None, "stop"):
            raise EngineStoppedError(self._error)
        decoder = self._decoder
        text = "".join(segment.text for segment in decoder.segments)
        if self._is_final:
            text += decoder.settled_text([score.token_id for score in self._scores])
        return dataclasses.replace(
            self.blank,
            text=text.strip(),
            language=decoder.language,
            segments=decoder.segments.copy(),
            finished=self.finished,
        )

    def _begin(self, round_: Round) -> None:
        self.sequence, self.constraint = self._sequence_for(round_), round_.constraint
        self._is_final = round_.is_final
