"""The types of OpenAI's `/v1/embeddings`, and of vLLM's other routes for pooling models."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from tokenmill.config.choices import PoolingTask
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.field_rules import (
    INPUT_RULES,
    POOLING_RULES,
    RERANK_RULES,
    SCORE_RULES,
)
from tokenmill.server.apis.common.wire import RequestModel, TokenId

Texts = str | Annotated[list[str], Field(min_length=1)]


class PoolingFields(RequestModel):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    """Keep only this many tokens from the start of each input; -1 keeps all that fit. Without it,
    an input that is too long is refused, unless the server has `--auto-truncate`."""
    use_activation: bool | None = None
    """Normalize an embedding, or turn logits into probabilities. By default the model's files
    decide."""
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None
    request_id: str | None = Field(None, max_length=256)
    """Used in the reply's `id`."""

    refused = POOLING_RULES
    ignored = frozenset({"user"})


class InputRequest(PoolingFields):
    input: str | list[str] | list[TokenId] | list[list[TokenId]]
    """Text or token ids, or a list of either."""

    refused = INPUT_RULES


class EmbeddingRequest(InputRequest):
    encoding_format: Literal["float", "base64"] = "float"
    """`base64` is of little-endian float32."""
    dimensions: int | None = None
    """Keep only the first numbers of each embedding, before it is normalized."""
    normalize: bool | None = None
    """The older name of `use_activation`."""


class PoolingRequest(EmbeddingRequest):
    task: PoolingTask | None = None
    """By default the one that the server was started with. Any other is refused."""


class ScoringFields(PoolingFields):
    max_tokens_per_query: int = Field(0, ge=0)
    """Keep at most this many of a query's tokens, from its start; 0 keeps all."""
    max_tokens_per_doc: int = Field(0, ge=0)
    """The same for each document, which is then also cut to what fits the model."""


class ScoreRequest(ScoringFields):
    queries: Texts | None = None
    """One text, or one for each document."""
    documents: Texts | None = None
    text_1: Texts | None = None
    """This and `data_1` are other names of `queries`."""
    data_1: Texts | None = None
    text_2: Texts | None = None
    """This, `data_2` and `items` are other names of `documents`."""
    data_2: Texts | None = None
    items: Texts | None = None

    refused = SCORE_RULES

    def sides(self) -> tuple[tuple[str, Texts], tuple[str, Texts]]:
        """The queries and the documents, each with the name that the client used."""
        return (
            _the_one(queries=self.queries, text_1=self.text_1, data_1=self.data_1),
            _the_one(
                documents=self.documents, text_2=self.text_2, data_2=self.data_2, items=self.items
            ),
        )


def _the_one(**spellings: Texts | None) -> tuple[str, Texts]:
    given = [(name, texts) for name, texts in spellings.items() if texts is not None]
    if len(given) != 1:
        names = list(spellings)
        raise InvalidRequestError(f"give exactly one of {', '.join(names)}", names[0])
    return given[0]


class Document(RequestModel):
    text: str


class RerankRequest(ScoringFields):
    query: str
    documents: str | Annotated[list[str | Document], Field(min_length=1)]
    top_n: int = Field(0, ge=0)
    """Return only the best documents; 0 returns all."""
    return_documents: bool = True

    refused = RERANK_RULES


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class PoolingEnvelope(TypedDict):
    id: str
    created: int
    model: str
    usage: PoolingUsage


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(PoolingEnvelope):
    object: Literal["list"]
    data: list[Embedding]


class Classification(TypedDict):
    index: int
    label: str | None
    """The likeliest one."""
    probs: list[float]
    num_classes: int


class Classifications(PoolingEnvelope):
    object: Literal["list"]
    data: list[Classification]


class Pooled(TypedDict):
    object: Literal["pooling"]
    index: int
    data: list[list[float]] | list[float] | str
    """A vector, or one for each token. In `base64`, those lie one after another."""


class PooledList(PoolingEnvelope):
    object: Literal["list"]
    data: list[Pooled]


class Score(TypedDict):
    object: Literal["score"]
    index: int
    score: float


class Scores(PoolingEnvelope):
    object: Literal["list"]
    data: list[Score]


class RankedText(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedText]


class Ranking(PoolingEnvelope):
    results: list[RankedDocument]
    """Best first."""
