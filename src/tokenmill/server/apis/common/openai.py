"""What OpenAI's completions and chat completions share."""

from typing import Annotated, Literal, NotRequired

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.frontend.types.structured import StructuredOutputsParams
from tokenmill.server.apis.common.sampling import (
    JsonObjectFormat,
    JsonSchema,
    SamplingFields,
    TextFormat,
)
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, TokenId

ACCOUNT_FIELDS = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    }
)

_STRUCTURE_FIELDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
}

_EMPTY_IS_ABSENT = AfterValidator(lambda value: None if value == "" else value)

_DistinctTokenIds = Annotated[list[TokenId], AfterValidator(lambda ids: sorted(set(ids)))]
"""Repeats go at once, since the list is read again for every chunk of every choice."""


class JsonSchemaFormat(RequestModel):
    type: Literal["json_schema"]
    json_schema: JsonSchema

    def params(self) -> StructuredOutputsParams:
        return self.json_schema.params()


ResponseFormat = Annotated[
    TextFormat | JsonObjectFormat | JsonSchemaFormat, Field(discriminator="type")
]


class StreamOptions(RequestModel):
    include_usage: bool = False
    """End the stream with a chunk that has no choices and the totals."""
    continuous_usage_stats: bool = False
    """With `include_usage`, put the totals so far in every chunk."""

    ignored = frozenset({"include_obfuscation"})


class ChoiceFields(SamplingFields):
    n: int | None = None
    """How many replies to generate."""
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    prompt_logprobs: int | None = None
    """Score each token of the prompt, along with this many of the likeliest."""
    logprob_token_ids: _DistinctTokenIds | None = None
    """With `logprobs`, score these tokens at each generated position in place of the likeliest."""
    use_beam_search: bool = False
    """Return the `n` best sequences of a beam search of that width, in place of `n` samples."""
    length_penalty: float | None = None
    """Finished beams are ranked by their logprob, divided by their length to this power."""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    """In logprobs, write each token as `token_id:123`."""
    request_id: str | None = Field(None, max_length=256)
    """Used in the reply's `id`."""

    guided_json: str | FreeObject | None = None
    """This and the next three are older spellings of `structured_outputs`."""
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    json_schema: Annotated[str | FreeObject | None, _EMPTY_IS_ABSENT] = None
    """This and the next two are SGLang's spellings of `structured_outputs`."""
    regex: Annotated[str | None, _EMPTY_IS_ABSENT] = None
    ebnf: Annotated[str | None, _EMPTY_IS_ABSENT] = None

    ignored = ACCOUNT_FIELDS

    def _default_params(self, llm: AsyncLLM) -> SamplingParams:
        """A model's defaults are meant for sampling, and a beam search would refuse a penalty."""
        return SamplingParams() if self.use_beam_search else super()._default_params(llm)

    def _structures(self) -> dict[str, StructuredOutputsParams | None]:
        forms = super()._structures()
        forms["response_format"] = self.response_format.params() if self.response_format else None
        for name, kind in _STRUCTURE_FIELDS.items():
            if (value := getattr(self, name)) is not None:
                with renamed_fields(structured_outputs=name):
                    forms[name] = StructuredOutputsParams(**{kind: value})
        return forms


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str | None


PromptLogprobs = list[dict[str, RankedLogprob] | None]
"""For each token of the prompt but the first, by token id: itself and the likeliest."""


class Envelope(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[Usage]
