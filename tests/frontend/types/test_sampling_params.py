import copy
import inspect
import math
import pickle

import numpy as np
import pytest

from tokenmill import SamplingParams
from tokenmill.errors import InvalidRequestError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", 10**9),
        ("n", 2.0),
        ("n", True),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", 1e300),
        ("temperature", "0"),
        ("top_k", -2),
        ("top_p", 1.01),
        ("min_p", -1),
        ("repetition_penalty", 0),
        ("frequency_penalty", 2.5),
        ("presence_penalty", -2.5),
        ("logit_bias", {"5": 1.0}),
        ("logit_bias", {5: math.nan}),
        ("seed", 1.5),
        ("stop", ""),
        ("stop", ["a", 1]),
        ("stop", ["\ud83d"]),
        ("stop", ["a"] * 257),
        ("stop", "a" * 4097),
        ("stop_token_ids", 2),
        ("min_tokens", 17),
        ("max_tokens", -1),
        ("logprobs", -2),
        ("allowed_token_ids", []),
        ("bad_words", "word"),
        ("bad_words", [""]),
        ("truncate_prompt_tokens", 0),
        ("structured_outputs", {"regex": "a"}),
        ("output_kind", "delta"),
        ("best_of", 2),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequestError, match=name) as refusal:
        SamplingParams(**{name: value})
    assert refusal.value.param == name


def test_a_misspelt_keyword_gets_a_hint():
    with pytest.raises(InvalidRequestError, match="did you mean 'temperature'"):
        SamplingParams(temprature=0)


def test_a_misspelt_attribute_is_not_kept_silently():
    with pytest.raises(AttributeError, match="max_new_tokens"):
        SamplingParams().max_new_tokens = 5


def test_stop_strings_need_text():
    with pytest.raises(InvalidRequestError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


def test_a_clone_shares_nothing_and_is_checked_anew():
    params = SamplingParams(stop="a", logit_bias={1: 2.0}, top_k=np.int64(3))
    clone = params.clone()
    params.stop.append("b")
    params.logit_bias[2] = 1.0
    assert (clone.stop, clone.logit_bias) == (["a"], {1: 2.0})
    params.top_p = 7
    with pytest.raises(InvalidRequestError, match="top_p"):
        params.clone()


def test_params_behave_as_a_plain_dataclass():
    params = SamplingParams(stop=["a"], seed=-1)
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params
    assert inspect.signature(SamplingParams).parameters["max_tokens"].default == 16
