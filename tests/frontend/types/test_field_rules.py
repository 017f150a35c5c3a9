import logging
import re
from pathlib import Path

import pytest

from tokenmill import GuidedDecodingParams, PoolingParams, SamplingParams, StructuredOutputsParams
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types import field_rules


def test_one_error_names_all_that_are_refused_or_unknown_with_the_way_out():
    with pytest.raises(InvalidRequestError) as refusal:
        SamplingParams(best_of=4, temprature=0, logits_processors=[abs], flat_logprobs=True)
    assert refusal.value.param == "best_of"
    assert re.search(
        "best_of.*use_beam_search.*logits_processors.*logit_bias.*'temprature'.*'temperature'",
        str(refusal.value),
    )
    assert "flat_logprobs" not in str(refusal.value)


def test_a_keyword_that_asks_for_nothing_is_logged_once(caplog):
    field_rules._warn_once.cache_clear()
    idle = {"best_of": 1, "logits_processors": None, "spaces_between_special_tokens": False}
    with caplog.at_level(logging.WARNING, "tokenmill"):
        assert SamplingParams(**idle) == SamplingParams(**idle) == SamplingParams()
    assert [message.split()[0] for message in caplog.messages] == list(idle)
    assert SamplingParams(n=3, best_of=3).n == 3


def test_pooling_keywords():
    assert PoolingParams(softmax=False) == PoolingParams(use_activation=False)
    with pytest.raises(InvalidRequestError, match="step_tag_id"):
        PoolingParams(task="token_embed", step_tag_id=3)


def test_guided_decoding_is_the_older_name_of_structured_outputs(llm):
    guided = GuidedDecodingParams(choice=["mill", "river"], backend="outlines")
    later = SamplingParams()
    later.guided_decoding = guided
    for output in llm.generate(["a", "a"], [SamplingParams(guided_decoding=guided), later]):
        assert output.outputs[0].text in ("mill", "river")
    with pytest.raises(InvalidRequestError, match="another name of structured_outputs"):
        SamplingParams(
            guided_decoding=guided, structured_outputs=StructuredOutputsParams(regex="a")
        )
    with pytest.raises(InvalidRequestError, match="structural_tag is not supported"):
        GuidedDecodingParams.from_optional(structural_tag="{}")


def test_from_optional_reads_none_as_the_default():
    assert GuidedDecodingParams.from_optional(json=None, backend="xgrammar") is None
    assert GuidedDecodingParams.from_optional(json=None, regex="a").regex == "a"
    params = SamplingParams.from_optional(n=None, temperature=None, max_tokens=None)
    assert params == SamplingParams(max_tokens=None)


def test_the_manual_names_every_field_that_has_a_rule():
    page = (Path(__file__).parents[3] / "docs" / "request-fields.md").read_text("utf-8")
    tables = [rules for name, rules in vars(field_rules).items() if name.endswith("_RULES")]
    assert len(tables) == 8
    assert not [name for rules in tables for name in rules if f"`{name}`" not in page]
