"""What becomes of the keywords and request fields of vLLM and SGLang that we do not declare.

A field that we declare is honoured. Each of the others has one rule here, which holds both in
Python and over HTTP. `config/screening.py` does the same for options, whose errors name no field.
"""

import functools
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar, assert_never

from tokenmill.config.fields import unknown_names
from tokenmill.config.screening import Accepted, Refused, Renamed, Verdict
from tokenmill.errors import InvalidRequestError

logger = logging.getLogger(__name__)

_Params = TypeVar("_Params")


Rules: TypeAlias = Mapping[str, Verdict]


def accepting(reason: str, *names: str) -> Rules:
    return dict.fromkeys(names, Accepted(reason))


def refusing(way_out: str = "leave it out", /, **harmless: tuple[object, ...]) -> Rules:
    """Each keyword is a field, with the values that ask for nothing, as "" and [] always do."""
    return {name: Refused(way_out, values) for name, values in harmless.items()}


_TUNING = "it only tunes the internals of another engine"
_ONE_RESULT = "an input gives one result, or one for each token; split or select in the client"
_IMAGE_SETTINGS = (
    "images_config",
    "max_dynamic_patch",
    "media_io_kwargs",
    "min_dynamic_patch",
    "mm_payload",
    "mm_processor_kwargs",
)
"""They are refused in a request that has an image."""
_NO_MEDIA = accepting(
    "it concerns only images, audio and video",
    *_IMAGE_SETTINGS,
    "return_mm_kwargs",
    "use_audio_in_video",
    "video_config",
)
_ANY_REQUEST: Rules = {
    "rid": Renamed("request_id"),
    "extra_key": Renamed("cache_salt"),
    **_NO_MEDIA,
    **accepting("the prefix cache changes no reply", "skip_reading_prefix_cache"),
    **refusing("name the adapter as the model, or in lora_request", lora_path=()),
}

STRUCTURED_RULES: Rules = {
    **accepting("grammars always run on llguidance", "backend", "backend_was_auto"),
    **accepting("a grammar that cannot be enforced is always refused", "disable_fallback"),
    **refusing("use tools, or a Lark grammar", structural_tag=()),
}

SAMPLING_RULES: Rules = {
    **_ANY_REQUEST,
    "guided_decoding": Renamed("structured_outputs"),
    "no_stop_trim": Renamed("include_stop_str_in_output"),
    "best_of": Refused(
        "ask for n replies with logprobs, or n beams with use_beam_search", (1,), "n"
    ),
    "guided_decoding_backend": STRUCTURED_RULES["backend"],
    "structural_tag": STRUCTURED_RULES["structural_tag"],
    **accepting(
        _TUNING,
        "custom_labels",
        "data_parallel_rank",
        "disagg_local_prefill",
        "flat_logprobs",
        "output_text_buffer_length",
        "routed_dp_rank",
        "session_id",
        "skip_clone",
    ),
    **accepting("a stream sends text as soon as it has any", "stream_interval", "stream_reasoning"),
    **accepting("tokens are joined as they are", "spaces_between_special_tokens"),
    **accepting("usage always has the cached tokens", "return_cached_tokens_details"),
    **accepting(
        "it belongs to an output that is not offered",
        "return_flat_raw_top_logprobs_b64",
        "return_token_offsets",
        "routed_experts_prompt_start",
        "routed_experts_start_len",
    ),
    **refusing(
        "use logit_bias, allowed_token_ids, bad_words or structured_outputs",
        custom_logit_processor=(),
        custom_params=({},),
        extra_args=({},),
        logits_processors=(),
        vllm_xargs=({},),
    ),
    **refusing("use structured_outputs.whitespace_pattern", guided_whitespace_pattern=()),
    **refusing("use stop, with literal strings", stop_regex=()),
    **refusing("use max_tokens, or a penalty", repetition_detection=({},)),
    **refusing("a beam search ends once no beam can improve", early_stopping=(False,)),
    **refusing("replies have no watermark", watermark=({}, False)),
    **accepting("it switches the engine's watermark, and there is none", "watermarking"),
    **refusing(
        "use prompt_logprobs, which scores the whole prompt",
        prompt_logprob_start=(0,),
        prompt_logprob_token_ids=(),
        trace_decode_token_ids=(),
    ),
    **refusing("send the whole prompt, which the prefix cache reuses", session_params=({},)),
    **refusing(
        "let the servers share a KV connector, which needs nothing in a request",
        bootstrap_host=(),
        bootstrap_port=(),
        bootstrap_room=(),
        disagg_prefill_dp_rank=(),
        ec_transfer_params=({},),
        kv_transfer_params=({},),
    ),
    **refusing(
        "use return_token_ids",
        return_input_ids_in_sglext=(False,),
        return_output_ids_in_sglext=(False,),
        return_prompt_token_ids=(False,),
    ),
    **refusing(
        "a reply can add only token ids and logprobs",
        return_flat_raw_output_top_logprobs=(False,),
        return_hidden_states=(False,),
        return_meta_info=(False,),
        return_routed_experts=(False,),
        return_sampling_mask=(False,),
        return_spec_tokens_details=(False,),
        sampling_logprobs_mode=(),
    ),
    **refusing("send text or token ids", prompt_embeds=()),
}

