"""The arguments and results of `beam_search`, in vLLM's shapes. The classes are public."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.field_rules import SAMPLING_RULES, screens_keywords
from tokenmill.frontend.types.outputs import FinishReason, PositionLogprobs, RequestOutput
from tokenmill.frontend.types.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.frontend.types.structured import StructuredOutputsParams
from tokenmill.lora.request import LoRARequest


@screens_keywords(SAMPLING_RULES)
@dataclass(slots=True)
class BeamSearchParams:
    """The fields have the meanings of those of `SamplingParams`."""

    beam_width: int
    """How many sequences are kept at each step, and returned."""
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    """Has no effect: beams are ranked by the model's own logprobs."""
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    allowed_token_ids: Sequence[int] | None = None

    def __post_init__(self) -> None:
        as_sampling_params(self)


def as_sampling_params(params: object) -> SamplingParams:
    """The request that runs the search."""
    if not isinstance(params, BeamSearchParams):
        raise InvalidRequestError(
            f"params must be a BeamSearchParams, got {reprlib.repr(params)}", "params"
        )
    with renamed_fields(n="beam_width"):
        return SamplingParams(
            use_beam_search=True,
            n=params.beam_width,
            max_tokens=params.max_tokens,
            ignore_eos=params.ignore_eos,
            temperature=params.temperature,
            length_penalty=params.length_penalty,
            include_stop_str_in_output=params.include_stop_str_in_output,
            structured_outputs=params.structured_outputs,
            skip_special_tokens=params.skip_special_tokens,
            allowed_token_ids=params.allowed_token_ids,
            logprobs=0,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )


@dataclass(slots=True)
class BeamSearchSequence:
    tokens: list[int]
    """The prompt, then the reply. An end-of-sequence token needs `include_stop_str_in_output`."""
    logprobs: list[PositionLogprobs]
    """One for each token of the reply, an end-of-sequence token included."""
    lora_request: LoRARequest | None
    cum_logprob: float
    text: str
    """Of `tokens`, so it begins with the prompt."""
    finish_reason: FinishReason | None
    stop_reason: int | str | None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Best first."""


def as_beam_search_output(
    output: RequestOutput, params: BeamSearchParams, decode: Callable[[list[int], bool], str]
) -> BeamSearchOutput:
    """`decode` takes token ids, and whether to skip special ones."""
    sequences = []
    for beam in output.outputs:
        hides_end = beam.finish_reason == "stop" and not params.include_stop_str_in_output
        tokens = output.prompt_token_ids + (beam.token_ids[:-1] if hides_end else beam.token_ids)
        sequences.append(
            BeamSearchSequence(
                tokens,
                beam.logprobs or [],
                output.lora_request,
                beam.cumulative_logprob or 0.0,
                decode(tokens, params.skip_special_tokens),
                beam.finish_reason,
                beam.stop_reason,
            )
        )
    return BeamSearchOutput(sequences)
