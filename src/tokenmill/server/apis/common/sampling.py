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
    choice: list[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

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

    ignored = frozenset({"name", "description", "strict"})

    def params(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(json=self.schema_)


class InlineJsonSchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class SamplingFields(RequestModel):
    model: str | None = None
    """By default, the model that is served."""
    stream: bool = False

    temperature: float | None = None
    """0 is greedy. A sampling field that is absent takes the server's default."""
    top_p: float | None = None
    top_k: int | None = None
    """0 or -1 keeps all tokens."""
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    """From token id to a bias, which is clamped to [-100, 100]."""
    seed: int | None = None
    """-1 asks for a fresh one, as clients of vLLM expect."""

    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    include_stop_str_in_output: bool | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    allowed_token_ids: list[TokenId] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputs | None = None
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
        return dataclasses.replace(
            self._default_params(llm),
            **self.model_dump(include=_SAME_NAMES, exclude_none=True),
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
        return llm.get_default_sampling_params()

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
