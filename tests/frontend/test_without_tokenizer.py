"""`skip_tokenizer_init`, on a folder that has no tokenizer."""

import shutil

import pytest

from tests.support.server import running_server
from tokenmill import LLM, SamplingParams, StructuredOutputsParams
from tokenmill.errors import CheckpointError, InvalidRequestError

IDS = [5, 6, 7]
SKIP = {"skip_tokenizer_init": True, "num_threads": 1}


@pytest.fixture(scope="module")
def weights(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    shutil.copytree(
        tiny_model, folder, ignore=shutil.ignore_patterns("*token*"), dirs_exist_ok=True
    )
    return str(folder)


@pytest.fixture(scope="module")
def bare(weights):
    with LLM(weights, **SKIP) as llm:
        yield llm


def test_ids_give_the_same_reply_without_text(weights, bare, llm):
    with pytest.raises(CheckpointError, match="tokenizer"):
        LLM(weights)
    params = SamplingParams(seed=1, logprobs=0, allowed_token_ids=list(range(10, 99)))
    ours, usual = (each.generate([IDS], params)[0].outputs[0] for each in (bare, llm))
    assert (ours.token_ids, ours.cumulative_logprob) == (usual.token_ids, usual.cumulative_logprob)
    assert (ours.text, ours.logprobs[0][ours.token_ids[0]].decoded_token) == ("", None)
    assert usual.text


@pytest.mark.parametrize(
    "settings",
    [
        {"stop": "a"},
        {"bad_words": ["a"]},
        {"structured_outputs": StructuredOutputsParams(regex="a")},
        {"thinking_token_budget": 0},
    ],
)
def test_settings_that_need_text_are_refused(bare, settings):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(settings))} needs the tokenizer"):
        bare.generate([IDS], SamplingParams(**settings))


def test_a_server_takes_only_ids(weights, bare):
    greedy = {"temperature": 0, "max_tokens": 4}
    with running_server(weights, skip_tokenizer_init=True) as server:
        reply = server.post("/v1/completions", prompt=IDS, return_token_ids=True, **greedy)
        for route, body in {
            "/v1/completions": {"prompt": "a"},
            "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
            "/tokenize": {"prompt": "a"},
            "/detokenize": {"tokens": IDS},
        }.items():
            assert "skip_tokenizer_init" in server.refusal(route, **body)["message"]
    expected = bare.generate([IDS], SamplingParams(**greedy))[0].outputs[0].token_ids
    assert reply["choices"][0]["token_ids"] == list(expected)


def test_ids_are_embedded(weights, tiny_model):
    with LLM(weights, task="embed", **SKIP) as bare, LLM(tiny_model, task="embed") as usual:
        assert bare.embed([IDS])[0].outputs == usual.embed([IDS])[0].outputs
        with pytest.raises(InvalidRequestError, match="skip_tokenizer_init"):
            bare.embed("a")