CHAT_RULES: Rules = {
    **accepting("chat completions are not stored", "store"),
    **accepting("no chat template takes it", "verbosity"),
    **accepting("it only speeds up another engine", "prediction"),
    **refusing("use tools and tool_choice", function_call=("none",), functions=()),
    **refusing("replies are text", audio=(), modalities=(["text"],)),
    **refusing("offer a function that does it", moderation=(), web_search_options=()),
    **refusing("prepend the last message yourself, or use /v1/completions", echo=(False,)),
    **refusing("send token ids to /v1/completions", input_ids=()),
    **refusing("start the server with --reasoning-parser none", separate_reasoning=(True,)),
    **refusing("use chat_template_kwargs", task=()),
}

POOLING_RULES: Rules = {
    **_ANY_REQUEST,
    "activation": Renamed("use_activation"),
    "softmax": Renamed("use_activation"),
    **accepting("it concerns only messages", "add_generation_prompt", "continue_final_message"),
    **refusing("a text keeps its start, so cut it yourself", truncation_side=("right",)),
    **refusing("inputs are never padded", padding=("do_not_pad", False)),
    **refusing(
        "put the whole text in the input",
        chat_template=(),
        chat_template_kwargs=({},),
        embed_overrides=(),
        instruct=(),
        instruction=(),
        item_embed_overrides=(),
        query_embed_overrides=(),
    ),
    **accepting("it concerns only embed_overrides", "embed_override_token_id"),
    **refusing(
        _ONE_RESULT,
        late_chunking_params=(),
        return_pooled_hidden_states=(False,),
        score_extraction_token=(),
    ),
}
"""For all of pooling. Each table below adds to it, so that no request is refused for a field that
means something only on another route."""

POOLING_KEYWORD_RULES: Rules = {
    **accepting("there is one output, at the end", "output_kind"),
    **accepting(_TUNING, "requires_token_ids"),
    **refusing("put the whole text in the input", extra_kwargs=({},)),
    **refusing(_ONE_RESULT, late_interaction_params=(), returned_token_ids=(), step_tag_id=()),
}

INPUT_RULES: Rules = {
    **refusing("put the whole text in the input", messages=()),
    **refusing("vectors are little-endian float32", embed_dtype=("float32",)),
    **refusing("vectors are little-endian float32", endianness=("native", "little")),
}

SCORE_RULES: Rules = refusing(
    "score labels with logprob_token_ids on /v1/completions",
    apply_softmax=(False,),
    item_first=(False,),
    label_token_ids=(),
    return_token_logprobs=(False,),
    temperature=(1,),
)

