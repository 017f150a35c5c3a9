"""What a request returns, in vLLM's shapes. All of it is public."""

from dataclasses import asdict, dataclass, field
from typing import Generic, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.lora.request import LoRARequest
from tokenmill.messages.request import FIRST_WEIGHT_VERSION

FinishReason = Literal["stop", "length", "abort", "error"]
"""`error`: the request's constraints allowed no further token, and `stop_reason` says why."""


@dataclass(slots=True)
class Logprob:
    """A token's logprob and rank before any sampling setting, unless `logprobs_mode` is set."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None
    """None if `detokenize` is off. Part of a character reads as U+FFFD; `token_bytes` of the
    tokenizer has the exact bytes."""


PositionLogprobs: TypeAlias = dict[int, Logprob]
"""By token id: the token that stands at this position, then the likeliest ones, best first."""


@dataclass(slots=True)
class FunctionCall:
    name: str
    arguments: str
    """JSON text. It may be incomplete, or break the tool's schema if that was not enforced."""


@dataclass(slots=True)
class ToolCall:
    """In the shape of OpenAI's."""

    id: str
    type: Literal["function"] = field(default="function", kw_only=True)
    function: FunctionCall


@dataclass(slots=True)
class WeightVersionSpan:
    """The weights with this label sampled a reply's tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class CompletionOutput:
    """One choice. In a delta, the texts, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    """Includes the tokens that stopped the reply, whether or not `text` shows them."""
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The member of `stop` or `stop_token_ids` that ended the reply, or an error's cause."""

    # These are parsed from a chat's reply, and ids of calls are random, so `==` leaves them out.
    content: str | None = field(default=None, compare=False)
    """The reply without its reasoning and calls. None if it has only calls, or is not a chat's."""
    reasoning: str | None = field(default=None, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list, compare=False)
    """Empty until the choice has finished."""

    retryable: bool = False
    """Whether an `error` is the engine's fault, so that the same request may succeed later."""
    weight_versions: list[WeightVersionSpan] | None = field(default=None, compare=False)
    """Of the whole reply, once it has finished. There are several if it outlived an update."""

    def finished(self) -> bool:
        return self.finish_reason is not None

    def to_message(self) -> dict[str, object]:
        """A whole reply as the assistant's message, to append to the conversation."""
        content = self.text if self.content is None and not self.tool_calls else self.content
        parts = {"reasoning": self.reasoning, "tool_calls": list(map(asdict, self.tool_calls))}
        return {"role": "assistant", "content": content, **{k: v for k, v in parts.items() if v}}


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    """None if the prompt came as token ids. For a chat, the rendered template."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    """One per prompt token, and None for the first. Of deltas, only the first has them."""
    outputs: list[CompletionOutput]
    """In order of index. A delta has only the choices that changed."""
    finished: bool
    num_cached_tokens: int = 0
    """Prompt tokens that the prefix cache supplied."""
    lora_request: LoRARequest | None = None
    weight_version: str = field(default=FIRST_WEIGHT_VERSION, compare=False)
    """The label of the weights that computed its latest step."""


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]
    """Each number is exactly a float32."""

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    @property
    def data(self) -> NDArray[np.float32]:
        """The same as an array, under the name that vLLM's `encode` gives it."""
        return np.array(self.embedding, np.float32)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]
    """One for each label, or its logit without an activation. Each is exactly a float32."""
    label: str | None = None
    """The name of the label with the highest."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)

    @property
    def data(self) -> NDArray[np.float32]:
        return np.array(self.probs, np.float32)


@dataclass(slots=True, eq=False)
class PoolingOutput:
    data: NDArray[np.float32]
    """A vector, or for a task on tokens a row for each of `prompt_token_ids`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and np.array_equal(self.data, other.data)


_Pooled = TypeVar("_Pooled", EmbeddingOutput, ScoringOutput, ClassificationOutput, PoolingOutput)


@dataclass(slots=True)
class PoolingRequestOutput(Generic[_Pooled]):
    request_id: str
    outputs: _Pooled
    prompt_token_ids: list[int]
    """For a score, those of both texts."""
    num_cached_tokens: int = 0
    finished: bool = True
    weight_version: str = field(default=FIRST_WEIGHT_VERSION, compare=False, kw_only=True)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    __slots__ = ()


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    __slots__ = ()


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    __slots__ = ()


EncodedOutput: TypeAlias = (
    EmbeddingRequestOutput | ClassificationRequestOutput | PoolingRequestOutput[PoolingOutput]
)
"""What `encode` gives, by the task. Each has `outputs.data`."""
