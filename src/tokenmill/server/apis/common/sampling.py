"""The sampling fields that every generating route takes."""

import dataclasses
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.types.field_rules import SAMPLING_RULES, STRUCTURED_RULES, Rules, refusing
from tokenmill.frontend.types.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.frontend.types.structured import StructuredOutputsParams
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, TokenId

_SAME_NAMES = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "logprobs",
    "max_tokens",
    "seed",
    "structured_outputs",
}

TokenCount = Annotated[int, Field(ge=0)]


class StructuredOutputs(RequestModel):
    """The form that the reply must have: one of the first five fields."""

    json_: str | FreeObject | None = Field(None, alias="json")
    """A JSON schema."""
    regex: str | None = None
    """A regular expression that the whole reply matches."""
    choice: list[str] | None = None
    """The reply is one of these texts."""
    grammar: str | None = None
    """In Lark or GBNF."""
    json_object: bool | None = None
    """If true, the reply is any JSON object."""
    disable_any_whitespace: bool = False
    """Write JSON on one line, as Python's `json.dumps` does."""
    disable_additional_properties: bool = False
    """An object with `properties` takes no other keys, unless its schema says so."""
    whitespace_pattern: str | None = None
    """A regular expression for the whitespace between the parts of JSON."""

    refused = STRUCTURED_RULES

    def params(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(**self.model_dump(by_alias=True))


class TextFormat(RequestModel):
    type: Literal["text"]

    def params(self) -> None:
        return None


class JsonObjectFormat(RequestModel):
    type: Literal["json_object"]

    refused = refusing("use the type json_schema", schema=())  # llama.cpp takes one here.

    def params(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(json_object=True)


class JsonSchema(RequestModel):
    """The schema is always enforced, so `strict` changes nothing."""

    schema_: FreeObject = Field(alias="schema")
    """The JSON schema of the reply."""

    ignored = frozenset({"name", "description", "strict"})

    def params(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(json=self.schema_)


class InlineJsonSchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class SamplingFields(RequestModel):
    model: str | None = None
    """By default, the model that is served."""
    stream: bool = False
    """Send the reply in pieces as it is generated, as server-sent events."""

    temperature: float | None = None
    """0 is greedy. A sampling field that is absent takes the server's default."""
    top_p: float | None = None
    """Keep the fewest likeliest tokens whose probabilities add up to this, from 0 to 1."""
    top_k: int | None = None
    """0 or -1 keeps all tokens."""
    min_p: float | None = None
    """Drop the tokens whose probability is under this share of the likeliest one's."""
    frequency_penalty: float | None = None
    """Taken off a token's logit for each time that the reply has it, from -2 to 2."""
    presence_penalty: float | None = None
    """Taken off the logit of each token that the reply has, from -2 to 2."""
    repetition_penalty: float | None = None
    """Above 1, it makes the tokens of the prompt and the reply less likely to come again."""
    logit_bias: dict[int, float] | None = None
    """From token id to a bias, which is clamped to [-100, 100]."""
    seed: int | None = None
    """-1 asks for a fresh one, as clients of vLLM expect."""

    stop: str | list[str] | None = None
    """The reply ends before the first of these texts."""
    stop_token_ids: list[TokenId] | None = None
    """Tokens that end the reply, besides the model's own."""
    include_stop_str_in_output: bool | None = None
    """Keep the stop string at the end of the reply."""
    min_tokens: int | None = None
    """Nothing stops the reply within this many tokens."""
    ignore_eos: bool | None = None
    """Go on past the model's own end of a reply."""
    skip_special_tokens: bool | None = None
    """Leave special tokens out of the text. True by default."""

    allowed_token_ids: list[TokenId] | None = None
    """Only these tokens can be generated."""
    bad_words: list[str] | None = None
    """Words that the reply must not have."""
    structured_outputs: StructuredOutputs | None = None
    """A form that the reply must have, such as a JSON schema or a regular expression."""
    thinking_token_budget: int | None = None
    """The model's reasoning is ended after this many tokens; -1 sets no limit."""

    truncate_prompt_tokens: int | None = None
    """Keep only this many tokens of the prompt; -1 keeps as many as fit."""
    truncation_side: Literal["left", "right"] | None = None
    """The side of the prompt that loses tokens. By default the left, so its end is kept."""
    priority: int = 0
    """Lower runs sooner. Needs `--scheduling-policy priority`."""
    cache_salt: str | None = None
    """Only requests with equal salts share the prefix cache."""

    refused: ClassVar[Rules] = {
        **SAMPLING_RULES,
        **refusing(
            "use /v1/completions or /v1/chat/completions",
            logprob_token_ids=([],),
            use_beam_search=(False,),
        ),
    }

    def sampling_params(
        self, llm: AsyncLLM, max_tokens: int | None, api_max_tokens: int | None = None
    ) -> SamplingParams:
        """The request's values, then the operator's and the model's, then the API's."""
        if max_tokens is None:
            max_tokens = llm.default_max_tokens or api_max_tokens
        fields = vars(self).items()
        return dataclasses.replace(
            self._default_params(llm),
            **{name: value for name, value in fields if value is not None and name in _SAME_NAMES},
            max_tokens=max_tokens,
            seed=self.seed,
            structured_outputs=self._structure()[1],
            output_kind=RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY,
        )

    def sampling_fields(self) -> dict[str, object]:
        """To carry them over into a request of another API."""
        return {name: getattr(self, name) for name in SamplingFields.model_fields}

    def structured_field(self) -> str:
        """The field that errors about structured output should name."""
        return self._structure()[0]

    def _default_params(self, llm: AsyncLLM) -> SamplingParams:
        return llm.default_params

    def _structure(self) -> tuple[str, StructuredOutputsParams | None]:
        """The field that constrains the reply, if one does, and what it asks for."""
        forms = [(name, form) for name, form in self._structures().items() if form is not None]
        if len(forms) > 1:
            first, second = forms[0][0], forms[1][0]
            raise InvalidRequestError(f"{first} and {second} cannot be used together", second)
        return forms[0] if forms else ("structured_outputs", None)

    def _structures(self) -> dict[str, StructuredOutputsParams | None]:
        given = self.structured_outputs
        return {"structured_outputs": given.params() if given else None}