RERANK_RULES: Rules = {
    **refusing("put the whole text in the input", rank_fields=(["text"],)),
    **refusing(_ONE_RESULT, max_chunks_per_doc=(1,)),
}


@dataclass
class Screening:
    """Some fields, sorted by what becomes of them."""

    kept: dict[str, object] = field(default_factory=dict)
    """Under the names that we declare."""
    notes: list[str] = field(default_factory=list)
    """A line for the log about each field that is accepted and has no effect."""
    complaints: dict[str, str] = field(default_factory=dict)
    """By refused field. Each begins with that field's name."""
    unknown: list[str] = field(default_factory=list)


def screen(given: Mapping[str, object], declared: Collection[str], rules: Rules) -> Screening:
    result = Screening({name: value for name, value in given.items() if name in declared})
    for name, value in given.items():
        if name in declared:
            continue
        match rule := rules.get(name):
            case Renamed() | Refused() if _is_moot(name, given):
                result.notes.append(f"{name} has no effect: its value asks for nothing")
            case Renamed() if rule.name in declared:
                other = result.kept.get(rule.name)
                if value is not None and other is None:
                    result.kept[rule.name] = value
                elif value not in (None, other):
                    result.complaints[name] = f"{name} is another name of {rule.name}: give one"
            case Renamed() | None:
                result.unknown.append(name)
            case Accepted() if name in _IMAGE_SETTINGS and value and _has_image(given):
                result.complaints[name] = (
                    f"{name} is not supported with images: start the server with "
                    "--mm-processor-kwargs, or resize them yourself"
                )
            case Accepted():
                result.notes.append(f"{name} has no effect: {rule.reason}")
            case Refused():
                if rule.is_idle(value, given):
                    result.notes.append(f"{name} has no effect: its value asks for nothing")
                else:
                    result.complaints[name] = f"{name} is not supported: {rule.way_out}"
            case _:
                assert_never(rule)
    return result


def _has_image(value: object) -> bool:
    """Whether a conversation, in the form of any API, has an image."""
    if isinstance(value, list):
        return any(map(_has_image, value))
    if not isinstance(value, Mapping):
        return False
    inner = [value.get(key) for key in ("messages", "input", "content", "output")]
    return "image_url" in value or value.get("type") == "image" or _has_image(inner)


def _is_moot(name: str, given: Mapping[str, object]) -> bool:
    """Whether a field could change no reply, so that it is neither renamed nor refused."""
    match name, given[name]:
        case (_, "" | []) | ("no_stop_trim", False):
            return True
        case "rid", value:  # A list has one for each prompt, where a reply here has one id.
            return isinstance(value, list) or "request_id" in given
        case "early_stopping", _:
            return not given.get("use_beam_search")
    return False


def screens_keywords(rules: Rules) -> Callable[[type[_Params]], type[_Params]]:
    """Applies `rules` in a dataclass's constructor. Its signature stays that of its fields."""

    def decorate(cls: type[_Params]) -> type[_Params]:
        construct: Callable[..., None] = cls.__init__
        declared = frozenset(vars(cls)["__dataclass_fields__"])

        @functools.wraps(construct)
        def checked(self: _Params, /, *values: object, **keywords: object) -> None:
            if not declared.issuperset(keywords):
                result = screen(keywords, declared, rules)
                if complaints := result.complaints | dict(unknown_names(cls, result.unknown)):
                    raise InvalidRequestError(
                        "; ".join(complaints.values()), next(iter(complaints))
                    )
                for note in result.notes:
                    _warn_once(note)
                keywords = result.kept
            construct(self, *values, **keywords)

        setattr(cls, "__init__", checked)  # noqa: B010 (mypy forbids assigning to a method)
        return cls

    return decorate


@functools.cache
def _warn_once(note: str) -> None:
    logger.warning(note)
