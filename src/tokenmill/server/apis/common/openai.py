"""What OpenAI's completions and chat completions share."""

from typing import Annotated, Literal, NotRequired

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.outputs import CompletionOutput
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
    """Holds the schema."""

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
    """Whether a stream reports its token counts."""
    response_format: ResponseFormat | None = None
    """Plain text, any JSON object, or JSON of a schema. It is always enforced."""
    prompt_logprobs: int | None = None
    """Score each token of the prompt, along with this many of the likeliest."""
    logprob_token_ids: _DistinctTokenIds | None = None
    """With `logprobs`, score these tokens at each generated position in place of the likeliest."""
    use_beam_search: bool = False
    """Return the `n` best sequences of a beam search of that width, in place of `n` samples."""
    length_penalty: float | None = None
    """Finished beams are ranked by their logprob, divided by their length to this power."""
    return_token_ids: bool = False
    """Add `prompt_token_ids`, and each choice's `token_ids`, to the reply."""
    return_tokens_as_token_ids: bool = False
    """In logprobs, write each token as `token_id:123`."""
    return_weight_versions: bool = False
    """Give each finished choice the labels of the weights that sampled its tokens."""
    request_id: str | None = Field(None, max_length=256)
    """Used in the reply's `id`."""

    guided_json: str | FreeObject | None = None
    """This and the next three are older spellings of `structured_outputs`."""
    guided_regex: str | None = None
    """The older spelling of `structured_outputs.regex`."""
    guided_choice: list[str] | None = None
    """The older spelling of `structured_outputs.choice`."""
    guided_grammar: str | None = None
    """The older spelling of `structured_outputs.grammar`."""

    json_schema: Annotated[str | FreeObject | None, _EMPTY_IS_ABSENT] = None
    """This and the next two are SGLang's spellings of `structured_outputs`."""
    regex: Annotated[str | None, _EMPTY_IS_ABSENT] = None
    """SGLang's spelling of `structured_outputs.regex`."""
    ebnf: Annotated[str | None, _EMPTY_IS_ABSENT] = None
    """SGLang's spelling of `structured_outputs.grammar`."""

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
    """Those of the prompt that came from the prefix cache."""


class Usage(TypedDict):
    prompt_tokens: int
    """In the prompts, cached ones included."""
    completion_tokens: int
    """Generated, over all choices and with any reasoning."""
    total_tokens: int
    """The sum of those two."""
    prompt_tokens_details: PromptTokensDetails
    """How much of the prompt was cached."""


class RankedLogprob(TypedDict):
    logprob: float
    """The natural logarithm of the token's probability."""
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None
    """The token's text."""


PromptLogprobs = list[dict[str, RankedLogprob] | None]
"""For each token of the prompt but the first, by token id: itself and the likeliest."""


class VersionSpan(TypedDict):
    version: str
    """The label of the weights."""
    start: int
    """The first token of the reply that they sampled, from 0."""
    end: int
    """One past the last."""


class WeightVersions(TypedDict):
    weight_versions: NotRequired[list[VersionSpan]]
    """With `return_weight_versions`: which weights sampled which tokens, once the choice has
    ended."""


def weight_versions(body: ChoiceFields, output: CompletionOutput) -> WeightVersions:
    if not body.return_weight_versions or (spans := output.weight_versions) is None:
        return {}
    return {
        "weight_versions": [VersionSpan(version=s.version, start=s.start, end=s.end) for s in spans]
    }


class Envelope(TypedDict):
    id: str
    """Names this reply. All chunks of a stream have the same."""
    created: int
    """When the request arrived, in seconds since 1970."""
    model: str
    """The model or adapter that answered."""
    system_fingerprint: str
    """Changes whenever the same request may give other bits."""
    usage: NotRequired[Usage]
    """Token counts. A stream has them only as `stream_options` asks."""
