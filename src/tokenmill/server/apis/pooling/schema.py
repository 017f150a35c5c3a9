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
    """By default, the model that is served."""
    truncate_prompt_tokens: int | None = None
    """Keep only this many tokens from the start of each input; -1 keeps all that fit. Without it,
    an input that is too long is refused, unless the server has `--auto-truncate`."""
    use_activation: bool | None = None
    """Normalize an embedding, or turn logits into probabilities. By default the model's files
    decide."""
    add_special_tokens: bool = True
    """Add the tokenizer's special tokens, such as `[CLS]`, to each text."""
    priority: int = 0
    """Lower runs sooner. Needs `--scheduling-policy priority`."""
    cache_salt: str | None = None
    """Only requests with equal salts share the prefix cache."""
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
    """The texts to score against the queries."""
    text_1: Texts | None = None
    """This and `data_1` are other names of `queries`."""
    data_1: Texts | None = None
    """Another name of `queries`."""
    text_2: Texts | None = None
    """This, `data_2` and `items` are other names of `documents`."""
    data_2: Texts | None = None
    """Another name of `documents`."""
    items: Texts | None = None
    """Another name of `documents`."""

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
    """The document."""


class RerankRequest(ScoringFields):
    query: str
    """What the documents are ranked against."""
    documents: str | Annotated[list[str | Document], Field(min_length=1)]
    """The texts to rank."""
    top_n: int = Field(0, ge=0)
    """Return only the best documents; 0 returns all."""
    return_documents: bool = True
    """Repeat each document's text in its result."""

    refused = RERANK_RULES


class PoolingUsage(TypedDict):
    prompt_tokens: int
    """Over all inputs."""
    total_tokens: int
    """The same, since nothing is generated."""


class PoolingEnvelope(TypedDict):
    id: str
    """Names this reply."""
    created: int
    """When the request arrived, in seconds since 1970."""
    model: str
    """The model that answered."""
    usage: PoolingUsage
    """Token counts."""


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    """The place of its input in the request."""
    embedding: list[float] | str
    """The vector, in the request's `encoding_format`."""


class Embeddings(PoolingEnvelope):
    object: Literal["list"]
    data: list[Embedding]
    """One for each input, in their order."""


class Classification(TypedDict):
    index: int
    """The place of its input in the request."""
    label: str | None
    """The likeliest one."""
    probs: list[float]
    """One for each label, or the logits without `use_activation`."""
    num_classes: int
    """The number of labels."""


class Classifications(PoolingEnvelope):
    object: Literal["list"]
    data: list[Classification]
    """One for each input, in their order."""


class Pooled(TypedDict):
    object: Literal["pooling"]
    index: int
    """The place of its input in the request."""
    data: list[list[float]] | list[float] | str
    """A vector, or one for each token. In `base64`, those lie one after another."""


class PooledList(PoolingEnvelope):
    object: Literal["list"]
    data: list[Pooled]
    """One for each input, in their order."""


class Score(TypedDict):
    object: Literal["score"]
    index: int
    """The place of its input in the request."""
    score: float
    """Higher means that the two texts fit better."""


class Scores(PoolingEnvelope):
    object: Literal["list"]
    data: list[Score]
    """One for each input, in their order."""


class RankedText(TypedDict):
    text: str
    """The document."""


class RankedDocument(TypedDict):
    index: int
    """The document's place in the request."""
    relevance_score: float
    """Higher means more relevant to the query."""
    document: NotRequired[RankedText]
    """With `return_documents`."""


class Ranking(PoolingEnvelope):
    results: list[RankedDocument]
    """Best first."""
