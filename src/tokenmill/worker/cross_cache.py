"""Fills the keys and values of cross-attention, at the first positions of each sequence."""

from collections.abc import Sequence

from tokenmill.backends.batch import MEDIA_EMBEDDINGS, ForwardBatch
from tokenmill.backends.programs import CROSS, Launch
from tokenmill.config.sections import SpeechConfig
from tokenmill.messages.step import Span
from tokenmill.worker.batch import BatchBuilder
from tokenmill.worker.media import MediaEmbeddings
from tokenmill.worker.results import Placed
from tokenmill.worker.table import RequestTable


class CrossCache:
    """To the scheduler these positions are part of a prompt, so a span may cover any of them."""

    def __init__(
        self, launch: Launch, table: RequestTable, media: MediaEmbeddings, speech: SpeechConfig
    ) -> None:
        self._launch, self._table, self._media = launch, table, media
        self._num_rows, self._text_start = speech.num_rows, speech.text_start

    def text_of(self, span: Span) -> Span | None:
        """What the text program computes of a span."""
        if span.start >= self._text_start:
            return span
        return span._replace(start=self._text_start) if span.end > self._text_start else None

    def fill(self, spans: Sequence[Span]) -> None:
        """The table must have their blocks. The text of the same step reads what this writes."""
        if all(span.start >= self._num_rows for span in spans):
            return
        builder, placed = BatchBuilder(self._table, (), lambda entry: 0), []
        for span in spans:
            if span.start < (end := min(span.end, self._num_rows)):
                rows = Span(span.request_id, span.start, end, (), range(0), samples=False)
                entry = self._table.entry(span.request_id)
                placed.append(Placed(entry.request, rows, builder.add(entry, rows)))
        batch = builder.build()
        encoded = {MEDIA_EMBEDDINGS: self._media.inputs_for(placed)[MEDIA_EMBEDDINGS]}
        self._launch(CROSS, ForwardBatch(**batch.arrays, **encoded))()
